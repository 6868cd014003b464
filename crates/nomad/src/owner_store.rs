//! This module keeps owner records and tombstones in Nomad's variables.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_control::AgentClient;
use holdfast_control::liveness::Liveness;
use holdfast_control::migration::{Lookup, MigrationEvent, OwnerEntry, OwnerStore};
use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_model::parameters::Parameters;
use holdfast_model::text::time::{rfc3339, to_unix_millis};
use holdfast_model::versioned::{FormatError, Versioned};
use holdfast_model::{CreateRequest, Description, Ownership, SizeRange, VolumeId, WantedAccess};
use holdfast_peer::{CallResult, Cause};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::api::{Stored, Version};
use crate::cluster::{Cluster, now};
use crate::error::{Error, Result};
use crate::retry::retry_while_busy;

pub const OWNER_RECORDS: &str = "volumes";
pub const TOMBSTONES: &str = "deleted";

/// This records a volume's owner, and what to create in its place if the owner is lost. A durability
/// volume has one only once it has asked for a standby.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OwnerRecord {
    pub name: String,
    pub owner: String,
    pub size_bytes: u64,
    pub block: bool,
    pub parameters: BTreeMap<String, String>,
    /// This is when the volume last restarted empty, in Unix seconds.
    pub emptied_at: Option<u64>,
    /// The volume last restarted from a standby of this instant, in Unix milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promoted_from: Option<u64>,
}

impl Versioned for OwnerRecord {
    const NEWEST: u64 = 3;

    /// Format 2 adds standbys. No volume has one without the parameter. Format 3 adds the
    /// parameters that came with format 6 of a record.
    fn format(&self) -> u64 {
        if holdfast_model::stored::FORMAT_6_PARAMETERS
            .iter()
            .any(|key| self.parameters.contains_key(*key))
        {
            3
        } else if self.parameters.contains_key("standbyEvery") || self.promoted_from.is_some() {
            2
        } else {
            1
        }
    }
}

pub struct VolumeEntry {
    cluster: Cluster,
    pub id: VolumeId,
    pub record: OwnerRecord,
    pub parameters: Parameters,
    pub version: Version,
    ownership: Ownership,
    is_emptied: AtomicBool,
    promoted_from: OnceLock<u64>,
}

impl Cluster {
    /// Reads the volume's owner record, if it has one.
    pub async fn entry(&self, id: VolumeId) -> Result<Option<VolumeEntry>> {
        let name = format!("{OWNER_RECORDS}/{id}");
        let stored = self.nomad.read::<OwnerRecord>(&name).await?;
        let Some(Stored { document: record, version }) = stored else { return Ok(None) };
        let damaged = |why: String| Error::BadVariable(name.clone(), FormatError::Damaged(why));
        Ok(Some(VolumeEntry {
            cluster: self.clone(),
            id,
            ownership: record.owner.parse().map_err(|error| damaged(format!("{error}")))?,
            parameters: Parameters::parse(&record.parameters)
                .map_err(|error| damaged(error.to_string()))?,
            record,
            version,
            is_emptied: false.into(),
            promoted_from: OnceLock::new(),
        }))
    }

    /// Reconciles the owner's copy with the owner record, and waits while a mount keeps the copy busy.
    pub async fn reconcile_owner(&self, id: VolumeId) -> CallResult<()> {
        retry_while_busy(|| async {
            let Some(entry) = self.entry(id).await? else { return Ok(()) };
            self.owner_of(&entry)?.reconcile(id, entry.ownership, &entry.timeouts()).await.map(drop)
        })
        .await
    }

    async fn tombstone(&self, id: &str) -> Result<Option<Tombstone>> {
        Ok(self.nomad.read(&format!("{TOMBSTONES}/{id}")).await?.map(|stored| stored.document))
    }

    /// Quarantines the node's copy if the volume was deleted while the node was away, and returns
    /// whether it did.
    pub async fn discard_if_deleted(&self, agent: &AgentClient, id: &str) -> Result<bool> {
        let Some(tombstone) = self.tombstone(id).await? else { return Ok(false) };
        Ok(self.discard_copy(agent, id, tombstone).await?)
    }
}

#[tonic::async_trait]
impl Tombstones for Cluster {
    async fn record(&self, id: &str, tombstone: Tombstone) -> CallResult<()> {
        let name = format!("{TOMBSTONES}/{id}");
        match self.nomad.read::<Tombstone>(&name).await? {
            None => Ok(self.nomad.write_once(&name, &tombstone).await?),
            // The volume has changed its owner since an earlier attempt to delete it.
            Some(Stored { document, version })
                if tombstone.deleted_in.is_some_and(|pool| document.deleted_in != Some(pool)) =>
            {
                Ok(self.nomad.write(&name, &tombstone, version).await?)
            }
            Some(_) => Ok(()),
        }
    }

    async fn is_referenced(&self, id: &str) -> CallResult<bool> {
        let Some(id) = VolumeId::parse(id) else { return Ok(false) };
        Ok(!self.nomad.volumes_of(id).await?.is_empty())
    }
}

impl VolumeEntry {
    /// Fails if the entry has changed since it was read.
    pub async fn change(&self, change: impl FnOnce(&mut OwnerRecord)) -> Result<()> {
        let mut next = self.record.clone();
        change(&mut next);
        self.cluster.nomad.write(&format!("{OWNER_RECORDS}/{}", self.id), &next, self.version).await
    }

    pub async fn remove(&self) -> Result<()> {
        self.cluster.nomad.remove(&format!("{OWNER_RECORDS}/{}", self.id), self.version).await
    }
}

#[tonic::async_trait]
impl OwnerStore for Cluster {
    type OwnerEntry = VolumeEntry;

    async fn read(&self, _: &str, id: VolumeId) -> CallResult<Lookup<VolumeEntry>> {
        Ok(match self.entry(id).await? {
            Some(entry) => Lookup::Found(entry),
            None if self.tombstone(&id.to_string()).await?.is_some() => {
                Lookup::Deleted("the volume has been deleted; create a new one".to_owned())
            }
            None => Lookup::Missing(format!(
                "the variable holdfast/{OWNER_RECORDS}/{id}, which records the volume's owner, is gone; restore it"
            )),
        })
    }
}

#[tonic::async_trait]
impl OwnerEntry for VolumeEntry {
    fn ownership(&self) -> Ownership {
        self.ownership
    }

    fn timeouts(&self) -> Parameters {
        self.parameters.timeouts()
    }

    fn replacement(&self) -> CallResult<Description> {
        let access =
            if self.record.block { WantedAccess::Block } else { WantedAccess::Filesystem(None) };
        let request = CreateRequest {
            name: self.record.name.clone(),
            size: SizeRange { required: Some(self.record.size_bytes), limit: None },
            access,
            parameters: self.parameters.clone(),
            source: None,
        };
        Ok(Description::of_empty(self.id, &request))
    }

    async fn swap(&self, next: Ownership) -> CallResult<()> {
        // This stores the new owner's location, so that its node is known if it is lost later.
        self.cluster.silence(next.pool).await?;
        let emptied_at =
            self.is_emptied.load(Ordering::Relaxed).then(now).or(self.record.emptied_at);
        let owner = next.to_string();
        let holder = self.cluster.registry.holder_of_pool(next.pool).ok();
        let pool = holder.as_ref().and_then(|holder| holder.pool_name(next.pool));
        let change = |record: &mut OwnerRecord| {
            (record.owner, record.emptied_at) = (owner, emptied_at);
            // Only the later of the two restarts says what the volume holds.
            if let Some(instant) = self.promoted_from.get() {
                (record.emptied_at, record.promoted_from) = (None, Some(*instant));
            }
            record.promoted_from.take_if(|_| self.is_emptied.load(Ordering::Relaxed));
            // The replacement of a lost volume is made in the pool that the parameters name.
            let other = pool.filter(|pool| *pool != self.parameters.pool_name());
            record.parameters.extend(other.map(|pool| ("pool".to_owned(), pool.to_owned())));
        };
        Ok(self.change(change).await?)
    }

    async fn authorize(&self, node: &str) -> CallResult<()> {
        let mut claimants = self.cluster.nomad.claimants_of(self.id).await?;
        claimants.retain(|one| one.desired_status == "run" && !one.has_ended());
        if claimants.iter().any(|one| one.node_name == node) {
            return Ok(());
        }
        Err(Cause::Denied.error(format!("no allocation on {node} has claimed the volume")))
    }

    async fn liveness(&self) -> CallResult<Liveness> {
        Ok(self.cluster.liveness(self.ownership.pool, self.parameters.lost_after()).await?)
    }

    async fn is_lost(&self, pool: Uuid) -> CallResult<bool> {
        Ok(self.cluster.liveness(pool, self.parameters.lost_after()).await? == Liveness::Lost)
    }

    async fn emit(&self, node: &str, event: MigrationEvent) -> CallResult<()> {
        let name = &self.record.name;
        match event {
            MigrationEvent::Copying { from, incoming } => {
                tracing::debug!(name, from, node, copied_bytes = incoming.copied_bytes, "copying")
            }
            MigrationEvent::Moved => {
                tracing::info!(name, node, "the volume has moved, with its data")
            }
            MigrationEvent::Emptied => {
                tracing::warn!(name, node, "the volume's node is lost, so it restarts empty");
                self.is_emptied.store(true, Ordering::Relaxed);
            }
            MigrationEvent::Promoted(instant) => {
                let data_as_of = rfc3339(instant);
                tracing::warn!(
                    name,
                    node,
                    data_as_of,
                    "the volume's node is lost, so it restarts from its standby"
                );
                self.promoted_from.get_or_init(|| to_unix_millis(instant));
            }
            MigrationEvent::Refused(why) => tracing::warn!(
                name,
                node,
                why,
                "the node cannot take the volume, which stays where it is"
            ),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use holdfast_control::tombstones::Tombstone;
    use holdfast_model::versioned::{decode, encode};

    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let (record, tombstone) = (
            include_bytes!("../golden/format-1/volume.json"),
            include_bytes!("../golden/format-1/deleted.json"),
        );
        assert_eq!(encode(&decode::<OwnerRecord>(record).unwrap()).unwrap(), record);
        assert_eq!(encode(&decode::<Tombstone>(tombstone).unwrap()).unwrap(), tombstone);
    }

    #[test]
    fn format_2_opens_whole() {
        let sample = include_bytes!("../golden/format-2/volume.json");
        let record: OwnerRecord = decode(sample).unwrap();
        assert_eq!(record.owner.parse::<Ownership>().unwrap().standbys().count(), 2);
        assert_eq!(encode(&record).unwrap(), sample);
    }

    #[test]
    fn format_3_opens_whole() {
        let sample = include_bytes!("../golden/format-3/volume.json");
        assert_eq!(encode(&decode::<OwnerRecord>(sample).unwrap()).unwrap(), sample);
    }

    #[test]
    fn fuzzed_records_are_refused_or_read_back_the_same() {
        holdfast_test_support::fuzz(&[include_bytes!("../golden/format-2/volume.json")], |bytes| {
            let store = |bytes: &[u8]| Some(encode(&decode::<OwnerRecord>(bytes).ok()?).unwrap());
            store(bytes)
                .inspect(|stored| assert_eq!(store(stored).as_ref(), Some(stored)))
                .is_some()
        });
    }
}
