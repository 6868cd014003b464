//! Looking at volumes. Nothing here takes a lock or changes anything.

mod health;
mod pools;
pub(crate) mod sizing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use holdfast_host::mount_table::MountTable;
use holdfast_model::parameters::{Key, Parameters, workload};
use holdfast_model::{NameKey, Record, State, VolumeId, WantedAccess};
use holdfast_pools::devices::DeviceSet;
use holdfast_pools::{OpenPools, Pool};
use uuid::Uuid;

pub use self::health::Problem;
pub use self::pools::{ClassCapacity, PoolStatus};
use crate::stack::Stack;
use crate::store::{MountState, mount_failure, read_record, require_ready, unavailable};
use crate::{Engine, Error, Result};

#[derive(Clone, Debug)]
pub struct VolumeStatus {
    pub id: VolumeId,
    pub pool_name: String,
    pub pool_uuid: Uuid,
    /// `None` if it is damaged or missing; `problems` then says so.
    pub record: Option<Record>,
    pub allocated_bytes: Option<u64>,
    pub device: Option<PathBuf>,
    /// `false` if the host caches the volume's data a second time.
    pub has_direct_io: Option<bool>,
    pub mounts: Vec<MountStatus>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountStatus {
    pub path: PathBuf,
    pub read_only: bool,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// In the order of their ids.
    pub volumes: Vec<VolumeStatus>,
    pub has_more: bool,
    /// The pools whose volumes could not be listed.
    pub failures: Vec<Error>,
}

impl VolumeStatus {
    pub fn state_name(&self) -> &'static str {
        holdfast_model::state_name::of(self.record.as_ref().map(|record| &record.state))
    }

    pub(crate) fn is_snapshot(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.is_snapshot)
    }

    /// Whether an orchestrator should see it. A damaged volume still exists.
    pub fn is_live(&self) -> bool {
        self.record
            .as_ref()
            .is_none_or(|record| matches!(record.state, State::Ready | State::Sealed))
    }
}

impl Engine {
    pub fn status(&self, id: VolumeId) -> Result<VolumeStatus> {
        Some(self.any_status(id)?)
            .filter(|status| !status.is_snapshot())
            .ok_or_else(|| Error::NotFound(id.to_string()))
    }

    pub(crate) fn any_status(&self, id: VolumeId) -> Result<VolumeStatus> {
        self.status_by(id, &mut LazyTable::default())
    }

    pub(crate) fn status_by(&self, id: VolumeId, table: &mut LazyTable) -> Result<VolumeStatus> {
        status_in(&*self.pool_of(id)?, id, table)?.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    /// The volumes after `after` that `wanted` picks, up to `most` of them. Only those that
    /// are looked at are read.
    pub fn list(
        &self,
        after: Option<VolumeId>,
        most: usize,
        wanted: impl Fn(&VolumeStatus) -> bool,
    ) -> Result<Listing> {
        self.list_any(after, most, |status| !status.is_snapshot() && wanted(status))
    }

    /// Whether a pool that can be read has a snapshot, or a volume that may hold data and is meant
    /// to outlive its Pod.
    pub fn holds_data(&self) -> Result<bool> {
        let is_lasting = |record: &Record| {
            !record.provisional
                && (record.is_snapshot || !record.workload.contains_key(workload::POD))
        };
        let counts = |status: &VolumeStatus| {
            status.is_live() && status.record.as_ref().is_none_or(is_lasting)
        };
        Ok(!self.list_any(None, 1, counts)?.volumes.is_empty())
    }

    pub(crate) fn list_any(
        &self,
        after: Option<VolumeId>,
        most: usize,
        wanted: impl Fn(&VolumeStatus) -> bool,
    ) -> Result<Listing> {
        Self::list_in(&self.pools.open(), after, most, wanted)
    }

    pub(crate) fn list_in(
        open: &OpenPools,
        after: Option<VolumeId>,
        most: usize,
        wanted: impl Fn(&VolumeStatus) -> bool,
    ) -> Result<Listing> {
        let mut listing = Listing {
            failures: open.failed.iter().map(unavailable).collect(),
            ..Listing::default()
        };
        let mut table = LazyTable::default();
        for (key, stored) in keys_of(&open.available)? {
            if after.is_some_and(|after| key < after.key()) {
                continue;
            }
            let mut ids = stored;
            for (index, pool) in open.available.iter().enumerate() {
                ids.extend(pool.records().ids(key)?.into_iter().map(|id| (id, index)));
            }
            for (id, index) in ids.into_iter().filter(|(id, _)| Some(*id) > after) {
                let Some(pool) = open.available.get(index) else { continue };
                let Some(status) = status_in(&**pool, id, &mut table)?.filter(&wanted) else {
                    continue;
                };
                if listing.volumes.len() == most {
                    listing.has_more = true;
                    return Ok(listing);
                }
                listing.volumes.push(status);
            }
        }
        Ok(listing)
    }

    /// Every record that can be read.
    pub(crate) fn records(&self) -> Result<Vec<Record>> {
        let listing = self.list(None, usize::MAX, |_| true)?;
        Ok(listing.volumes.into_iter().filter_map(|volume| volume.record).collect())
    }

    /// The record of a volume that is ready for use.
    pub fn record(&self, id: VolumeId) -> Result<Record> {
        let record = read_record(&*self.pool_of(id)?, id)?;
        let record = record.ok_or_else(|| Error::NotFound(id.to_string()))?;
        require_ready(&record).map(|()| record)
    }

    /// The first of `parameters` that the volume neither has nor was created with.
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

/// Every key in use, with the volumes that have storage under it and their pools' positions.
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

/// The mount table, read only if some volume is active.
#[derive(Default)]
pub(crate) struct LazyTable(Option<MountTable>);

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
        problems: Vec::new(),
    };
    match read_record(pool, id) {
        Ok(None) => return Ok(None),
        Ok(record) => status.record = record,
        Err(error) => status.problems.push(Problem::Unusable(error.to_string())),
    }
    // One volume's trouble hides no other volume.
    if let Err(error) = observe(pool, &mut status, table) {
        status.problems.push(Problem::Unusable(error.to_string()));
    }
    Ok(Some(status))
}

fn observe(pool: &dyn Pool, status: &mut VolumeStatus, table: &mut LazyTable) -> Result<()> {
    status.problems.extend(pool.records().sickness()?.cloned().map(Problem::SickPool));
    status.problems.extend(mount_failure::last_failure(pool, status.id)?.map(Problem::MountFailed));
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
