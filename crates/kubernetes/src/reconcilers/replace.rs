//! This reconciler replaces the PV of a durability volume that has moved, since a PV's node affinity
//! cannot change.
//!
//! Each call takes one step, and works out which from the API server alone:
//!
//! 1. The PV is set to `Retain`, so that nothing that happens to it can destroy the volume.
//! 2. Its successor is stored in a ConfigMap, with every field and the claim's UID.
//! 3. If a dry run accepts the successor, the PV is deleted, and its finalizers are cleared.
//! 4. The successor is created, and the ConfigMap is deleted.
//! 5. The claim is bound again, and the reclaim policy is put back.

use std::time::Duration;

use holdfast_csi::topology::pool_key;
use holdfast_model::versioned::Versioned;
use k8s_openapi::api::core::v1::{NodeSelector, PersistentVolume, VolumeNodeAffinity};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::context::Context;
use super::queue::Next;
use super::reclaim;
use crate::admission::with_label;
use crate::api;
use crate::documents::{Document, Stored};
use crate::error::{Error, Result};
use crate::facts::Volume;
use crate::names::{FINALIZER, RECLAIM_POLICY};

const AT_ONCE: Next = Next::After(Duration::ZERO);
const WHILE_BINDING: Next = Next::After(Duration::from_millis(100));
/// Any change of a lost claim makes Kubernetes look for its PV before the next resync.
const REBOUND_AT: &str = "holdfast.csi/rebound-at";

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Successor {
    /// This is kept as the API server wrote it, so that fields of later versions survive.
    persistent_volume: serde_json::Value,
}

impl Versioned for Successor {}

impl Document for Successor {
    const KIND: &str = "pv";
}

impl Successor {
    pub fn name(&self) -> &str {
        self.persistent_volume["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn handle(&self) -> &str {
        self.persistent_volume["spec"]["csi"]["volumeHandle"].as_str().unwrap_or_default()
    }

    fn of(mut old: serde_json::Value, metadata: ObjectMeta, pool: Uuid) -> Self {
        let ObjectMeta { name, labels, annotations, owner_references, finalizers, .. } = metadata;
        let metadata = ObjectMeta {
            name,
            labels,
            annotations,
            owner_references,
            finalizers,
            ..ObjectMeta::default()
        };
        let required = NodeSelector { node_selector_terms: vec![with_label(&pool_key(pool))] };
        old["spec"]["nodeAffinity"] = json!(VolumeNodeAffinity { required: Some(required) });
        let persistent_volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": old["spec"]});
        Self { persistent_volume }
    }
}

fn untyped(cx: &Context) -> kube::Api<kube::api::DynamicObject> {
    kube::Api::all_with(cx.client.clone(), &kube::api::ApiResource::erase::<PersistentVolume>(&()))
}

/// Creates the successor, and tells the claim if that is refused.
async fn create(cx: &Context, successor: &Successor, dry_run: bool) -> Result<()> {
    let object = serde_json::from_value(successor.persistent_volume.clone())?;
    let created =
        untyped(cx).create(&PostParams { dry_run, ..PostParams::default() }, &object).await;
    // The API server looks for an object of the same name only after admission.
    let Some(error) = created.err().map(Error::from).filter(|error| !error.has_status(409)) else {
        return Ok(());
    };
    let volume = Volume::of(&serde_json::from_value(successor.persistent_volume.clone())?);
    if let Some(claim) =
        cx.read_claim(&volume.and_then(|volume| volume.claim).unwrap_or_default()).await?
    {
        let message = format!(
            "the volume has moved, but a PV that names its new pool cannot be created: {error}"
        );
        cx.events.warning(&claim, "VolumeMoveStuck", message);
    }
    Err(error)
}

pub async fn replace(cx: &Context, name: &str) -> Result<Next> {
    let key = Successor::name_for(name);
    let stored = Stored::<Successor>::read(&cx.client, &key).await?;
    let Some(whole) = untyped(cx).get_opt(name).await? else {
        let Some(stored) = stored else { return Ok(Next::Done) };
        create(cx, &stored.document, false).await?;
        tracing::info!(name, "replaced a PV");
        return Ok(AT_ONCE);
    };
    let whole = serde_json::to_value(whole)?;
    let object: PersistentVolume = serde_json::from_value(whole.clone())?;
    let Some(volume) = Volume::of(&object) else { return Ok(Next::Done) };
    let misplaced = volume.record.as_ref().filter(|_| volume.is_misplaced);
    let Some(pool) = misplaced.map(|record| record.ownership.pool) else {
        return match stored {
            // While this exists, a PV that was deleted for good would be created again.
            Some(stored) => stored.remove(&cx.client).await.map(|()| AT_ONCE),
            None => rebind(cx, &object, &volume).await,
        };
    };
    if reclaim::step(&volume) == Some(reclaim::Step::Destroy) && stored.is_none() {
        return Ok(Next::Done);
    }
    let (api, successor) = (cx.volume_api(), Successor::of(whole, object.metadata.clone(), pool));
    match stored {
        _ if policy(&object) != "Retain" || !volume.is_being_replaced => {
            let changes = json!({
                "metadata": {
                    "annotations": {RECLAIM_POLICY: policy(&object)},
                    "$deleteFromPrimitiveList/finalizers": [FINALIZER],
                },
                "spec": {"persistentVolumeReclaimPolicy": "Retain"},
            });
            api::patch_if_unchanged(&api, &object, changes).await?;
        }
        None => Stored::create(&cx.client, &key, &successor).await?,
        Some(stored) if stored.document != successor => {
            stored.replace(&cx.client, &successor).await?
        }
        Some(_) if !volume.is_being_deleted => {
            create(cx, &successor, true).await?;
            api::delete(&api, &object, DeleteParams::default()).await?
        }
        Some(_) => {
            api::patch_if_unchanged(&api, &object, json!({"metadata": {"finalizers": null}}))
                .await?
        }
    }
    Ok(AT_ONCE)
}

fn policy(object: &PersistentVolume) -> &str {
    let given =
        object.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_ref());
    given.map_or("Retain", String::as_str)
}

async fn rebind(cx: &Context, object: &PersistentVolume, volume: &Volume) -> Result<Next> {
    let Some(original) = object.annotations().get(RECLAIM_POLICY) else { return Ok(Next::Done) };
    if ["", "Pending"].contains(&volume.phase.as_str()) {
        return Ok(WHILE_BINDING);
    }
    let claim = cx.read_claim(volume.claim.as_deref().unwrap_or_default()).await?;
    if let Some(claim) = claim.filter(|_| volume.phase == "Bound")
        && claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Lost"))
    {
        let changes =
            json!({"metadata": {"annotations": {REBOUND_AT: format!("{:.0}", Timestamp::now())}}});
        return api::patch(&cx.claim_api(&claim), &claim, changes).await.map(|_| WHILE_BINDING);
    }
    let mut changes = json!({"metadata": {"annotations": {RECLAIM_POLICY: null}}});
    if original == "Delete" {
        changes["metadata"]["finalizers"] = json!([FINALIZER]);
        changes["spec"] = json!({"persistentVolumeReclaimPolicy": original});
    }
    api::patch_if_unchanged(&cx.volume_api(), object, changes).await.map(|()| Next::Done)
}

#[cfg(test)]
mod tests {
    use holdfast_model::versioned::{decode, encode};

    use super::*;

    #[test]
    fn a_successor_has_every_field_but_the_affinity_and_format_1_opens_whole() {
        let mut old: serde_json::Value =
            serde_json::from_str(include_str!("../../golden/persistent-volume-1.json")).unwrap();
        old["spec"]["ofALaterVersion"] = json!(true);
        old["metadata"]["uid"] = json!("old");
        let metadata = serde_json::from_value(old["metadata"].clone()).unwrap();
        let successor = Successor::of(old.clone(), metadata, Uuid::max());
        let mut spec = successor.persistent_volume["spec"].clone();
        assert!(spec["nodeAffinity"].to_string().contains(&pool_key(Uuid::max())));
        spec["nodeAffinity"] = old["spec"]["nodeAffinity"].clone();
        assert_eq!(spec, old["spec"]);
        assert!(
            spec["claimRef"]["uid"].is_string()
                && successor.persistent_volume["metadata"]["uid"].is_null()
        );

        let sample = include_str!("../../golden/successor-1.json");
        assert_eq!(String::from_utf8(encode(&successor).unwrap()).unwrap(), sample);
        assert!(decode::<Successor>(sample.as_bytes()).unwrap() == successor);
    }
}
