//! These functions build a claim's conditions as entries of a patch, which leaves conditions of
//! other types alone.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

pub fn find<'a>(
    claim: &'a PersistentVolumeClaim,
    kind: &str,
) -> Option<&'a PersistentVolumeClaimCondition> {
    claim.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

pub fn set(
    claim: &PersistentVolumeClaim,
    kind: &str,
    reason: Option<&str>,
    message: &str,
) -> Value {
    let now = Time(Timestamp::now());
    let same =
        find(claim, kind).filter(|old| old.status == "True" && old.reason.as_deref() == reason);
    json!({
        "type": kind,
        "status": "True",
        "reason": reason,
        "message": message,
        "lastProbeTime": now,
        "lastTransitionTime": same.and_then(|old| old.last_transition_time.as_ref()).unwrap_or(&now),
    })
}

/// Removes only the conditions that the claim has. On a claim without conditions, the patch
/// directive itself would be stored.
pub fn remove(claim: &PersistentVolumeClaim, kinds: &[&str]) -> Vec<Value> {
    let present = kinds.iter().filter(|kind| find(claim, kind).is_some());
    present.map(|kind| json!({"type": kind, "$patch": "delete"})).collect()
}
