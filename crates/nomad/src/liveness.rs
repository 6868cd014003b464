//! Nomad's verdict on the node that has a pool.

use std::time::Duration;

use holdfast_control::Unroutable;
use holdfast_control::liveness::{self, Liveness};
use holdfast_model::versioned::Versioned;
use holdfast_peer::CallError;
use serde::{Deserialize, Serialize};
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

impl Versioned for Home {}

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

/// Clients whose status has changed within this many seconds of each other fell silent together.
const TOGETHER_SECONDS: u64 = 120;

/// Whether `node` fell silent together with most clients. The fault is then more likely the servers'
/// or the network's. Clients that have left at other times count for neither side.
fn is_outage(node: &Node, all: &[Node]) -> bool {
    let fell_with_it = |other: &&Node| {
        !other.is_ready()
            && other.status_updated_at.abs_diff(node.status_updated_at) <= TOGETHER_SECONDS
    };
    let ready = all.iter().filter(|other| other.is_ready()).count();
    !node.is_ready() && liveness::is_outage(all.iter().filter(fell_with_it).count(), ready)
}

impl Cluster {
    /// For how long the pool has been silent, if it is. It reads afresh, and notes what it finds.
    pub async fn silence(&self, pool: Uuid) -> Result<Option<Duration>> {
        let name = format!("{HOMES}/{pool}");
        let stored = self.nomad.read::<Home>(&name).await?;
        let (noted, version) = stored.map(|stored| (stored.document, stored.version)).unzip();
        let holder = match self.registry.holder_of_pool(pool) {
            Err(Unroutable::Twice { .. }) => return Ok(None),
            holder => holder.ok().and_then(|agent| self.id_of(&agent.node)),
        };
        let is_held = holder.is_some();
        let node_id = holder.or_else(|| Some(noted.as_ref()?.node_id.clone()));
        let node_id = node_id.ok_or_else(|| CallError::from(Unroutable::NoPool(pool)))?;
        let node = self.nomad.node(&node_id).await?;
        let has_pool = |node: &Node| liveness::has_pool(&self.registry, &node.name, pool, true);
        let lacks_pool = !is_held && !node.as_ref().is_none_or(has_pool);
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
        liveness::judge(self.silence(pool).await?, false, lost_after, self.is_in_outage(pool)).await
    }

    async fn is_in_outage(&self, pool: Uuid) -> Result<bool> {
        let Some(home) = self.nomad.read::<Home>(&format!("{HOMES}/{pool}")).await? else {
            return Ok(false);
        };
        let mut all = Vec::new();
        for node in self.nomad.nodes().await? {
            // A list leaves the time out.
            all.extend(if node.is_ready() {
                Some(node)
            } else {
                self.nomad.node(&node.id).await?
            });
        }
        Ok(all.iter().any(|node| node.id == home.document.node_id && is_outage(node, &all)))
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
    fn only_a_client_that_fell_silent_with_most_others_is_in_an_outage() {
        let node = |status: &str, at| Node {
            status: status.into(),
            status_updated_at: at,
            ..Node::default()
        };
        let is_so = |down: &[u64], ready| {
            let all =
                [down.iter().map(|at| node("down", *at)).collect(), vec![node("ready", 0); ready]]
                    .concat();
            is_outage(&all[0], &all)
        };
        assert!(is_so(&[1000, 1010], 1) && is_so(&[1000, 990, 1100], 2));
        assert!(!is_so(&[1000], 0) && !is_so(&[1000, 1010], 2) && !is_so(&[1000, 10, 20], 1));
    }

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../golden/format-1/pool.json");
        let home: Home = holdfast_model::versioned::decode(sample).unwrap();
        assert_eq!(holdfast_model::versioned::encode(&home).unwrap(), sample);
    }
}
