//! These are the steps of a move that an operator has asked for. The caller repeats `copy_ahead`
//! until the copy has caught up, stops the workload, repeats `hand_over` until the copy is complete,
//! and ends with `swap` or `call_off`. Like [`step`](super::step), they keep nothing between calls.

use holdfast_model::{ReplicaStatus, VolumeId};
use holdfast_peer::proto::Lag;
use holdfast_peer::{CallResult, Cause};
use uuid::Uuid;

use super::cluster::LiveCluster;
use super::{Cluster, OwnerEntry, describe, finish_move, seal_and_copy, standby_on};
use crate::AgentRegistry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    /// The source is sealed. What is left is not known if most of it was copied ahead.
    Copying { left_bytes: Option<u64> },
    /// This pool has all of the sealed source.
    Complete(Uuid),
}

/// A volume that is not in use is not copied ahead, since the copy of a sealed one can resume.
pub(super) async fn copy_ahead(
    cluster: &impl Cluster,
    node: &str,
    is_in_use: bool,
) -> CallResult<Lag> {
    let owner = cluster.owner()?;
    if let (volume, false) = describe(cluster, &owner).await? {
        if let Some((_, lag)) = standby_on(cluster, node, &owner).await? {
            return Ok(lag);
        }
        let lag = cluster.offer(&owner, node).await?;
        if (is_in_use || lag.is_followed) && cluster.follow(node, volume, &owner).await? {
            return Ok(lag);
        }
    }
    Ok(Lag { has_caught_up: true, ..Lag::default() })
}

pub(super) async fn hand_over(cluster: &impl Cluster, node: &str) -> CallResult<Handover> {
    // A complete replica needs nothing more of its source.
    let (pool, incoming) = match cluster.reconcile(node, cluster.ownership()).await? {
        ReplicaStatus::Incoming(pool, incoming) if incoming.is_complete() => (pool, incoming),
        _ => seal_and_copy(cluster, node, &cluster.owner()?).await?,
    };
    if incoming.is_empty() {
        return Err(Cause::TryAgain.error(format!("{node} has begun to replace the volume")));
    }
    let left_bytes = incoming.total_bytes.saturating_sub(incoming.copied_bytes);
    Ok(match left_bytes {
        0 => Handover::Complete(pool),
        _ => Handover::Copying { left_bytes: (!incoming.is_open_ended()).then_some(left_bytes) },
    })
}

pub(super) async fn call_off(cluster: &impl Cluster, node: &str) -> CallResult<()> {
    let renewed = cluster.ownership().renewed();
    cluster.swap(renewed).await?;
    for node in cluster.owner().iter().map(String::as_str).chain([node]) {
        if let Err(error) = cluster.reconcile(node, renewed).await {
            tracing::info!(node, error = error.message, "a copy is left to the next sweep");
        }
    }
    Ok(())
}

/// This is one volume's move to a pool of a node, for one read of its owner record.
pub struct PlannedMove<'a, E> {
    cluster: LiveCluster<'a, E>,
    node: &'a str,
}

impl<'a, E: OwnerEntry> PlannedMove<'a, E> {
    pub fn new(
        registry: &'a AgentRegistry,
        (id, entry): (VolumeId, E),
        (node, pool_name): (&'a str, &'a str),
    ) -> Self {
        Self { cluster: LiveCluster { id, entry, registry, pool_name: Some(pool_name) }, node }
    }

    pub async fn copy_ahead(&self, is_in_use: bool) -> CallResult<Lag> {
        copy_ahead(&self.cluster, self.node, is_in_use).await
    }

    /// Seals the source, and copies the rest. It fails while the volume is in use.
    pub async fn hand_over(&self) -> CallResult<Handover> {
        hand_over(&self.cluster, self.node).await
    }

    /// Makes the pool that [`Self::hand_over`] has returned the owner, unless the owner record has
    /// changed since it was read.
    pub async fn swap(&self, pool: Uuid) -> CallResult<()> {
        finish_move(&self.cluster, self.node, pool).await.map(drop)
    }

    /// Ends the seal, and discards the replica.
    pub async fn call_off(&self) -> CallResult<()> {
        call_off(&self.cluster, self.node).await
    }
}
