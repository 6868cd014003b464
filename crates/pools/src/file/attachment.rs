//! This module attaches a file pool's volumes as loop devices.

use holdfast_host::filesystem::{Target, Unwritten};
use holdfast_host::loop_device::{Attachment, LoopDevice};
use holdfast_host::{BlockDevice, files, image};
use holdfast_model::{Provisioning, VolumeId};

use super::FilePool;
use crate::devices::{self, volume_slots};
use crate::{Attacher, PoolError, Result};

impl FilePool {
    /// Returns the tagged devices on this pool's file, or on one that was removed or moved aside.
    /// Another node on the same kernel may have a copy with the same tag.
    pub(super) fn loop_devices(&self, id: VolumeId) -> Result<Vec<LoopDevice>> {
        let identity = self.find(id)?.map(|file| file.image.identity);
        let mut ours = Vec::new();
        for device in volume_slots(id).attached()? {
            let is_on_file = match (device.backing_file, identity) {
                (Some(backing), Some(identity)) => backing == identity,
                (Some(backing), None) => {
                    Some(backing.filesystem) == files::filesystem_of(&self.directory)?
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

impl Attacher for FilePool {
    fn needs_device_for_io(&self) -> bool {
        false
    }

    fn has_direct_io(&self, id: VolumeId, sector_bytes: u32) -> Result<bool> {
        match self.loop_devices(id)?.pop() {
            Some(attached) => Ok(attached.direct_io),
            None => Ok(image::allows_direct_io(&self.require(id)?.path, sector_bytes)?),
        }
    }

    fn data_path(&self, id: VolumeId) -> Result<Target> {
        Ok(Target { path: self.require(id)?.path, unwritten: Unwritten::Zeros })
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
        let all = LoopDevice::all()?;
        match all.iter().find(|other| other.backing_file == Some(file.image.identity)) {
            Some(other) => Err(PoolError::ForeignDevice { device: other.device.path() }),
            None => Ok(()),
        }
    }
}
