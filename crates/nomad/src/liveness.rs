//! This module derives the liveness of a pool's node from Nomad's node status.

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
use crate::retry::retry_while_busy;

pub const POOL_LOCATIONS: &str = "pools";

/// This records where a pool was last seen. Nomad knows that only while the agent runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PoolLocation {
    pub node_id: String,
    /// The time is in Unix seconds. It is stored here because Nomad forgets the times of a purged
    /// node.
    pub silent_since: Option<u64>,
}

impl Versioned for PoolLocation {}

/// Returns the time since which the pool has been silent. The node may have come back and left
/// again since `recorded`.
fn silent_since(
    node: Option<&Node>,
    lacks_pool: bool,
    recorded: Option<u64>,
    now: u64,
) -> Option<u64> {
    match node {
        Some(node) if node.is_ready() && !lacks_pool => None,
        Some(node) if !node.is_ready() => Some(recorded.unwrap_or(now).max(node.status_updated_at)),
        _ => Some(recorded.unwrap_or(now)),
    }
}

/// Clients whose status has changed within this many seconds of each other fell silent together.
const OUTAGE_WINDOW_SECONDS: u64 = 120;

/// Returns whether `node` fell silent together with most clients. The servers or the network are
/// then more likely at fault. Clients that left at other times count for neither side.
fn is_outage(node: &Node, all: &[Node]) -> bool {
    let is_in_window = |other: &&Node| {
        !other.is_ready()
            && other.status_updated_at.abs_diff(node.status_updated_at) <= OUTAGE_WINDOW_SECONDS
    };
    let ready = all.iter().filter(|other| other.is_ready()).count();
    !node.is_ready() && liveness::is_outage(all.iter().filter(is_in_window).count(), ready)
}

impl Cluster {
    /// Returns how long the pool has been silent, if it is. It reads the node afresh, and updates
    /// the pool's stored location.
    pub async fn silence(&self, pool: Uuid) -> Result<Option<Duration>> {
        // All replicas notice a change at the same moment, and each tries to store it.
        Ok(retry_while_busy(|| self.try_silence(pool)).await?)
    }

    async fn try_silence(&self, pool: Uuid) -> Result<Option<Duration>> {
        let name = format!("{POOL_LOCATIONS}/{pool}");
        let stored = self.nomad.read::<PoolLocation>(&name).await?;
        let (recorded, version) = stored.map(|stored| (stored.document, stored.version)).unzip();
        let holder = match self.registry.holder_of_pool(pool) {
            Err(Unroutable::Twice { .. }) => return Ok(None),
            holder => holder.ok().and_then(|agent| self.id_of(&agent.node)),
        };
        let is_held = holder.is_some();
        let node_id = holder.or_else(|| Some(recorded.as_ref()?.node_id.clone()));
        let node_id = node_id.ok_or_else(|| CallError::from(Unroutable::NoPool(pool)))?;
        let node = self.nomad.node(&node_id).await?;
        let has_pool = |node: &Node| liveness::has_pool(&self.registry, &node.name, pool, true);
        let lacks_pool = !is_held && !node.as_ref().is_none_or(has_pool);
        let earlier = recorded.as_ref().and_then(|location| location.silent_since);
        let since = silent_since(node.as_ref(), lacks_pool, earlier, now());
        let location = PoolLocation { node_id, silent_since: since };
        if recorded.as_ref() != Some(&location) {
            self.nomad.write(&name, &location, version.unwrap_or_default()).await?;
        }
        // One second is subtracted, since both times are rounded down.
        Ok(since.map(|since| Duration::from_secs(now().saturating_sub(since).saturating_sub(1))))
    }

    pub async fn liveness(&self, pool: Uuid, lost_after: Duration) -> Result<Liveness> {
        liveness::judge(self.silence(pool).await?, false, lost_after, self.is_in_outage(pool)).await
    }

    async fn is_in_outage(&self, pool: Uuid) -> Result<bool> {
        let Some(location) =
            self.nomad.read::<PoolLocation>(&format!("{POOL_LOCATIONS}/{pool}")).await?
        else {
            return Ok(false);
        };
        let mut all = Vec::new();
        for node in self.nomad.nodes().await? {
            if node.is_ready() {
                all.push(node);
            } else {
                // A list of nodes omits the time of the last status change.
                all.extend(self.nomad.node(&node.id).await?);
            }
        }
        Ok(all.iter().any(|node| node.id == location.document.node_id && is_outage(node, &all)))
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
        for (node, lacks_pool, recorded, expected) in [
            (node("ready", 1), false, Some(5), None),
            (node("ready", 1), true, None, Some(100)),
            (node("down", 1), false, None, Some(100)),
            (node("down", 1), false, Some(5), Some(5)),
            (node("disconnected", 50), false, Some(5), Some(50)),
            (None, false, Some(5), Some(5)),
            (None, false, None, Some(100)),
        ] {
            assert_eq!(
                silent_since(node.as_ref(), lacks_pool, recorded, 100),
                expected,
                "{node:?}"
            );
        }
    }

    #[test]
    fn only_a_client_that_fell_silent_with_most_others_is_in_an_outage() {
        let node = |status: &str, at| Node {
            status: status.into(),
            status_updated_at: at,
            ..Node::default()
        };
        let in_outage = |down: &[u64], ready| {
            let all =
                [down.iter().map(|at| node("down", *at)).collect(), vec![node("ready", 0); ready]]
                    .concat();
            is_outage(&all[0], &all)
        };
        assert!(in_outage(&[1000, 1010], 1) && in_outage(&[1000, 990, 1100], 2));
        assert!(
            !in_outage(&[1000], 0)
                && !in_outage(&[1000, 1010], 2)
                && !in_outage(&[1000, 10, 20], 1)
        );
    }

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../golden/format-1/pool.json");
        let location: PoolLocation = holdfast_model::versioned::decode(sample).unwrap();
        assert_eq!(holdfast_model::versioned::encode(&location).unwrap(), sample);
    }
}
