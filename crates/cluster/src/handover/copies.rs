//! The copies of availability volumes on a node: settling those that are behind, and calling off
//! moves that nobody wants any more.

use std::time::Duration;

use holdfast_engine::parameters::Parameters;
use holdfast_engine::state_name::{INCOMING, READY, SEALED};
use holdfast_engine::{Holding, Ownership, VolumeId};
use tonic::Status;

use crate::Member;
use crate::peer::VolumeReport;

/// A stage that wants the volume asks every few seconds.
const SHORTEST_STALL: Duration = Duration::from_secs(30);

impl VolumeReport {
    /// Whether it is the volume, or may become that.
    pub fn is_a_copy(&self) -> bool {
        [READY, SEALED, INCOMING].contains(&self.state.as_str())
    }
}

pub fn is_settled(
    member: &Member,
    copy: &VolumeReport,
    ownership: Ownership,
    timeouts: &Parameters,
) -> bool {
    member.pools().any(|pool| pool == ownership.pool)
        && timeouts.to_text().iter().all(|(key, value)| copy.timeouts.get(key) == Some(value))
        && (copy.state.as_str(), copy.epoch) == (READY, ownership.epoch)
}

/// The ownership must be freshly read, and `swap` must fail if it has changed since.
pub async fn settle_copy<F: Future<Output = Result<(), Status>>>(
    member: &Member,
    copy: &VolumeReport,
    (id, ownership, timeouts): (VolumeId, Ownership, &Parameters),
    stalled_after: Duration,
    swap: impl FnOnce(Ownership) -> F,
) -> Result<(), Status> {
    let holding = member.settle(id, ownership, timeouts).await?;
    let is_stalled = copy.idle_seconds > stalled_after.max(SHORTEST_STALL).as_secs();
    if is_stalled && matches!(holding, Holding::Sealed(_) | Holding::Incoming(..)) {
        tracing::info!(volume = %id, "calling off a move that no workload waits for");
        swap(ownership.renewed()).await?;
        member.settle(id, ownership.renewed(), timeouts).await?;
    }
    Ok(())
}
