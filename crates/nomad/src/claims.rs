//! Getting Nomad to release the claims of nodes that are down or gone. None of this calls them.
//!
//! Nomad skips such a node, but only looks at a claim when some volume is written. So Holdfast
//! registers and deregisters one of its own, which needs no right to change a user's.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use holdfast_control::liveness::Liveness;
use holdfast_control::migration::OwnerEntry;
use holdfast_model::VolumeId;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::api::{Allocation, Node, Volume};
use crate::cluster::{Cluster, now};
use crate::error::Result;

/// The id of that volume. It has no storage.
pub const PROMPT: &str = "holdfast-release-claims";
/// No event tells of a node that is purged or collected.
const POLL_EVERY: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Watcher {
    pub cluster: Cluster,
    pub purges_disconnected: bool,
    /// By volume, as of its index: the ids of the nodes that have a claim.
    claims: HashMap<String, (u64, Vec<String>)>,
    /// Allocations that the log has named.
    told: HashSet<String>,
}

impl Watcher {
    pub fn new(cluster: Cluster, purges_disconnected: bool) -> Self {
        Self { cluster, purges_disconnected, claims: HashMap::new(), told: HashSet::new() }
    }

    pub async fn run(mut self) -> Infallible {
        let (nomad, event) = (self.cluster.nomad.clone(), Notify::new());
        let follow = async {
            loop {
                let error = nomad.follow_events(|| event.notify_one()).await;
                tracing::warn!(%error, "nodes are only polled for now");
                sleep(POLL_EVERY).await;
            }
        };
        let attend = async {
            let mut pause = SHORTEST_PAUSE;
            loop {
                let is_reconciled = self
                    .look()
                    .await
                    .inspect_err(|error| tracing::warn!(%error, "cannot look at the nodes"));
                pause = if is_reconciled.unwrap_or(false) {
                    POLL_EVERY
                } else {
                    pause.mul_f32(1.5).min(POLL_EVERY)
                };
                sleep(SHORTEST_PAUSE).await;
                if timeout(pause, event.notified()).await.is_ok() {
                    pause = SHORTEST_PAUSE;
                }
            }
        };
        tokio::select! {
            never = follow => never,
            never = attend => never,
        }
    }

    /// Tells whether every claim is on a node that is ready.
    async fn look(&mut self) -> Result<bool> {
        let nodes = self.cluster.discover().await?;
        let is_ready = |id: &String| nodes.get(id).is_some_and(Node::is_ready);
        let mut volumes = self.cluster.nomad.volumes().await?;
        volumes.retain(Volume::is_claimed);
        let (mut claims, mut stuck) = (HashMap::new(), Vec::new());
        for volume in &volumes {
            let known = self.claims.remove(&volume.key());
            let holders = match known.filter(|(index, holders)| {
                *index == volume.modify_index && holders.iter().all(is_ready)
            }) {
                Some((_, holders)) => holders,
                None => {
                    let claimants = self.cluster.nomad.claimants(volume).await?;
                    let holders = claimants.iter().map(|one| one.node_id.clone()).collect();
                    stuck.extend(
                        claimants
                            .into_iter()
                            .filter(|one| !is_ready(&one.node_id))
                            .map(|one| (volume, one)),
                    );
                    holders
                }
            };
            claims.insert(volume.key(), (volume.modify_index, holders));
        }
        self.claims = claims;
        self.told.retain(|id| stuck.iter().any(|(_, allocation)| allocation.id == *id));
        let mut plugin = None;
        for (volume, allocation) in &stuck {
            if nodes.get(&allocation.node_id).is_some_and(|node| node.status == "disconnected") {
                if let Err(error) = self.give_up_if_overdue(volume, allocation).await {
                    tracing::warn!(volume = volume.key(), %error, "cannot give up on a disconnected client");
                }
            } else if allocation.has_ended() {
                tracing::warn!(
                    volume = volume.key(),
                    node = allocation.node_name,
                    "the node is lost, so its unpublish is skipped and its claim released"
                );
                plugin = Some(&volume.plugin);
            }
        }
        if let Some(plugin) = plugin {
            self.cluster.nomad.register_and_deregister(plugin, PROMPT).await?;
        }
        Ok(stuck.is_empty())
    }

    /// Nomad insists on calling a client that is only disconnected, for as long as it knows it.
    async fn give_up_if_overdue(&mut self, volume: &Volume, allocation: &Allocation) -> Result<()> {
        let Some(id) = VolumeId::parse(&volume.handle) else { return Ok(()) };
        let Some(entry) = self.cluster.entry(id).await? else { return Ok(()) };
        let node = self.cluster.nomad.node(&allocation.node_id).await?;
        // It need not be the owner.
        let is_overdue = |node: Node| {
            node.status == "disconnected"
                && now().saturating_sub(node.status_updated_at)
                    > entry.parameters.lost_after().as_secs()
        };
        if entry.liveness().await? != Liveness::Lost || !node.is_some_and(is_overdue) {
            return Ok(());
        }
        let (volume, node) = (volume.key(), &allocation.node_name);
        if self.purges_disconnected {
            tracing::warn!(
                volume,
                node,
                "purging a client that has been disconnected for lostAfter"
            );
            return self.cluster.nomad.purge_node(&allocation.node_id).await;
        }
        if self.told.insert(allocation.id.clone()) {
            tracing::warn!(
                volume,
                node,
                "the client has been disconnected for lostAfter, but Nomad keeps its claim; purge it, or see --purge-disconnected"
            );
        }
        Ok(())
    }
}
