//! Where claims fit: choosing a node for those that wait for no Pod, and sending those that
//! were put on the wrong node back.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use holdfast_control::AgentClient;
use holdfast_control::placement::{self, Misfit};
use holdfast_csi::DRIVER_NAME;
use holdfast_host::ExpiringMap;
use kube::ResourceExt;
use serde_json::json;

use super::group::Group;
use crate::api;
use crate::error::Result;
use crate::loops::capacity::CapacityPublisher;
use crate::loops::context::Context;
use crate::loops::provision::group::{pods_waiting_for, requests_of};
use crate::loops::queue::Next;
use crate::loops::sources::source_of;
use crate::names::SELECTED_NODE;
use crate::provision_request::ProvisionRequest;

pub const FAILED: &str = "ProvisioningFailed";
pub const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// One node whose disk hangs must not hold up the choice among the others.
const MEASURE_LIMIT: Duration = Duration::from_secs(3);
const REFUSAL_COUNTS_FOR: Duration = Duration::from_secs(30);
/// Until a node's own report shows the volumes that were sent there.
const REPORT_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct NodeChooser {
    /// By claim UID and node, with the reason.
    refusals: ExpiringMap<(Option<String>, String), String>,
    /// By node, the bytes that were just sent there.
    sent: ExpiringMap<String, u64>,
}

/// The least room that one of the claims has on a node, or why they do not all fit there.
type Verdict = std::result::Result<u64, Misfit>;

impl NodeChooser {
    /// The choice is written to the claim first, so that a new leader makes the same one.
    pub async fn choose_node(&self, cx: &Context, request: &ProvisionRequest) -> Result<Next> {
        let (claim, Self { refusals, sent }) = (&request.claim, self);
        // Kubernetes sets it when it has found no existing PV for the claim.
        let keys = [
            "volume.kubernetes.io/storage-provisioner",
            "volume.beta.kubernetes.io/storage-provisioner",
        ];
        let provisioner = keys.iter().find_map(|key| claim.annotations().get(*key));
        if provisioner.is_none_or(|driver| driver != DRIVER_NAME) {
            return Ok(Next::Done);
        }
        let mut verdicts = survey(cx, &[request]).await;
        for (node, verdict) in &mut verdicts {
            if let Some(why) = refusals.get(&(claim.uid(), node.clone())) {
                *verdict = Err(Misfit::Obstacle(why));
            }
        }
        let source = source_of(cx, request).await.ok().flatten();
        let near = source
            .and_then(|found| cx.registry.holder_of_pool(found.pool()).ok())
            .map(|agent| agent.node);
        let sent_to = |node: &String| sent.get(node).unwrap_or(0);
        let fitting =
            verdicts.iter().filter_map(|(node, verdict)| Some((node, *verdict.as_ref().ok()?)));
        let best = fitting.max_by_key(|(node, room)| {
            let facts = cx.caches.nodes.get(node);
            let is_open = facts.is_some_and(|node| !node.is_tainted && !node.is_cordoned);
            (is_open, near.as_ref() == Some(node), room.saturating_sub(sent_to(node)))
        });
        let Some((node, _)) = best else {
            cx.events.warning(claim, FAILED, fits_nowhere(&[request], &verdicts));
            return Ok(Next::After(LOOK_AGAIN_AFTER));
        };
        let span = sent.get_with_time_left(node).map_or(REPORT_LAG, |(_, left)| left);
        sent.insert(node.clone(), sent_to(node).saturating_add(request.bytes), span);
        select_node(cx, request, Some(node)).await?;
        Ok(Next::Done)
    }

    pub async fn give_back(
        &self,
        cx: &Context,
        capacity: &CapacityPublisher,
        node: &str,
        group: &Group<'_>,
        why: &str,
    ) -> Result<()> {
        let all = group.all();
        let verdicts = survey(cx, &all).await;
        let fits_elsewhere =
            verdicts.iter().any(|(other, verdict)| other != node && verdict.is_ok());
        // The scheduler compares each claim with the room by itself, and forgets refusals.
        if let Some(largest) =
            all.iter().max_by_key(|request| request.bytes).filter(|_| fits_elsewhere)
        {
            let is_trap = |(other, verdict): &&(String, Verdict)| match verdict {
                Err(Misfit::TooLarge { .. }) if all.len() == 1 => false,
                Err(Misfit::OnlyApart { .. }) => true,
                _ => other == node,
            };
            for (trap, _) in verdicts.iter().filter(is_trap) {
                capacity.steer_away(cx, trap, &largest.class.name, largest.bytes);
            }
        }
        if let Err(error) = capacity.write_capacity(cx, node).await {
            tracing::warn!(node, %error, "the scheduler may choose the node again");
        }
        let message = match verdicts.iter().any(|(_, verdict)| verdict.is_ok()) {
            true if all.len() == 1 => {
                format!("{node} cannot take the claim, which will be placed anew: {why}")
            }
            true => format!(
                "{node} cannot take all of the Pod's claims, which will be placed anew: {why}"
            ),
            false => fits_nowhere(&all, &verdicts),
        };
        let given_back = group.selected.iter().map(|request| {
            let refusal = (request.claim.uid(), node.to_owned());
            self.refusals.insert(refusal, why.to_owned(), REFUSAL_COUNTS_FOR);
            cx.events.warning(&request.claim, FAILED, &message);
            select_node(cx, request, None)
        });
        join_all(given_back).await.into_iter().collect()
    }
}

async fn judge(cx: &Context, agent: &AgentClient, requests: &[&ProvisionRequest]) -> Verdict {
    let obstacle = |why: String| Misfit::Obstacle(why);
    let rooms = try_join_all(requests.iter().map(|request| agent.measure(&request.parameters)));
    let rooms = tokio::time::timeout(MEASURE_LIMIT, rooms).await;
    let rooms = rooms.map_err(|_| obstacle("its agent is slow to answer".to_owned()))?;
    let rooms = rooms.map_err(|status| obstacle(status.to_string()))?;
    placement::check(
        &requests.iter().map(|request| request.bytes).zip(&rooms).collect::<Vec<_>>(),
    )?;
    ambiguity(cx, agent).map_or(Ok(()), |why| Err(obstacle(why)))?;
    Ok(rooms.iter().map(|room| room.available_bytes).min().unwrap_or(0))
}

/// A volume in a pool that two nodes have could be looked for on the wrong one.
fn ambiguity(cx: &Context, agent: &AgentClient) -> Option<String> {
    agent.pools().find_map(|pool| match cx.registry.holder_of_pool(pool) {
        Err(twice @ holdfast_control::Unroutable::Twice { .. }) => Some(twice.to_string()),
        _ => None,
    })
}

fn is_allowed(cx: &Context, node: &str, requests: &[&ProvisionRequest]) -> bool {
    cx.caches
        .nodes
        .get(node)
        .is_some_and(|node| requests.iter().all(|request| request.class.allows(&node)))
}

/// Of every node that has an agent and that the classes allow.
async fn survey(cx: &Context, requests: &[&ProvisionRequest]) -> Vec<(String, Verdict)> {
    let nodes = cx.registry.nodes().into_iter().filter(|(node, _)| is_allowed(cx, node, requests));
    join_all(nodes.map(async |(node, agent)| match agent {
        Ok(agent) => (node, judge(cx, &agent, requests).await),
        Err(why) => (node, Err(Misfit::Obstacle(why.to_string()))),
    }))
    .await
}

/// A reason, which the node itself cannot know, not to reserve the group's volumes there.
pub async fn objection(cx: &Context, agent: &AgentClient, group: &Group<'_>) -> Option<String> {
    if !is_allowed(cx, &agent.node, &group.all()) {
        return Some("it is outside the class's allowedTopologies".to_owned());
    }
    if group.expected.is_empty() {
        return ambiguity(cx, agent);
    }
    judge(cx, agent, &group.all()).await.err().map(|misfit| misfit.to_string())
}

async fn select_node(
    cx: &Context,
    ProvisionRequest { claim, .. }: &ProvisionRequest,
    node: Option<&str>,
) -> Result<()> {
    let changes =
        api::if_unchanged(claim, json!({"metadata": {"annotations": {SELECTED_NODE: node}}}));
    api::patch(&cx.claim_api(claim), claim, changes).await.map(drop)
}

pub async fn explain_lack_of_room(cx: &Context, key: &str, request: &ProvisionRequest) -> Next {
    let Some(pod) = pods_waiting_for(cx, key).pop() else { return Next::Done };
    let requests = requests_of(cx, &pod);
    let requests: Vec<_> = requests.iter().collect();
    let verdicts = survey(cx, &requests).await;
    if verdicts.iter().all(|(_, verdict)| verdict.is_err()) {
        cx.events.warning(&request.claim, FAILED, fits_nowhere(&requests, &verdicts));
    }
    Next::After(LOOK_AGAIN_AFTER.saturating_mul(6))
}

fn fits_nowhere(requests: &[&ProvisionRequest], verdicts: &[(String, Verdict)]) -> String {
    let reason = |(node, verdict): &(String, Verdict)| {
        Some((node.clone(), verdict.as_ref().err()?.to_string()))
    };
    let reasons = placement::summarize(&verdicts.iter().filter_map(reason).collect::<Vec<_>>());
    let subject = match requests.len() {
        1 => "the claim fits".to_owned(),
        count => format!("the Pod's {count} claims fit together"),
    };
    format!("{subject} on no node ({reasons})")
}
