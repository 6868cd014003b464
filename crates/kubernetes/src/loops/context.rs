//! What all reconcilers share: the clients, the caches, and the queues by which they wake each other.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use holdfast_control::liveness::Liveness;
use holdfast_control::{AgentClient, AgentRegistry, Unroutable};
use holdfast_host::ExpiringMap;
use holdfast_peer::{CallResult, Cause};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Client, ResourceExt};

use crate::api;
use crate::error::Result;
use crate::events::Events;
use crate::facts::{Attributes, Claim, Class, Node, Volume, WaitingPod, claim_uid};
use crate::failover::liveness;
use crate::loops::offer::Offer;
use crate::loops::queue::Queue;
use crate::loops::snapshot_task::Task;
use crate::owner_record::OwnerRecord;
use crate::provision_request::{ProvisionRequest, Unfit, volume_name};
use crate::settings::{Gauges, Settings};
use crate::snapshot_api::VolumeSnapshotContent;
use crate::stopwatches::Stopwatches;
use crate::watch::Cache;

/// An agent may be away for this long before anything is done about it. An upgrade takes less.
pub const AGENT_MAY_BE_AWAY_FOR: Duration = Duration::from_secs(30);
/// An infeasible request is tried again after this time, since space may have been freed.
pub const INFEASIBLE_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Caches {
    pub claims: Cache<Claim>,
    pub volumes: Cache<Volume>,
    pub classes: Cache<Class>,
    pub attributes: Cache<Attributes>,
    pub nodes: Cache<Node>,
    pub pods: Cache<WaitingPod>,
    pub offers: Cache<Offer>,
    pub contents: Cache<Task>,
    /// Those that have the finalizer that keeps them for a restore.
    pub kept_snapshots: Cache<()>,
    /// The names of the PVs that have been created, and have not reached the cache yet.
    pub just_stored: ExpiringMap<String, ()>,
    /// The PVs of silent owners, by name, as they were when they were last queued.
    pub silent: ExpiringMap<String, Arc<Volume>>,
}

#[derive(Default)]
pub struct Queues {
    pub provision: Queue,
    pub explain: Queue,
    pub reclaim: Queue,
    pub expand: Queue,
    pub modify: Queue,
    pub capacity: Queue,
    pub labels: Queue,
    pub protection: Queue,
    pub namespace: Queue,
    pub orphans: Queue,
    /// Its one key stands for all nodes.
    pub owners: Queue,
    pub lost: Queue,
    pub contents: Queue,
    pub kept_claims: Queue,
    pub kept_snapshots: Queue,
}

pub struct Context {
    pub settings: Settings,
    pub gauges: Arc<Gauges>,
    pub registry: AgentRegistry,
    pub client: Client,
    pub events: Events,
    pub caches: Caches,
    pub queues: Queues,
    /// The time since each node's agent could last be reached.
    pub absences: Stopwatches,
    /// The keys of the claims that are part of a [`Turn`].
    pub busy_claims: RefCell<HashSet<String>>,
}

/// A claim and a PV of Holdfast's that are bound to each other.
pub struct Bound {
    pub claim: PersistentVolumeClaim,
    pub volume: PersistentVolume,
    pub handle: String,
    pub record: Option<OwnerRecord>,
}

/// While it lasts, no other work reserves or quarantines the volumes of these claims.
pub struct Turn<'a> {
    claims: Vec<String>,
    busy: &'a RefCell<HashSet<String>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.busy.borrow_mut().retain(|claim| !self.claims.contains(claim));
    }
}

impl Context {
    /// Returns `None` if other work has one of these claims.
    pub fn take_turn(&self, claims: Vec<String>) -> Option<Turn<'_>> {
        let busy = &self.busy_claims;
        if claims.iter().any(|claim| busy.borrow().contains(claim)) {
            return None;
        }
        busy.borrow_mut().extend(claims.iter().cloned());
        Some(Turn { claims, busy })
    }

    /// Returns what the claim asks of Holdfast, if it asks for anything and has no PV yet.
    pub fn provision_request(
        &self,
        key: &str,
    ) -> Option<std::result::Result<ProvisionRequest, Unfit>> {
        let Caches { claims, classes, volumes, attributes, just_stored, .. } = &self.caches;
        let cached = claims.get(key)?;
        let claim = cached.unbound()?;
        let legacy = claim.annotations().get("volume.beta.kubernetes.io/storage-class");
        let class = classes.get(legacy.or(claim.spec.as_ref()?.storage_class_name.as_ref())?)?;
        let name = volume_name(claim);
        let has_pv = volumes.get(&name).is_some() || just_stored.get(&name).is_some();
        (!has_pv).then(|| ProvisionRequest::new(claim, class, |name| attributes.get(name)))
    }

    pub async fn liveness(
        &self,
        object: &PersistentVolume,
        record: &OwnerRecord,
    ) -> Result<Liveness> {
        liveness::observe(&self.client, &self.registry, &self.caches.nodes, object, record).await
    }

    pub fn content_api(&self) -> Api<VolumeSnapshotContent> {
        Api::all(self.client.clone())
    }

    pub fn volume_api(&self) -> Api<PersistentVolume> {
        Api::all(self.client.clone())
    }

    pub fn claim_api(&self, claim: &PersistentVolumeClaim) -> Api<PersistentVolumeClaim> {
        api::beside(&self.client, claim)
    }

    pub async fn read_claim(&self, key: &str) -> Result<Option<PersistentVolumeClaim>> {
        let Some((namespace, name)) = key.split_once('/') else { return Ok(None) };
        Ok(Api::namespaced(self.client.clone(), namespace).get_opt(name).await?)
    }

    /// A claim and its PV as they are now, if they are bound to each other and are Holdfast's.
    pub async fn read_bound(&self, key: &str) -> Result<Option<Bound>> {
        let Some(claim) = self.read_claim(key).await? else { return Ok(None) };
        let name = claim.spec.as_ref().and_then(|spec| crate::facts::named(&spec.volume_name));
        let Some(name) = name else { return Ok(None) };
        let Some(volume) = self.volume_api().get_opt(name).await? else { return Ok(None) };
        let is_bound = |ours: &Volume| ours.phase == "Bound" && claim_uid(&volume) == claim.uid();
        let ours = Volume::of(&volume).filter(is_bound);
        Ok(ours.map(|Volume { handle, record, .. }| Bound { claim, volume, handle, record }))
    }

    /// The agent that has the volume's current copy, ready for a change.
    pub async fn holder(&self, record: Option<&OwnerRecord>) -> CallResult<AgentClient> {
        let unreadable = || {
            Cause::NotFound.error(
                "the PV's volumeHandle or annotations are not as Holdfast writes them; correct them",
            )
        };
        let OwnerRecord { id, ownership, timeouts, is_movable, .. } =
            record.ok_or_else(unreadable)?;
        let holder = self.registry.holder_of_pool(ownership.pool)?;
        if *is_movable {
            holder.reconcile(*id, *ownership, timeouts).await?;
        }
        Ok(holder)
    }

    /// A node's agent. Or else why there is none, and how much longer that is no cause to act.
    pub fn agent(
        &self,
        node: &str,
    ) -> std::result::Result<AgentClient, (Unroutable, Option<Duration>)> {
        let grace = || AGENT_MAY_BE_AWAY_FOR.checked_sub(self.absences.read(node));
        let found = self.registry.agent(node).map_err(|why| (why, grace()));
        found.inspect(|_| self.absences.reset(node))
    }
}
