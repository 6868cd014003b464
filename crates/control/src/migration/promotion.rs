//! This module makes a standby the owner of a volume whose node is lost.

use holdfast_model::{ReplicaStatus, VolumeId};
use holdfast_peer::CallResult;

use super::cluster::LiveCluster;
use super::{Cluster, MigrationEvent, OwnerEntry, finish_move};
use crate::AgentRegistry;

#[derive(Debug, PartialEq, Eq)]
pub enum Promotion {
    /// The ownership has been swapped. The new owner becomes current when it is next reconciled.
    Done,
    /// The standby cannot be reached, and its node is not lost.
    Waiting(String),
    /// No standby has had a commit, or its node is lost too.
    NoStandby,
}

/// Promotes the volume's standby. The caller has decided that the owner is to be given up.
pub async fn promote(
    registry: &AgentRegistry,
    id: VolumeId,
    entry: impl OwnerEntry,
) -> CallResult<Promotion> {
    promote_standby(&LiveCluster { id, entry, registry, pool_name: None }).await
}

pub(super) async fn promote_standby(cluster: &impl Cluster) -> CallResult<Promotion> {
    let (ownership, mut newest) = (cluster.ownership(), None);
    for pool in ownership.standbys() {
        match cluster.hold(pool).await {
            // The owner was sealed for a move, so nothing is lost.
            Ok((node, ReplicaStatus::Incoming(pool, incoming)))
                if incoming.is_complete() && !incoming.is_empty() =>
            {
                return finish_move(cluster, &node, pool).await.map(|_| Promotion::Done);
            }
            Ok((node, ReplicaStatus::Standby(pool, Some(instant)))) => {
                newest = newest.max(Some((instant, pool, node)));
            }
            Err(error) if newest.is_none() && !cluster.is_lost(pool).await? => {
                return Ok(Promotion::Waiting(format!(
                    "the volume waits for its standby: {error}"
                )));
            }
            Ok(_) | Err(_) => {}
        }
    }
    let Some((instant, pool, node)) = newest else { return Ok(Promotion::NoStandby) };
    cluster.emit(&node, MigrationEvent::Promoted(instant)).await?;
    cluster.swap(ownership.replaced_by(pool)).await.map(|()| Promotion::Done)
}
