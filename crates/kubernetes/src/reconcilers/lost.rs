//! These reconcilers handle the volumes of silent or lost nodes, and never call such a node.
//!
//! They delete the Pods that can start elsewhere. The volumes follow when they are staged.

use std::collections::HashSet;
use std::time::Duration;

use holdfast_control::liveness::Liveness;
use holdfast_csi::topology::{pool_key, pool_of_key};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::DeleteParams;
use uuid::Uuid;

use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::facts::{Node, Volume, claim_uid};
use crate::failover::liveness;
use crate::pods::{self, can_be_replaced};
use crate::reconcilers::context::Context;

const RESYNC_EVERY: Duration = Duration::from_secs(60);

/// Wakes the PVs whose owner is not live, or was not when they were last looked at.
pub fn find_silent_owners(cx: &Context) -> Next {
    let mut live = HashSet::new();
    for (name, node) in cx.caches.nodes.select(Node::is_live) {
        let labelled = node.labels.keys().filter_map(|key| pool_of_key(key));
        live.extend(labelled.filter(|pool| liveness::has_pool(&cx.registry, &name, &node, *pool)));
    }
    let needs_check = |volume: &Volume| {
        volume.record.as_ref().is_some_and(|record| {
            !live.contains(&record.ownership.pool)
                || record.silent_since.is_some()
                || record.is_abandoned
        })
    };
    for (name, volume) in cx.caches.volumes.select(needs_check) {
        let pool = volume.record.as_ref().map(|record| record.ownership.pool);
        // A PV whose owner stays silent is already queued by its own timer.
        if pool.is_some_and(|pool| live.contains(&pool))
            || cx.caches.silent.get(&name).is_none_or(|seen| seen != volume)
        {
            cx.caches.silent.insert(name.clone(), volume, RESYNC_EVERY);
            cx.queues.lost.add(&name);
        }
    }
    Next::Done
}

pub async fn reconcile_owner(cx: &Context, name: &str) -> Result<Next> {
    let Some(object) = cx.volume_api().get_opt(name).await? else { return Ok(Next::Done) };
    let Some(Volume { record: Some(record), phase, claim, .. }) = Volume::of(&object) else {
        return Ok(Next::Done);
    };
    let liveness = cx.liveness(&object, &record).await?;
    let claim = match claim.filter(|_| phase == "Bound" && liveness != Liveness::Live) {
        Some(key) => cx.read_claim(&key).await?,
        None => None,
    };
    let claim = claim.filter(|claim| claim.uid() == claim_uid(&object));
    match (liveness, &claim) {
        (Liveness::Live, _) => {
            cx.caches.silent.remove(&name.to_owned());
            return Ok(Next::Done);
        }
        (Liveness::Silent(left), _) => {
            return Ok(Next::After(
                left.saturating_add(Duration::from_millis(50)).min(RESYNC_EVERY),
            ));
        }
        (Liveness::Undecided, _) => {
            let message = "the volume's node is silent, but so are or were most nodes, so it is not given \
                    up on; check the control plane and the network. If the node is really off, taint it with \
                    node.kubernetes.io/out-of-service";
            claim.inspect(|claim| cx.events.warning(claim, "VolumeNodeSilent", message));
            return Ok(Next::After(record.timeouts.lost_after().min(RESYNC_EVERY)));
        }
        (Liveness::Lost, None) => cx.queues.reclaim.add(name),
        (Liveness::Lost, Some(claim)) if record.is_movable => {
            evict_pods(cx, claim, &pool_key(record.ownership.pool)).await?
        }
        (Liveness::Lost, Some(claim)) if record.is_abandoned => abandon_claim(cx, claim).await?,
        (Liveness::Lost, Some(claim)) => {
            let (pool, name) = (record.ownership.pool, claim.name_any());
            let first = pool_failure(cx, pool).unwrap_or_else(|| {
                    format!("the node that has the pool {pool} is lost; bring it back, or attach its disks to another")
                });
            let last_resort = match record.ownership.standbys().next() {
                Some(_) => {
                    format!("To go on from its standby, run `kubectl holdfast promote {name}`")
                }
                None => format!("Only to give up its data, run `kubectl holdfast abandon {name}`"),
            };
            let message = format!(
                "{first}. The volume waits until its disks return, under any node name. {last_resort}"
            );
            cx.events.warning(claim, "VolumeNodeLost", message);
        }
    }
    Ok(Next::After(RESYNC_EVERY))
}

/// Returns the agent's error, if the pool's node is reachable and cannot read one of its pools.
fn pool_failure(cx: &Context, pool: Uuid) -> Option<String> {
    let (node, _) =
        cx.caches.nodes.select(|node| node.labels.contains_key(&pool_key(pool))).pop()?;
    let agent = cx.registry.agent(&node).ok()?;
    agent.pool_failures().next().map(|why| format!("on {node}, {why}"))
}

/// Deletes the Pod, by force unless its node is live. A lost node cannot confirm that a Pod has
/// ended, and nothing would replace the Pod until then.
pub async fn remove_pod(cx: &Context, pod: &Pod) -> Result<()> {
    let node = pods::node_of(pod).and_then(|node| cx.caches.nodes.get(node));
    let is_live = node.is_some_and(|node| node.is_live());
    let how =
        if is_live { DeleteParams::default() } else { DeleteParams::default().grace_period(0) };
    tracing::warn!(
        namespace = pod.namespace(),
        pod = pod.name_any(),
        "deleting a Pod whose volume's node is lost, with no unmount"
    );
    api::delete(&api::beside(&cx.client, pod), pod, how).await
}

/// Returns whether the Pod is on the pool's node, or admission has tied it to that node.
pub fn is_tied_to(cx: &Context, pod: &Pod, pool_label: &str) -> bool {
    let affinity =
        pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.node_affinity.as_ref());
    let mut rules = affinity.into_iter().flat_map(crate::admission::required_rules);
    match pods::node_of(pod).and_then(|node| cx.caches.nodes.get(node)) {
        Some(node) => node.labels.contains_key(pool_label),
        None => rules.any(|rule| rule.key == pool_label),
    }
}

async fn evict_pods(cx: &Context, claim: &PersistentVolumeClaim, pool_label: &str) -> Result<()> {
    let users = pods::users(&cx.client, claim, None).await?;
    for pod in users.iter().filter(|pod| can_be_replaced(pod)) {
        if is_tied_to(cx, pod, pool_label) && has_only_lost_movable_volumes(cx, pod).await? {
            remove_pod(cx, pod).await?;
            let name = pod.name_any();
            let message =
                format!("the volume's node is lost; the Pod {name} is deleted, to start elsewhere");
            cx.events.warning(claim, "VolumeNodeLost", message);
        }
    }
    Ok(())
}

/// Returns whether each of the Pod's Holdfast volumes can move, and has an owner that is live or
/// known to be lost. Otherwise the Pod's successor could only wait.
async fn has_only_lost_movable_volumes(cx: &Context, pod: &Pod) -> Result<bool> {
    let keys = pods::claim_keys(pod);
    let is_its = |volume: &Volume| {
        volume.phase == "Bound" && volume.claim.as_ref().is_some_and(|key| keys.contains(key))
    };
    for (name, _) in cx.caches.volumes.select(is_its) {
        let object = cx.volume_api().get(&name).await?;
        let record =
            Volume::of(&object).and_then(|volume| volume.record).filter(|record| record.is_movable);
        let Some(record) = record else { return Ok(false) };
        if let Liveness::Silent(_) | Liveness::Undecided = cx.liveness(&object, &record).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The claim goes first, so that no new Pod is placed with it.
async fn abandon_claim(cx: &Context, claim: &PersistentVolumeClaim) -> Result<()> {
    let message = "an operator has given up its data; the claim and its Pods are deleted";
    cx.events.warning(claim, "VolumeAbandoned", message);
    api::delete(&cx.claim_api(claim), claim, DeleteParams::default()).await?;
    for pod in pods::users(&cx.client, claim, None).await? {
        remove_pod(cx, &pod).await?;
    }
    Ok(())
}
