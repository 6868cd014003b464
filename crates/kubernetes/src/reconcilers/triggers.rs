//! This module decides which change wakes which reconciler.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use holdfast_csi::topology::pool_key;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use super::capacity::NEW_NODE;
use crate::api;
use crate::documents::{self, Document, Stored};
use crate::facts::{Attributes, Claim, Class, Node, Volume, WaitingPod};
use crate::group_snapshot_api::VolumeGroupSnapshotContent;
use crate::moves::Plan;
use crate::names::KEEPS_SNAPSHOT;
use crate::reconcilers::capacity_facts::Capacity;
use crate::reconcilers::context::Context;
use crate::reconcilers::moves::wake_gated_pods;
use crate::reconcilers::queue::Forever;
use crate::reconcilers::replace::Successor;
use crate::reconcilers::snapshot_task::Task;
use crate::reconcilers::{reclaim, standbys};
use crate::snapshot_api::{VolumeSnapshot, VolumeSnapshotContent};

/// The scheduler gets this long to place a Pod before the wait is explained.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);

/// The delay lets other PVs be rebound too, since a sweep looks at all of a node's volumes.
const SWEEP_AFTER: Duration = Duration::from_secs(2);

pub fn triggers<'a>(cx: &'a Context, client: &Client) -> Vec<Forever<'a>> {
    let on_claim = |key: &str, claim: &Claim| wake_claim(cx, key, claim);
    let on_volume = |name: &str, volume: &Volume| {
        if reclaim::step(volume).is_some() {
            cx.queues.reclaim.add(name);
        }
        if volume.is_misplaced || volume.is_being_replaced {
            cx.queues.replace.add(name);
        }
        if volume.is_rebound
            && let Some(record) = &volume.record
            && let Ok(holder) = cx.registry.holder_of_pool(record.ownership.pool)
        {
            cx.queues.orphans.add_after(&holder.node, SWEEP_AFTER);
        }
        if volume.record.as_ref().is_some_and(|record| record.promotion.is_some()) {
            cx.queues.promotions.add(name);
        }
        standbys::wake_for(cx, volume);
        cx.caches.just_stored.remove(&name.to_owned());
        wake_owners(cx);
        if let Some(key) = &volume.claim
            && let Some(claim) = cx.caches.claims.get(key)
        {
            wake_claim(cx, key, &claim);
        }
    };
    let on_class = |_: &str, _: &Class| {
        wake_claims(cx, |claim| claim.unbound().is_some());
        cx.queues.capacity.add(NEW_NODE);
        cx.registry.nodes().iter().for_each(|(node, _)| cx.queues.capacity.add(node));
    };
    let on_attributes = |_: &str, _: &Attributes| wake_claims(cx, |_| true);
    let on_node = |name: &str, _: &Node| {
        cx.caches.silent.clear();
        wake_standbys(cx);
        wake_owners(cx);
        cx.queues.labels.add(name);
        cx.queues.protection.add(name);
        cx.queues.capacity.add(name);
    };
    let on_pod = |key: &str, pod: &WaitingPod| {
        cx.queues
            .waiting_pods
            .add_after(key, if pod.is_gated { Duration::ZERO } else { EXPLAIN_AFTER });
        pod.claims.iter().for_each(|claim| cx.queues.explain.add_after(claim, EXPLAIN_AFTER));
    };
    let on_capacity = |_: &str, capacity: &Capacity| cx.queues.capacity.add(&capacity.node);
    let on_content = |name: &str, task: &Task| {
        if *task != Task::Nothing {
            cx.queues.contents.add(name);
        }
    };
    let on_group_content = |name: &str, task: &Task| {
        if *task != Task::Nothing {
            cx.queues.group_contents.add(name);
        }
    };
    let on_plan = |key: &str, plan: &Plan| {
        cx.queues.plans.add(key);
        if cx.caches.plans.get(key).is_none() {
            plan.claim_keys().for_each(|claim| cx.queues.move_requests.add(&claim));
            cx.gauges.moves.lock().retain(|id, _| plan.members.iter().all(|one| one.id != *id));
        }
        wake_gated_pods(cx);
    };
    let on_successor = |_: &str, successor: &Successor| cx.queues.replace.add(successor.name());
    let task_of = |content: VolumeSnapshotContent| Task::of(&content);
    let group_task_of = |content: VolumeGroupSnapshotContent| Task::of(&content);
    let is_kept = |one: VolumeSnapshot| api::has_finalizer(&one, KEEPS_SNAPSHOT).then_some(());
    let on_kept = |key: &str, (): &()| cx.queues.kept_snapshots.add(key);
    let (caches, all) = (&cx.caches, Config::default);
    let (waiting, published) =
        (all().fields(WaitingPod::SELECTOR), all().labels(Capacity::SELECTOR));
    let capacities = Api::default_namespaced(client.clone());
    vec![
        Box::pin(caches.claims.follow(api::all(client), all(), Claim::of, on_claim)),
        Box::pin(caches.volumes.follow(api::all(client), all(), |pv| Volume::of(&pv), on_volume)),
        Box::pin(caches.classes.follow(api::all(client), all(), Class::of, on_class)),
        Box::pin(caches.attributes.follow(api::all(client), all(), Attributes::of, on_attributes)),
        Box::pin(caches.nodes.follow(api::all(client), all(), Node::of, on_node)),
        Box::pin(caches.pods.follow(api::all(client), waiting, WaitingPod::of, on_pod)),
        Box::pin(caches.capacities.follow(capacities, published, Capacity::of, on_capacity)),
        Box::pin(caches.contents.follow(api::all(client), all(), task_of, on_content)),
        Box::pin(caches.group_contents.follow(
            api::all(client),
            all(),
            group_task_of,
            on_group_content,
        )),
        Box::pin(caches.kept_snapshots.follow(api::all(client), all(), is_kept, on_kept)),
        Box::pin(caches.plans.follow(
            documents::api(client),
            all().labels(&Plan::selector()),
            Stored::facts,
            on_plan,
        )),
        Box::pin(caches.successors.follow(
            documents::api(client),
            all().labels(&Successor::selector()),
            Stored::facts,
            on_successor,
        )),
        Box::pin(follow_agents(cx)),
    ]
}

/// Wakes the search for silent owners after a delay, since that looks at every PV.
fn wake_owners(cx: &Context) {
    cx.queues.owners.add_after("all", Duration::from_millis(300));
}

fn wake_standbys(cx: &Context) {
    cx.queues.all_standbys.add_after("all", Duration::from_millis(300));
}

fn wake_claim(cx: &Context, key: &str, claim: &Claim) {
    match claim {
        Claim::Unbound(_) => {
            cx.queues.provision.add(key);
            cx.queues.explain.add_after(key, EXPLAIN_AFTER);
        }
        Claim::Changing { volume, growth, wanted_class, is_kept, move_request, is_moving } => {
            let is_ours = cx.caches.volumes.get(volume).is_some();
            if is_ours && *is_kept {
                cx.queues.kept_claims.add(key);
            }
            if is_ours && (move_request.is_some() || *is_moving) {
                cx.queues.move_requests.add(key);
            }
            if is_ours && growth.is_some() {
                cx.queues.expand.add(key);
            }
            if is_ours && wanted_class.is_some() {
                cx.queues.modify.add(key);
            }
        }
    }
}

fn wake_claims(cx: &Context, wanted: impl Fn(&Claim) -> bool) {
    cx.caches.claims.select(wanted).iter().for_each(|(key, claim)| wake_claim(cx, key, claim));
}

async fn follow_agents(cx: &Context) -> Infallible {
    let mut known_pools = HashMap::new();
    let mut changes = cx.registry.changes();
    let everyone = || cx.registry.nodes().into_iter().map(|(node, _)| node).collect();
    let mut changed: Vec<String> = everyone();
    loop {
        for node in changed {
            cx.queues.capacity.add(&node);
            cx.queues.protection.add(&node);
            let Ok(agent) = cx.registry.agent(&node) else {
                cx.queues.labels.add(&node);
                known_pools.remove(&node);
                continue;
            };
            let pools: Vec<_> = agent.state.pools.iter().map(|pool| pool.uuid.clone()).collect();
            if known_pools.insert(node.clone(), pools.clone()) != Some(pools) {
                wake_owners(cx);
                wake_standbys(cx);
                cx.queues.capacity.add(NEW_NODE);
                cx.queues.orphans.add(&node);
                cx.queues.labels.add(&node);
                for label in agent.pools().map(pool_key) {
                    let labelled = cx.caches.nodes.select(|node| node.labels.contains_key(&label));
                    labelled.iter().for_each(|(name, _)| cx.queues.labels.add(name));
                }
            }
        }
        // An error means that some changes were missed.
        changed = changes.recv().await.map_or_else(|_| everyone(), |node| vec![node]);
    }
}
