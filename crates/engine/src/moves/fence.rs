//! Stopping the writes to a volume whose node may be about to be given up on.

use holdfast_host::filesystem::{self, Halt};
use holdfast_host::mount::DetachedMount;
use holdfast_host::mount_table::MountTable;
use holdfast_pools::VolumeId;

use crate::mounts::Notes;
use crate::volume::Locked;
use crate::{Engine, Error, Result};

impl Engine {
    /// A filesystem's writers wait, and those of a block device fail.
    pub fn fence(&self, id: VolumeId) -> Result<()> {
        let volume = self.lock_in(self.pool_of(id)?, id)?;
        let notes = Notes::read(&volume)?;
        if !notes.is_fenced {
            Notes { is_fenced: true, ..notes }.write(&volume)?;
            tracing::warn!(volume = %id, "fenced: the controller has not confirmed the owner for fenceAfter");
        }
        volume.halt(Halt::Freeze)
    }

    /// For a volume that is still this node's.
    pub fn unfence(&self, id: VolumeId) -> Result<()> {
        self.lock_in(self.pool_of(id)?, id)?.unfence()
    }

    /// For one that no longer is. Its writers fail, so that their workload can end.
    pub fn cut_off(&self, id: VolumeId) -> Result<()> {
        self.lock_in(self.pool_of(id)?, id)?.halt(Halt::ShutDown)
    }
}

impl Locked {
    pub(crate) fn unfence(&self) -> Result<()> {
        let Some(notes) = Notes::read_for_teardown(self).filter(|notes| notes.is_fenced) else {
            return Ok(());
        };
        self.halt(Halt::Thaw)?;
        tracing::info!(volume = %self.id, "no longer fenced");
        Notes { is_fenced: false, ..notes }.write(self)
    }

    fn halt(&self, how: Halt) -> Result<()> {
        let Some(device) = self.pool.device(self.id)? else { return Ok(()) };
        let table = MountTable::read()?;
        let Some(mount) = table.iter().find(|mount| mount.device == device.number) else {
            return Ok(device.set_read_only(how != Halt::Thaw)?);
        };
        let bind = DetachedMount::bind(&mount.path)?;
        // Anything else could be the host's own filesystem.
        if bind.device()? != device.number {
            return Err(Error::StageNotProven(mount.path.clone()));
        }
        Ok(filesystem::halt(&bind, how)?)
    }
}
