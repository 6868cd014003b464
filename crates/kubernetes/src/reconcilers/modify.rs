//! This reconciler applies the VolumeAttributesClass that a claim names.

use std::collections::BTreeMap;

use holdfast_host::ExpiringMap;
use holdfast_model::parameters::{ParameterError, Parameters};
use holdfast_peer::{CallError, CallResult, Cause};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::facts::{Attributes, named};
use crate::owner_record::{self, CHANGED_PARAMETERS};
use crate::reconcilers::conditions;
use crate::reconcilers::context::{Bound, Context, INFEASIBLE_FOR};

const MODIFYING: &str = "ModifyingVolume";
const MODIFY_ERROR: &str = "ModifyVolumeError";
const FAILED: &str = "VolumeModifyFailed";

#[derive(Default)]
pub struct Modifier {
    /// These classes were refused. They are kept by claim UID, as they were at the time.
    infeasible: ExpiringMap<Option<String>, std::sync::Arc<Attributes>>,
    /// The last attempt for these claims is known to have ended.
    has_failed: ExpiringMap<Option<String>, ()>,
}

impl Modifier {
    pub async fn modify(&self, cx: &Context, key: &str) -> Result<Next> {
        let Some(bound) = cx.read_bound(key).await? else { return Ok(Next::Done) };
        let claim = &bound.claim;
        let status = claim.status.clone().unwrap_or_default();
        let wanted = claim.spec.as_ref().and_then(|spec| named(&spec.volume_attributes_class_name));
        let progress = status.modify_volume_status.as_ref();
        if progress.is_none() && wanted == named(&status.current_volume_attributes_class_name) {
            return Ok(Next::Done);
        }
        let state = progress.map_or("", |progress| progress.status.as_str());
        let recorded =
            progress.and_then(|progress| named(&progress.target_volume_attributes_class_name));
        // A change that may still be under way is finished before another begins.
        let may_be_running = self.has_failed.get(&claim.uid()).is_none();
        let unfinished = recorded.filter(|name| {
            state == "InProgress"
                && (may_be_running || wanted.is_none())
                && cx.caches.attributes.get(name).is_some()
        });
        let Some(target) = unfinished.or(wanted) else { return cancel_change(cx, claim).await };
        let Some(attributes) = cx.caches.attributes.get(target) else {
            if state != "Pending" {
                let pending = json!({"modifyVolumeStatus": {"status": "Pending"}});
                write_status(cx, claim, pending).await?;
            }
            cx.events.warning(claim, FAILED, Attributes::missing(target));
            return Ok(Next::After(INFEASIBLE_FOR));
        };
        if let Some((refused, left)) = self.infeasible.get_with_time_left(&claim.uid())
            && refused == attributes
            && state == "Infeasible"
            && recorded == Some(target)
        {
            return Ok(Next::After(left));
        }
        if state != "InProgress" || recorded != Some(target) {
            announce_change(cx, claim, target).await?;
        }
        self.has_failed.remove(&claim.uid());
        let applied = async {
            let changes = attributes.0.as_ref().map_err(|why| Cause::Invalid.error(why))?;
            apply(cx, &bound, changes).await
        };
        match applied.await {
            Ok(parameters) => record_change(cx, &bound, target, &parameters).await,
            Err(status) => {
                if status.cause == Cause::Invalid {
                    self.infeasible.insert(claim.uid(), attributes, INFEASIBLE_FOR);
                }
                self.record_failed_change(cx, claim, status).await
            }
        }
    }

    async fn record_failed_change(
        &self,
        cx: &Context,
        claim: &PersistentVolumeClaim,
        status: CallError,
    ) -> Result<Next> {
        cx.events.warning(claim, FAILED, &status.message);
        if !status.is_uncertain() {
            self.has_failed.insert(claim.uid(), (), INFEASIBLE_FOR);
        }
        let reason = format!("{:?}", status.cause.code());
        let condition = conditions::set(claim, MODIFY_ERROR, Some(&reason), &status.message);
        let mut changes = json!({"status": {"conditions": [condition]}});
        // Only this code promises that nothing was changed.
        let is_infeasible = status.cause == Cause::Invalid;
        if is_infeasible {
            changes["status"]["modifyVolumeStatus"] = json!({"status": "Infeasible"});
        }
        api::patch_status(&cx.claim_api(claim), claim, changes).await?;
        if is_infeasible { Ok(Next::After(INFEASIBLE_FOR)) } else { Err(status.into()) }
    }
}

/// Applies the changes, and returns the volume's new parameters.
async fn apply(
    cx: &Context,
    bound: &Bound,
    changes: &BTreeMap<String, String>,
) -> CallResult<Parameters> {
    let invalid = |error: ParameterError| Cause::Invalid.error(error);
    let before = owner_record::parameters(&bound.volume).unwrap_or_default();
    let parsed = Parameters::parse_changes(changes).map_err(invalid)?;
    let after = before.overlaid_with(&parsed);
    let is_silent = bound.record.as_ref().is_some_and(|record| record.silent_since.is_some());
    // The timeouts are the controller's to act on, and the owner learns them when it is back.
    if is_silent && after.difference(&before.overlaid_with(&parsed.timeouts())).is_none() {
        after.timeouts().check(true).map_err(invalid)?;
    } else {
        cx.holder(bound.record.as_ref()).await?.modify(&bound.handle, changes).await?;
    }
    Ok(after)
}

async fn write_status(cx: &Context, claim: &PersistentVolumeClaim, status: Value) -> Result<()> {
    let changes = api::if_unchanged(claim, json!({"status": status}));
    api::patch_status(&cx.claim_api(claim), claim, changes).await.map(drop)
}

async fn cancel_change(cx: &Context, claim: &PersistentVolumeClaim) -> Result<Next> {
    let conditions = conditions::remove(claim, &[MODIFYING]);
    if !conditions.is_empty() {
        write_status(cx, claim, json!({"conditions": conditions})).await?;
        cx.events.normal(claim, "VolumeModifyCanceled", "the volume stays as it is");
    }
    Ok(Next::Done)
}

async fn announce_change(cx: &Context, claim: &PersistentVolumeClaim, target: &str) -> Result<()> {
    let message = format!("applying the VolumeAttributesClass {target}");
    let status = json!({
        "modifyVolumeStatus": {"status": "InProgress", "targetVolumeAttributesClassName": target},
        "conditions": [conditions::set(claim, MODIFYING, None, &message)],
    });
    write_status(cx, claim, status).await?;
    cx.events.normal(claim, "VolumeModify", message);
    Ok(())
}

async fn record_change(
    cx: &Context,
    Bound { claim, volume, .. }: &Bound,
    target: &str,
    parameters: &Parameters,
) -> Result<Next> {
    let changes = json!({
        "metadata": {"annotations": {CHANGED_PARAMETERS: serde_json::to_string(&parameters.to_text())?}},
        "spec": {"volumeAttributesClassName": target},
    });
    api::patch(&cx.volume_api(), volume, changes).await?;
    // The claim is read again, because it has gained a condition.
    let now = cx.claim_api(claim).get(&claim.name_any()).await?;
    if now.uid() == claim.uid() {
        let status = json!({
            "currentVolumeAttributesClassName": target,
            "modifyVolumeStatus": null,
            "conditions": conditions::remove(&now, &[MODIFYING, MODIFY_ERROR]),
        });
        write_status(cx, &now, status).await?;
        let message = format!("the VolumeAttributesClass {target} is applied");
        cx.events.normal(claim, "VolumeModifySuccessful", message);
    }
    // The claim may have named another class meanwhile.
    Ok(Next::After(std::time::Duration::ZERO))
}
