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
use holdfast_model::{Arrival, Holding, Ownership};
use holdfast_peer::{CallError, CallResult, Cause};
use uuid::Uuid;

pub use self::copies::{is_settled, out_of_date, refuse_if_out_of_date, settle_copy};
pub use self::service::{Entry, Ledger, Lookup, serve_agents};
use crate::liveness::Liveness;

/// What a volume's user is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum News {
    Copying {
        from: String,
        arrival: Arrival,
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
pub(crate) trait World {
    type Description;

    fn ownership(&self) -> Ownership;
    /// Fails unless the ownership is still as it was read.
    async fn swap(&self, next: Ownership) -> CallResult<()>;
    /// Fails unless a workload on this node uses the volume.
    async fn authorize(&self, node: &str) -> CallResult<()>;
    async fn liveness(&self) -> CallResult<Liveness>;
    async fn tell(&self, node: &str, news: News) -> CallResult<()>;

    /// The node that has the owner's pool.
    fn owner(&self) -> CallResult<String>;
    async fn settle(
        &self,
        node: &str,
        ownership: Ownership,
    ) -> CallResult<Holding<Self::Description>>;
    async fn seal(&self, node: &str, reader: &str) -> CallResult<Self::Description>;
    async fn prepare(
        &self,
        node: &str,
        origin: Origin<Self::Description>,
    ) -> CallResult<(Uuid, Arrival)>;
}

pub(crate) async fn step(world: &impl World, node: &str) -> CallResult<Outcome> {
    let outcome = try_step(world, node).await;
    if let Some(refusal) =
        outcome.as_ref().err().filter(|status| status.cause == Cause::NodeUnsuitable)
    {
        world.tell(node, News::Refused(refusal.to_string())).await?;
    }
    outcome
}

async fn try_step(world: &impl World, node: &str) -> CallResult<Outcome> {
    let ownership = world.ownership();
    let call_off = async || world.swap(ownership.renewed()).await.map(|()| Outcome::Changed);
    let arrived = match world.settle(node, ownership).await? {
        Holding::Current(_) => return Ok(Outcome::Granted(ownership.epoch)),
        Holding::Sealed(_) => return call_off().await,
        Holding::Incoming(pool, arrival) => arrival.is_complete().then_some((pool, arrival)),
        Holding::Nothing => None,
    };
    world.authorize(node).await?;
    if let Some((pool, _)) = arrived.filter(|(_, arrival)| !arrival.is_empty()) {
        return finish_move(world, node, pool).await;
    }
    match world.liveness().await? {
        Liveness::Silent(left) => Ok(Outcome::Waiting(format!(
            "the node that has the volume is silent; unless it returns within {}, the volume restarts empty here",
            duration::exact(Duration::from_secs(left.as_secs().saturating_add(1)))
        ))),
        Liveness::Undecided => Ok(Outcome::Waiting(
            "the node that has the volume is silent, but so are or were most nodes, so it is not given up on yet".to_owned(),
        )),
        Liveness::Lost => match world.prepare(node, Origin::Nothing).await? {
            (pool, arrival) if arrival.is_empty() => {
                world.tell(node, News::Emptied).await?;
                world.swap(ownership.moved_to(pool)).await.map(|()| Outcome::Changed)
            }
            (pool, _) => finish_move(world, node, pool).await,
        },
        // The owner is back. Only a new epoch can be rid of the empty volume that was to replace it.
        Liveness::Live if arrived.is_some() => call_off().await,
        Liveness::Live => copy(world, node).await,
    }
}

async fn copy(world: &impl World, node: &str) -> CallResult<Outcome> {
    let owner = world.owner()?;
    let at_the_owner =
        |status: CallError| Cause::TryAgain.error(format!("on {owner}: {}", status.message));
    match world.settle(&owner, world.ownership()).await.map_err(at_the_owner)? {
        Holding::Current(description) | Holding::Sealed(description) => {
            world.prepare(node, Origin::Reserve(description)).await?;
        }
        _ => {
            return Err(Cause::NotFound.error(format!(
                "{owner} has the volume's pool, but not the volume; restore it, or delete the claim"
            )));
        }
    }
    let sealed = world.seal(&owner, node).await?;
    let (_, arrival) = world.prepare(node, Origin::Copy(sealed, owner.clone())).await?;
    if arrival.is_complete() {
        return Ok(Outcome::Changed);
    }
    let (copied, total) = (size::rough(arrival.copied_bytes), size::rough(arrival.total_bytes));
    world.tell(node, News::Copying { from: owner.clone(), arrival }).await?;
    Ok(Outcome::Waiting(format!("the volume is being copied from {owner}: {copied} of {total}")))
}

async fn finish_move(world: &impl World, node: &str, pool: Uuid) -> CallResult<Outcome> {
    let moved = world.ownership().moved_to(pool);
    world.swap(moved).await?;
    world.tell(node, News::Moved).await?;
    // A source that is not told now is told by the next sweep, and is sealed until then.
    if let (Ok(Liveness::Live), Ok(source)) = (world.liveness().await, world.owner())
        && let Err(status) = world.settle(&source, moved).await
    {
        tracing::warn!(
            node = source,
            error = &status.message,
            "the source of a move is not yet in quarantine"
        );
    }
    Ok(Outcome::Changed)
}
