//! On Kubernetes, the PVs are the owner store.

use std::sync::Arc;
use std::time::Duration;

use holdfast_control::AgentRegistry;
use holdfast_control::liveness::Liveness;
use holdfast_control::migration::{Lookup, MigrationEvent, OwnerEntry, OwnerStore};
use holdfast_csi::owner::LEDGER_KEY;
use holdfast_host::ExpiringMap;
use holdfast_model::parameters::Parameters;
use holdfast_model::text::size::rough;
use holdfast_model::text::time::rfc3339;
use holdfast_model::{CreateRequest, Description, Ownership, SizeRange, VolumeId, WantedAccess};
use holdfast_peer::{CallResult, Cause};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ObjectMeta};
use kube::{Client, ResourceExt};
use serde_json::json;
use uuid::Uuid;

use super::liveness;
use super::tombstones::TombstoneMap;
use crate::error::Result;
use crate::events::{self, Events};
use crate::facts::{Node, Volume};
use crate::owner_record::{self, OwnerRecord, REFUSED_BY};
use crate::pods::{self, can_be_replaced, is_running};
use crate::watch::Cache;
use crate::{api, quantity};

const REPORT_PROGRESS_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct PvOwnerStore {
    pub client: Client,
    pub registry: AgentRegistry,
    pub events: Events,
    pub nodes: Arc<Cache<Node>>,
    pub reported: Arc<ExpiringMap<VolumeId, ()>>,
}

pub struct VolumeEntry {
    store: PvOwnerStore,
    volume: PersistentVolume,
    record: OwnerRecord,
}

impl PvOwnerStore {
    pub fn entry(&self, volume: PersistentVolume, record: OwnerRecord) -> VolumeEntry {
        VolumeEntry { store: self.clone(), volume, record }
    }
}

#[tonic::async_trait]
impl OwnerStore for PvOwnerStore {
    type OwnerEntry = VolumeEntry;

    async fn read(&self, name: &str, id: VolumeId) -> CallResult<Lookup<VolumeEntry>> {
        let why = format!(
            "no PV named {name:?} records this volume's owner; restore it, or run `kubectl holdfast adopt`"
        );
        let Some(volume) = api::find(&self.client, name).await? else {
            let is_deleted =
                TombstoneMap::new(&self.client).read().await?.contains_key(&id.to_string());
            return Ok(if is_deleted { Lookup::Deleted(why) } else { Lookup::Missing(why) });
        };
        let is_its_own =
            owner_record::attribute(&volume, LEDGER_KEY).is_some_and(|own| own == name);
        Ok(match Volume::of(&volume).and_then(|ours| ours.record) {
            Some(record) if is_its_own && record.id == id => {
                Lookup::Found(self.entry(volume, record))
            }
            _ => Lookup::Missing(why),
        })
    }
}

impl VolumeEntry {
    /// Returns enough of the claim to be the subject of events.
    fn claim(&self) -> PersistentVolumeClaim {
        let claim = self.volume.spec.as_ref().and_then(|spec| spec.claim_ref.clone());
        let ObjectReference { namespace, name, uid, .. } = claim.unwrap_or_default();
        let metadata = ObjectMeta { namespace, name, uid, ..ObjectMeta::default() };
        PersistentVolumeClaim { metadata, ..PersistentVolumeClaim::default() }
    }

    async fn users_on(&self, node: &str) -> Result<Vec<Pod>> {
        let users = pods::users(&self.store.client, &self.claim(), Some(node)).await?;
        Ok(users.into_iter().filter(is_running).collect())
    }

    /// Deletes the node's Pods that wait for the volume, if a controller will recreate them and
    /// another node might take them. Admission keeps their successors away from this node.
    async fn reschedule_pods(&self, node: &str) -> Result<()> {
        let PvOwnerStore { client, nodes, .. } = &self.store;
        let mut refusals = owner_record::refusals(&self.volume);
        let earlier = refusals.insert(node.to_owned(), Timestamp::now());
        if earlier.is_none() {
            let changes = json!({REFUSED_BY: serde_json::to_string(&refusals)?});
            owner_record::annotate(client, &self.volume, changes).await?;
        }
        if nodes.select(Node::is_open).iter().all(|(other, _)| refusals.contains_key(other)) {
            return Ok(());
        }
        for pod in self.users_on(node).await?.iter().filter(|pod| can_be_replaced(pod)) {
            // A Pod that came here in spite of the refusal can go nowhere else, and would come
            // again.
            let knew_of_it = earlier
                .zip(pod.creation_timestamp())
                .is_some_and(|(refused, made)| made.0.as_second() >= refused.as_second());
            if !knew_of_it && pods::is_pending(pod) {
                api::delete(&api::beside(client, pod), pod, DeleteParams::default()).await?;
            }
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl OwnerEntry for VolumeEntry {
    fn ownership(&self) -> Ownership {
        self.record.ownership
    }

    fn timeouts(&self) -> Parameters {
        self.record.timeouts.clone()
    }

    fn replacement(&self) -> CallResult<Description> {
        let (spec, claim) = (self.volume.spec.clone().unwrap_or_default(), self.claim());
        let names = crate::provision_request::workload_of(&claim, self.volume.name_any());
        let stored = owner_record::parameters(&self.volume).unwrap_or_default();
        let pairs = stored.to_text().into_iter().chain(names);
        let request = CreateRequest {
            name: self.volume.name_any(),
            source: None,
            size: SizeRange { required: quantity::storage(spec.capacity.as_ref()), limit: None },
            access: if spec.volume_mode.as_deref() == Some("Block") {
                WantedAccess::Block
            } else {
                WantedAccess::Filesystem(None)
            },
            parameters: Parameters::parse(pairs).map_err(|error| Cause::Refused.error(error))?,
        };
        Ok(Description::of_empty(self.record.id, &request))
    }

    async fn swap(&self, next: Ownership) -> CallResult<()> {
        let holder = self.store.registry.holder_of_pool(next.pool).ok();
        let place = holder.as_ref().and_then(|one| Some((&*one.node, one.pool_name(next.pool)?)));
        Ok(owner_record::swap(&self.store.client, &self.volume, next, place).await?)
    }

    async fn authorize(&self, node: &str) -> CallResult<()> {
        let is_bound = Volume::of(&self.volume).is_some_and(|volume| volume.phase == "Bound");
        if !is_bound || self.users_on(node).await?.is_empty() {
            return Err(Cause::Denied.error(format!("no Pod on {node} uses the volume's claim")));
        }
        Ok(())
    }

    async fn liveness(&self) -> CallResult<Liveness> {
        let PvOwnerStore { client, registry, nodes, .. } = &self.store;
        Ok(liveness::observe(client, registry, nodes, &self.volume, &self.record).await?)
    }

    async fn is_lost(&self, pool: Uuid) -> CallResult<bool> {
        let PvOwnerStore { client, registry, nodes, .. } = &self.store;
        Ok(liveness::is_standby_lost(client, registry, nodes, pool, &self.record).await?)
    }

    async fn emit(&self, node: &str, event: MigrationEvent) -> CallResult<()> {
        let (PvOwnerStore { client, events, reported, .. }, claim) = (&self.store, self.claim());
        match event {
            MigrationEvent::Copying { from, incoming }
                if reported.get(&self.record.id).is_none() =>
            {
                reported.insert(self.record.id, (), REPORT_PROGRESS_EVERY);
                let (copied, total) = (rough(incoming.copied_bytes), rough(incoming.total_bytes));
                let message = format!("copying from {from} to {node}: {copied} of {total}");
                events.normal(&claim, "VolumeMoving", message);
            }
            MigrationEvent::Copying { .. } => {}
            MigrationEvent::Moved => {
                let message = format!("the volume is now on {node}, with its data");
                events.normal(&claim, "VolumeMoved", message);
            }
            MigrationEvent::Emptied => {
                let message = format!(
                    "the volume's node is lost, so it restarts empty on {node}; if that node returns, its copy goes into quarantine"
                );
                events::warn_now(client, &claim, "VolumeEmptied", message).await?;
            }
            MigrationEvent::Promoted(instant) => {
                let message = format!(
                    "the volume's node is lost, so it restarts from its standby on {node}, with the data as of {}; \
                     if that node returns, its copy has the later writes, and goes into quarantine",
                    rfc3339(instant)
                );
                events::warn_now(client, &claim, "VolumeStandbyPromoted", message).await?;
            }
            MigrationEvent::Refused(why) => {
                let message =
                    format!("{node} cannot take the volume, which stays where it is: {why}");
                events.warning(&claim, "VolumeMoveRefused", message);
                self.reschedule_pods(node).await?;
            }
        }
        Ok(())
    }
}
