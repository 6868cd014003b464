//! This module creates, grows and removes the image files of a file pool.

use std::path::Path;

use holdfast_host::loop_device::LoopDevice;
use holdfast_host::{files, image};
use holdfast_model::{NameKey, Provisioning, VolumeId, VolumeLayout};

use super::{FilePool, VolumeFile, image_directory, image_ids, image_path};
use crate::{Allocator, Attacher, PoolError, Result, Space, Storage};

impl FilePool {
    fn sync_image_directories(&self) -> Result<()> {
        files::sync(&image_directory(&self.directory, Provisioning::Thick))?;
        Ok(files::sync(&image_directory(&self.directory, Provisioning::Thin))?)
    }

    pub(super) fn reserve(&self, path: &Path, length: u64) -> Result<()> {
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
            return Err(PoolError::CannotReserve { directory: self.directory.to_owned() });
        }
        Ok(())
    }

    pub(super) fn set_size(
        &self,
        path: &Path,
        length: u64,
        provisioning: Provisioning,
    ) -> Result<()> {
        match provisioning {
            Provisioning::Thick => self.reserve(path, length),
            Provisioning::Thin => Ok(image::set_length(path, length)?),
        }
    }

    /// Returns the space that a file needs to become thick, beyond the claim that it has as a thin
    /// one.
    fn cost_to_thicken(&self, file: &VolumeFile) -> u64 {
        let unallocated = file.unallocated_bytes();
        match file.provisioning {
            Provisioning::Thick => unallocated,
            Provisioning::Thin => {
                unallocated.saturating_sub(self.spec.overcommit.backing(unallocated))
            }
        }
    }
}

impl Allocator for FilePool {
    fn storage(&self, id: VolumeId) -> Result<Option<Storage>> {
        Ok(self.find(id)?.map(|VolumeFile { image, provisioning, .. }| Storage {
            size_bytes: image.length,
            allocated_bytes: Some(image.allocated.min(image.length)),
            provisioning,
        }))
    }

    fn stored_ids(&self, key: Option<NameKey>) -> Result<Vec<VolumeId>> {
        let mut ids = image_ids(&image_directory(&self.directory, Provisioning::Thin), key)?;
        ids.extend(image_ids(&image_directory(&self.directory, Provisioning::Thick), key)?);
        Ok(ids)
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
        VolumeLayout { provisioning, .. }: VolumeLayout,
    ) -> Result<u64> {
        let path = image_path(&self.directory, id, provisioning);
        let admission = self.space()?.admit(size_bytes, provisioning)?;
        image::create(&path)?;
        self.set_size(&path, size_bytes, provisioning)?;
        drop(admission);
        files::sync(&image_directory(&self.directory, provisioning))?;
        Ok(size_bytes)
    }

    fn grow(&self, id: VolumeId, size_bytes: u64, _: u64, _: VolumeLayout) -> Result<u64> {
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
        // No device has shown the new part, so it should be empty. It is kept if it is not.
        if image::holds_data(&file.path, size_bytes)? {
            return Ok(());
        }
        Ok(image::set_length(&file.path, size_bytes.min(file.image.length))?)
    }

    fn check_room_to_thicken(&self, id: VolumeId) -> Result<()> {
        self.space()?.check(self.cost_to_thicken(&self.require(id)?), Provisioning::Thick)
    }

    fn thicken(&self, id: VolumeId) -> Result<()> {
        // Discards stop first, or a trim could punch new holes behind the reservation.
        self.loop_devices(id)?.iter().try_for_each(LoopDevice::forbid_discards)?;
        let file = self.require(id)?;
        let _admission = self.space()?.admit(self.cost_to_thicken(&file), Provisioning::Thick)?;
        self.reserve(&file.path, file.image.length)?;
        if file.provisioning == Provisioning::Thin {
            files::rename(&file.path, &image_path(&self.directory, id, Provisioning::Thick))?;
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

    fn rename(&self, id: VolumeId, new: VolumeId) -> Result<()> {
        if self.is_marked(id)? {
            self.mark(new)?;
        }
        if let Some(file) = self.find(id)? {
            files::rename(&file.path, &image_path(&self.directory, new, file.provisioning))?;
        }
        self.sync_image_directories().and_then(|()| self.unmark(id))
    }

    fn erase(&self, id: VolumeId) -> Result<()> {
        let file = self.require(id)?;
        // The locks keep other volumes from taking the space while it is free.
        let _admission = self.space()?.admit(0, Provisioning::Thick)?;
        image::erase(&file.path)?;
        self.finish_writing(id)
    }
}
