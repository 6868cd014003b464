//! These functions reconcile a node's copies of volumes with their ownership, and
//! abort moves that no workload waits for.

use std::time::Duration;

use futures_util::future::join_all;
use holdfast_model::parameters::Parameters;
use holdfast_model::state_name::READY;
use holdfast_model::{Ownership, ReplicaStatus, VolumeId};
use holdfast_peer::proto::VolumeReport;
use holdfast_peer::{CallResult, Cause};

use crate::{AgentClient, AgentRegistry};

/// A stage call that waits for the volume asks every few seconds, so a shorter gap is no stall.
const MIN_STALL_TIMEOUT: Duration = Duration::from_secs(30);
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the message for a user whose owner record is older than the copy on this node.
pub fn out_of_date(node: &str) -> String {
    format!(
        "{node} has a newer copy than the recorded owner, as after a restore of the cluster's \
         state; on Kubernetes, `kubectl holdfast adopt` corrects the PV"
    )
}

/// Fails if the ownership is older than some copy, as it is after a restore from a backup. A new
/// epoch would then supersede the newest data. A node that does not answer in time is skipped.
pub async fn refuse_if_out_of_date(
    registry: &AgentRegistry,
    id: VolumeId,
    ownership: Ownership,
) -> CallResult<()> {
    let ask = async |agent: AgentClient| {
        let copy = tokio::time::timeout(QUERY_TIMEOUT, agent.copy_of(id)).await.ok()?.ok()?;
        copy.is_ahead_of(ownership.epoch).then_some(agent.node)
    };
    let ahead = join_all(registry.agents().into_iter().map(ask)).await;
    match ahead.into_iter().flatten().next() {
        Some(node) => Err(Cause::TryAgain.error(out_of_date(&node))),
        None => Ok(()),
    }
}

pub fn is_reconciled(
    agent: &AgentClient,
    copy: &VolumeReport,
    ownership: Ownership,
    timeouts: &Parameters,
) -> bool {
    if copy.standby.is_some() {
        return ownership.standbys().any(|pool| agent.has_pool(pool))
            && copy.epoch == ownership.epoch;
    }
    agent.has_pool(ownership.pool)
        && timeouts.to_text().iter().all(|(key, value)| copy.timeouts.get(key) == Some(value))
        && copy.state == READY
        && copy.epoch == ownership.epoch
}

/// Reconciles a copy, and aborts its move if that has stalled. The ownership must be freshly read,
/// and `swap` must fail if it has changed since.
pub async fn reconcile_copy<F: Future<Output = CallResult<()>>>(
    agent: &AgentClient,
    copy: &VolumeReport,
    (id, ownership, timeouts): (VolumeId, Ownership, &Parameters),
    stalled_after: Duration,
    swap: impl FnOnce(Ownership) -> F,
) -> CallResult<()> {
    let replica_status = agent.reconcile(id, ownership, timeouts).await?;
    let is_stalled = copy.idle_seconds > stalled_after.max(MIN_STALL_TIMEOUT).as_secs();
    // A node that has both ends of a move answers for the source.
    let is_moving =
        matches!(replica_status, ReplicaStatus::Sealed(_) | ReplicaStatus::Incoming(..))
            || copy.id == id.temporary().to_string();
    // The steps of a move to a standby are ordered on its source.
    if is_stalled && is_moving && copy.standby.is_none() {
        tracing::info!(volume = %id, "calling off a move that no workload waits for");
        swap(ownership.renewed()).await?;
        agent.reconcile(id, ownership.renewed(), timeouts).await?;
    }
    Ok(())
}
