//! This module finds the nodes on which claims fit. It chooses a node for claims that wait for no
//! Pod, and returns to the scheduler those that were put on the wrong node.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use holdfast_control::AgentClient;
use holdfast_control::placement::{self, Misfit};
use holdfast_csi::DRIVER_NAME;
use holdfast_host::ExpiringMap;
use kube::ResourceExt;
use serde_json::json;

use super::group::{Group, pods_waiting_for, requests_of};
use crate::api;
use crate::error::Result;
use crate::names::SELECTED_NODE;
use crate::provision_request::ProvisionRequest;
use crate::reconcilers::capacity::CapacityPublisher;
use crate::reconcilers::context::Context;
use crate::reconcilers::queue::Next;
use crate::reconcilers::sources::source_of;

pub const FAILED: &str = "ProvisioningFailed";
pub const RECHECK_AFTER: Duration = Duration::from_secs(10);
/// One node whose disk hangs must not hold up the choice among the others.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(3);
const REFUSAL_COUNTS_FOR: Duration = Duration::from_secs(30);
/// A node's own report takes this long to show the volumes that were sent there.
const REPORT_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct NodeChooser {
    /// This has the reason for each recent refusal, by claim UID and node.
    refusals: ExpiringMap<(Option<String>, String), String>,
    /// This has the bytes that were just assigned to each node.
    sent: ExpiringMap<String, u64>,
}

/// This is the least free space that any of the claims has on a node, or the reason that they do
/// not all fit there.
type Fit = Result<u64, Misfit>;

impl NodeChooser {
    /// The choice is written to the claim first, so that a new leader makes the same one.
    pub async fn choose_node(&self, cx: &Context, request: &ProvisionRequest) -> Result<Next> {
        let (claim, Self { refusals, sent }) = (&request.claim, self);
        // Kubernetes sets these annotations when it has found no existing PV for the claim.
        let keys = [
            "volume.kubernetes.io/storage-provisioner",
            "volume.beta.kubernetes.io/storage-provisioner",
        ];
        let provisioner = keys.iter().find_map(|key| claim.annotations().get(*key));
        if provisioner.is_none_or(|driver| driver != DRIVER_NAME) {
            return Ok(Next::Done);
        }
        let mut fits = check_nodes(cx, &[request]).await;
        for (node, fit) in &mut fits {
            if let Some(why) = refusals.get(&(claim.uid(), node.clone())) {
                *fit = Err(Misfit::Obstacle(why));
            }
        }
        let source = source_of(cx, request).await.ok().flatten();
        let holder = source.and_then(|found| cx.registry.holder_of_pool(found.pool()?).ok());
        let near = holder.map(|agent| agent.node);
        let sent_to = |node: &String| sent.get(node).unwrap_or(0);
        let fitting = fits.iter().filter_map(|(node, fit)| Some((node, *fit.as_ref().ok()?)));
        let best = fitting.max_by_key(|(node, free)| {
            let facts = cx.caches.nodes.get(node);
            let is_open = facts.is_some_and(|node| !node.is_tainted && !node.is_cordoned);
            (is_open, near.as_ref() == Some(node), free.saturating_sub(sent_to(node)))
        });
        let Some((node, _)) = best else {
            cx.events.warning(claim, FAILED, fits_nowhere(&[request], &fits));
            return Ok(Next::After(RECHECK_AFTER));
        };
        let span = sent.get_with_time_left(node).map_or(REPORT_LAG, |(_, left)| left);
        sent.insert(node.clone(), sent_to(node).saturating_add(request.bytes), span);
        select_node(cx, request, Some(node)).await?;
        Ok(Next::Done)
    }

    pub async fn reschedule(
        &self,
        cx: &Context,
        capacity: &CapacityPublisher,
        node: &str,
        group: &Group<'_>,
        why: &str,
    ) -> Result<()> {
        let all = group.all();
        let fits = check_nodes(cx, &all).await;
        let fits_elsewhere = fits.iter().any(|(other, fit)| other != node && fit.is_ok());
        // The scheduler compares each claim with the capacity separately, and forgets refusals.
        if fits_elsewhere && let Some(largest) = all.iter().max_by_key(|request| request.bytes) {
            let is_misleading = |(other, fit): &&(String, Fit)| match fit {
                Err(Misfit::TooLarge { .. }) if all.len() == 1 => false,
                Err(Misfit::OnlyApart { .. }) => true,
                _ => other == node,
            };
            for (other, _) in fits.iter().filter(is_misleading) {
                capacity.lower_capacity(cx, other, &largest.class.name, largest.bytes);
            }
        }
        if let Err(error) = capacity.write_capacity(cx, node).await {
            tracing::warn!(node, %error, "the scheduler may choose the node again");
        }
        let message = match fits.iter().any(|(_, fit)| fit.is_ok()) {
            true if all.len() == 1 => {
                format!("{node} cannot take the claim, which will be placed anew: {why}")
            }
            true => format!(
                "{node} cannot take all of the Pod's claims, which will be placed anew: {why}"
            ),
            false => fits_nowhere(&all, &fits),
        };
        let rescheduled = group.selected.iter().map(|request| {
            let refusal = (request.claim.uid(), node.to_owned());
            self.refusals.insert(refusal, why.to_owned(), REFUSAL_COUNTS_FOR);
            cx.events.warning(&request.claim, FAILED, &message);
            select_node(cx, request, None)
        });
        join_all(rescheduled).await.into_iter().collect()
    }
}

async fn check_node(cx: &Context, agent: &AgentClient, requests: &[&ProvisionRequest]) -> Fit {
    let measured = try_join_all(requests.iter().map(|request| agent.measure(&request.parameters)));
    let measured = tokio::time::timeout(MEASURE_TIMEOUT, measured).await;
    let measured =
        measured.map_err(|_| Misfit::Obstacle("its agent is slow to answer".to_owned()))?;
    let measured = measured.map_err(|status| Misfit::Obstacle(status.to_string()))?;
    let demands: Vec<_> = requests.iter().map(|request| request.bytes).zip(&measured).collect();
    placement::check(&demands)?;
    if let Some(why) = ambiguity(cx, agent) {
        return Err(Misfit::Obstacle(why));
    }
    Ok(measured.iter().map(|free| free.available_bytes).min().unwrap_or(0))
}

/// A volume in a pool that two nodes have could be looked for on the wrong one.
fn ambiguity(cx: &Context, agent: &AgentClient) -> Option<String> {
    agent.pools().find_map(|pool| match cx.registry.holder_of_pool(pool) {
        Err(twice @ holdfast_control::Unroutable::Twice { .. }) => Some(twice.to_string()),
        _ => None,
    })
}

fn is_allowed(cx: &Context, node: &str, requests: &[&ProvisionRequest]) -> bool {
    let node = cx.caches.nodes.get(node);
    node.is_some_and(|node| requests.iter().all(|request| request.class.allows(&node)))
}

/// Checks the fit on every node that has an agent and that the classes allow.
async fn check_nodes(cx: &Context, requests: &[&ProvisionRequest]) -> Vec<(String, Fit)> {
    let nodes = cx.registry.nodes().into_iter().filter(|(node, _)| is_allowed(cx, node, requests));
    join_all(nodes.map(async |(node, agent)| match agent {
        Ok(agent) => (node, check_node(cx, &agent, requests).await),
        Err(why) => (node, Err(Misfit::Obstacle(why.to_string()))),
    }))
    .await
}

/// Returns a reason not to reserve the group's volumes on the node, which the node itself cannot
/// know.
pub async fn objection(cx: &Context, agent: &AgentClient, group: &Group<'_>) -> Option<String> {
    if !is_allowed(cx, &agent.node, &group.all()) {
        return Some("it is outside the class's allowedTopologies".to_owned());
    }
    if group.expected.is_empty() {
        return ambiguity(cx, agent);
    }
    check_node(cx, agent, &group.all()).await.err().map(|misfit| misfit.to_string())
}

async fn select_node(cx: &Context, request: &ProvisionRequest, node: Option<&str>) -> Result<()> {
    let changes = json!({"metadata": {"annotations": {SELECTED_NODE: node}}});
    api::patch_if_unchanged(&cx.claim_api(&request.claim), &request.claim, changes).await
}

pub async fn explain_no_capacity(cx: &Context, key: &str, request: &ProvisionRequest) -> Next {
    let Some(pod) = pods_waiting_for(cx, key).pop() else { return Next::Done };
    let requests = requests_of(cx, &pod);
    let requests: Vec<_> = requests.iter().collect();
    let fits = check_nodes(cx, &requests).await;
    if fits.iter().all(|(_, fit)| fit.is_err()) {
        cx.events.warning(&request.claim, FAILED, fits_nowhere(&requests, &fits));
    }
    Next::After(RECHECK_AFTER.saturating_mul(6))
}

fn fits_nowhere(requests: &[&ProvisionRequest], fits: &[(String, Fit)]) -> String {
    let reason =
        |(node, fit): &(String, Fit)| Some((node.clone(), fit.as_ref().err()?.to_string()));
    let reasons = placement::summarize(&fits.iter().filter_map(reason).collect::<Vec<_>>());
    let subject = match requests.len() {
        1 => "the claim fits".to_owned(),
        count => format!("the Pod's {count} claims fit together"),
    };
    format!("{subject} on no node ({reasons})")
}
