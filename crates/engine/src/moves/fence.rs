//! Stopping the writes to a volume whose node may be about to be given up on.

use holdfast_host::filesystem::{self, Halt};
use holdfast_host::mount::DetachedMount;
use holdfast_host::mount_table::MountTable;
use holdfast_host::{BlockDevice, disk};
use holdfast_model::{Filesystem, VolumeId};
use holdfast_pools::devices::Footprint;

use crate::catalog::read_record;
use crate::mounts::{Notes, filesystems};
use crate::volume::Locked;
use crate::{Engine, Error, Result};

impl Engine {
    /// A filesystem's writers wait, and those of a block device fail.
    pub fn fence(&self, id: VolumeId) -> Result<()> {
        self.halt(id, Halt::Freeze, |volume| {
            // A pool that cannot be written is no reason to leave the volume writable.
            let noted = volume.note_fence(true);
            volume.halt(Halt::Freeze).and(noted)
        })
    }

    /// For a volume that is still this node's.
    pub fn unfence(&self, id: VolumeId) -> Result<()> {
        self.halt(id, Halt::Thaw, |volume| {
            volume.halt(Halt::Thaw).and_then(|()| volume.note_fence(false))
        })
    }

    /// For one that no longer is. Its writers fail, so that their workload can end.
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
                let (table, footprint) = (MountTable::read()?, Footprint::of(id)?);
                let is_mounted =
                    |device: &&BlockDevice| table.iter().any(|mount| mount.shows(device));
                let mut devices = footprint.devices().filter(is_mounted);
                devices.try_for_each(|device| halt_device(device, None, how))
            }
        }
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
        let record = read_record(&*self.pool, self.id).ok().flatten();
        halt_device(&device, record.and_then(|record| record.access.filesystem()), how)
    }
}

/// `filesystem` is `None` for a raw volume, and for one whose record cannot be read.
fn halt_device(device: &BlockDevice, filesystem: Option<Filesystem>, how: Halt) -> Result<()> {
    let Some(kind) = filesystem else { return halt_raw(device, how) };
    // It may have been fenced as a raw volume, while its record could not be read.
    device.set_read_only(false)?;
    let mount = match filesystems::mounted_here(device) {
        // It is mounted only in other namespaces.
        Ok(None) if device.is_claimed()? => DetachedMount::of_device(device, kind, &[])?,
        Ok(None) => return Ok(()),
        Ok(Some(mount)) => mount,
        // XFS fails every call once it has shut down, and writes nothing.
        Err(Error::Host(error)) if error.is_failed_io() => return Ok(()),
        Err(error) => return Err(error),
    };
    Ok(filesystem::halt(&mount, how)?)
}

/// A read-only device stops the processes that write to it, but not a filesystem that the workload
/// has mounted from it. Such a filesystem writes when it is frozen and when it is thawed, so the
/// device is writable for both.
fn halt_raw(device: &BlockDevice, how: Halt) -> Result<()> {
    let layers = filesystems::layers_from(device)?;
    if how == Halt::Thaw {
        layers.iter().try_for_each(|layer| layer.set_read_only(false))?;
        return layers.iter().try_for_each(|layer| halt_tenant(layer, how));
    }
    let halted = layers.iter().rev().map(|layer| halt_tenant(layer, how)).fold(Ok(()), Result::and);
    // Writes to a device that rests on the volume pass the volume's own flag by.
    layers.iter().try_for_each(|layer| layer.set_read_only(true))?;
    halted
}

fn halt_tenant(device: &BlockDevice, how: Halt) -> Result<()> {
    let mounted = match filesystems::mounted_anywhere(device) {
        // XFS fails every call once it has shut down, and writes nothing.
        Err(Error::Host(error)) if error.is_failed_io() => return Ok(()),
        mounted => mounted?,
    };
    match mounted {
        // Any other could not be thawed after its workload had gone.
        Some((mount, kind)) if matches!(&*kind, "ext4" | "xfs") => {
            Ok(filesystem::halt(&mount, how)?)
        }
        Some(_) if how == Halt::Thaw => Ok(()),
        Some((_, kind)) => Err(Error::CannotFence(kind)),
        None if how == Halt::Thaw => filesystems::thaw_if_orphaned(device).map(drop),
        // The mounts of btrfs do not name their device by its number.
        None if device.is_claimed()?
            && disk::signature(device)?.is_some_and(|kind| kind == "btrfs") =>
        {
            Err(Error::CannotFence("btrfs".to_owned()))
        }
        None => Ok(()),
    }
}
