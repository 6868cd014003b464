//! These modules give volumes their standbys, and order the commits.
//!
//! A pass looks at the volumes of one node. The ownership names each standby's pool, and is the only
//! thing that a pass stores. A pass that changes nothing therefore writes nothing, and one that
//! works from an old ownership does no harm.
//!
//! | Module | Job |
//! | --- | --- |
//! | `groups` | It finds the volumes that share a node for their standbys, and an instant. |
//! | `placement` | It chooses that node, and replaces a standby that can no longer serve. |
//! | `orders` | It tells both agents what to do. |

mod groups;
mod orders;
mod placement;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use holdfast_host::ExpiringMap;
use holdfast_model::parameters::Parameters;
use holdfast_model::state_name::{READY, STANDBY};
use holdfast_model::{Ownership, VolumeId};
use holdfast_peer::proto::{ProtectionReport, VolumeReport};
use holdfast_peer::{CallResult, Cause};
use uuid::Uuid;

use crate::{AgentClient, AgentRegistry};

/// A volume that has moved waits this long for those that it was committed with.
const GROUP_PATIENCE: Duration = Duration::from_secs(30);

/// This is what the orchestrator knows of a volume that has a standby, or asks for one.
#[derive(Clone, Debug)]
pub struct Protected {
    pub id: VolumeId,
    pub ownership: Ownership,
    pub timeouts: Parameters,
    pub size_bytes: u64,
    /// These Pods or allocations use the volume.
    pub workloads: Vec<String>,
    /// An operator wants the standby out of this pool.
    pub must_leave: Option<Uuid>,
    pub is_being_promoted: bool,
}

/// The workload could run on this node.
pub struct Candidate {
    pub is_in_other_zone: bool,
}

pub enum StandbyEvent {
    Placed { node: String },
    Unprotected { why: String },
    TurnedOff,
}

pub trait Orchestrator {
    /// Stores the next ownership, and fails unless the volume still has `from`.
    fn swap(
        &self,
        id: VolumeId,
        from: Ownership,
        next: Ownership,
    ) -> impl Future<Output = CallResult<()>>;
    /// Says of each node whether the workloads of these volumes could run there, or why not.
    fn candidates(
        &self,
        volumes: &[&Protected],
    ) -> impl Future<Output = CallResult<HashMap<String, Result<Candidate, String>>>>;
    fn emit(&self, id: VolumeId, event: StandbyEvent) -> impl Future<Output = ()>;
}

/// A protector remembers only what saves work, or delays a replacement.
#[derive(Default)]
pub struct Protector {
    /// Each of these pools has been unreachable since this time.
    absences: ExpiringMap<Uuid, Instant>,
    /// Each of these pools could not keep the volume's standby, for this reason.
    refusals: ExpiringMap<(VolumeId, Uuid), String>,
    /// No node could take the group that begins with this volume, for this reason.
    unplaced: ExpiringMap<VolumeId, String>,
    /// Each of these volumes has waited since this time for the rest of its group.
    arrivals: ExpiringMap<VolumeId, Instant>,
}

/// This is a volume that should have a standby, with what its node reports.
struct Member<'a> {
    volume: &'a Protected,
    /// This follows the swaps of the pass.
    ownership: Ownership,
    report: VolumeReport,
    protection: ProtectionReport,
    /// The standby of a volume that is new on this node has a commit of these volumes. This is
    /// `None` if that standby does not answer.
    committed_with: Option<Vec<String>>,
}

struct Pass<'a, O> {
    protector: &'a Protector,
    registry: &'a AgentRegistry,
    orchestrator: &'a O,
    owner: &'a AgentClient,
}

impl Protector {
    /// Makes the next passes look for nodes again, as they should after any node has changed.
    pub fn reconsider(&self) {
        self.unplaced.clear();
    }

    /// Runs a pass. `volumes` must be all that the agent owns and that have or want a standby.
    pub async fn protect(
        &self,
        (registry, orchestrator): (&AgentRegistry, &impl Orchestrator),
        owner: &AgentClient,
        volumes: &[Protected],
    ) -> CallResult<()> {
        let pass = Pass { protector: self, registry, orchestrator, owner };
        let reports = owner.inventory(false).await?.into_iter();
        let mut reports: HashMap<_, _> =
            reports.map(|report| (report.id.clone(), report)).collect();
        let (mut members, mut outcome) = (Vec::new(), Ok(()));
        for volume in volumes {
            let Some(report) = reports.remove(&volume.id.to_string()) else { continue };
            match pass.review(volume, report).await {
                Ok(member) => members.extend(member),
                Err(error) => outcome = Err(error),
            }
        }
        let here: Vec<_> = members.iter().map(|member| member.report.id.clone()).collect();
        members.retain(|member| !self.waits_for_its_group(member, &here));
        let mut orders = Vec::new();
        for mut group in groups::of(members) {
            let problem = pass.place(&mut group).await.err().map(|error| error.message);
            orders.extend(pass.order(&mut group, problem).await);
        }
        owner.protect(orders).await.and(outcome)
    }

    /// A workload's volumes arrive one by one. A commit of the first alone would take its standby to
    /// a later instant than the others have.
    fn waits_for_its_group(&self, member: &Member, here: &[String]) -> bool {
        if member.committed_with.as_ref().is_some_and(|all| all.iter().all(|id| here.contains(id)))
        {
            return false;
        }
        let since = self.arrivals.get(&member.volume.id).unwrap_or_else(Instant::now);
        self.arrivals.insert(member.volume.id, since, GROUP_PATIENCE);
        since.elapsed() < GROUP_PATIENCE
    }
}

impl<O: Orchestrator> Pass<'_, O> {
    /// Returns the volume if it should have a standby, and removes one that has been turned off.
    async fn review<'a>(
        &self,
        volume: &'a Protected,
        mut report: VolumeReport,
    ) -> CallResult<Option<Member<'a>>> {
        let Protected { id, ownership, ref timeouts, size_bytes, .. } = *volume;
        if report.state == STANDBY {
            self.owner.reconcile(id, ownership, timeouts).await?;
            report = self.owner.copy_of(id).await?;
        }
        let is_ready = report.state == READY;
        // A standby may have been promoted before it had followed its volume's growth.
        if is_ready && ownership.since > 1 && report.size_bytes < size_bytes {
            let warn =
                |error| tracing::warn!(volume = %id, %error, "it is smaller than it should be");
            self.owner.expand(&report.id, size_bytes).await.map_or_else(warn, drop);
        }
        if let Some(protection) = report.protection.take() {
            let committed_with = match ownership.standby.filter(|_| protection.group.is_empty()) {
                Some(pool) => self.committed_with(id, pool).await,
                None => Some(Vec::new()),
            };
            return Ok(Some(Member { volume, ownership, report, protection, committed_with }));
        }
        if is_ready && ownership.standbys().next().is_some() && !volume.is_being_promoted {
            let next = ownership.with_standbys(None, None);
            self.orchestrator.swap(id, ownership, next).await?;
            self.orchestrator.emit(id, StandbyEvent::TurnedOff).await;
            remove_standbys(self.registry, id, ownership).await;
            self.owner.reconcile(id, next, timeouts).await?;
        }
        Ok(None)
    }

    async fn committed_with(&self, id: VolumeId, pool: Uuid) -> Option<Vec<String>> {
        match self.registry.holder_of_pool(pool).ok()?.copy_of(id).await {
            Ok(copy) => Some(copy.standby.unwrap_or_default().members),
            Err(error) => (error.cause == Cause::NotFound).then(Vec::new),
        }
    }
}

/// Destroys the standbys of an ownership that is no longer stored. The sweep quarantines one that
/// cannot be reached now.
pub async fn remove_standbys(registry: &AgentRegistry, id: VolumeId, ownership: Ownership) {
    for pool in ownership.standbys() {
        let removed = async { registry.holder_of_pool(pool)?.remove_standby(id, ownership).await };
        if let Err(error) = removed.await {
            tracing::info!(volume = %id, error = error.message, "a standby is left to the sweep");
        }
    }
}
