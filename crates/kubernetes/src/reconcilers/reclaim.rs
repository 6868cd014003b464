//! This reconciler deletes the volumes of released PVs, and maintains the finalizer that keeps a PV
//! until then.

use holdfast_control::liveness::Liveness;
use holdfast_control::standby::remove_standbys;
use holdfast_control::tombstones::Tombstones;
use holdfast_model::VolumeId;
use holdfast_peer::{CallError, CallResult, Cause};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use kube::api::DeleteParams;
use serde_json::json;

use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::facts::Volume;
use crate::failover::tombstones::TombstoneMap;
use crate::names::FINALIZER;
use crate::owner_record::OwnerRecord;
use crate::reconcilers::context::Context;

#[derive(Debug, PartialEq)]
pub enum Step {
    AddFinalizer,
    RemoveFinalizer,
    Destroy,
}

pub fn step(volume: &Volume) -> Option<Step> {
    let Volume { is_ours_to_delete, has_finalizer, is_being_deleted, .. } = *volume;
    match volume.phase.as_str() {
        _ if !is_ours_to_delete => has_finalizer.then_some(Step::RemoveFinalizer),
        // Somebody took the finalizer off to keep the volume.
        _ if is_being_deleted && !has_finalizer => None,
        "Released" => Some(Step::Destroy),
        "Bound" => (!has_finalizer).then_some(Step::AddFinalizer),
        // No claim has given it up, so the volume stays.
        "Available" | "Failed" => is_being_deleted.then_some(Step::RemoveFinalizer),
        _ => None,
    }
}

pub async fn reclaim(cx: &Context, name: &str) -> Result<Next> {
    let api = cx.volume_api();
    // A cache that has seen this PV's change has also seen every earlier PV of its volume.
    if cx.caches.volumes.get(name).is_none_or(|cached| step(&cached).is_none()) {
        return Ok(Next::Done);
    }
    // The PV is read from the API server, because its policy may just have been changed to Retain.
    let Some(object) = api.get_opt(name).await? else { return Ok(Next::Done) };
    let Some(volume) = Volume::of(&object) else { return Ok(Next::Done) };
    let release = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
    let changes = match step(&volume) {
        None => return Ok(Next::Done),
        Some(Step::AddFinalizer) => {
            api::if_unchanged(&object, json!({"metadata": {"finalizers": [FINALIZER]}}))
        }
        Some(Step::RemoveFinalizer) => api::if_unchanged(&object, release),
        Some(Step::Destroy) => {
            let failed = |status: &CallError| {
                cx.events.warning(&object, "VolumeFailedDelete", &status.message)
            };
            destroy(cx, &object, &volume.handle).await.inspect_err(failed)?;
            api::delete(&api, &object, DeleteParams::default()).await?;
            if !volume.has_finalizer {
                return Ok(Next::Done);
            }
            release
        }
    };
    api::patch(&api, &object, changes).await?;
    Ok(Next::Done)
}

async fn destroy(cx: &Context, object: &PersistentVolume, handle: &str) -> CallResult<()> {
    let name = object.name_any();
    // A PV with a malformed handle never had a volume.
    let Some(id) = VolumeId::parse(handle) else { return Ok(()) };
    let is_rival = |other: &Volume| {
        VolumeId::parse(&other.handle) == Some(id) && step(other) != Some(Step::Destroy)
    };
    let rivals = cx.caches.volumes.select(is_rival);
    if let Some((rival, _)) = rivals.iter().find(|(other, _)| *other != name) {
        return Err(Cause::Refused.error(format!(
            "the PV {rival} names the same volume, which is therefore kept; \
                 set this PV's reclaim policy to Retain and delete it"
        )));
    }
    let record = OwnerRecord::of(object)
        .ok_or_else(|| Cause::Refused.error("the PV's annotations cannot be read; correct them"))?;
    if record.silent_since.is_some() && cx.liveness(object, &record).await? == Liveness::Lost {
        TombstoneMap::new(&cx.client).delete_volume(handle, None, true).await?;
        let message = "its node is lost, so deleting its storage is skipped; if that returns, it goes into quarantine";
        cx.events.warning(object, "VolumeAbandoned", message);
        return Ok(());
    }
    let holder = cx.registry.holder_of_pool(record.ownership.pool)?;
    // The record gets the last claim, so that `undelete` finds the volume by it. The delete goes on
    // if this fails.
    let claim =
        Volume::of(object).filter(|volume| volume.is_rebound).and_then(|volume| volume.claim);
    if let Some((namespace, claim)) = claim.as_ref().and_then(|key| key.split_once('/')) {
        let _gone_already = holder.assign(handle, namespace, claim).await;
    }
    // A node that was away at a change of owner has a copy too.
    let (owner, has_moved) = ((&holder, record.ownership.pool), record.ownership.epoch > 1);
    TombstoneMap::new(&cx.client).delete_volume(handle, Some(owner), has_moved).await?;
    remove_standbys(&cx.registry, id, record.ownership).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn never_destroy_on_a_guess_only_a_released_pv_with_the_policy_delete_loses_its_volume() {
        let mut destroyed = Vec::new();
        for phase in ["", "Pending", "Available", "Bound", "Released", "Failed"] {
            for bits in 0..8 {
                let [is_ours_to_delete, has_finalizer, is_being_deleted] =
                    [4, 2, 1].map(|bit| bits & bit != 0);
                let volume = Volume {
                    handle: String::new(),
                    claim: None,
                    is_rebound: false,
                    last_node: None,
                    record: None,
                    size_bytes: None,
                    phase: phase.into(),
                    is_ours_to_delete,
                    has_finalizer,
                    is_being_deleted,
                    is_misplaced: false,
                    is_being_replaced: false,
                };
                if step(&volume) == Some(Step::Destroy) {
                    destroyed.push((phase, bits));
                }
            }
        }
        assert_eq!(destroyed, [("Released", 0b100), ("Released", 0b110), ("Released", 0b111)]);
    }
}
