//! The leader's work. Watches fill the caches and wake the queues; each queue has a module
//! that brings one object to where it should be. All of it is one task, which ends with the lead.

mod capacity;
mod conditions;
mod copies;
mod expand;
mod labels;
mod lost;
mod modify;
mod namespace;
mod notes;
mod orphans;
mod protection;
mod provision;
mod queue;
mod reclaim;
mod snapshots;
mod triggers;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, select_all};
use holdfast_control::{Directory, Member, Unroutable};
use holdfast_host::ExpiringMap;
use holdfast_peer::{CallResult, Cause};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Client, ResourceExt};

use self::queue::Queue;
use crate::Controller;
use crate::error::Result;
use crate::events::Events;
use crate::facts::{Attributes, Claim, Class, Node, Volume, WaitingPod};
use crate::owner_record::Tenure;
use crate::sources::Wanted;
use crate::stopwatches::Stopwatches;
use crate::watch::Cache;

/// Longer than an upgrade of an agent takes.
const AGENT_MAY_BE_AWAY_FOR: Duration = Duration::from_secs(30);
/// What is infeasible is tried again after this, since room may have been made.
const INFEASIBLE_FOR: Duration = Duration::from_secs(300);

pub struct Clients {
    pub calls: Client,
    pub watches: Client,
}

#[derive(Default)]
struct Caches {
    claims: Cache<Claim>,
    volumes: Cache<Volume>,
    classes: Cache<Class>,
    attributes: Cache<Attributes>,
    nodes: Cache<Node>,
    pods: Cache<WaitingPod>,
    offers: Cache<capacity::Offer>,
    contents: Cache<snapshots::Task>,
    /// Those that have the finalizer that keeps them for a restore.
    kept_snapshots: Cache<()>,
}

#[derive(Default)]
struct Queues {
    provision: Queue,
    explain: Queue,
    reclaim: Queue,
    expand: Queue,
    modify: Queue,
    capacity: Queue,
    labels: Queue,
    protection: Queue,
    namespace: Queue,
    orphans: Queue,
    /// Its one key stands for all nodes.
    owners: Queue,
    lost: Queue,
    contents: Queue,
    kept_claims: Queue,
    kept_snapshots: Queue,
}

struct Loops<'a> {
    controller: &'a Controller,
    directory: &'a Directory,
    client: &'a Client,
    events: &'a Events,
    caches: Caches,
    queues: Queues,
    /// By node, since its agent could last be reached.
    absences: Stopwatches,
    provisioning: provision::State,
    capacity: capacity::State,
    /// By name, the PVs of silent owners as they were last woken.
    silent: ExpiringMap<String, Arc<Volume>>,
    expansion: expand::State,
    modification: modify::State,
    orphans: orphans::State,
}

type Forever<'a> = LocalBoxFuture<'a, Infallible>;

pub async fn run(controller: &Controller, clients: &Clients, events: &Events) -> Infallible {
    let loops = Loops {
        controller,
        directory: &controller.directory,
        client: &clients.calls,
        events,
        caches: Caches::default(),
        queues: Queues::default(),
        absences: Stopwatches::default(),
        provisioning: Default::default(),
        capacity: Default::default(),
        silent: Default::default(),
        expansion: Default::default(),
        modification: Default::default(),
        orphans: Default::default(),
    };
    let mut all = loops.triggers(&clients.watches);
    all.push(loops.work().boxed_local());
    select_all(all).await.0
}

impl Loops<'_> {
    async fn work(&self) -> Infallible {
        let Caches { claims, volumes, classes, attributes, nodes, pods, offers, .. } = &self.caches;
        tokio::join!(
            claims.filled(),
            volumes.filled(),
            classes.filled(),
            // A cluster may have their API turned off.
            tokio::time::timeout(Duration::from_secs(5), attributes.filled()).map(drop),
            nodes.filled(),
            pods.filled(),
            offers.filled(),
        );
        let Queues {
            provision,
            explain,
            reclaim,
            expand,
            modify,
            capacity,
            labels,
            protection,
            namespace,
            orphans,
            owners,
            lost,
            contents,
            kept_claims,
            kept_snapshots,
        } = &self.queues;
        capacity.add(capacity::NEW_NODE);
        if self.controller.settings.labels_namespace {
            namespace.add(self.client.default_namespace());
        }
        select_all([
            protection.run("protect", async |node| self.protect(node).await).boxed_local(),
            namespace.run("namespace", async |name| self.label_namespace(name).await).boxed_local(),
            provision.run("provision", async |claim| self.provision(claim).await).boxed_local(),
            explain.run("explain", async |claim| self.explain_wait(claim).await).boxed_local(),
            reclaim.run("reclaim", async |volume| self.reclaim(volume).await).boxed_local(),
            expand.run("expand", async |claim| self.expand(claim).await).boxed_local(),
            modify.run("modify", async |claim| self.modify(claim).await).boxed_local(),
            capacity.run("capacity", async |node| self.publish_capacity(node).await).boxed_local(),
            labels.run("labels", async |node| self.correct_labels(node).await).boxed_local(),
            owners.run("owners", async |_| Ok(self.find_silent_owners())).boxed_local(),
            lost.run("lost", async |volume| self.attend_to_silent_owner(volume).await)
                .boxed_local(),
            contents
                .run("snapshot", async |content| self.attend_to_content(content).await)
                .boxed_local(),
            kept_claims
                .run("release", async |key| self.release_source(key, Wanted::Claim).await)
                .boxed_local(),
            kept_snapshots
                .run("release", async |key| {
                    self.caches.contents.filled().await;
                    self.release_source(key, Wanted::Snapshot).await
                })
                .boxed_local(),
            orphans.run("orphans", async |node| self.sweep(node).await).boxed_local(),
        ])
        .await
        .0
    }

    fn volume_api(&self) -> Api<PersistentVolume> {
        Api::all(self.client.clone())
    }

    fn claim_api(&self, claim: &PersistentVolumeClaim) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default())
    }

    async fn read_claim(&self, key: &str) -> Result<Option<PersistentVolumeClaim>> {
        let Some((namespace, name)) = key.split_once('/') else { return Ok(None) };
        Ok(Api::namespaced(self.client.clone(), namespace).get_opt(name).await?)
    }

    /// A claim and its PV as they are now, if they are bound to each other and are Holdfast's.
    async fn read_bound(&self, key: &str) -> Result<Option<Bound>> {
        let Some(claim) = self.read_claim(key).await? else { return Ok(None) };
        let name = claim.spec.as_ref().and_then(|spec| crate::facts::named(&spec.volume_name));
        let Some(name) = name else { return Ok(None) };
        let Some(volume) = self.volume_api().get_opt(name).await? else { return Ok(None) };
        let holder = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.clone());
        let ours =
            Volume::of(&volume).filter(|ours| ours.phase == "Bound" && holder == claim.uid());
        Ok(ours.map(|Volume { handle, tenure, .. }| Bound { claim, volume, handle, tenure }))
    }

    /// The agent that has the volume's current copy, ready for a change.
    async fn holder(&self, tenure: Option<&Tenure>) -> CallResult<Member> {
        let unreadable = || {
            Cause::NotFound.error(
                "the PV's volumeHandle or annotations are not as Holdfast writes them; correct them",
            )
        };
        let Tenure { id, ownership, timeouts, is_movable, .. } = tenure.ok_or_else(unreadable)?;
        let holder = self.directory.holder_of_pool(ownership.pool)?;
        if *is_movable {
            holder.settle(*id, *ownership, timeouts).await?;
        }
        Ok(holder)
    }

    /// A node's agent. Or else why there is none, and how much longer that is no cause to act.
    fn agent(&self, node: &str) -> std::result::Result<Member, (Unroutable, Option<Duration>)> {
        let patience = || AGENT_MAY_BE_AWAY_FOR.checked_sub(self.absences.read(node));
        let found = self.directory.member(node).map_err(|why| (why, patience()));
        found.inspect(|_| self.absences.reset(node))
    }
}

struct Bound {
    claim: PersistentVolumeClaim,
    volume: PersistentVolume,
    handle: String,
    tenure: Option<Tenure>,
}
