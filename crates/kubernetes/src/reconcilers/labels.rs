//! This reconciler maintains the Node labels by which the scheduler finds a volume, and avoids a
//! node with no agent. Kubelet adds a pool's label, but never removes one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_control::Unroutable;
use holdfast_csi::topology::{pool_key, pool_of_key};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, Patch};
use serde_json::json;

use super::queue::Next;
use crate::admission::ADDED;
use crate::error::Result;
use crate::names::NO_AGENT;
use crate::pods::can_be_replaced;
use crate::reconcilers::context::Context;
use crate::{api, events};

const RECHECK_AFTER: Duration = Duration::from_secs(10);

pub async fn correct_labels(cx: &Context, name: &str) -> Result<Next> {
    let Some(node) = cx.caches.nodes.get(name) else { return Ok(Next::Done) };
    let agent = cx.registry.agent(name).ok();
    // A pool that cannot be read has no known UUID, and may be the one that a label names.
    let knows_all =
        agent.as_ref().is_some_and(|agent| agent.pools().count() == agent.state.pools.len());
    let held: Vec<_> = agent.iter().flat_map(|agent| agent.pools()).collect();
    let labelled = node.labels.keys().filter_map(|key| pool_of_key(key));
    let (mut changes, mut next) = (BTreeMap::new(), Next::Done);
    for pool in labelled.chain(held.iter().copied()).collect::<BTreeSet<_>>() {
        let objection = match cx.registry.holder_of_pool(pool) {
            Ok(holder) if holder.node == name => None,
            Ok(holder) => Some(format!("the pool {pool} is now on {}", holder.node)),
            Err(Unroutable::NoPool(_)) if !knows_all => continue,
            Err(Unroutable::NoPool(_)) => Some(format!(
                "the node no longer has the pool {pool}; Pods that need its volumes wait until it is back"
            )),
            // Nobody can tell which copy is the current one, so no Pod is sent to either.
            Err(twice) => {
                next = Next::After(RECHECK_AFTER);
                Some(twice.to_string())
            }
        };
        match (objection, node.labels.contains_key(&pool_key(pool))) {
            (Some(why), true) => {
                cx.events.warning(&events::node(name), "PoolLabelRemoved", why);
                changes.insert(pool_key(pool), None);
            }
            // Until kubelet has registered the agent, no Pod should be sent there.
            (None, false) if node.has_agent() => {
                changes.insert(pool_key(pool), Some("true"));
            }
            _ => {}
        }
    }
    // A node that is still starting must not look unfit, or an autoscaler would add another.
    let lacks_agent = match cx.agent(name) {
        Err((Unroutable::NoAgent(_), grace)) if node.is_ready => {
            grace.inspect(|_| next = Next::After(RECHECK_AFTER));
            grace.is_none().then_some(true)
        }
        Err((Unroutable::NoAgent(_), _)) => None,
        _ => Some(false),
    };
    if let Some(lacks_agent) = lacks_agent
        && lacks_agent != node.labels.contains_key(NO_AGENT)
    {
        changes.insert(NO_AGENT.to_owned(), lacks_agent.then_some("true"));
    }
    if !changes.is_empty() {
        tracing::info!(node = name, ?changes, "correcting labels");
        let patch = Patch::Merge(json!({"metadata": {"labels": changes}}));
        api::all::<Node>(&cx.client).patch_metadata(name, &api::as_controller(), &patch).await?;
    }
    if node.labels.contains_key(NO_AGENT) && !node.has_agent() {
        reschedule_pods(cx, name).await?;
    }
    Ok(next)
}

/// Deletes the Pods that were placed on a new node before it was known to get no agent.
async fn reschedule_pods(cx: &Context, node: &str) -> Result<()> {
    let avoids_it = |pod: Pod| {
        let has_rule = pod.annotations().get(ADDED).is_some_and(|rules| rules.contains(NO_AGENT));
        (has_rule && can_be_replaced(&pod)).then_some(pod)
    };
    let waiting =
        ListParams::default().fields(&format!("spec.nodeName={node},status.phase=Pending"));
    for pod in api::list(&api::all(&cx.client), waiting, avoids_it).await? {
        let message = format!(
            "{node} runs no agent of Holdfast's, so the Pod is deleted, to start elsewhere"
        );
        cx.events.warning(&pod, "NodeHasNoAgent", message);
        api::delete(&api::beside(&cx.client, &pod), &pod, DeleteParams::default()).await?;
    }
    Ok(())
}
