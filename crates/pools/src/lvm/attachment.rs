//! This module activates and deactivates an LVM pool's volumes.

use holdfast_host::filesystem::{Target, Unwritten};
use holdfast_host::loop_device::LoopDevice;
use holdfast_host::{BlockDevice, HostError, bulk, files};
use holdfast_model::VolumeId;

use super::{LvmPool, snapshots};
use crate::{Attacher, PoolError, Result, devices};

impl LvmPool {
    fn is_being_read(&self, id: VolumeId) -> Result<bool> {
        self.device(id)?.map_or(Ok(false), |device| Ok(bulk::is_being_read(&device.path())?))
    }
}

impl Attacher for LvmPool {
    fn needs_device_for_io(&self) -> bool {
        true
    }

    fn data_path(&self, id: VolumeId) -> Result<Target> {
        let (device, volume) = self.ensure_active(id)?;
        let unwritten = if volume.is_thin { Unwritten::Zeros } else { Unwritten::Anything };
        Ok(Target { path: device.path(), unwritten })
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
            // A copy that reads the volume must not keep its workload from ending.
            if !snapshots::is_being_copied(&*self.metadata()?, id) {
                match devices::remove_mapping(&mapping) {
                    Err(PoolError::Host(HostError::DeviceBusy { .. }))
                        if self.is_being_read(id)? => {}
                    removed => removed?,
                }
            }
        }
        devices::remove_unattached(id)
    }

    /// Any device that is stacked on a logical volume holds it open, so its removal fails anyway.
    /// Only a copy needs this check.
    fn refuse_foreign_devices(&self, id: VolumeId) -> Result<()> {
        if self.is_being_read(id)? {
            return Err(PoolError::BeingCopied);
        }
        snapshots::refuse_if_being_copied(&*self.metadata()?, id)
    }
}
