//! This module reaches the filesystem on a device, wherever it is mounted.

use std::path::Path;

use holdfast_host::mount::DetachedMount;
use holdfast_host::mount_table::MountTable;
use holdfast_host::{BlockDevice, disk, filesystem, processes};
use holdfast_model::Filesystem;

use super::Holders;
use crate::{Error, Result};

/// Returns a bind mount of `path`, after the kernel has confirmed that it shows `device`. The
/// path could otherwise lead to the host's own filesystem.
pub(crate) fn proven_bind(path: &Path, device: &BlockDevice) -> Result<DetachedMount> {
    let bind = DetachedMount::bind(path)?;
    if bind.device()? != device.number {
        return Err(Error::StageNotProven(path.to_owned()));
    }
    Ok(bind)
}

/// Returns the device's filesystem, if this mount namespace has it.
pub(crate) fn mounted_here(device: &BlockDevice) -> Result<Option<DetachedMount>> {
    let table = MountTable::read()?;
    let mount = table.iter().find(|mount| mount.device == device.number);
    mount.map(|mount| proven_bind(&mount.path, device)).transpose()
}

/// Returns the device's filesystem if it is mounted. With its `kind` given, this also finds one that
/// is mounted only in other namespaces.
pub(crate) fn mounted(
    device: &BlockDevice,
    kind: Option<Filesystem>,
) -> Result<Option<DetachedMount>> {
    match (mounted_here(device)?, kind) {
        (None, Some(kind)) if device.is_claimed()? => {
            Ok(Some(DetachedMount::of_device(device, kind, &[])?))
        }
        (here, _) => Ok(here),
    }
}

/// Returns the device's filesystem and its type, if any visible namespace has mounted it.
pub(crate) fn mounted_anywhere(device: &BlockDevice) -> Result<Option<(DetachedMount, String)>> {
    for namespace in processes::namespaces()? {
        let Some(process) = namespace.member() else { continue };
        for mount in namespace.table.iter().filter(|mount| mount.device == device.number) {
            // The process may have ended, and another mount may cover this one.
            if let Ok(bind) = DetachedMount::bind_for(process.pid, &mount.path)
                && bind.device()? == device.number
            {
                return Ok(Some((bind, mount.filesystem.clone())));
            }
        }
    }
    Ok(None)
}

/// Returns the device, followed by whatever a raw volume's user has stacked on it.
pub(crate) fn layers_from(device: &BlockDevice) -> Result<Vec<BlockDevice>> {
    Ok([device.clone()].into_iter().chain(disk::resting_on(device)?).collect())
}

/// Thaws a filesystem that was frozen when its last mount was removed. The kernel keeps such a
/// filesystem and its claim on the device, but no path is left by which to thaw it. Returns whether
/// there was one.
pub(crate) fn thaw_if_orphaned(device: &BlockDevice) -> Result<bool> {
    let is_orphaned = device.is_claimed()?
        && !device.is_read_only()?
        && !Holders::is_filesystem_mounted(device)?
        && device.stays_claimed()?;
    let was_frozen = is_orphaned && filesystem::thaw_unseen(device)?;
    if was_frozen {
        tracing::warn!(device = device.name, "thawed a filesystem that was unmounted while frozen");
    }
    Ok(was_frozen)
}
