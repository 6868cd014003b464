//! This module reaches a pool's directory in the host's mount namespace.
//!
//! A container has only the directories that were bound into it, as they were at its start.

use std::path::Path;

use holdfast_host::files;
use holdfast_host::mount::DetachedMount;
use holdfast_host::mount_table::MountTable;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{Result, identity, sickness};

/// Returns `None` if the host has no such directory.
pub(crate) fn open(directory: &Path) -> Result<Option<DetachedMount>> {
    let relative = directory.strip_prefix("/").unwrap_or(directory);
    sickness::require_reads(&Path::new("/proc/1/root").join(relative))?;
    // The dot follows a symbolic link at the end.
    match DetachedMount::bind_for(1, &directory.join(".")) {
        Err(error) if error.is_missing() => Ok(None),
        bind => Ok(Some(bind?)),
    }
}

/// Binds the host's directory over this namespace's, if only the host's has the pool. A disk that
/// is mounted late on a parent of the directory reaches a container in no other way.
pub(crate) fn bind_from_host(directory: &Path, pool: Uuid) -> Result<()> {
    static BINDING: Mutex<()> = Mutex::new(());
    // The pool stays unavailable if the host's namespace cannot be reached.
    let Ok(Some(of_host)) = open(directory) else { return Ok(()) };
    let _lock = BINDING.lock();
    let Some(own) = files::canonical(directory)? else { return Ok(()) };
    // On a shared mount the bind would propagate to other namespaces.
    let stays_here = MountTable::read()?.covering(&own).is_some_and(|mount| mount.shared.is_none());
    if stays_here
        && identity::read(&own)?.is_none()
        && identity::read(&of_host.link())? == Some(pool)
    {
        of_host.attach(&own)?;
        tracing::info!(directory = directory.to_str(), "the host has mounted the pool's disk");
    }
    Ok(())
}
