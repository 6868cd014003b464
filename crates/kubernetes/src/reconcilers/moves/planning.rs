//! This reconciler turns a claim's request for a move into a plan. Nothing is stopped or copied until
//! a target is known.

use std::time::Duration;

use holdfast_control::migration::refuse_if_out_of_date;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::Mutex;

use super::group::{Group, objection};
use super::progress::{conclude, show};
use super::target::{self, Choice};
use crate::documents::{Document, Stored};
use crate::error::{Error, Result};
use crate::moves::{Phase, Plan, Request, Status, Step};
use crate::reconcilers::context::{AGENT_GRACE_PERIOD, Context};
use crate::reconcilers::queue::Next;
use crate::time_since;

const WHILE_WAITING: Next = Next::After(Duration::from_secs(2));

/// Plans are made one at a time, so that each sees the claims and the nodes that the others take.
#[derive(Default)]
pub struct Planner(Mutex<()>);

impl Planner {
    pub async fn plan(&self, cx: &Context, key: &str) -> Result<Next> {
        let _alone = self.0.lock().await;
        // A move that ends removes its request before its plan, so they are read in this order.
        let plans = Stored::<Plan>::list(&cx.client).await?;
        let Some(bound) = cx.read_bound(key).await? else { return Ok(Next::Done) };
        let (claim, earlier) = (&bound.claim, Status::of(&bound.claim));
        // A status outlives its plan if someone deletes the ConfigMap, or restores the claim alone.
        let is_moving = earlier.as_ref().is_some_and(|status| !status.phase.has_ended());
        let waiting = earlier.filter(|status| status.phase == Phase::Waiting);
        let request = Request::of(claim);
        if plans.iter().any(|plan| plan.claim_keys().any(|own| own == key)) {
            return Ok(if request.is_some() { WHILE_WAITING } else { Next::Done });
        }
        let started_at =
            waiting.as_ref().and_then(|status| status.started_at).unwrap_or_else(Timestamp::now);
        let status = |phase: Phase, message| Status {
            phase,
            message,
            requested_by: claim.name_any(),
            started_at: Some(started_at),
            ended_at: phase.has_ended().then(Timestamp::now),
            ..Status::default()
        };
        let Some(request) = request else {
            if is_moving {
                show(cx, claim, &status(Phase::Cancelled, None)).await?;
            }
            return Ok(Next::Done);
        };
        // Many claims may wait for one node, so this is checked before anything is listed.
        let holder =
            bound.record.and_then(|record| cx.registry.holder_of_pool(record.ownership.pool).ok());
        if let Some(why) = holder.and_then(|holder| target::busy(&holder, &plans)) {
            return show(cx, claim, &status(Phase::Waiting, Some(why)))
                .await
                .map(|()| WHILE_WAITING);
        }
        let (phase, message) = match make_plan(cx, claim, &request, &plans, started_at).await {
            Ok(None) => return Ok(WHILE_WAITING),
            Ok(Some(outcome)) => outcome,
            Err(Error::NotMoved(why)) => (Phase::Failed, why),
            Err(error @ (Error::Unroutable(_) | Error::Agent(_))) => {
                (without_an_agent(started_at), error.to_string())
            }
            Err(error) => return Err(error),
        };
        if phase == Phase::Waiting {
            return show(cx, claim, &status(phase, Some(message))).await.map(|()| WHILE_WAITING);
        }
        conclude(cx, claim, &request, &status(phase, Some(message))).await.map(|()| Next::Done)
    }
}

/// A request waits a while for an agent that does not answer, since it may only be restarting.
fn without_an_agent(started_at: Timestamp) -> Phase {
    if time_since(started_at) < AGENT_GRACE_PERIOD { Phase::Waiting } else { Phase::Failed }
}

/// Stores a plan, or else returns the request's phase and the reason for it.
async fn make_plan(
    cx: &Context,
    claim: &PersistentVolumeClaim,
    request: &Request,
    plans: &[Plan],
    started_at: Timestamp,
) -> Result<Option<(Phase, String)>> {
    if claim.owner_references().iter().any(|owner| owner.kind == "Pod") {
        let why = "the claim is ephemeral, and ends with its Pod; delete the Pod instead";
        return Err(Error::NotMoved(why.to_owned()));
    }
    let (group, namespace) = (Group::of(cx, claim).await?, claim.namespace().unwrap_or_default());
    let is_taken = |name: &str| {
        let mut here = plans.iter().filter(|plan| plan.namespace == namespace);
        here.any(|plan| plan.members.iter().any(|member| member.claim == name))
    };
    if let Some(other) = group.volumes.iter().find(|one| is_taken(&one.claim)) {
        return Ok(Some((Phase::Waiting, format!("the claim {} is being moved", other.claim))));
    }
    let (node, members) = match target::choose(cx, &group, request, plans).await? {
        Choice::Target(node, members) => (node, members),
        Choice::Later(why) => return Ok(Some((Phase::Waiting, why))),
        Choice::Unanswered(why) => return Ok(Some((without_an_agent(started_at), why))),
        Choice::Already(node) => {
            return Ok(Some((
                Phase::Moved,
                format!("the volume is in that place already, on {node}"),
            )));
        }
    };
    if let Some(why) = group.pods.iter().find_map(|pod| objection(pod, request)) {
        return Err(Error::NotMoved(why));
    }
    for one in &group.volumes {
        refuse_if_out_of_date(&cx.registry, one.record.id, one.record.ownership).await?;
    }
    let plan = Plan {
        requested_by: claim.name_any(),
        request: request.clone(),
        pods: group.pods.iter().map(ResourceExt::name_any).collect(),
        step: Step::Copy,
        setbacks: 0,
        namespace,
        node,
        members,
        started_at,
    };
    tracing::info!(
        claim = plan.requested_by,
        namespace = plan.namespace,
        node = plan.node,
        "planned a move"
    );
    Stored::create(&cx.client, &Plan::name_for(&claim.uid().unwrap_or_default()), &plan).await?;
    Ok(None)
}
