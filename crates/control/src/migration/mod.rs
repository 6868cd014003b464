//! This module migrates an availability volume to the node that wants to mount it.
//!
//! [`step`] keeps nothing between calls. It reads the current state and takes the next step, so any
//! replica can continue after any crash, and any number of them may race.
//!
//! With a live owner, the steps are to reserve space, seal the source, copy, swap the epoch and
//! quarantine the source. With a lost owner, the epoch is swapped to a standby, or else to an empty
//! volume. A move is also aborted by a swap. A [`PlannedMove`] takes the same steps for a volume of
//! either mode, after most of its data has been copied ahead. A move to the volume's standby copies
//! nothing itself, and waits for a commit of the sealed source.

mod cluster;
mod copies;
mod planned;
mod promotion;
mod service;
#[cfg(test)]
mod simulation;

use std::time::{Duration, SystemTime};

use holdfast_model::text::{duration, size};
use holdfast_model::{IncomingReplica, Ownership, ReplicaStatus};
use holdfast_peer::proto::Lag;
use holdfast_peer::{CallError, CallResult, Cause};
use uuid::Uuid;

pub use self::copies::{is_reconciled, out_of_date, reconcile_copy, refuse_if_out_of_date};
pub use self::planned::{Handover, PlannedMove};
pub use self::promotion::{Promotion, promote};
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
    /// The volume restarts from its standby, which shows this instant. The event is emitted
    /// beforehand too.
    Promoted(SystemTime),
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
    /// Stops the commits to the standby in this pool, and returns its node and its status.
    async fn hold(&self, pool: Uuid) -> CallResult<(String, ReplicaStatus<Self::Description>)>;
    /// Returns whether the node of a standby that cannot be reached is lost too.
    async fn is_lost(&self, pool: Uuid) -> CallResult<bool>;
    /// Returns whether a move to this node may end in this pool.
    fn is_target(&self, node: &str, pool: Uuid) -> bool;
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
        ReplicaStatus::Nothing | ReplicaStatus::Standby(..) => None,
    };
    cluster.authorize(node).await?;
    if let Some((pool, _)) = complete.filter(|(_, incoming)| !incoming.is_empty()) {
        return finish_move(cluster, node, pool).await;
    }
    match cluster.liveness().await? {
        Liveness::Silent(left) => Ok(Outcome::Waiting(format!(
            "the node that has the volume is silent; unless it returns within {}, the volume restarts {}",
            duration::exact(Duration::from_secs(left.as_secs().saturating_add(1))),
            if ownership.standbys().next().is_some() { "from its standby" } else { "empty here" }
        ))),
        Liveness::Undecided => Ok(Outcome::Waiting(
            "the node that has the volume is silent, but so are or were most nodes, so it is not given up on yet".to_owned(),
        )),
        Liveness::Lost => match promotion::promote_standby(cluster).await? {
            Promotion::Done => Ok(Outcome::Changed),
            Promotion::Waiting(why) => Ok(Outcome::Waiting(why)),
            Promotion::NoStandby => restart_empty(cluster, node).await,
        },
        // The owner is back. Only a new epoch can discard the empty volume that was to replace it.
        Liveness::Live if complete.is_some() => abort_move().await,
        Liveness::Live => copy(cluster, node).await,
    }
}

async fn restart_empty(cluster: &impl Cluster, node: &str) -> CallResult<Outcome> {
    match cluster.prepare(node, Origin::Nothing).await? {
        (pool, incoming) if incoming.is_empty() => {
            cluster.emit(node, MigrationEvent::Emptied).await?;
            cluster.swap(cluster.ownership().replaced_by(pool)).await.map(|()| Outcome::Changed)
        }
        (pool, _) => finish_move(cluster, node, pool).await,
    }
}

/// Returns the pool of the node's standby and how far behind that is, if the move can end there.
/// A standby in another pool of the node is in the way, and is given up.
async fn standby_on(
    cluster: &impl Cluster,
    node: &str,
    owner: &str,
) -> CallResult<Option<(Uuid, Lag)>> {
    let ownership = cluster.ownership();
    if ownership.standbys().next().is_none() {
        return Ok(None);
    }
    // The offer also keeps the volume from getting another standby during the move.
    let lag = cluster.offer(owner, node).await;
    let pool = match cluster.reconcile(node, ownership).await? {
        ReplicaStatus::Standby(pool, _) => pool,
        ReplicaStatus::Incoming(pool, incoming)
            if ownership.standby == Some(pool) && incoming.is_complete() =>
        {
            return Ok(Some((pool, Lag { has_caught_up: true, ..Lag::default() })));
        }
        _ => return Ok(None),
    };
    if !cluster.is_target(node, pool) {
        cluster.swap(ownership.without_standby_in(pool)).await?;
        return Err(Cause::TryAgain.error(format!("the standby on {node} makes way for the move")));
    }
    // A standby that is being replaced may be the only one that has a commit.
    if ownership.standby != Some(pool) {
        cluster.swap(ownership.with_standbys(Some(pool), ownership.standby)).await?;
        return Err(Cause::TryAgain.error(format!("the standby on {node} is taken into use again")));
    }
    match lag? {
        lag if lag.is_followed => Ok(Some((pool, lag))),
        _ => Err(Cause::TryAgain
            .error(format!("the commits to the standby on {node} have yet to begin"))),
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
    let (volume, _) = describe(cluster, owner).await?;
    if let Some((pool, _)) = standby_on(cluster, node, owner).await? {
        cluster.seal(owner, node).await?;
        let total_bytes = IncomingReplica::OPEN_ENDED;
        return Ok((pool, IncomingReplica { attempt: 0, copied_bytes: 0, total_bytes }));
    }
    cluster.prepare(node, Origin::Reserve(volume)).await?;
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
