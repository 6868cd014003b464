//! These modules report on volumes and pools. Reading a status takes no lock and changes nothing.

mod health;
mod pools;
pub(crate) mod sizing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use holdfast_host::mount_table::MountTable;
use holdfast_host::tracking;
use holdfast_model::parameters::{Key, Parameters, workload};
use holdfast_model::{NameKey, Record, State, VolumeId, WantedAccess};
use holdfast_pools::devices::DeviceSet;
use holdfast_pools::{OpenPools, Pool};
use uuid::Uuid;

pub use self::health::Problem;
pub use self::pools::{ClassCapacity, PoolStatus};
use crate::stack::Stack;
use crate::store::{MountState, mount_failure, read_record, require_ready, unavailable};
use crate::{BackupStatus, Engine, Error, Protection, Result};

#[derive(Clone, Debug)]
pub struct VolumeStatus {
    pub id: VolumeId,
    pub pool_name: String,
    pub pool_uuid: Uuid,
    /// This is `None` if the record is damaged or missing, and `problems` then says so.
    pub record: Option<Record>,
    pub allocated_bytes: Option<u64>,
    pub device: Option<PathBuf>,
    /// This is `false` if the host caches the volume's data a second time.
    pub has_direct_io: Option<bool>,
    pub mounts: Vec<MountStatus>,
    /// This is set if the volume should have a standby.
    pub protection: Option<Protection>,
    /// This is set if the volume has been backed up, or should be.
    pub backup: Option<BackupStatus>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountStatus {
    pub path: PathBuf,
    pub read_only: bool,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// The volumes are in the order of their ids.
    pub volumes: Vec<VolumeStatus>,
    pub has_more: bool,
    /// There is one error for each pool whose volumes could not be listed.
    pub failures: Vec<Error>,
}

impl VolumeStatus {
    pub fn state_name(&self) -> &'static str {
        holdfast_model::state_name::of(self.record.as_ref().map(|record| &record.state))
    }

    pub(crate) fn is_snapshot(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.is_snapshot)
    }

    /// Returns whether an orchestrator should see the volume. A damaged volume still exists.
    pub fn is_live(&self) -> bool {
        let Some(record) = &self.record else { return true };
        matches!(record.state, State::Ready | State::Sealed)
    }
}

impl Engine {
    pub fn status(&self, id: VolumeId) -> Result<VolumeStatus> {
        let status = self.any_status(id)?;
        if status.is_snapshot() { Err(Error::NotFound(id.to_string())) } else { Ok(status) }
    }

    /// Returns why a copy of the volume in use would have to compare hashes, or `None` if its
    /// changes would be tracked.
    pub fn why_untracked(&self, id: VolumeId) -> Result<Option<String>> {
        let device = Stack::find(&*self.pool_of(id)?, id)?.map(|stack| stack.base.number);
        Ok(tracking::check(device).err().map(|error| error.without_remedy()))
    }

    pub(crate) fn is_mounted(&self, id: VolumeId) -> bool {
        self.status(id).is_ok_and(|status| !status.mounts.is_empty())
    }

    pub(crate) fn any_status(&self, id: VolumeId) -> Result<VolumeStatus> {
        self.status_by(id, &mut LazyTable::default())
    }

    pub(crate) fn status_by(&self, id: VolumeId, table: &mut LazyTable) -> Result<VolumeStatus> {
        status_in(&*self.pool_of(id)?, id, table)?.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    /// Returns up to `limit` volumes that follow `after` and that `wanted` accepts. It reads no
    /// more records than it needs.
    pub fn list(
        &self,
        after: Option<VolumeId>,
        limit: usize,
        wanted: impl Fn(&VolumeStatus) -> bool,
    ) -> Result<Listing> {
        self.list_any(after, limit, |status| !status.is_snapshot() && wanted(status))
    }

    /// Returns whether a readable pool has a snapshot, a standby, or a volume that may hold data and is meant
    /// to outlive its Pod.
    pub fn holds_data(&self) -> Result<bool> {
        let is_lasting = |record: &Record| {
            !record.provisional
                && (record.is_snapshot || !record.workload.contains_key(workload::POD))
        };
        let counts = |status: &VolumeStatus| {
            // The drain that would remove the node takes such a volume along.
            let leaves_with_its_pod = !status.mounts.is_empty()
                && status.record.as_ref().is_some_and(|record| record.parameters.moves_on_drain());
            // A standby is the only copy as soon as its volume's node is lost.
            let is_standby =
                status.record.as_ref().is_some_and(|record| record.standby().is_some());
            (status.is_live() || is_standby)
                && !leaves_with_its_pod
                && status.record.as_ref().is_none_or(is_lasting)
        };
        Ok(!self.list_any(None, 1, counts)?.volumes.is_empty())
    }

    pub(crate) fn list_any(
        &self,
        after: Option<VolumeId>,
        limit: usize,
        wanted: impl Fn(&VolumeStatus) -> bool,
    ) -> Result<Listing> {
        Self::list_in(&self.pools.open(), after, limit, wanted)
    }

    pub(crate) fn list_in(
        open: &OpenPools,
        after: Option<VolumeId>,
        limit: usize,
        wanted: impl Fn(&VolumeStatus) -> bool,
    ) -> Result<Listing> {
        let failures = open.failed.iter().map(unavailable).collect();
        let mut listing = Listing { failures, ..Listing::default() };
        let mut table = LazyTable::default();
        for (key, mut ids) in keys_of(&open.available)? {
            if after.is_some_and(|after| key < after.key()) {
                continue;
            }
            for (index, pool) in open.available.iter().enumerate() {
                ids.extend(pool.records().ids(key)?.into_iter().map(|id| (id, index)));
            }
            for (id, index) in ids.into_iter().filter(|(id, _)| Some(*id) > after) {
                let Some(pool) = open.available.get(index) else { continue };
                let Some(status) = status_in(&**pool, id, &mut table)?.filter(&wanted) else {
                    continue;
                };
                if listing.volumes.len() == limit {
                    listing.has_more = true;
                    return Ok(listing);
                }
                listing.volumes.push(status);
            }
        }
        Ok(listing)
    }

    /// Returns every volume's record that can be read.
    pub(crate) fn records(&self) -> Result<Vec<Record>> {
        let listing = self.list(None, usize::MAX, |_| true)?;
        Ok(listing.volumes.into_iter().filter_map(|volume| volume.record).collect())
    }

    /// Returns the record of a volume that is ready for use.
    pub fn record(&self, id: VolumeId) -> Result<Record> {
        let record = read_record(&*self.pool_of(id)?, id)?;
        let record = record.ok_or_else(|| Error::NotFound(id.to_string()))?;
        require_ready(&record).map(|()| record)
    }

    /// Returns the first of `parameters` that the volume neither has nor was created with.
    pub fn contradiction(&self, record: &Record, parameters: &Parameters) -> Result<Option<Key>> {
        let pool = self.pool_of(record.id)?.spec().name.clone();
        if parameters.text(Key::Pool).is_some_and(|named| named != pool) {
            return Ok(Some(Key::Pool));
        }
        let filesystem = WantedAccess::Filesystem(parameters.filesystem());
        if record.access.filesystem().is_some() && record.access.require(filesystem).is_err() {
            return Ok(Some(Key::FsType));
        }
        let given = parameters.for_record();
        Ok(given.contradiction(&record.created_with).and(given.contradiction(&record.parameters)))
    }
}

/// Returns every key in use, with the volumes that have storage under it and their pools'
/// positions.
fn keys_of(pools: &[Arc<dyn Pool>]) -> Result<BTreeMap<NameKey, BTreeSet<(VolumeId, usize)>>> {
    let mut keys: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (index, pool) in pools.iter().enumerate() {
        for key in pool.records().keys()? {
            keys.entry(key).or_default();
        }
        for id in pool.stored_ids(None)? {
            keys.entry(id.key()).or_default().insert((id, index));
        }
    }
    Ok(keys)
}

/// This reads the mount table on first use, since only an active volume needs it.
#[derive(Default)]
pub(crate) struct LazyTable(pub Option<MountTable>);

impl LazyTable {
    pub fn get(&mut self) -> Result<&MountTable> {
        let table = self.0.take().map_or_else(MountTable::read, Ok)?;
        Ok(self.0.insert(table))
    }
}

fn status_in(pool: &dyn Pool, id: VolumeId, table: &mut LazyTable) -> Result<Option<VolumeStatus>> {
    let mut status = VolumeStatus {
        id,
        pool_name: pool.spec().name.clone(),
        pool_uuid: pool.uuid(),
        record: None,
        allocated_bytes: None,
        device: None,
        has_direct_io: None,
        mounts: Vec::new(),
        protection: None,
        backup: None,
        problems: Vec::new(),
    };
    match read_record(pool, id) {
        Ok(None) => return Ok(None),
        Ok(record) => status.record = record,
        Err(error) => status.problems.push(Problem::Unusable(error.to_string())),
    }
    // One volume's error must not hide the other volumes.
    if let Err(error) = observe(pool, &mut status, table) {
        status.problems.push(Problem::Unusable(error.to_string()));
    }
    Ok(Some(status))
}

fn observe(pool: &dyn Pool, status: &mut VolumeStatus, table: &mut LazyTable) -> Result<()> {
    status.problems.extend(pool.records().sickness()?.cloned().map(Problem::SickPool));
    status.problems.extend(mount_failure::last_failure(pool, status.id)?.map(Problem::MountFailed));
    let every = status.record.as_ref().and_then(Record::protected_every);
    let files = pool.records().node_files();
    status.protection = every.map(|every| Protection::read(files, status.id, every));
    status.problems.extend(status.protection.as_ref().and_then(Protection::problem));
    if let Some(record) = &status.record {
        status.backup = BackupStatus::read(pool, record)?;
    }
    status.problems.extend(status.backup.as_ref().and_then(BackupStatus::problem));
    let storage = pool.storage(status.id)?;
    status.allocated_bytes = storage.as_ref().and_then(|storage| storage.allocated_bytes);
    if let Some(record) = &status.record
        && !record.state.is_unfinished()
        && !matches!(record.state, State::Superseded { .. })
    {
        status.problems.extend(health::of_storage(pool, record, storage.as_ref())?);
        if storage.is_some() && !record.is_snapshot {
            status.has_direct_io = Some(pool.has_direct_io(status.id, record.sector_bytes)?);
        }
    }
    let Some(Stack { top: device, .. }) = Stack::find(pool, status.id)? else { return Ok(()) };
    status.device = Some(device.path());
    if MountState::read_in(pool, status.id)?.is_fenced {
        status.problems.push(Problem::Fenced);
    }
    let (table, device_set) = (table.get()?, DeviceSet::of(status.id)?);
    status.mounts = table
        .iter()
        .filter(|mount| device_set.is_in(mount))
        .map(|mount| MountStatus { path: mount.path.clone(), read_only: mount.has_flag("ro") })
        .collect();
    if let Some(mount) = table.iter().find(|mount| mount.device == device.number) {
        status.problems.extend(health::of_filesystem(&device, mount, table)?);
    }
    Ok(())
}
