//! These functions answer questions about Pods.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use crate::api;
use crate::error::Result;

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
