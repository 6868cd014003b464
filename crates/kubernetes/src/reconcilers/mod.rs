//! The leader runs these reconcilers. Watches fill the caches and add keys to the queues, and each
//! queue has a reconciler that brings one object to its desired state. A reconciler that remembers
//! something between calls is a struct, and the others are functions. All run in one task, which
//! ends when this replica stops leading.

mod capacity;
mod capacity_facts;
mod conditions;
mod contents;
mod context;
mod copies;
mod drift;
mod expand;
mod group_snapshots;
mod labels;
mod lost;
mod modify;
mod moves;
mod namespace;
mod orphans;
mod promotion;
mod protection;
mod provision;
mod queue;
mod reclaim;
mod replace;
mod snapshot_task;
mod snapshots;
mod sources;
mod standbys;
mod triggers;

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_all;
use kube::Client;

use self::capacity::{CapacityPublisher, NEW_NODE};
pub use self::context::Context;
use self::expand::Expander;
use self::modify::Modifier;
use self::moves::{Mover, Planner};
use self::orphans::OrphanSweeper;
use self::provision::Provisioner;
pub use self::snapshot_task::Content;
use self::sources::release_source;
use crate::sources::SourceRef;

pub async fn run(cx: Context, watches: &Client) -> Infallible {
    let mut all = triggers::triggers(&cx, watches);
    all.push(reconcile_all(&cx).boxed_local());
    select_all(all).await.0
}

async fn reconcile_all(cx: &Context) -> Infallible {
    let Context { caches, queues, .. } = cx;
    tokio::join!(
        caches.claims.filled(),
        caches.volumes.filled(),
        caches.classes.filled(),
        // A cluster may have the API for VolumeAttributesClasses turned off.
        tokio::time::timeout(Duration::from_secs(5), caches.attributes.filled()).map(drop),
        caches.nodes.filled(),
        caches.pods.filled(),
        caches.capacities.filled(),
    );
    queues.capacity.add(NEW_NODE);
    if cx.settings.labels_namespace {
        queues.namespace.add(cx.client.default_namespace());
    }
    let (provisioner, capacity) = (Provisioner::default(), CapacityPublisher::default());
    let (expander, modifier) = (Expander::default(), Modifier::default());
    let sweeper = OrphanSweeper::default();
    let (planner, mover) = (Planner::default(), Mover::default());
    let all = [
        queues.protection.run("protect", async |node| protection::protect(cx, node).await),
        queues.namespace.run("namespace", async |name| namespace::label_namespace(cx, name).await),
        queues
            .provision
            .run("provision", async |key| provisioner.provision(cx, &capacity, key).await),
        queues.explain.run("explain", async |claim| provision::explain_wait(cx, claim).await),
        queues.reclaim.run("reclaim", async |volume| reclaim::reclaim(cx, volume).await),
        queues.expand.run("expand", async |claim| expander.expand(cx, claim).await),
        queues.modify.run("modify", async |claim| modifier.modify(cx, claim).await),
        queues.capacity.run("capacity", async |node| capacity.publish_capacity(cx, node).await),
        queues.labels.run("labels", async |node| labels::correct_labels(cx, node).await),
        queues.owners.run("owners", async |_| Ok(lost::find_silent_owners(cx))),
        queues.lost.run("lost", async |volume| lost::reconcile_owner(cx, volume).await),
        queues.contents.run("snapshot", async |name| snapshots::reconcile_content(cx, name).await),
        queues
            .group_contents
            .run("group snapshot", async |name| group_snapshots::reconcile_content(cx, name).await),
        queues
            .kept_claims
            .run("release", async |key| release_source(cx, key, SourceRef::Claim).await),
        queues.kept_snapshots.run("release", async |key| {
            caches.contents.filled().await;
            release_source(cx, key, SourceRef::Snapshot).await
        }),
        queues.move_requests.run("plan", async |claim| planner.plan(cx, claim).await),
        queues.plans.run("move", async |plan| mover.advance(cx, plan).await),
        queues.replace.run("replace", async |volume| replace::replace(cx, volume).await),
        queues.waiting_pods.run("gate", async |pod| moves::attend_to_pod(cx, pod).await),
        queues.standbys.run("standbys", async |node| standbys::protect(cx, node).await),
        queues.all_standbys.run("standbys", async |_| Ok(standbys::wake_all(cx))),
        queues.promotions.run("promote", async |volume| promotion::promote(cx, volume).await),
        queues.orphans.run("orphans", async |node| sweeper.sweep(cx, node).await),
    ];
    select_all(all).await.0
}
