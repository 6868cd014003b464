//! Nomad's verdict on the node that has a pool.

use std::time::Duration;

use holdfast_cluster::Unroutable;
use holdfast_cluster::handover::Liveness;
use serde::{Deserialize, Serialize};
use tonic::Status;
use uuid::Uuid;

use crate::api::Node;
use crate::cluster::{Cluster, now};
use crate::error::Result;

pub const HOMES: &str = "pools";

/// Where a pool was last seen. Nomad knows that only while the agent runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Home {
    pub node_id: String,
    /// In Unix seconds. A node that is purged takes its own times along.
    pub silent_since: Option<u64>,
}

/// Since when the pool has been silent. The node may have been back since `noted`.
fn silent_since(
    node: Option<&Node>,
    lacks_pool: bool,
    noted: Option<u64>,
    now: u64,
) -> Option<u64> {
    match node {
        Some(node) if node.is_ready() && !lacks_pool => None,
        Some(node) if !node.is_ready() => Some(noted.unwrap_or(now).max(node.status_updated_at)),
        _ => Some(noted.unwrap_or(now)),
    }
}

impl Cluster {
    /// For how long the pool has been silent, if it is. It reads afresh, and notes what it finds.
    pub async fn silence(&self, pool: Uuid) -> Result<Option<Duration>> {
        let name = format!("{HOMES}/{pool}");
        let stored = self.nomad.read::<Home>(&name).await?;
        let (noted, version) = stored.map(|stored| (stored.document, stored.version)).unzip();
        let holder = match self.directory.holder_of_pool(pool) {
            Err(Unroutable::Twice { .. }) => return Ok(None),
            holder => holder.ok().and_then(|member| self.id_of(&member.node)),
        };
        let is_held = holder.is_some();
        let node_id = holder.or_else(|| Some(noted.as_ref()?.node_id.clone()));
        let node_id = node_id.ok_or_else(|| Status::from(Unroutable::NoPool(pool)))?;
        let node = self.nomad.node(&node_id).await?;
        let lacks_pool = !is_held
            && node.as_ref().is_some_and(|node| {
                self.directory.member(&node.name).is_ok_and(|member| {
                    !member.is_misconfigured() && member.pools().all(|held| held != pool)
                })
            });
        let earlier = noted.as_ref().and_then(|home| home.silent_since);
        let home =
            Home { node_id, silent_since: silent_since(node.as_ref(), lacks_pool, earlier, now()) };
        if noted.as_ref() != Some(&home) {
            self.nomad.write(&name, &home, version.unwrap_or_default()).await?;
        }
        // A second less, since both times are rounded down.
        Ok(home
            .silent_since
            .map(|since| Duration::from_secs(now().saturating_sub(since).saturating_sub(1))))
    }

    pub async fn liveness(&self, pool: Uuid, lost_after: Duration) -> Result<Liveness> {
        let verdict = |silence| {
            lost_after
                .checked_sub(silence)
                .filter(|left| !left.is_zero())
                .map_or(Liveness::Lost, Liveness::Silent)
        };
        Ok(self.silence(pool).await?.map_or(Liveness::Live, verdict))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_from_the_latest_time_that_the_node_may_have_lived() {
        let node = |status: &str, at| {
            Some(Node { status: status.into(), status_updated_at: at, ..Node::default() })
        };
        for (node, lacks_pool, noted, expected) in [
            (node("ready", 1), false, Some(5), None),
            (node("ready", 1), true, None, Some(100)),
            (node("down", 1), false, None, Some(100)),
            (node("down", 1), false, Some(5), Some(5)),
            (node("disconnected", 50), false, Some(5), Some(50)),
            (None, false, Some(5), Some(5)),
            (None, false, None, Some(100)),
        ] {
            assert_eq!(silent_since(node.as_ref(), lacks_pool, noted, 100), expected, "{node:?}");
        }
    }

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../golden/format-1/pool.json");
        let home: Home = holdfast_pools::versioned::decode(sample).unwrap();
        assert_eq!(holdfast_pools::versioned::encode(&home).unwrap(), sample);
    }
}
