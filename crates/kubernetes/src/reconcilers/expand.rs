//! This reconciler grows a claim's volume. It writes the target size to the claim first, so that a
//! new leader goes on with it, and a user can ask for less after a size has failed.

use holdfast_host::ExpiringMap;
use holdfast_model::text::size;
use holdfast_peer::{CallError, Cause};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::queue::Next;
use crate::error::Result;
use crate::reconcilers::conditions;
use crate::reconcilers::context::{Bound, Context, INFEASIBLE_FOR};
use crate::{api, quantity};

const RESIZING: &str = "Resizing";
const FILESYSTEM_PENDING: &str = "FileSystemResizePending";
const CONTROLLER_ERROR: &str = "ControllerResizeError";
const NODE_ERROR: &str = "NodeResizeError";
const NO_NODE_STEP: &str = "volume.kubernetes.io/node-expansion-not-required";

#[derive(Default)]
pub struct Expander {
    /// These sizes, by claim UID, are not worth trying again yet.
    infeasible: ExpiringMap<Option<String>, u64>,
    /// The last attempt for these claims is known to have ended.
    has_failed: ExpiringMap<Option<String>, ()>,
}

#[derive(Clone, Copy)]
struct Progress<'a> {
    state: &'a str,
    requested: u64,
    /// This size was tried last.
    allocated: Option<u64>,
    of_volume: u64,
    /// Kubelet last finished growing the volume to this size.
    of_claim: u64,
    last_attempt_has_failed: bool,
}

impl Progress<'_> {
    fn target(self) -> Option<u64> {
        let allocated = self.allocated.unwrap_or(self.requested);
        match self.state {
            "ControllerResizeInProgress" if !self.last_attempt_has_failed => Some(allocated),
            // A kubelet before 1.32 finishes without clearing the state.
            "NodeResizePending" if self.of_claim >= allocated => Some(self.requested),
            // It is kubelet's turn. A larger request waits until kubelet has finished.
            "NodeResizePending" | "NodeResizeInProgress" => {
                (self.of_volume < allocated).then_some(allocated)
            }
            "NodeResizeInfeasible" => Some(allocated),
            _ => Some(self.requested),
        }
    }
}

fn state(name: Option<&str>) -> Value {
    json!({"storage": name})
}

impl Expander {
    pub async fn expand(&self, cx: &Context, key: &str) -> Result<Next> {
        let Some(Bound { mut claim, volume, handle, record }) = cx.read_bound(key).await? else {
            return Ok(Next::Done);
        };
        let status = claim.status.clone().unwrap_or_default();
        let states = status.allocated_resource_statuses.unwrap_or_default();
        let capacity = volume.spec.as_ref().and_then(|spec| spec.capacity.as_ref());
        let progress = Progress {
            state: states.get("storage").map_or("", String::as_str),
            requested: quantity::requested(&claim)?,
            allocated: quantity::storage(status.allocated_resources.as_ref()),
            of_volume: quantity::storage(capacity).unwrap_or(0),
            of_claim: quantity::storage(status.capacity.as_ref()).unwrap_or(u64::MAX),
            last_attempt_has_failed: self.has_failed.get(&claim.uid()).is_some(),
        };
        let wants_more = progress.requested > progress.of_claim;
        let Some(target) = progress.target().filter(|_| wants_more) else { return Ok(Next::Done) };
        let held =
            self.infeasible.get_with_time_left(&claim.uid()).filter(|(size, _)| *size == target);
        if let Some((_, left)) = held.filter(|_| progress.state.ends_with("Infeasible")) {
            return Ok(Next::After(left));
        }
        if progress.allocated != Some(target) || progress.state.is_empty() {
            claim = announce_growth(cx, &claim, target).await?;
        }
        self.has_failed.remove(&claim.uid());
        let growing = async { cx.holder(record.as_ref()).await?.expand(&handle, target).await };
        let grown = match growing.await {
            Ok(grown) => grown,
            Err(status) => return self.record_failed_growth(cx, &claim, target, status).await,
        };
        if progress.state == "NodeResizeInfeasible" {
            self.infeasible.insert(claim.uid(), target, INFEASIBLE_FOR);
        }
        let size = size::exact(u64::try_from(grown.capacity_bytes).unwrap_or(target));
        api::patch(&cx.volume_api(), &volume, json!({"spec": {"capacity": {"storage": size}}}))
            .await?;
        record_growth(cx, &claim, &size, grown.node_expansion_required).await?;
        Ok(Next::Done)
    }

    async fn record_failed_growth(
        &self,
        cx: &Context,
        claim: &PersistentVolumeClaim,
        target: u64,
        status: CallError,
    ) -> Result<Next> {
        cx.events.warning(claim, "VolumeResizeFailed", &status.message);
        if status.is_uncertain() {
            return Err(status.into());
        }
        self.has_failed.insert(claim.uid(), (), INFEASIBLE_FOR);
        let condition = conditions::set(claim, CONTROLLER_ERROR, None, &status.message);
        let mut changes = json!({"status": {"conditions": [condition]}});
        let is_infeasible =
            matches!(status.cause, Cause::Invalid | Cause::SizeOutOfRange | Cause::NotFound);
        if is_infeasible {
            changes["status"]["allocatedResourceStatuses"] =
                state(Some("ControllerResizeInfeasible"));
            self.infeasible.insert(claim.uid(), target, INFEASIBLE_FOR);
        }
        api::patch_status(&cx.claim_api(claim), claim, changes).await?;
        if is_infeasible { Ok(Next::After(INFEASIBLE_FOR)) } else { Err(status.into()) }
    }
}

async fn announce_growth(
    cx: &Context,
    claim: &PersistentVolumeClaim,
    target: u64,
) -> Result<PersistentVolumeClaim> {
    let message = format!("growing the volume to {}", size::rough(target));
    let mut conditions =
        conditions::remove(claim, &[FILESYSTEM_PENDING, CONTROLLER_ERROR, NODE_ERROR]);
    conditions.push(conditions::set(claim, RESIZING, None, &message));
    let changes = json!({
        "metadata": {"annotations": {NO_NODE_STEP: null}},
        "status": {
            "allocatedResources": {"storage": size::exact(target)},
            "allocatedResourceStatuses": state(Some("ControllerResizeInProgress")),
            "conditions": conditions,
        },
    });
    let announced =
        api::patch_status(&cx.claim_api(claim), claim, api::if_unchanged(claim, changes)).await?;
    cx.events.normal(claim, RESIZING, message);
    Ok(announced)
}

async fn record_growth(
    cx: &Context,
    claim: &PersistentVolumeClaim,
    size: &str,
    has_node_step: bool,
) -> Result<()> {
    let (changes, reason, message) = if has_node_step {
        let message = "the volume has grown; its filesystem grows while a Pod has it mounted";
        let mut conditions = conditions::remove(claim, &[CONTROLLER_ERROR]);
        conditions.push(conditions::set(claim, FILESYSTEM_PENDING, None, message));
        let status = json!({"allocatedResourceStatuses": state(Some("NodeResizePending")), "conditions": conditions});
        (json!({"status": status}), "FileSystemResizeRequired", message)
    } else {
        let changes = json!({
            "metadata": {"annotations": {NO_NODE_STEP: "true"}},
            "status": {
                "capacity": {"storage": size},
                "allocatedResourceStatuses": state(None),
                "conditions": conditions::remove(claim, &[RESIZING, FILESYSTEM_PENDING, CONTROLLER_ERROR, NODE_ERROR]),
            },
        });
        (changes, "VolumeResizeSuccessful", "the volume has grown")
    };
    api::patch_status(&cx.claim_api(claim), claim, api::if_unchanged(claim, changes)).await?;
    cx.events.normal(claim, reason, message);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_request_counts_only_when_the_higher_one_has_surely_failed() {
        let lowered = Progress {
            state: "",
            requested: 5,
            allocated: Some(9),
            of_volume: 1,
            of_claim: 1,
            last_attempt_has_failed: false,
        };
        let running = Progress { state: "ControllerResizeInProgress", ..lowered };
        assert_eq!(running.target(), Some(9));
        assert_eq!(Progress { last_attempt_has_failed: true, ..running }.target(), Some(5));
        assert_eq!(Progress { state: "ControllerResizeInfeasible", ..lowered }.target(), Some(5));
    }

    #[test]
    fn a_higher_request_waits_for_kubelet() {
        let raised = Progress {
            state: "NodeResizePending",
            requested: 9,
            allocated: Some(5),
            of_volume: 5,
            of_claim: 1,
            last_attempt_has_failed: false,
        };
        assert_eq!(raised.target(), None);
        assert_eq!(Progress { of_volume: 1, ..raised }.target(), Some(5));
        assert_eq!(Progress { state: "", ..raised }.target(), Some(9));
    }
}
