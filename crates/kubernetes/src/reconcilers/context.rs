//! All reconcilers share the clients, the caches, and the queues by which they wake each other.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use holdfast_control::liveness::Liveness;
use holdfast_control::standby::Protector;
use holdfast_control::{AgentClient, AgentRegistry, Unroutable};
use holdfast_host::ExpiringMap;
use holdfast_peer::{CallResult, Cause};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Client, ResourceExt};

use crate::api;
use crate::error::Result;
use crate::events::Events;
use crate::facts::{Attributes, Claim, Class, Node, Volume, WaitingPod, bound_volume, claim_uid};
use crate::failover::{PvOwnerStore, liveness};
use crate::moves::Plan;
use crate::owner_record::OwnerRecord;
use crate::provision_request::{ProvisionRequest, Rejection, volume_name};
use crate::reconcilers::capacity_facts::Capacity;
use crate::reconcilers::queue::Queue;
use crate::reconcilers::replace::Successor;
use crate::reconcilers::snapshot_task::Task;
use crate::settings::{Gauges, Settings};
use crate::snapshot_api::VolumeSnapshotContent;
use crate::stopwatches::Stopwatches;
use crate::watch::Cache;

/// An agent may be away for this long before anything is done about it. An upgrade takes less.
pub const AGENT_GRACE_PERIOD: Duration = Duration::from_secs(30);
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
    pub capacities: Cache<Capacity>,
    pub contents: Cache<Task>,
    pub group_contents: Cache<Task>,
    pub plans: Cache<Plan>,
    pub successors: Cache<Successor>,
    /// These snapshots have the finalizer that protects the source of a restore.
    pub kept_snapshots: Cache<()>,
    /// These PVs have been created, and have not reached the cache yet.
    pub just_stored: ExpiringMap<String, ()>,
    /// These are the PVs of silent owners, by name, as they were when they were last queued.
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
    /// This queue has one key, which stands for all nodes.
    pub owners: Queue,
    pub lost: Queue,
    pub contents: Queue,
    pub group_contents: Queue,
    pub kept_claims: Queue,
    pub kept_snapshots: Queue,
    pub move_requests: Queue,
    pub plans: Queue,
    pub replace: Queue,
    pub waiting_pods: Queue,
    pub standbys: Queue,
    /// This queue has one key, which stands for all nodes.
    pub all_standbys: Queue,
    pub promotions: Queue,
}

pub struct Context {
    pub settings: Settings,
    pub gauges: Arc<Gauges>,
    pub registry: AgentRegistry,
    pub client: Client,
    pub evictions: Client,
    pub events: Events,
    pub owners: PvOwnerStore,
    pub caches: Caches,
    pub queues: Queues,
    pub protector: Protector,
    /// This measures for how long an agent has been unreachable, by its node or by the id of a
    /// snapshot that waits for it.
    pub absences: Stopwatches,
    /// These are the keys of the claims that a [`ClaimLock`] holds.
    pub locked_claims: RefCell<HashSet<String>>,
}

/// This claim and this PV of Holdfast's are bound to each other.
pub struct Bound {
    pub claim: PersistentVolumeClaim,
    pub volume: PersistentVolume,
    pub handle: String,
    pub record: Option<OwnerRecord>,
}

/// While this lock is held, no other work reserves or quarantines the volumes of its claims.
pub struct ClaimLock<'a> {
    claims: Vec<String>,
    busy: &'a RefCell<HashSet<String>>,
}

impl Drop for ClaimLock<'_> {
    fn drop(&mut self) {
        self.busy.borrow_mut().retain(|claim| !self.claims.contains(claim));
    }
}

impl Context {
    /// Locks the claims, or returns `None` if other work has locked one of them.
    pub fn try_lock_claims(&self, claims: Vec<String>) -> Option<ClaimLock<'_>> {
        let busy = &self.locked_claims;
        if claims.iter().any(|claim| busy.borrow().contains(claim)) {
            return None;
        }
        busy.borrow_mut().extend(claims.iter().cloned());
        Some(ClaimLock { claims, busy })
    }

    /// Returns what the claim asks of Holdfast, if it asks for anything and has no PV yet.
    pub fn provision_request(&self, key: &str) -> Option<Result<ProvisionRequest, Rejection>> {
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

    /// Reads a claim and its PV from the API server, and returns them if they are bound to each
    /// other and are Holdfast's.
    pub async fn read_bound(&self, key: &str) -> Result<Option<Bound>> {
        let Some(claim) = self.read_claim(key).await? else { return Ok(None) };
        let Some(name) = bound_volume(&claim) else { return Ok(None) };
        let Some(volume) = self.volume_api().get_opt(name).await? else { return Ok(None) };
        let is_bound = |ours: &Volume| ours.phase == "Bound" && claim_uid(&volume) == claim.uid();
        let ours = Volume::of(&volume).filter(is_bound);
        Ok(ours.map(|Volume { handle, record, .. }| Bound { claim, volume, handle, record }))
    }

    /// Returns the agent that has the volume's current copy, once that copy is ready for a change.
    pub async fn holder(&self, record: Option<&OwnerRecord>) -> CallResult<AgentClient> {
        let unreadable = || {
            Cause::NotFound.error(
                "the PV's volumeHandle or annotations are not as Holdfast writes them; correct them",
            )
        };
        let record @ OwnerRecord { id, ownership, timeouts, .. } = record.ok_or_else(unreadable)?;
        let holder = self.registry.holder_of_pool(ownership.pool)?;
        if record.has_epochs() {
            holder.reconcile(*id, *ownership, timeouts).await?;
        }
        Ok(holder)
    }

    /// Returns the node's agent, or else the reason that it cannot be reached and what is left of
    /// its grace period.
    pub fn agent(&self, node: &str) -> Result<AgentClient, (Unroutable, Option<Duration>)> {
        let grace = || AGENT_GRACE_PERIOD.checked_sub(self.absences.read(node));
        let found = self.registry.agent(node).map_err(|why| (why, grace()));
        found.inspect(|_| self.absences.reset(node))
    }
}
