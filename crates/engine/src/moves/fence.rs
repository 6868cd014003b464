//! Stopping the writes to a volume whose node may be about to be given up on.

use holdfast_host::BlockDevice;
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
        // A pool that cannot be written is no reason to leave the volume writable.
        let noted = volume.note_fence(true);
        volume.halt(Halt::Freeze).and(noted)
    }

    /// For a volume that is still this node's.
    pub fn unfence(&self, id: VolumeId) -> Result<()> {
        let volume = self.lock_in(self.pool_of(id)?, id)?;
        volume.halt(Halt::Thaw).and_then(|()| volume.note_fence(false))
    }

    /// For one that no longer is. Its writers fail, so that their workload can end.
    pub fn cut_off(&self, id: VolumeId) -> Result<()> {
        self.lock_in(self.pool_of(id)?, id)?.halt(Halt::ShutDown)
    }
}

impl Locked {
    fn note_fence(&self, is_fenced: bool) -> Result<()> {
        let notes = Notes::read(self)?;
        if notes.is_fenced == is_fenced {
            return Ok(());
        }
        tracing::warn!(volume = %self.id, is_fenced, "the fence has changed");
        Notes { is_fenced, ..notes }.write(self)
    }

    pub(crate) fn halt(&self, how: Halt) -> Result<()> {
        let Some(device) = self.pool.device(self.id)? else { return Ok(()) };
        match Self::filesystem_on(&device) {
            Ok(Some(mount)) => Ok(filesystem::halt(&mount, how)?),
            Ok(None) => Ok(device.set_read_only(how != Halt::Thaw)?),
            // XFS fails every call once it has shut down, and writes nothing.
            Err(Error::Host(error)) if error.is_failed_io() => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The device's filesystem, if it is mounted in sight.
    pub(crate) fn filesystem_on(device: &BlockDevice) -> Result<Option<DetachedMount>> {
        let table = MountTable::read()?;
        let Some(mount) = table.iter().find(|mount| mount.device == device.number) else {
            return Ok(None);
        };
        let bind = DetachedMount::bind(&mount.path)?;
        // It could be the host's own filesystem.
        if bind.device()? != device.number {
            return Err(Error::StageNotProven(mount.path.clone()));
        }
        Ok(Some(bind))
    }
}
