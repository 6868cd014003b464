//! A pool in a directory: each volume is a file, shown through a direct-I/O loop device.

pub(crate) mod finding;
mod sharing;
mod space;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdfast_host::filesystem::Target;
use holdfast_host::image::{self, Image};
use holdfast_host::loop_device::{Attachment, LoopDevice};
use holdfast_host::{BlockDevice, files};
use holdfast_model::{NameKey, Provisioning, Shape, VolumeId};
use uuid::Uuid;

use self::space::Space;
use crate::devices::{self, volume_slots};
use crate::identity::IDENTITY_FILE;
use crate::{Capacity, Capture, Pool, PoolError, PoolSpec, Records, Result, Storage, Unsuitable};

const THICK_DIRECTORY: &str = "thick";
const THIN_DIRECTORY: &str = "thin";
/// A create writes its record first, and the largest volume on offer must still fit after that.
const RECORD_BYTES: u64 = 128 << 10;
const IMAGE_SUFFIX: &str = ".img";

fn image_directory(pool: &Path, provisioning: Provisioning) -> PathBuf {
    pool.join(match provisioning {
        Provisioning::Thick => THICK_DIRECTORY,
        Provisioning::Thin => THIN_DIRECTORY,
    })
}

fn image_path(pool: &Path, id: VolumeId, provisioning: Provisioning) -> PathBuf {
    image_directory(pool, provisioning).join(format!("{id}{IMAGE_SUFFIX}"))
}

fn image_ids(directory: &Path, key: Option<NameKey>) -> Result<Vec<VolumeId>> {
    let start = key.map(|key| key.to_string()).unwrap_or_default();
    let names = files::list(directory)?.unwrap_or_default();
    let wanted = names.iter().filter(|name| name.starts_with(&start));
    Ok(wanted.filter_map(|name| VolumeId::parse(name.strip_suffix(IMAGE_SUFFIX)?)).collect())
}

/// Whether the pool in this directory has any volume or snapshot.
pub(crate) fn has_images(pool: &Path) -> Result<bool> {
    let ids = |provisioning| image_ids(&image_directory(pool, provisioning), None);
    Ok(!ids(Provisioning::Thick)?.is_empty() || !ids(Provisioning::Thin)?.is_empty())
}

struct VolumeFile {
    path: PathBuf,
    image: Image,
    provisioning: Provisioning,
}

impl VolumeFile {
    fn unallocated_bytes(&self) -> u64 {
        self.image.length.saturating_sub(self.image.allocated)
    }
}

pub(crate) struct FilePool {
    spec: PoolSpec,
    directory: PathBuf,
    uuid: Uuid,
    records: Records,
    all_specs: Arc<[PoolSpec]>,
}

impl FilePool {
    pub fn new(
        spec: PoolSpec,
        directory: &Path,
        uuid: Uuid,
        records: Records,
        all_specs: Arc<[PoolSpec]>,
    ) -> Self {
        Self { records, directory: directory.to_owned(), spec, uuid, all_specs }
    }

    fn directory(&self) -> &Path {
        &self.directory
    }

    fn space(&self) -> Result<Space<'_>> {
        Space::of(&self.spec, &self.directory, &self.all_specs)
    }

    fn find(&self, id: VolumeId) -> Result<Option<VolumeFile>> {
        let look = |provisioning| -> Result<_> {
            let path = image_path(self.directory(), id, provisioning);
            Ok(image::inspect(&path)?.map(|image| VolumeFile { path, image, provisioning }))
        };
        // Thin first: a file that is moved meanwhile is seen twice, not missed.
        match (look(Provisioning::Thin)?, look(Provisioning::Thick)?) {
            (Some(thin), Some(thick)) if thin.image.identity != thick.image.identity => {
                Err(PoolError::TwoImages { thick: thick.path, thin: thin.path })
            }
            (thin, thick) => Ok(thick.or(thin)),
        }
    }

    fn require(&self, id: VolumeId) -> Result<VolumeFile> {
        self.find(id)?.ok_or_else(|| PoolError::StorageMissing { pool: self.spec.name.clone() })
    }

    fn sync_image_directories(&self) -> Result<()> {
        files::sync(&image_directory(self.directory(), Provisioning::Thick))?;
        Ok(files::sync(&image_directory(self.directory(), Provisioning::Thin))?)
    }

    fn reserve(&self, path: &Path, length: u64) -> Result<()> {
        match image::reserve(path, length) {
            Err(error) if error.is_out_of_space() => {
                return Err(PoolError::NoSpace {
                    pool: self.spec.name.clone(),
                    needed_bytes: length,
                    available_bytes: self.capacity()?.available_thick_bytes,
                    provisioning: Provisioning::Thick,
                });
            }
            outcome => outcome?,
        }
        // Some copy-on-write filesystems accept the call and allocate nothing.
        if image::inspect(path)?.is_some_and(|image| image.allocated < length) {
            return Err(PoolError::CannotReserve { directory: self.directory().to_owned() });
        }
        Ok(())
    }

    fn set_size(&self, path: &Path, length: u64, provisioning: Provisioning) -> Result<()> {
        match provisioning {
            Provisioning::Thick => self.reserve(path, length),
            Provisioning::Thin => Ok(image::set_length(path, length)?),
        }
    }

    /// What a file needs in order to be thick, beyond the claim that it has as a thin one.
    fn cost_to_thicken(&self, file: &VolumeFile) -> u64 {
        let unallocated = file.unallocated_bytes();
        match file.provisioning {
            Provisioning::Thick => unallocated,
            Provisioning::Thin => {
                unallocated.saturating_sub(self.spec.overcommit.backing(unallocated))
            }
        }
    }

    /// The tagged devices on this pool's file, or on one that was removed or moved aside.
    /// Another node on the same kernel may have a copy with the same tag.
    fn loop_devices(&self, id: VolumeId) -> Result<Vec<LoopDevice>> {
        let identity = self.find(id)?.map(|file| file.image.identity);
        let mut ours = Vec::new();
        for device in volume_slots(id).attached()? {
            let is_on_file = match (device.backing_file, identity) {
                (Some(backing), Some(identity)) => backing == identity,
                (Some(backing), None) => {
                    Some(backing.filesystem) == files::filesystem_of(self.directory())?
                }
                (None, _) => true,
            };
            if is_on_file || device.backing_is_deleted()? {
                ours.push(device);
            }
        }
        Ok(ours)
    }
}

impl Pool for FilePool {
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
        self.space()?.capacity()
    }

    fn room(&self, shape: Shape) -> Result<(u64, u64)> {
        let bytes = self.capacity()?.available(shape.provisioning).saturating_sub(RECORD_BYTES);
        Ok((bytes, bytes))
    }

    fn is_running_out(&self) -> Result<bool> {
        let usage = files::usage(self.directory())?;
        // Half, since a pool that is exactly full is at its reserve and in good order.
        Ok(usage.available_bytes <= self.spec.reserve.of(usage.total_bytes) / 2)
    }

    fn size_limit(&self) -> Result<u64> {
        Ok(image::length_limit(self.directory())?.unwrap_or(u64::MAX))
    }

    fn size_steps(&self, shape: Shape) -> Result<(u64, u64)> {
        if shape.names_stripes() { Err(Unsuitable::OnlyForLvm.into()) } else { Ok((1, 1)) }
    }

    fn sector_bytes(&self, has_filesystem: bool) -> Result<u32> {
        // With smaller sectors, the first snapshot would switch direct I/O off for good. A raw
        // volume's user may need the smaller ones.
        if has_filesystem && image::sharing_coarsens_direct_io(self.directory())? {
            return Ok(4096);
        }
        Ok(image::sector_bytes(&self.directory().join(IDENTITY_FILE))?)
    }

    fn storage(&self, id: VolumeId) -> Result<Option<Storage>> {
        Ok(self.find(id)?.map(|VolumeFile { image, provisioning, .. }| Storage {
            size_bytes: image.length,
            allocated_bytes: Some(image.allocated.min(image.length)),
            provisioning,
        }))
    }

    fn stored_ids(&self, key: Option<NameKey>) -> Result<Vec<VolumeId>> {
        let mut ids = image_ids(&image_directory(self.directory(), Provisioning::Thin), key)?;
        ids.extend(image_ids(&image_directory(self.directory(), Provisioning::Thick), key)?);
        Ok(ids)
    }

    fn lacks_room_to_overwrite(&self, id: VolumeId, storage: &Storage) -> Result<bool> {
        self.may_fail_to_unshare(id, storage)
    }

    fn has_direct_io(&self, id: VolumeId, sector_bytes: u32) -> Result<bool> {
        match self.loop_devices(id)?.pop() {
            Some(attached) => Ok(attached.direct_io),
            None => Ok(image::allows_direct_io(&self.require(id)?.path, sector_bytes)?),
        }
    }

    fn describe_storage(&self, id: VolumeId) -> Result<String> {
        Ok(format!("the file {:?}", self.require(id)?.path))
    }

    fn holds_data(&self, id: VolumeId) -> Result<bool> {
        let Some(file) = self.find(id)? else { return Ok(false) };
        Ok(image::holds_data(&file.path, 0)?)
    }

    fn allocate(
        &self,
        id: VolumeId,
        size_bytes: u64,
        _: u64,
        Shape { provisioning, .. }: Shape,
    ) -> Result<u64> {
        let path = image_path(self.directory(), id, provisioning);
        let admission = self.space()?.admit(size_bytes, provisioning)?;
        image::create(&path)?;
        self.set_size(&path, size_bytes, provisioning)?;
        drop(admission);
        files::sync(&image_directory(self.directory(), provisioning))?;
        Ok(size_bytes)
    }

    fn grow(&self, id: VolumeId, size_bytes: u64, _: u64, _: Shape) -> Result<u64> {
        let file = self.require(id)?;
        let size_bytes = size_bytes.max(file.image.length);
        let more = size_bytes.saturating_sub(match file.provisioning {
            Provisioning::Thick => file.image.allocated,
            Provisioning::Thin => file.image.length,
        });
        let _admission = self.space()?.admit(more, file.provisioning)?;
        self.set_size(&file.path, size_bytes, file.provisioning).map(|()| size_bytes)
    }

    fn undo_growth(&self, id: VolumeId, size_bytes: u64) -> Result<()> {
        let file = self.require(id)?;
        // No device has shown the new part, so it should be empty. Make sure.
        if image::holds_data(&file.path, size_bytes)? {
            return Ok(());
        }
        Ok(image::set_length(&file.path, size_bytes.min(file.image.length))?)
    }

    fn check_room_to_thicken(&self, id: VolumeId) -> Result<()> {
        self.space()?.check(self.cost_to_thicken(&self.require(id)?), Provisioning::Thick)
    }

    fn thicken(&self, id: VolumeId) -> Result<()> {
        // First, or a trim could punch new holes behind the reservation.
        self.loop_devices(id)?.iter().try_for_each(LoopDevice::forbid_discards)?;
        let file = self.require(id)?;
        let _admission = self.space()?.admit(self.cost_to_thicken(&file), Provisioning::Thick)?;
        self.reserve(&file.path, file.image.length)?;
        if file.provisioning == Provisioning::Thin {
            files::rename(&file.path, &image_path(self.directory(), id, Provisioning::Thick))?;
        }
        self.sync_image_directories()
    }

    fn free(&self, id: VolumeId, _: bool) -> Result<()> {
        if let Some(file) = self.find(id)? {
            files::remove_file(&file.path)?;
        }
        self.sync_image_directories()?;
        self.unmark(id)?;
        self.records.keep_spare();
        Ok(())
    }

    fn can_share(&self, _: VolumeId, _: Option<Shape>) -> Result<bool> {
        Ok(holdfast_host::reflink::is_supported_in(self.directory())?)
    }

    fn prepare_capture(
        &self,
        source: VolumeId,
        new: VolumeId,
        volume: Option<(u64, Shape)>,
    ) -> Result<Capture<'_>> {
        self.reflink(source, new, volume)
    }

    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()> {
        self.allocate_like(source, new)
    }

    fn rename(&self, id: VolumeId, new: VolumeId) -> Result<()> {
        if self.is_marked(id)? {
            self.mark(new)?;
        }
        if let Some(file) = self.find(id)? {
            files::rename(&file.path, &image_path(self.directory(), new, file.provisioning))?;
        }
        self.sync_image_directories().and_then(|()| self.unmark(id))
    }

    fn erase(&self, id: VolumeId) -> Result<()> {
        let file = self.require(id)?;
        // Nobody else is admitted into the space while it is free.
        let _admission = self.space()?.admit(0, Provisioning::Thick)?;
        image::erase(&file.path)?;
        self.finish_writing(id)
    }

    fn begin_writing(&self, id: VolumeId) -> Result<Target> {
        Ok(Target { path: self.require(id)?.path, is_zeroed: true })
    }

    fn finish_writing(&self, id: VolumeId) -> Result<()> {
        let file = self.require(id)?;
        // On some filesystems a program that zeroes a range punches a hole.
        if file.provisioning == Provisioning::Thick && file.unallocated_bytes() > 0 {
            return self.reserve(&file.path, file.image.length);
        }
        Ok(files::sync(&file.path)?)
    }

    fn prepare_to_activate(&self, id: VolumeId, provisioning: Provisioning) -> Result<()> {
        if provisioning == Provisioning::Thick {
            volume_slots(id).prepare_without_discards()?;
        }
        Ok(())
    }

    fn activate(&self, id: VolumeId, sector_bytes: u32) -> Result<BlockDevice> {
        let file = self.require(id)?;
        let attached = match self.loop_devices(id)?.pop() {
            Some(attached) if attached.backing_file == Some(file.image.identity) => attached,
            Some(stale) => return Err(PoolError::StorageReplaced { device: stale.device.path() }),
            None => {
                // Two devices on one file would each cache it, and corrupt it between them.
                self.refuse_foreign_devices(id)?;
                let attached = volume_slots(id).attach(&Attachment {
                    backing: &file.path,
                    sector_bytes,
                    read_only: self.records.is_read_only()?,
                    needs_discards: file.provisioning == Provisioning::Thin,
                })?;
                if !attached.direct_io {
                    tracing::warn!(volume = %id, "no direct I/O here, so data is cached twice");
                }
                attached
            }
        };
        attached.stay_attached()?;
        if file.provisioning == Provisioning::Thick {
            attached.forbid_discards()?;
        }
        if attached.device.size()? < file.image.length {
            attached.reread_size()?;
        }
        devices::resize_views(id, &attached.device, file.image.length)?;
        Ok(attached.device)
    }

    fn device(&self, id: VolumeId) -> Result<Option<BlockDevice>> {
        Ok(self.loop_devices(id)?.pop().map(|attached| attached.device))
    }

    fn deactivate(&self, id: VolumeId) -> Result<()> {
        for attached in self.loop_devices(id)? {
            devices::views_of(id, &attached.device)?.iter().try_for_each(LoopDevice::detach)?;
            attached.detach()?;
        }
        devices::remove_unattached(id)
    }

    fn refuse_foreign_devices(&self, id: VolumeId) -> Result<()> {
        let Some(file) = self.find(id)? else { return Ok(()) };
        if image::is_surely_closed(&file.path)? {
            return Ok(());
        }
        match LoopDevice::all()?
            .iter()
            .find(|other| other.backing_file == Some(file.image.identity))
        {
            Some(other) => Err(PoolError::ForeignDevice { device: other.device.path() }),
            None => Ok(()),
        }
    }
}
