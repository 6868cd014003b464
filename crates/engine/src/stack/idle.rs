//! This module proves that a volume is idle when nobody has asked for it to be unmounted.

use holdfast_host::files;
use holdfast_host::mount_table::MountTable;
use holdfast_model::Access;
use holdfast_pools::devices::DeviceSet;

use super::Holders;
use crate::store::{Locked, MountState};
use crate::{Error, Result};

impl Locked {
    /// Removes the volume's devices, or says why it may still be in use.
    pub(crate) fn release_if_idle(&self, access: Access) -> Result<()> {
        self.refuse_if_mounted(access)?;
        self.release(Some(access))
    }

    fn refuse_if_mounted(&self, access: Access) -> Result<()> {
        let device_set = DeviceSet::of(self.id)?;
        if !device_set.is_empty() {
            let table = MountTable::read()?;
            let ours = table.iter().filter(|mount| device_set.is_in(mount));
            let holders = Holders::mounted_here(ours.map(|mount| mount.path.clone()));
            if !holders.is_empty() {
                return Err(Error::InUse(holders));
            }
            if let Some(device) = self.top_device()?.filter(|_| access == Access::Block) {
                let holders = Holders::mounts_of(&[device])?;
                if !holders.is_empty() {
                    return Err(Error::InUse(holders));
                }
                self.refuse_if_bound_elsewhere()?;
            }
        }
        Ok(())
    }

    /// Fails if a raw device may be bound in a namespace that this process cannot see. The kernel
    /// shows a filesystem's claim in any namespace, but nothing holds a raw device between opens. A
    /// stored mount therefore counts unless its mount point is seen to be gone.
    fn refuse_if_bound_elsewhere(&self) -> Result<()> {
        for entry in MountState::read(self)?.mounts {
            let sees_parent = entry.path.parent().map(files::kind).transpose()?.flatten().is_some();
            if !sees_parent || files::kind(&entry.path)?.is_some() {
                return Err(Error::MaybeMounted { id: self.id, path: entry.path });
            }
        }
        Ok(())
    }

    /// Returns whether the volume's changes are tracked while it is unmounted.
    pub(crate) fn needs_its_device(&self) -> bool {
        self.has_standby() || self.is_being_backed_up()
    }

    /// Releases a device that a crash left without a mount. In any doubt it leaves the device
    /// alone. If the volume's changes are tracked, it only closes an encrypted volume's mapping.
    pub(crate) fn release_if_abandoned(&self, access: Access) -> Result<()> {
        if self.is_claimed()? {
            return Ok(());
        }
        let released = if !self.needs_its_device() {
            self.release_if_idle(access)
        } else if self.stack()?.is_some_and(|stack| stack.is_unlocked()) {
            self.refuse_if_mounted(access)
                .and_then(|()| self.prepare_release(Some(access)).map(drop))
        } else {
            Ok(())
        };
        match released {
            Err(Error::InUse(_) | Error::MaybeMounted { .. }) => Ok(()),
            released => released,
        }
    }
}
