//! This module stops the writes to a volume whose node may soon be declared lost.

use holdfast_host::BlockDevice;
use holdfast_host::filesystem::Halt;
use holdfast_host::mount_table::MountTable;
use holdfast_model::VolumeId;
use holdfast_pools::devices::DeviceSet;

use crate::stack::halt_device;
use crate::store::{Locked, MountState};
use crate::{Engine, Error, Result};

impl Engine {
    /// Fences the volume. A filesystem's writers then wait, and those of a block device fail.
    pub fn fence(&self, id: VolumeId) -> Result<()> {
        self.halt(id, Halt::Freeze, |volume| {
            // A pool that cannot be written is no reason to leave the volume writable.
            let stored = volume.store_fence(true);
            volume.halt(Halt::Freeze).and(stored)
        })
    }

    /// Lifts the fence of a volume that this node still owns.
    pub fn unfence(&self, id: VolumeId) -> Result<()> {
        self.halt(id, Halt::Thaw, |volume| {
            volume.halt(Halt::Thaw).and_then(|()| volume.store_fence(false))
        })
    }

    /// Shuts down a volume that this node no longer owns. Its writers fail, so that their workload
    /// can end.
    pub fn cut_off(&self, id: VolumeId) -> Result<()> {
        self.halt(id, Halt::ShutDown, |volume| volume.halt(Halt::ShutDown))
    }

    /// Runs `under_lock` if the volume's pool can be opened. A mounted volume takes writes even when
    /// its pool cannot, so it is then halted through its mounts.
    fn halt(
        &self,
        id: VolumeId,
        how: Halt,
        under_lock: impl FnOnce(&Locked) -> Result<()>,
    ) -> Result<()> {
        match self.pool_of(id).and_then(|pool| self.lock_in(pool, id)) {
            Ok(volume) => under_lock(&volume),
            Err(Error::Busy) => Err(Error::Busy),
            // A thaw can wait until the pool answers. A freeze stops writers even while it hangs.
            Err(error) if error.is_stalled_pool() && how == Halt::Thaw => Err(error),
            Err(error) => {
                tracing::info!(volume = %id, %error, "setting or lifting a fence without the pool");
                let (table, device_set) = (MountTable::read()?, DeviceSet::of(id)?);
                let is_mounted =
                    |device: &&BlockDevice| table.iter().any(|mount| mount.shows(device));
                let mut devices = device_set.devices().filter(is_mounted);
                devices.try_for_each(|device| halt_device(device, None, how))
            }
        }
    }
}

impl Locked {
    fn store_fence(&self, is_fenced: bool) -> Result<()> {
        let state = MountState::read(self)?;
        if state.is_fenced == is_fenced {
            return Ok(());
        }
        tracing::warn!(volume = %self.id, is_fenced, "the fence has changed");
        MountState { is_fenced, ..state }.write(self)
    }
}
