//! This reconciler looks after Pods that have no node yet. It lifts the gate of one whose volumes
//! are no longer being handed over, whatever has become of their move. It also asks for the move of
//! a volume with `onDrain: move` whose Pod was evicted without one.

use std::time::Duration;

use holdfast_csi::topology::pool_key;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::json;

use crate::admission::pinned_to;
use crate::api;
use crate::error::Result;
use crate::facts::{Node, Volume, WaitingPod};
use crate::moves::{GATE, Plan, Request, Status, Step};
use crate::pods;
use crate::reconcilers::context::Context;
use crate::reconcilers::queue::Next;

const RETRY_MOVE_AFTER: Duration = Duration::from_secs(60);

pub fn wake_gated_pods(cx: &Context) {
    cx.caches
        .pods
        .select(|pod| pod.is_gated)
        .iter()
        .for_each(|(key, _)| cx.queues.waiting_pods.add(key));
}

pub async fn attend_to_pod(cx: &Context, key: &str) -> Result<Next> {
    let Some(pod) = cx.caches.pods.get(key) else { return Ok(Next::Done) };
    if !pod.is_gated {
        return follow_drain(cx, &pod).await;
    }
    cx.caches.plans.filled().await;
    let holds = |plan: &Plan| {
        plan.step != Step::Copy && plan.claim_keys().any(|own| pod.claims.contains(&own))
    };
    if cx.caches.plans.select(holds).is_empty() {
        lift_gate(cx, key).await?;
    }
    Ok(Next::Done)
}

/// The Pod is tied to its volumes' node in the same step, since the scheduler may still have an old
/// PV in its cache, and an availability volume's PV names no node.
async fn lift_gate(cx: &Context, key: &str) -> Result<()> {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let api = Api::<Pod>::namespaced(cx.client.clone(), namespace);
    let Some(pod) = api.get_opt(name).await?.filter(pods::is_gated) else { return Ok(()) };
    let mut records = Vec::new();
    for claim in pods::claim_keys(&pod) {
        records.extend(cx.read_bound(&claim).await?.and_then(|bound| bound.record));
    }
    let has_all = |node: &Node| {
        node.is_open()
            && records.iter().all(|one| node.labels.contains_key(&pool_key(one.ownership.pool)))
    };
    // An availability volume is no reason for a Pod to fit nowhere.
    let can_join_all = !cx.caches.nodes.select(has_all).is_empty();
    let binding = records.iter().filter(|record| can_join_all || !record.is_movable);
    let pools: Vec<_> = binding.map(|record| record.ownership.pool).collect();
    let mut changes = if pools.is_empty() { json!({}) } else { pinned_to(&pod, &pools)? };
    changes["spec"]["schedulingGates"] = json!([{"name": GATE, "$patch": "delete"}]);
    api::patch(&api, &pod, changes).await.map(drop)
}

/// An eviction that came while Holdfast was down, or that could not wait any longer, leaves the
/// successor waiting for a node that is cordoned.
async fn follow_drain(cx: &Context, pod: &WaitingPod) -> Result<Next> {
    let drained = cx.caches.nodes.select(|node| node.is_being_drained && node.is_live());
    if drained.is_empty() {
        return Ok(Next::Done);
    }
    let is_its =
        |volume: &Volume| volume.claim.as_ref().is_some_and(|key| pod.claims.contains(key));
    let volumes = cx.caches.volumes.select(is_its);
    let tied: Vec<_> = volumes
        .iter()
        .filter_map(|(_, volume)| Some((volume.claim.as_ref()?, volume.record.as_ref()?)))
        .filter(|(_, record)| !record.is_movable)
        .collect();
    let is_drained =
        |pool| drained.iter().any(|(_, node)| node.labels.contains_key(&pool_key(pool)));
    let Some((claim, record)) = tied.first() else { return Ok(Next::Done) };
    if !tied.iter().all(|(_, record)| record.moves_on_drain) || !is_drained(record.ownership.pool) {
        return Ok(Next::Done);
    }
    let Some(bound) = cx.read_bound(claim).await? else { return Ok(Next::After(RETRY_MOVE_AFTER)) };
    let is_too_soon =
        |status: Status| !status.phase.has_ended() || status.has_failed_within(RETRY_MOVE_AFTER);
    if bound.record.is_some_and(|now| is_drained(now.ownership.pool))
        && Request::of(&bound.claim).is_none()
        && !Status::of(&bound.claim).is_some_and(is_too_soon)
    {
        Request::for_drain().make(&cx.client, &bound.claim).await?;
    }
    Ok(Next::After(RETRY_MOVE_AFTER))
}
