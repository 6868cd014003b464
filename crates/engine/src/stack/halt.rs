//! This module freezes, thaws and shuts down whatever writes to a volume.

use holdfast_host::filesystem::{self, Halt};
use holdfast_host::{BlockDevice, disk};
use holdfast_model::Filesystem;

use super::filesystems;
use crate::store::{Locked, read_record};
use crate::{Error, Result};

impl Locked {
    pub(crate) fn halt(&self, how: Halt) -> Result<()> {
        let Some(device) = self.top_device()? else { return Ok(()) };
        let record = read_record(&*self.pool, self.id).ok().flatten();
        halt_device(&device, record.and_then(|record| record.access.filesystem()), how)
    }
}

/// Halts the device. `filesystem` is `None` for a raw volume, and for one whose record cannot be
/// read.
pub(crate) fn halt_device(
    device: &BlockDevice,
    filesystem: Option<Filesystem>,
    how: Halt,
) -> Result<()> {
    let Some(kind) = filesystem else { return halt_raw(device, how) };
    // It may have been fenced as a raw volume, while its record could not be read.
    device.set_read_only(false)?;
    let mount = match filesystems::mounted_here(device) {
        // XFS fails every call once it has shut down, and writes nothing.
        Err(Error::Host(error)) if error.is_failed_io() => return Ok(()),
        Ok(None) => filesystems::mounted(device, Some(kind))?,
        here => here?,
    };
    mount.map_or(Ok(()), |mount| Ok(filesystem::halt(&mount, how)?))
}

/// A read-only device stops the processes that write to it, but not a filesystem that the workload
/// has mounted from it. Such a filesystem writes when it is frozen and when it is thawed, so the
/// device is writable for both.
fn halt_raw(device: &BlockDevice, how: Halt) -> Result<()> {
    let layers = filesystems::layers_from(device)?;
    if how == Halt::Thaw {
        layers.iter().try_for_each(|layer| layer.set_read_only(false))?;
        return layers.iter().try_for_each(|layer| halt_nested(layer, how));
    }
    let halted = layers.iter().rev().map(|layer| halt_nested(layer, how)).fold(Ok(()), Result::and);
    // Writes to a device that is stacked on the volume bypass the volume's own read-only flag.
    layers.iter().try_for_each(|layer| layer.set_read_only(true))?;
    halted
}

fn halt_nested(device: &BlockDevice, how: Halt) -> Result<()> {
    let mounted = match filesystems::mounted_anywhere(device) {
        // XFS fails every call once it has shut down, and writes nothing.
        Err(Error::Host(error)) if error.is_failed_io() => return Ok(()),
        mounted => mounted?,
    };
    match mounted {
        // Any other filesystem could not be thawed after its workload had gone.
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
