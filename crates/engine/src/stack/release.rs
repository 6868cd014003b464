//! This module removes a volume's devices, once it has proved that nothing uses them.

use holdfast_host::loop_device::LoopDevice;
use holdfast_host::{BlockDevice, HostError};
use holdfast_model::{Access, IoLimits};
use holdfast_pools::PoolError;
use holdfast_pools::devices::{self, DeviceSet};

use super::filesystems;
use super::holders::Holders;
use crate::store::{Locked, MountState, Volume};
use crate::{Error, Result};

impl Volume {
    pub fn remove_unfinished_mapping(&self) -> Result<()> {
        if self.is_encrypted()
            && let Some(mapping) = devices::unfinished_mapping(self.id())?
        {
            mapping.remove()?;
        }
        Ok(())
    }

    /// Releases the device that was needed to create or format a logical volume. If udev still has
    /// it open, the next sweep releases it.
    pub fn try_release(&self) {
        if self.pool().needs_device_for_io()
            && let Err(error) = self.locked.release(Some(self.record.access))
        {
            tracing::info!(volume = %self.id(), %error, "stays active for now");
        }
    }
}

impl Locked {
    /// Thaws a filesystem that was unmounted while frozen, unless the fence froze it.
    fn thaw_orphans(&self, device: &BlockDevice) -> Result<bool> {
        let is_fenced = MountState::read_for_teardown(self).is_some_and(|state| state.is_fenced);
        Ok(!is_fenced && filesystems::thaw_if_orphaned(device)?)
    }

    /// Removes the volume's devices, having proved that nothing uses them. `access` is `None`
    /// if the record cannot be read.
    pub fn release(&self, access: Option<Access>) -> Result<()> {
        let layers = self.prepare_release(access)?;
        name_holders(self.pool.deactivate(self.id), &layers)
    }

    /// Does all of [`Self::release`] but remove the devices that show the stored bytes. It
    /// returns the devices that are left.
    pub fn prepare_release(&self, access: Option<Access>) -> Result<Vec<BlockDevice>> {
        let mut layers = Vec::new();
        if let Some(stack) = self.stack()? {
            layers = stack.layers()?;
            match refuse_if_used(&layers, access) {
                Err(Error::InUse(_)) if self.thaw_orphans(&stack.top)? => {
                    refuse_if_used(&layers, access)?
                }
                outcome => outcome?,
            }
            // A watch that stays is removed by the sweep, once its device is gone.
            if let Err(error) = self.stop_tracking_for_backups() {
                tracing::warn!(volume = %self.id, %error, "its changes are still tracked");
            }
            if let Some(cgroup) =
                MountState::read_for_teardown(self).and_then(|state| state.io_cgroup)
            {
                stack.set_limits(&cgroup, IoLimits::default())?;
            }
            if let Some(mapping) = &stack.crypt {
                let close = || {
                    devices::views_of(self.id, &stack.top)?
                        .iter()
                        .try_for_each(LoopDevice::detach)?;
                    Ok(mapping.remove()?)
                };
                name_holders(close(), &layers)?;
                layers = vec![stack.base];
                refuse_if_used(&layers, access)?;
            }
        }
        Ok(layers)
    }
}

/// Does the same as [`Locked::release`], for a volume that no available pool has.
pub(crate) fn release_unknown(device_set: &DeviceSet) -> Result<()> {
    let layers: Vec<_> = device_set.devices().cloned().collect();
    for device in &layers {
        // No mount state shows whether a fence or somebody else has left the filesystem frozen.
        if device.is_claimed()? && Holders::mounts_of(std::slice::from_ref(device))?.is_empty() {
            let was_read_only = device.is_read_only()?;
            let writable = device.set_read_only(false).map_err(Error::from);
            let thawed = writable.and_then(|()| filesystems::thaw_if_orphaned(device));
            device.set_read_only(was_read_only)?;
            if let Err(error) = thawed {
                tracing::info!(device = device.name, %error, "releasing without a thaw");
            }
        }
    }
    refuse_if_used(&layers, None)?;
    name_holders(device_set.detach(), &layers)
}

pub(crate) fn refuse_if_used(layers: &[BlockDevice], access: Option<Access>) -> Result<()> {
    for layer in layers {
        if layer.stays_claimed()? {
            return Err(Error::InUse(Holders::of(layers)?));
        }
    }
    // A bind mount of a device's file does not claim the device, so only the mount tables show it.
    let may_be_bound = access.is_none_or(|access| access == Access::Block);
    if may_be_bound && !Holders::mounts_of(layers)?.is_empty() {
        return Err(Error::InUse(Holders::of(layers)?));
    }
    Ok(())
}

fn name_holders(outcome: holdfast_pools::Result<()>, layers: &[BlockDevice]) -> Result<()> {
    match outcome {
        Err(PoolError::Host(HostError::DeviceBusy { .. })) => {
            Err(Error::InUse(Holders::of(layers)?))
        }
        outcome => Ok(outcome?),
    }
}
