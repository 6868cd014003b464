//! This module migrates an availability volume to the node that wants to mount it.
//!
//! [`step`] keeps nothing between calls. It reads the current state and takes the next step, so any
//! replica can continue after any crash, and any number of them may race.
//!
//! With a live owner, the steps are to reserve space, seal the source, copy, swap the epoch and
//! quarantine the source. With a lost owner, they are to reserve space and swap the epoch. A move
//! is also aborted by a swap. A [`PlannedMove`] takes the same steps for a volume of either mode,
//! after most of its data has been copied ahead.

mod cluster;
mod copies;
mod planned;
mod service;
#[cfg(test)]
mod simulation;

use std::time::Duration;

use holdfast_model::text::{duration, size};
use holdfast_model::{IncomingReplica, Ownership, ReplicaStatus};
use holdfast_peer::proto::Lag;
use holdfast_peer::{CallError, CallResult, Cause};
use uuid::Uuid;

pub use self::copies::{is_reconciled, out_of_date, reconcile_copy, refuse_if_out_of_date};
pub use self::planned::{Handover, PlannedMove};
pub use self::service::{Lookup, OwnerEntry, OwnerStore, serve_agents};
use crate::liveness::Liveness;

/// These events are reported to the volume's user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MigrationEvent {
    Copying {
        from: String,
        incoming: IncomingReplica,
    },
    Moved,
    /// The volume restarts empty. The event is emitted beforehand, so that no crash can lose it.
    Emptied,
    /// The node cannot take the volume, for this reason.
    Refused(String),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The node is the owner at this epoch.
    Granted(u64),
    /// The ownership has changed; read it, and step again.
    Changed,
    Waiting(String),
}

pub(crate) enum Origin<D> {
    /// The node creates an empty volume in place of the lost one.
    Nothing,
    /// The node only reserves the space.
    Reserve(D),
    /// The node also copies the data from the named node.
    Copy(D, String),
}

/// This is the view of the cluster for one volume and one read of its ownership.
pub(crate) trait Cluster {
    type Description;

    fn ownership(&self) -> Ownership;
    /// Fails unless the ownership is still as it was read.
    async fn swap(&self, next: Ownership) -> CallResult<()>;
    /// Fails unless a workload on this node uses the volume.
    async fn authorize(&self, node: &str) -> CallResult<()>;
    async fn liveness(&self) -> CallResult<Liveness>;
    async fn emit(&self, node: &str, event: MigrationEvent) -> CallResult<()>;

    /// Returns the node that has the owner's pool.
    fn owner(&self) -> CallResult<String>;
    async fn reconcile(
        &self,
        node: &str,
        ownership: Ownership,
    ) -> CallResult<ReplicaStatus<Self::Description>>;
    /// Reconciles the source of the move that has just made this ownership.
    async fn retire(&self, node: &str, moved: Ownership) -> CallResult<()>;
    async fn offer(&self, node: &str, reader: &str) -> CallResult<Lag>;
    /// Makes the node follow the owner's copy. Returns `false` if that has nothing to copy yet.
    async fn follow(&self, node: &str, volume: Self::Description, owner: &str) -> CallResult<bool>;
    async fn seal(&self, node: &str, reader: &str) -> CallResult<Self::Description>;
    async fn prepare(
        &self,
        node: &str,
        origin: Origin<Self::Description>,
    ) -> CallResult<(Uuid, IncomingReplica)>;
}

pub(crate) async fn step(cluster: &impl Cluster, node: &str) -> CallResult<Outcome> {
    let outcome = try_step(cluster, node).await;
    if let Err(error) = &outcome
        && error.cause == Cause::NodeUnsuitable
    {
        cluster.emit(node, MigrationEvent::Refused(error.to_string())).await?;
    }
    outcome
}

async fn try_step(cluster: &impl Cluster, node: &str) -> CallResult<Outcome> {
    let ownership = cluster.ownership();
    let abort_move = async || cluster.swap(ownership.renewed()).await.map(|()| Outcome::Changed);
    let complete = match cluster.reconcile(node, ownership).await? {
        ReplicaStatus::Current(_) => return Ok(Outcome::Granted(ownership.epoch)),
        ReplicaStatus::Sealed(_) => return abort_move().await,
        ReplicaStatus::Incoming(pool, incoming) => {
            incoming.is_complete().then_some((pool, incoming))
        }
        ReplicaStatus::Nothing => None,
    };
    cluster.authorize(node).await?;
    if let Some((pool, _)) = complete.filter(|(_, incoming)| !incoming.is_empty()) {
        return finish_move(cluster, node, pool).await;
    }
    match cluster.liveness().await? {
        Liveness::Silent(left) => Ok(Outcome::Waiting(format!(
            "the node that has the volume is silent; unless it returns within {}, the volume restarts empty here",
            duration::exact(Duration::from_secs(left.as_secs().saturating_add(1)))
        ))),
        Liveness::Undecided => Ok(Outcome::Waiting(
            "the node that has the volume is silent, but so are or were most nodes, so it is not given up on yet".to_owned(),
        )),
        Liveness::Lost => match cluster.prepare(node, Origin::Nothing).await? {
            (pool, incoming) if incoming.is_empty() => {
                cluster.emit(node, MigrationEvent::Emptied).await?;
                cluster.swap(ownership.moved_to(pool)).await.map(|()| Outcome::Changed)
            }
            (pool, _) => finish_move(cluster, node, pool).await,
        },
        // The owner is back. Only a new epoch can discard the empty volume that was to replace it.
        Liveness::Live if complete.is_some() => abort_move().await,
        Liveness::Live => copy(cluster, node).await,
    }
}

/// Returns the description of the owner's copy, and whether that is sealed.
async fn describe<C: Cluster>(cluster: &C, owner: &str) -> CallResult<(C::Description, bool)> {
    let owner_error = |error: CallError| Cause::TryAgain.error(format!("on {owner}: {error}"));
    match cluster.reconcile(owner, cluster.ownership()).await.map_err(owner_error)? {
        ReplicaStatus::Current(description) => Ok((description, false)),
        ReplicaStatus::Sealed(description) => Ok((description, true)),
        _ => Err(Cause::NotFound.error(format!(
            "{owner} has the volume's pool, but not the volume; restore it, or delete the claim"
        ))),
    }
}

/// Reserves the space, seals the source, and starts or continues the copy.
async fn seal_and_copy(
    cluster: &impl Cluster,
    node: &str,
    owner: &str,
) -> CallResult<(Uuid, IncomingReplica)> {
    cluster.prepare(node, Origin::Reserve(describe(cluster, owner).await?.0)).await?;
    let sealed = cluster.seal(owner, node).await?;
    cluster.prepare(node, Origin::Copy(sealed, owner.to_owned())).await
}

async fn copy(cluster: &impl Cluster, node: &str) -> CallResult<Outcome> {
    let owner = cluster.owner()?;
    let (_, incoming) = seal_and_copy(cluster, node, &owner).await?;
    if incoming.is_complete() {
        return Ok(Outcome::Changed);
    }
    if incoming.is_open_ended() {
        return Ok(Outcome::Waiting(format!("the last changes are being copied from {owner}")));
    }
    let (copied, total) = (size::rough(incoming.copied_bytes), size::rough(incoming.total_bytes));
    cluster.emit(node, MigrationEvent::Copying { from: owner.clone(), incoming }).await?;
    Ok(Outcome::Waiting(format!("the volume is being copied from {owner}: {copied} of {total}")))
}

async fn finish_move(cluster: &impl Cluster, node: &str, pool: Uuid) -> CallResult<Outcome> {
    let moved = cluster.ownership().moved_to(pool);
    cluster.swap(moved).await?;
    cluster.emit(node, MigrationEvent::Moved).await?;
    // If this fails, the source stays sealed until the next sweep reconciles it.
    if let (Ok(Liveness::Live), Ok(source)) = (cluster.liveness().await, cluster.owner())
        && let Err(error) = cluster.retire(&source, moved).await
    {
        tracing::warn!(
            node = source,
            error = &error.message,
            "the source of a move is not yet in quarantine"
        );
    }
    Ok(Outcome::Changed)
}
