//! This module makes Nomad release the volume claims of nodes that are down or gone, without
//! calling those nodes.
//!
//! Nomad skips the unpublish on such a node, but only checks claims when some volume is written.
//! Holdfast therefore registers and deregisters a volume of its own, which needs no right to change
//! a user's.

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

/// This is the id of the volume that triggers Nomad's check. It has no storage.
pub const TRIGGER_VOLUME_ID: &str = "holdfast-release-claims";
/// Polling is needed because Nomad emits no event when a node is purged or garbage-collected.
const POLL_INTERVAL: Duration = Duration::from_secs(10);
const MIN_PAUSE: Duration = Duration::from_millis(500);

pub struct Watcher {
    pub cluster: Cluster,
    pub purges_disconnected: bool,
    /// This maps each volume to its modify index, and the ids of the nodes that had a claim at that
    /// index.
    claims: HashMap<String, (u64, Vec<String>)>,
    /// These allocations have already been logged as overdue.
    logged: HashSet<String>,
}

impl Watcher {
    pub fn new(cluster: Cluster, purges_disconnected: bool) -> Self {
        Self { cluster, purges_disconnected, claims: HashMap::new(), logged: HashSet::new() }
    }

    pub async fn run(mut self) -> Infallible {
        let (nomad, event) = (self.cluster.nomad.clone(), Notify::new());
        let follow = async {
            loop {
                let error = nomad.follow_events(|| event.notify_one()).await;
                tracing::warn!(%error, "nodes are only polled for now");
                sleep(POLL_INTERVAL).await;
            }
        };
        let poll = async {
            let mut pause = MIN_PAUSE;
            loop {
                pause = pause.mul_f32(1.5).min(POLL_INTERVAL);
                match self.release_stuck_claims().await {
                    Ok(true) => pause = POLL_INTERVAL,
                    Ok(false) => {}
                    Err(error) => tracing::warn!(%error, "cannot look at the nodes"),
                }
                sleep(MIN_PAUSE).await;
                if timeout(pause, event.notified()).await.is_ok() {
                    pause = MIN_PAUSE;
                }
            }
        };
        tokio::select! {
            never = follow => never,
            never = poll => never,
        }
    }

    /// Acts on the claims of nodes that are not ready, and returns whether there were none.
    async fn release_stuck_claims(&mut self) -> Result<bool> {
        let nodes = self.cluster.discover().await?;
        let is_ready = |id: &String| nodes.get(id).is_some_and(Node::is_ready);
        let mut volumes = self.cluster.nomad.volumes().await?;
        volumes.retain(Volume::is_claimed);
        let (mut claims, mut stuck) = (HashMap::new(), Vec::new());
        for volume in &volumes {
            if let Some((index, holders)) = self.claims.remove(&volume.key())
                && index == volume.modify_index
                && holders.iter().all(is_ready)
            {
                claims.insert(volume.key(), (index, holders));
                continue;
            }
            let mut claimants = self.cluster.nomad.claimants(volume).await?;
            let holders = claimants.iter().map(|one| one.node_id.clone()).collect();
            claims.insert(volume.key(), (volume.modify_index, holders));
            claimants.retain(|one| !is_ready(&one.node_id));
            stuck.extend(claimants.into_iter().map(|one| (volume, one)));
        }
        self.claims = claims;
        self.logged.retain(|id| stuck.iter().any(|(_, allocation)| allocation.id == *id));
        let mut plugin = None;
        for (volume, allocation) in &stuck {
            if nodes.get(&allocation.node_id).is_some_and(|node| node.status == "disconnected") {
                if let Err(error) = self.purge_if_overdue(volume, allocation).await {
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
            self.cluster.nomad.register_and_deregister(plugin, TRIGGER_VOLUME_ID).await?;
        }
        Ok(stuck.is_empty())
    }

    /// Nomad keeps calling a client that is only disconnected, so its claim stays until the client
    /// is purged.
    async fn purge_if_overdue(&mut self, volume: &Volume, allocation: &Allocation) -> Result<()> {
        let Some(id) = VolumeId::parse(&volume.handle) else { return Ok(()) };
        let entry =
            self.cluster.entry(id).await?.filter(|entry| entry.parameters.is_availability());
        let Some(entry) = entry else { return Ok(()) };
        let node = self.cluster.nomad.node(&allocation.node_id).await?;
        // The client need not be the volume's owner, so its own silence is checked too.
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
        if self.logged.insert(allocation.id.clone()) {
            tracing::warn!(
                volume,
                node,
                "the client has been disconnected for lostAfter, but Nomad keeps its claim; purge it, or see --purge-disconnected"
            );
        }
        Ok(())
    }
}
