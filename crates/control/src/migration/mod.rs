//! Handing an availability volume to the node that wants to mount it.
//!
//! [`step`] keeps nothing between calls. It reads where things stand and takes the next step, so
//! any replica can go on after any crash, and any number may race.
//!
//! From a live owner: reserve space, seal the source, copy, swap the epoch, quarantine the source.
//! From a lost one: reserve space, swap the epoch. A move is called off by a swap too.

mod copies;
mod service;
#[cfg(test)]
mod simulation;

use std::time::Duration;

use holdfast_model::text::{duration, size};
use holdfast_model::{IncomingReplica, Ownership, ReplicaStatus};
use holdfast_peer::{CallError, CallResult, Cause};
use uuid::Uuid;

pub use self::copies::{is_reconciled, out_of_date, reconcile_copy, refuse_if_out_of_date};
pub use self::service::{Lookup, OwnerEntry, OwnerStore, serve_agents};
use crate::liveness::Liveness;

/// What a volume's user is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MigrationEvent {
    Copying {
        from: String,
        incoming: IncomingReplica,
    },
    Moved,
    /// It is told before it happens, so that no crash can leave it untold.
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
    /// An empty volume, in place of the lost one.
    Nothing,
    /// Only the space.
    Reserve(D),
    /// The bytes too, from this node.
    Copy(D, String),
}

/// The cluster, for one volume and one reading of its ownership.
pub(crate) trait Cluster {
    type Description;

    fn ownership(&self) -> Ownership;
    /// Fails unless the ownership is still as it was read.
    async fn swap(&self, next: Ownership) -> CallResult<()>;
    /// Fails unless a workload on this node uses the volume.
    async fn authorize(&self, node: &str) -> CallResult<()>;
    async fn liveness(&self) -> CallResult<Liveness>;
    async fn emit(&self, node: &str, event: MigrationEvent) -> CallResult<()>;

    /// The node that has the owner's pool.
    fn owner(&self) -> CallResult<String>;
    async fn reconcile(
        &self,
        node: &str,
        ownership: Ownership,
    ) -> CallResult<ReplicaStatus<Self::Description>>;
    async fn seal(&self, node: &str, reader: &str) -> CallResult<Self::Description>;
    async fn prepare(
        &self,
        node: &str,
        origin: Origin<Self::Description>,
    ) -> CallResult<(Uuid, IncomingReplica)>;
}

pub(crate) async fn step(cluster: &impl Cluster, node: &str) -> CallResult<Outcome> {
    let outcome = try_step(cluster, node).await;
    if let Some(refusal) =
        outcome.as_ref().err().filter(|status| status.cause == Cause::NodeUnsuitable)
    {
        cluster.emit(node, MigrationEvent::Refused(refusal.to_string())).await?;
    }
    outcome
}

async fn try_step(cluster: &impl Cluster, node: &str) -> CallResult<Outcome> {
    let ownership = cluster.ownership();
    let call_off = async || cluster.swap(ownership.renewed()).await.map(|()| Outcome::Changed);
    let arrived = match cluster.reconcile(node, ownership).await? {
        ReplicaStatus::Current(_) => return Ok(Outcome::Granted(ownership.epoch)),
        ReplicaStatus::Sealed(_) => return call_off().await,
        ReplicaStatus::Incoming(pool, incoming) => {
            incoming.is_complete().then_some((pool, incoming))
        }
        ReplicaStatus::Nothing => None,
    };
    cluster.authorize(node).await?;
    if let Some((pool, _)) = arrived.filter(|(_, incoming)| !incoming.is_empty()) {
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
        // The owner is back. Only a new epoch can be rid of the empty volume that was to replace it.
        Liveness::Live if arrived.is_some() => call_off().await,
        Liveness::Live => copy(cluster, node).await,
    }
}

async fn copy(cluster: &impl Cluster, node: &str) -> CallResult<Outcome> {
    let owner = cluster.owner()?;
    let at_the_owner =
        |status: CallError| Cause::TryAgain.error(format!("on {owner}: {}", status.message));
    match cluster.reconcile(&owner, cluster.ownership()).await.map_err(at_the_owner)? {
        ReplicaStatus::Current(description) | ReplicaStatus::Sealed(description) => {
            cluster.prepare(node, Origin::Reserve(description)).await?;
        }
        _ => {
            return Err(Cause::NotFound.error(format!(
                "{owner} has the volume's pool, but not the volume; restore it, or delete the claim"
            )));
        }
    }
    let sealed = cluster.seal(&owner, node).await?;
    let (_, incoming) = cluster.prepare(node, Origin::Copy(sealed, owner.clone())).await?;
    if incoming.is_complete() {
        return Ok(Outcome::Changed);
    }
    let (copied, total) = (size::rough(incoming.copied_bytes), size::rough(incoming.total_bytes));
    cluster.emit(node, MigrationEvent::Copying { from: owner.clone(), incoming }).await?;
    Ok(Outcome::Waiting(format!("the volume is being copied from {owner}: {copied} of {total}")))
}

async fn finish_move(cluster: &impl Cluster, node: &str, pool: Uuid) -> CallResult<Outcome> {
    let moved = cluster.ownership().moved_to(pool);
    cluster.swap(moved).await?;
    cluster.emit(node, MigrationEvent::Moved).await?;
    // A source that is not told now is told by the next sweep, and is sealed until then.
    if let (Ok(Liveness::Live), Ok(source)) = (cluster.liveness().await, cluster.owner())
        && let Err(status) = cluster.reconcile(&source, moved).await
    {
        tracing::warn!(
            node = source,
            error = &status.message,
            "the source of a move is not yet in quarantine"
        );
    }
    Ok(Outcome::Changed)
}
