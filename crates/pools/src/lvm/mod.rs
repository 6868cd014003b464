//! An LVM pool is a volume group. Each volume is a logical volume, and one more holds the records.

mod allocation;
pub(crate) mod assembly;
mod attachment;
mod backlog;
pub(crate) mod disks;
mod group;
mod metadata;
pub(crate) mod names;
mod placement;
pub(crate) mod plan;
mod repair;
mod report;
mod snapshots;
mod space;
mod thin;
mod thin_device;
mod wipe;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_host::BlockDevice;
use holdfast_host::mapper::{self, Mapping};
use holdfast_model::{VolumeId, VolumeLayout};
use parking_lot::Mutex;
use uuid::Uuid;

use self::group::Group;
use self::metadata::{GroupMetadata, LogicalVolume};
use self::space::Budget;
use crate::{Attacher, Maintainer, Pool, PoolError, PoolSpec, Records, Result};

/// This directory has the markers and the progress of unfinished work.
const PENDING_DIRECTORY: &str = "pending";

pub(crate) struct LvmPool {
    spec: PoolSpec,
    uuid: Uuid,
    root: PathBuf,
    records: Records,
    /// This keeps the cached metadata's bytes and their parsed form, to avoid parsing for each
    /// volume.
    parsed: Mutex<(Vec<u8>, Arc<GroupMetadata>)>,
}

impl LvmPool {
    pub fn open(assembly: &assembly::Assembly, records: Records) -> Result<Self> {
        let (uuid, metadata) = assembly.current()?.ok_or_else(|| assembly.last_failure())?;
        disks::require_responsive(&metadata, holdfast_host::stall::Check::is_known_to_hang)?;
        let (spec, root) = (assembly.spec.clone(), assembly.root());
        Ok(Self { spec, uuid, records, root, parsed: Mutex::new((Vec::new(), metadata.into())) })
    }

    fn metadata(&self) -> Result<Arc<GroupMetadata>> {
        let bytes = group::read_stored(&self.root)?.ok_or(PoolError::NotMade)?;
        let mut parsed = self.parsed.lock();
        if parsed.0 != bytes {
            let metadata = group::decode(&bytes)?.ok_or(PoolError::NotMade)?;
            *parsed = (bytes, metadata.into());
        }
        Ok(Arc::clone(&parsed.1))
    }

    fn group(&self) -> Result<Group> {
        Group::acquire(&self.root, &*self.metadata()?)
    }

    /// Runs `change`, and once more if it failed on stale metadata, since others may use the group
    /// too.
    fn with_group<T>(&self, change: impl Fn(&mut Group) -> Result<T>) -> Result<T> {
        let mut group = self.group()?;
        let cached = group.metadata.clone();
        change(&mut group).or_else(|error| {
            group.refresh()?;
            if group.metadata == cached { Err(error) } else { change(&mut group) }
        })
    }

    fn pending(&self, file: &str) -> PathBuf {
        self.root.join(PENDING_DIRECTORY).join(file)
    }

    fn find(&self, metadata: &GroupMetadata, id: VolumeId) -> Result<Option<LogicalVolume>> {
        let name = names::volume(id);
        metadata.require_disks_of(&name)?;
        Ok(metadata.volumes.get(&name).cloned())
    }

    fn require(&self, metadata: &GroupMetadata, id: VolumeId) -> Result<LogicalVolume> {
        self.find(metadata, id)?
            .ok_or_else(|| PoolError::StorageMissing { pool: self.spec.name.clone() })
    }

    fn mapping(&self, id: VolumeId) -> Result<Option<Mapping>> {
        let group = self.parsed.lock().1.name.clone();
        Ok(Mapping::named(&names::mapping(&group, &names::volume(id)))?)
    }

    fn ensure_active(&self, id: VolumeId) -> Result<(BlockDevice, LogicalVolume)> {
        let volume = self.require(&*self.metadata()?, id)?;
        if let Some(device) = self.device(id)?
            && device.size()? >= volume.size_bytes
        {
            return Ok((device, volume));
        }
        let (mut group, name) = (self.group()?, names::volume(id));
        if volume.is_thin {
            mapper::load("thin")?;
        }
        let device = group
            .activate(&name)
            .map_err(|error| self.require(&group.metadata, id).err().unwrap_or(error))?;
        if device.size()? < volume.size_bytes {
            group.reload(&name)?;
        }
        Ok((device, volume))
    }

    /// Admits `bytes` more of thin volumes, and extends the thin pool to back them.
    fn reserve_thin(&self, group: &mut Group, bytes: u64, layout: VolumeLayout) -> Result<()> {
        let space = Budget::of(&self.spec, &group.metadata)?;
        space.admit(bytes, layout)?;
        let claim = space.thin.claim(bytes);
        thin::extend(group, claim)
    }
}

impl Pool for LvmPool {
    fn spec(&self) -> &PoolSpec {
        &self.spec
    }

    fn uuid(&self) -> Uuid {
        self.uuid
    }

    fn records(&self) -> &Records {
        &self.records
    }
}

impl Maintainer for LvmPool {
    fn maintain(&self) -> Result<()> {
        let is_due = |metadata: &GroupMetadata| -> Result<bool> {
            Ok(Budget::of(&self.spec, metadata)?.thin.needs_extending(metadata))
        };
        if group::was_interrupted(&self.root)? || is_due(&*self.metadata()?)? {
            let mut group = self.group()?;
            if is_due(&group.metadata)? {
                let thin = Budget::of(&self.spec, &group.metadata)?.thin;
                thin.extend_early(&mut group)?;
                tracing::info!(pool = self.spec.name, "extended the thin pool");
            }
        }
        Ok(())
    }

    fn repair(&self) -> Result<()> {
        repair::thin_pool(&mut self.group()?)
    }

    fn wipe(&self, span: Duration) -> Result<bool> {
        self.wipe_for(span)
    }
}
