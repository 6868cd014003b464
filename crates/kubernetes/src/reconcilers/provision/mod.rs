//! This reconciler gives claims their volumes.
//!
//! The node reserves the volumes of one Pod together, as provisional ones. Each is confirmed once
//! its PV is stored. If this is interrupted, it is done again, or the volume is found as an orphan.

mod choice;
mod group;

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use holdfast_control::AgentClient;
use holdfast_csi::v1::Volume;
use holdfast_host::ExpiringMap;
use holdfast_model::VolumeId;
use holdfast_peer::Cause;
use kube::ResourceExt;
use kube::api::PostParams;

use super::queue::Next;
use crate::error::Result;
use crate::facts;
use crate::owner_record::LAST_NODE;
use crate::provision_request::{ProvisionRequest, Rejection, volume_name};
use crate::reconcilers::capacity::CapacityPublisher;
use crate::reconcilers::context::{Context, INFEASIBLE_FOR};
use crate::reconcilers::provision::choice::{FAILED, explain_no_capacity, objection};
use crate::reconcilers::provision::group::pods_waiting_for;
use crate::reconcilers::sources::request_for;
use crate::sources::SourceRef;

const AGENT_RETRY: Duration = Duration::from_secs(1);
const REPORT_PROGRESS_EVERY: Duration = Duration::from_secs(15);
/// A new PV may take this long to reach the cache.
const CACHE_LAG: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Provisioner {
    grouper: group::Grouper,
    chooser: choice::NodeChooser,
    /// The progress of these claims has just been reported.
    reported: ExpiringMap<String, ()>,
}

impl Provisioner {
    pub async fn provision(
        &self,
        cx: &Context,
        capacity: &CapacityPublisher,
        key: &str,
    ) -> Result<Next> {
        let Some(Ok(request)) = cx.provision_request(key) else { return Ok(Next::Done) };
        let Some(node) = request.selected_node() else {
            if request.class.waits_for_a_pod {
                return Ok(Next::Done);
            }
            return self.chooser.choose_node(cx, &request).await;
        };
        let group = match self.grouper.gather(cx, key, &request).await? {
            Ok(group) => group,
            Err(wait) => return Ok(Next::After(wait)),
        };
        let refusal = match cx.agent(node) {
            _ if cx.caches.nodes.get(node).is_none() => "there is no such node".to_owned(),
            Err((why, Some(_))) => {
                cx.events.warning(&request.claim, FAILED, why);
                return Ok(Next::After(AGENT_RETRY));
            }
            Err((why, None)) => why.to_string(),
            Ok(agent) => match reserve(cx, &agent, &group).await {
                Ok(()) => return Ok(Next::Done),
                Err(error) if error.cause() == Some(Cause::NodeUnsuitable) => error.to_string(),
                Err(error) if error.cause() == Some(Cause::TryAgain) => {
                    if self.reported.get(key).is_none() {
                        self.reported.insert(key.to_owned(), (), REPORT_PROGRESS_EVERY);
                        let message = format!("on {node}: {error}");
                        cx.events.normal(&request.claim, "Provisioning", message);
                    }
                    return Ok(Next::After(AGENT_RETRY));
                }
                Err(error) => {
                    cx.events.warning(&request.claim, FAILED, &error);
                    let is_infeasible = error.cause() == Some(Cause::Invalid);
                    return if is_infeasible {
                        Ok(Next::After(INFEASIBLE_FOR))
                    } else {
                        Err(error)
                    };
                }
            },
        };
        // A populator chooses the node of its claim once, and no scheduler would choose again.
        if request.class.waits_for_a_pod && pods_waiting_for(cx, key).is_empty() {
            let message = format!(
                "{node} cannot take the claim, and no Pod waits that could be placed elsewhere, so \
                 this is tried again; make room, or delete the claim: {refusal}"
            );
            cx.events.warning(&request.claim, FAILED, message);
            return Ok(Next::After(choice::RECHECK_AFTER));
        }
        self.chooser.reschedule(cx, capacity, node, &group, &refusal).await?;
        Ok(Next::Done)
    }
}

async fn reserve(cx: &Context, agent: &AgentClient, group: &group::Group<'_>) -> Result<()> {
    if let Some(why) = objection(cx, agent, group).await {
        return Err(Cause::NodeUnsuitable.error(why).into());
    }
    // A clone of another of the Pod's claims waits until that has its volume.
    let waits = |request: &&ProvisionRequest| {
        let source = request.claim.spec.as_ref().and_then(|spec| SourceRef::of(spec).ok()?);
        group.selected.iter().any(|other| source == Some(SourceRef::Claim(other.claim.name_any())))
    };
    let (later, requests): (Vec<_>, Vec<_>) = group.selected.iter().partition(waits);
    let calls =
        try_join_all(requests.iter().map(|request| request_for(cx, request, agent))).await?;
    let volumes = agent.reserve(calls).await?;
    // A PV for another node's volume would let this claim mount it, and delete it.
    let is_its_own = |volume: &Volume| {
        VolumeId::parse(&volume.volume_id)
            .is_some_and(|id| cx.registry.holder(id).is_ok_and(|holder| holder.node == agent.node))
    };
    if volumes.len() != requests.len() || !volumes.iter().all(is_its_own) {
        let message = format!("{} named a volume outside its pools", agent.node);
        return Err(Cause::NoAnswer.error(message).into());
    }
    let stored =
        requests.iter().zip(&volumes).map(|(request, volume)| store(cx, agent, request, volume));
    join_all(stored).await.into_iter().collect::<Result<()>>()?;
    if !later.is_empty() {
        return Err(Cause::TryAgain.error("a clone waits for its source").into());
    }
    Ok(())
}

/// Stores the PV even if the claim has gone meanwhile. Kubernetes then releases the PV, and the
/// volume is reclaimed.
async fn store(
    cx: &Context,
    agent: &AgentClient,
    request: &ProvisionRequest,
    volume: &Volume,
) -> Result<()> {
    let (api, name) = (cx.volume_api(), volume_name(&request.claim));
    let mut object = request.persistent_volume(&name, volume)?;
    object.annotations_mut().insert(LAST_NODE.to_owned(), agent.node.clone());
    let stored = match api.create(&PostParams::default(), &object).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => api.get(&name).await?,
        created => created?,
    };
    cx.caches.just_stored.insert(name.clone(), (), CACHE_LAG);
    // If an earlier leader's PV names a volume on another node, this one is an orphan.
    if facts::Volume::of(&stored).is_some_and(|stored| stored.handle == volume.volume_id) {
        let message = format!("made {name} on {}", agent.node);
        cx.events.normal(&request.claim, "ProvisioningSucceeded", message);
        for warning in request.warnings() {
            cx.events.warning(&request.claim, "DoubtfulParameter", warning);
        }
        agent.confirm(&volume.volume_id).await?;
    }
    Ok(())
}

/// Emits an event that explains why a claim gets no volume, where the scheduler says little or
/// nothing.
pub async fn explain_wait(cx: &Context, key: &str) -> Result<Next> {
    let (Some(cached), Some(request)) = (cx.caches.claims.get(key), cx.provision_request(key))
    else {
        return Ok(Next::Done);
    };
    let Some(claim) = cached.unbound() else { return Ok(Next::Done) };
    match request {
        Err(Rejection::Populated(message)) => {
            cx.events.normal(claim, "Provisioning", message);
            Ok(Next::Done)
        }
        Err(Rejection::Invalid(why)) => {
            cx.events.warning(claim, FAILED, why);
            Ok(Next::After(INFEASIBLE_FOR))
        }
        Ok(request) if request.class.waits_for_a_pod && request.selected_node().is_none() => {
            Ok(explain_no_capacity(cx, key, &request).await)
        }
        Ok(_) => Ok(Next::Done),
    }
}
