//! These functions answer questions about Pods, and evict them.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{ListParams, PostParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use crate::api;
use crate::error::Result;
use crate::moves::GATE;

pub fn claims_of(pod: &Pod) -> impl Iterator<Item = String> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(source), _) => Some(source.claim_name.clone()),
        (None, Some(_)) => Some(format!("{}-{}", pod.name_any(), volume.name)),
        (None, None) => None,
    })
}

/// Returns the Pod's claims as `NAMESPACE/NAME`.
pub fn claim_keys(pod: &Pod) -> Vec<String> {
    claims_of(pod).map(|name| format!("{}/{name}", pod.namespace().unwrap_or_default())).collect()
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|node| !node.is_empty())
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub fn is_pending(pod: &Pod) -> bool {
    phase(pod) == Some("Pending")
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), Some("Succeeded" | "Failed"))
}

/// Returns whether the Pod runs or is yet to start, and is not being deleted.
pub fn is_running(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none() && !has_ended(pod)
}

/// Returns whether the Pod is a static one, or belongs to a DaemonSet.
pub fn is_tied_to_its_node(pod: &Pod) -> bool {
    pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()))
}

/// Returns whether a controller would make a successor of the Pod that could run on another node.
pub fn can_be_replaced(pod: &Pod) -> bool {
    let has_controller = pod.owner_references().iter().any(|owner| owner.controller == Some(true));
    has_controller && !is_tied_to_its_node(pod)
}

/// Returns whether the Pod's creator has set its node, as it would for the successor.
pub fn names_its_node(pod: &Pod) -> bool {
    let mut fields = pod.managed_fields().iter().filter_map(|entry| entry.fields_v1.as_ref());
    fields.any(|fields| fields.0.pointer("/f:spec/f:nodeName").is_some())
}

pub fn is_gated(pod: &Pod) -> bool {
    let mut gates = pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten());
    gates.any(|gate| gate.name == GATE)
}

/// Returns the claims that the Pod names, without those that are created and deleted with it.
pub fn lasting_claims(pod: &Pod) -> impl Iterator<Item = &str> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.as_str()))
}

/// Evicts the Pod with this UID, unless that would break its disruption budget.
pub async fn evict(client: &Client, pod: &Pod, is_dry_run: bool) -> Result<()> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name_any(), "namespace": pod.namespace()},
        "deleteOptions": {"preconditions": {"uid": pod.uid()}},
    });
    let (api, how) = (
        api::beside::<Pod>(client, pod),
        PostParams { dry_run: is_dry_run, ..PostParams::default() },
    );
    let _: Value = api.create_subresource("eviction", &pod.name_any(), &how, &eviction).await?;
    Ok(())
}

pub fn on_node(node: &str) -> ListParams {
    ListParams::default().fields(&format!("spec.nodeName={node}"))
}

/// Lists the Pods that name the claim, on one node or on any.
pub async fn users(
    client: &Client,
    claim: &PersistentVolumeClaim,
    node: Option<&str>,
) -> Result<Vec<Pod>> {
    let uses_it =
        |pod: Pod| claims_of(&pod).any(|name| name == claim.name_any()).then(|| pod.clone());
    api::list(&api::beside(client, claim), node.map(on_node).unwrap_or_default(), uses_it).await
}

/// Returns the keys of all the claims of the claim's Pods that have not ended.
pub async fn neighbours(client: &Client, claim: &PersistentVolumeClaim) -> Result<Vec<String>> {
    let users = users(client, claim, None).await?;
    Ok(users.iter().filter(|pod| !has_ended(pod)).flat_map(claim_keys).collect())
}
