//! A group is the claims of one Pod, which get their volumes on one node or not at all.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::ListParams;

use crate::api;
use crate::error::Result;
use crate::facts::WaitingPod;
use crate::provision_request::ProvisionRequest;
use crate::reconcilers::context::{ClaimLock, Context};
use crate::stopwatches::Stopwatches;
use crate::watch::key_of;

/// The scheduler selects a node for a Pod's claims one by one, and may fail halfway.
const WAIT_FOR_THE_REST: Duration = Duration::from_secs(3);
/// A claim is tried again after this long if another task is working on its group.
const WHILE_BUSY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Grouper {
    /// This measures for how long each version of a claim has waited for the Pod's other claims.
    waits: Stopwatches,
}

pub struct Group<'a> {
    /// The node is already selected for these claims.
    pub selected: Vec<ProvisionRequest>,
    /// These claims will need the same node.
    pub expected: Vec<ProvisionRequest>,
    _lock: ClaimLock<'a>,
}

impl Group<'_> {
    pub fn all(&self) -> Vec<&ProvisionRequest> {
        self.selected.iter().chain(&self.expected).collect()
    }
}

impl Grouper {
    /// Returns the group of a claim that has a node, or else how long to wait for the group.
    pub async fn gather<'a>(
        &self,
        cx: &'a Context,
        key: &str,
        request: &ProvisionRequest,
    ) -> Result<Result<Group<'a>, Duration>> {
        let mut pods = pods_waiting_for(cx, key);
        if !request.class.waits_for_a_pod {
            pods.clear();
        } else if pods.is_empty() {
            pods = read_pods_waiting_for(cx, key, request).await?;
        }
        // A claim that no Pod waits for is a group of its own.
        if pods.is_empty() {
            pods.push(Arc::new(WaitingPod { is_gated: false, claims: vec![key.to_owned()] }));
        }
        let node = request.selected_node();
        let split = |pod: &Arc<WaitingPod>| -> (Vec<_>, Vec<_>) {
            let requests = pod.claims.iter().filter_map(|key| cx.provision_request(key)?.ok());
            requests
                .filter(|other| other.class.waits_for_a_pod == request.class.waits_for_a_pod)
                .filter(|other| other.selected_node().is_none_or(|selected| Some(selected) == node))
                .partition(|other| other.selected_node().is_some())
        };
        // If several Pods share the claim, this picks the one that the scheduler is placing.
        let (selected, expected) =
            pods.iter().map(split).min_by_key(|(_, expected)| expected.len()).unwrap_or_default();
        let keys: Vec<_> = selected.iter().map(|request| key_of(&request.claim)).collect();
        let has_this_claim = keys.iter().any(|selected| selected == key);
        let Some(lock) = cx.try_lock_claims(keys).filter(|_| has_this_claim) else {
            return Ok(Err(WHILE_BUSY));
        };
        if !expected.is_empty() {
            let version = format!("{key}@{}", request.claim.resource_version().unwrap_or_default());
            if let Some(left) = WAIT_FOR_THE_REST.checked_sub(self.waits.read(&version)) {
                return Ok(Err(left));
            }
        }
        Ok(Ok(Group { selected, expected, _lock: lock }))
    }
}

pub fn pods_waiting_for(cx: &Context, claim: &str) -> Vec<Arc<WaitingPod>> {
    let pods = cx.caches.pods.select(|pod| pod.claims.iter().any(|key| key == claim));
    pods.into_iter().map(|(_, pod)| pod).collect()
}

/// Returns the requests of the Pod's claims that wait for the scheduler to choose a node.
pub fn requests_of(cx: &Context, pod: &WaitingPod) -> Vec<ProvisionRequest> {
    let requests = pod.claims.iter().filter_map(|key| cx.provision_request(key)?.ok());
    requests.filter(|request| request.class.waits_for_a_pod).collect()
}

/// Lists the Pods from the API server, since the watch of Pods may lag behind that of claims.
async fn read_pods_waiting_for(
    cx: &Context,
    key: &str,
    request: &ProvisionRequest,
) -> Result<Vec<Arc<WaitingPod>>> {
    let pods = api::beside(&cx.client, &request.claim);
    let uses_claim = |pod: &WaitingPod| pod.claims.iter().any(|claim| claim == key);
    let waiting = ListParams::default().fields(WaitingPod::SELECTOR);
    api::list(&pods, waiting, |pod| WaitingPod::of(pod).filter(uses_claim).map(Arc::new)).await
}
