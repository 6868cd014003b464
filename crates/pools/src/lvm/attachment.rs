//! This module activates and deactivates an LVM pool's volumes.

use holdfast_host::filesystem::Target;
use holdfast_host::loop_device::LoopDevice;
use holdfast_host::{BlockDevice, files};
use holdfast_model::VolumeId;

use super::{LvmPool, snapshots};
use crate::{Attacher, Result, devices};

impl Attacher for LvmPool {
    fn needs_device_for_io(&self) -> bool {
        true
    }

    fn data_path(&self, id: VolumeId) -> Result<Target> {
        let (device, volume) = self.ensure_active(id)?;
        Ok(Target { path: device.path(), is_zeroed: volume.is_thin })
    }

    fn finish_writing(&self, id: VolumeId) -> Result<()> {
        Ok(files::sync(&self.ensure_active(id)?.0.path())?)
    }

    fn activate(&self, id: VolumeId, _: u32) -> Result<BlockDevice> {
        let (device, volume) = self.ensure_active(id)?;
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
            if !snapshots::is_being_copied(&*self.metadata()?, id) {
                devices::remove_mapping(&mapping)?;
            }
        }
        devices::remove_unattached(id)
    }

    /// Any device that is stacked on a logical volume holds it open, so its removal fails anyway.
    /// Only a temporary snapshot needs this check.
    fn refuse_foreign_devices(&self, id: VolumeId) -> Result<()> {
        snapshots::refuse_if_being_copied(&*self.metadata()?, id)
    }
}
