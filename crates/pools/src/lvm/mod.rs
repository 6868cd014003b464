//! A pool in an LVM volume group: each volume is a logical volume, and one more holds the records.

pub(crate) mod assembly;
mod backlog;
pub(crate) mod disks;
mod group;
mod layout;
pub(crate) mod names;
mod placing;
pub(crate) mod plan;
mod repair;
mod report;
mod snapshots;
mod space;
mod thin;
mod wipe;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use holdfast_host::filesystem::Target;
use holdfast_host::loop_device::LoopDevice;
use holdfast_host::mapper::{self, Mapping};
use holdfast_host::{BlockDevice, files};
use holdfast_model::{NameKey, Provisioning, Shape, VolumeId};
use uuid::Uuid;

use self::group::Group;
use self::layout::{Layout, Logical, Physical};
use self::space::Space;
use crate::{
    Capacity, Capture, Pool, PoolError, PoolSpec, Records, Result, Storage, Unsuitable, devices,
};

/// Notes on work that is under way.
const PENDING_DIRECTORY: &str = "pending";
/// This much of a new volume is zeroed, so that anything written there later can be told.
const HEAD_BYTES: usize = 128 << 10;

pub(crate) struct LvmPool {
    spec: PoolSpec,
    uuid: Uuid,
    root: PathBuf,
    records: Records,
    /// The stored layout's bytes and what they say, to spare parsing them for each volume.
    parsed: Mutex<(Vec<u8>, Arc<Layout>)>,
}

impl PoolError {
    fn disk_missing(layout: &Layout, disk: &Physical) -> Self {
        Self::DiskMissing { group: layout.name.clone(), disk: disk.uuid.clone() }
    }
}

impl LvmPool {
    pub fn open(assembly: &assembly::Assembly, records: Records) -> Result<Self> {
        let (uuid, layout) = assembly.current()?.ok_or_else(|| assembly.last_failure())?;
        disks::require_answers(&layout, holdfast_host::stall::Check::is_known_to_hang)?;
        let (spec, root) = (assembly.spec.clone(), assembly.root());
        Ok(Self { spec, uuid, records, root, parsed: Mutex::new((Vec::new(), layout.into())) })
    }

    fn layout(&self) -> Result<Arc<Layout>> {
        let bytes = group::read_stored(&self.root)?.ok_or(PoolError::NotMade)?;
        let mut parsed = self.parsed.lock().unwrap_or_else(PoisonError::into_inner);
        if parsed.0 != bytes {
            let layout = group::decode(&bytes)?.ok_or(PoolError::NotMade)?;
            *parsed = (bytes, layout.into());
        }
        Ok(Arc::clone(&parsed.1))
    }

    fn group(&self) -> Result<Group> {
        Group::hold(&self.root, &*self.layout()?)
    }

    /// Others may use the group too, so a refusal stands only once LVM itself has been asked.
    fn attempt<T>(&self, change: impl Fn(&mut Group) -> Result<T>) -> Result<T> {
        let mut group = self.group()?;
        let believed = group.layout.clone();
        change(&mut group).or_else(|error| {
            group.refresh()?;
            if group.layout == believed { Err(error) } else { change(&mut group) }
        })
    }

    fn pending(&self, file: &str) -> PathBuf {
        self.root.join(PENDING_DIRECTORY).join(file)
    }

    /// While it stands, nobody has had the volume, and reading it tells nothing. A thick one may
    /// hold what an earlier user of the disk left. LVM lists a thin one before its pool has it.
    fn unfinished_mark(&self, id: VolumeId) -> PathBuf {
        self.pending(&format!("{}.new", names::volume(id)))
    }

    fn find(&self, layout: &Layout, id: VolumeId) -> Result<Option<Logical>> {
        let Some(volume) = layout.volumes.get(&names::volume(id)) else { return Ok(None) };
        match layout.missing_among(volume.disks.iter().copied())? {
            Some(disk) => Err(PoolError::disk_missing(layout, disk)),
            None => Ok(Some(volume.clone())),
        }
    }

    fn require(&self, layout: &Layout, id: VolumeId) -> Result<Logical> {
        self.find(layout, id)?
            .ok_or_else(|| PoolError::StorageMissing { pool: self.spec.name.clone() })
    }

    fn mapping(&self, id: VolumeId) -> Result<Option<Mapping>> {
        let group = self.parsed.lock().unwrap_or_else(PoisonError::into_inner).1.name.clone();
        Ok(Mapping::named(&names::mapping(&group, &names::volume(id)))?)
    }

    fn bring_up(&self, id: VolumeId) -> Result<(BlockDevice, Logical)> {
        let volume = self.require(&*self.layout()?, id)?;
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
            .map_err(|error| self.require(&group.layout, id).err().unwrap_or(error))?;
        if device.size()? < volume.size_bytes {
            group.reload(&name)?;
        }
        Ok((device, volume))
    }

    /// Admits so many more bytes of thin volumes, and gives the thin pool their share.
    fn back_thin(&self, group: &mut Group, bytes: u64, shape: Shape) -> Result<()> {
        let space = Space::of(&self.spec, &group.layout)?;
        space.admit(bytes, shape)?;
        let claim = space.thin.claim(bytes);
        thin::extend(group, claim)
    }

    fn while_unfinished(&self, id: VolumeId, make: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = self.unfinished_mark(id);
        files::make_mark(&mark)?;
        files::sync(&self.pending(""))?;
        make()?;
        files::remove_file(&mark)?;
        Ok(files::sync(&self.pending(""))?)
    }

    fn allocate_thick(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        shape: Shape,
    ) -> Result<()> {
        self.while_unfinished(id, || {
            self.attempt(|group| {
                let placement =
                    Space::of(&self.spec, &group.layout)?.place(size_bytes, limit_bytes, shape)?;
                group.create(&names::volume(id), &placement, shape.stripe_bytes)
            })?;
            self.erase(id)
        })
    }

    fn allocate_thin(&self, id: VolumeId, size_bytes: u64, shape: Shape) -> Result<()> {
        self.while_unfinished(id, || {
            self.attempt(|group| {
                self.back_thin(group, size_bytes, shape)?;
                group.create_thin(&names::volume(id), size_bytes)
            })
        })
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

    fn capacity(&self) -> Result<Capacity> {
        Space::of(&self.spec, &*self.layout()?)?.capacity()
    }

    fn room(&self, shape: Shape) -> Result<(u64, u64)> {
        Space::of(&self.spec, &*self.layout()?)?.room(shape)
    }

    fn is_running_out(&self) -> Result<bool> {
        Ok(Space::of(&self.spec, &*self.layout()?)?.thin.is_running_out())
    }

    fn size_limit(&self) -> Result<u64> {
        Ok(self.layout()?.bytes(u32::MAX.into()))
    }

    fn size_steps(&self, shape: Shape) -> Result<(u64, u64)> {
        let layout = self.layout()?;
        let widest =
            if shape.provisioning == Provisioning::Thin { 1 } else { layout.disks.len() as u64 };
        let stripes = shape.stripes.map(u64::from);
        Ok((layout.bytes(stripes.unwrap_or(1)), layout.bytes(stripes.unwrap_or(widest))))
    }

    fn sector_bytes(&self, _: bool) -> Result<u32> {
        Ok(self.layout()?.sector_bytes)
    }

    fn storage(&self, id: VolumeId) -> Result<Option<Storage>> {
        let Some(Logical { size_bytes, is_thin, .. }) = self.find(&*self.layout()?, id)? else {
            return Ok(None);
        };
        if !is_thin {
            return Ok(Some(Storage {
                size_bytes,
                allocated_bytes: Some(size_bytes),
                provisioning: Provisioning::Thick,
            }));
        }
        let status = self.mapping(id)?.map(|mapping| mapping.status()).transpose()?.flatten();
        let sectors = status.and_then(|status| status.split(' ').next()?.parse::<u64>().ok());
        let allocated_bytes = sectors.map(|sectors| sectors.saturating_mul(512));
        Ok(Some(Storage { size_bytes, allocated_bytes, provisioning: Provisioning::Thin }))
    }

    fn stored_ids(&self, key: Option<NameKey>) -> Result<Vec<VolumeId>> {
        let layout = self.layout()?;
        let ids = layout.volumes.keys().filter_map(|name| names::id_of(name));
        Ok(ids.filter(|id| key.is_none_or(|key| id.key() == key)).collect())
    }

    fn describe_storage(&self, id: VolumeId) -> Result<String> {
        let path = format!("{}/{}", self.layout()?.name, names::volume(id));
        Ok(format!("/dev/{path}, which `lvchange -ay -K {path}` activates"))
    }

    fn holds_data(&self, id: VolumeId) -> Result<bool> {
        if self.find(&*self.layout()?, id)?.is_none()
            || files::kind(&self.unfinished_mark(id))?.is_some()
        {
            return Ok(false);
        }
        Ok(self.bring_up(id)?.0.starts_with_data(HEAD_BYTES)?)
    }

    fn allocate(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        shape: Shape,
    ) -> Result<u64> {
        match shape.provisioning {
            Provisioning::Thick => self.allocate_thick(id, size_bytes, limit_bytes, shape)?,
            Provisioning::Thin => self.allocate_thin(id, size_bytes, shape)?,
        }
        Ok(self.require(&*self.layout()?, id)?.size_bytes)
    }

    fn grow(&self, id: VolumeId, size_bytes: u64, limit_bytes: u64, shape: Shape) -> Result<u64> {
        self.attempt(|group| {
            let (volume, path) =
                (self.require(&group.layout, id)?, group.path_of(&names::volume(id)));
            snapshots::refuse_if_cut(&group.layout, id)?;
            let more = size_bytes.saturating_sub(volume.size_bytes);
            // Sizes are given whole, so that a layout that is out of date cannot make it grow twice.
            if more > 0 && volume.is_thin {
                self.back_thin(group, more, shape)?;
                group.change("lvextend", &["--size", &format!("{size_bytes}b"), &path])?;
            } else if more > 0 {
                let most = limit_bytes.saturating_sub(volume.size_bytes);
                let placement = Space::of(&self.spec, &group.layout)?.place(more, most, shape)?;
                let extents = group
                    .layout
                    .extents(volume.size_bytes)
                    .saturating_add(placement.extents)
                    .to_string();
                let stripe_size = shape
                    .stripe_bytes
                    .filter(|_| placement.stripes > 1)
                    .map(|bytes| format!("--stripesize={bytes}b"));
                let words: Vec<_> = [path.as_str(), "--extents", &extents]
                    .into_iter()
                    .chain(stripe_size.as_deref())
                    .collect();
                group.place("lvextend", &words, &placement)?;
            }
            Ok(self.require(&group.layout, id)?.size_bytes)
        })
    }

    /// LVM grows a volume in one step, and a part that a workload may have seen is never cut off.
    fn undo_growth(&self, _: VolumeId, _: u64) -> Result<()> {
        Ok(())
    }

    fn check_room_to_thicken(&self, id: VolumeId) -> Result<()> {
        if self.require(&*self.layout()?, id)?.is_thin {
            Err(Unsuitable::ThinToThick.into())
        } else {
            Ok(())
        }
    }

    fn thicken(&self, id: VolumeId) -> Result<()> {
        self.check_room_to_thicken(id)
    }

    fn free(&self, id: VolumeId, is_blank: bool) -> Result<()> {
        let (mut group, name) = (self.group()?, names::volume(id));
        // Its record goes next, so only LVM's own word that there is no storage will do.
        if !group.layout.volumes.contains_key(&name) {
            group.refresh()?;
        }
        snapshots::end_cut(&mut group, id)?;
        let freed = match group.layout.volumes.get(&name) {
            None => Ok(()),
            Some(volume) if volume.is_thin => backlog::remove_thin(&mut group, &name),
            Some(_) if is_blank => group.remove(&name),
            Some(_) => group.deactivate(&name).and_then(|()| {
                group.change("lvrename", &[&group.path_of(&name), &names::to_wipe(id)])
            }),
        };
        if group.layout.volumes.contains_key(&name) || group::was_interrupted(&self.root)? {
            freed?;
        }
        if let Err(error) = backlog::clear(&mut group) {
            tracing::warn!(pool = self.spec.name, %error, "deleted thin volumes still take space");
        }
        Ok(files::remove_file(&self.unfinished_mark(id))?)
    }

    fn can_share(&self, source: VolumeId, shape: Option<Shape>) -> Result<bool> {
        let is_thin =
            |shape: Shape| shape.provisioning == Provisioning::Thin && !shape.names_stripes();
        Ok(self.require(&*self.layout()?, source)?.is_thin && shape.is_none_or(is_thin))
    }

    fn prepare_capture(
        &self,
        source: VolumeId,
        new: VolumeId,
        volume: Option<(u64, Shape)>,
    ) -> Result<Capture<'_>> {
        let (size_bytes, shape) = volume.unwrap_or_default();
        Ok(Capture {
            needs_freeze: false,
            take: Box::new(move || self.snapshot_thin(source, new, size_bytes)),
            finish: Box::new(move || self.grow(new, size_bytes, size_bytes, shape)),
        })
    }

    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()> {
        let size_bytes = self.require(&*self.layout()?, source)?.size_bytes;
        self.allocate_thick(new, size_bytes, size_bytes, Shape::default())
    }

    fn cut(&self, source: VolumeId, reader: VolumeId) -> Result<BlockDevice> {
        self.cut_thick(source, reader)
    }

    fn rename(&self, id: VolumeId, new: VolumeId) -> Result<()> {
        let (mut group, name) = (self.group()?, names::volume(id));
        group.refresh()?;
        if group.layout.volumes.contains_key(&name) {
            group.deactivate(&name)?;
            group.change("lvrename", &[&group.path_of(&name), &names::volume(new)])?;
        }
        Ok(())
    }

    fn erase(&self, id: VolumeId) -> Result<()> {
        let (device, volume) = self.bring_up(id)?;
        Ok(if volume.is_thin { device.discard() } else { device.zero(0, HEAD_BYTES as u64) }?)
    }

    fn begin_writing(&self, id: VolumeId) -> Result<Target> {
        let (device, volume) = self.bring_up(id)?;
        Ok(Target { path: device.path(), is_zeroed: volume.is_thin })
    }

    fn finish_writing(&self, id: VolumeId) -> Result<()> {
        Ok(files::sync(&self.bring_up(id)?.0.path())?)
    }

    fn activate(&self, id: VolumeId, _: u32) -> Result<BlockDevice> {
        let (device, volume) = self.bring_up(id)?;
        devices::resize_views(id, &device, volume.size_bytes)?;
        Ok(device)
    }

    fn device(&self, id: VolumeId) -> Result<Option<BlockDevice>> {
        Ok(self.mapping(id)?.map(|mapping| mapping.device()).transpose()?.flatten())
    }

    fn deactivate(&self, id: VolumeId) -> Result<()> {
        if let Some(mapping) = self.mapping(id)? {
            if let Some(device) = mapping.device()? {
                devices::views_of(id, &device)?.iter().try_for_each(LoopDevice::detach)?;
            }
            if !snapshots::is_cut(&*self.layout()?, id) {
                devices::remove_mapping(&mapping)?;
            }
        }
        devices::remove_unattached(id)
    }

    /// Whatever else shows a logical volume holds its one device, which then cannot be removed.
    fn refuse_foreign_devices(&self, id: VolumeId) -> Result<()> {
        snapshots::refuse_if_cut(&*self.layout()?, id)
    }

    fn tend(&self) -> Result<()> {
        let is_due = |layout: &Layout| -> Result<bool> {
            Ok(Space::of(&self.spec, layout)?.thin.needs_extending(layout))
        };
        if group::was_interrupted(&self.root)? || is_due(&*self.layout()?)? {
            let mut group = self.group()?;
            if is_due(&group.layout)? {
                let thin = Space::of(&self.spec, &group.layout)?.thin;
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
