//! This module finds a file pool in its directory, or creates a new one.

use std::path::Path;

use holdfast_host::files;
use holdfast_host::mount_table::MountTable;
use uuid::Uuid;

use super::{THICK_DIRECTORY, THIN_DIRECTORY};
use crate::identity::{create, read};
use crate::known_pools::{KnownPool, KnownPools, Place};
use crate::records::{PoolLock, RECORDS_DIRECTORY};
use crate::sickness::{self, WRITE_MAX_AGE};
use crate::{PoolError, PoolSpec, Result, Sickness, host_view, spare};

fn vanished(spec: &PoolSpec, remembered: KnownPool) -> PoolError {
    let KnownPool { directory, uuid, .. } = remembered;
    PoolError::Vanished { name: spec.name.clone(), directory, uuid }
}

/// Returns the pool's UUID, or `None` if there has never been a pool here.
pub(crate) fn find(
    spec: &PoolSpec,
    directory: &Path,
    known_pools: &KnownPools,
) -> Result<Option<Uuid>> {
    if let Some(uuid) = read(directory)? {
        return Ok(Some(uuid));
    }
    let Some(remembered) = known_pools.load(directory)? else { return Ok(None) };
    host_view::bind_from_host(directory, remembered.uuid)?;
    // Another process may also have made the pool since the first look.
    read(directory)?.map(Some).ok_or_else(|| vanished(spec, remembered))
}

pub(crate) fn prepare(spec: &PoolSpec, directory: &Path, known_pools: &KnownPools) -> Result<()> {
    sickness::require_reads(directory)?;
    if let Some(sickness) = Sickness::by_check(directory, WRITE_MAX_AGE) {
        // An existing pool opens as it is, and reports what is wrong with it.
        return find(spec, directory, known_pools)?.map(drop).ok_or(sickness.into());
    }
    let remembered = known_pools.load(directory)?;
    if let (None, Some(remembered)) = (read(directory)?, &remembered) {
        host_view::bind_from_host(directory, remembered.uuid)?;
    }
    match (read(directory)?, remembered) {
        (Some(uuid), Some(remembered))
            if remembered.uuid == uuid
                && remembered.device_hint == files::filesystem_of(directory)? => {}
        (None, Some(remembered)) if !was_removed(&remembered)? => {
            // The pool has vanished, unless another process has just begun to replace a removed
            // one.
            if known_pools.load(directory)?.as_ref() == Some(&remembered) {
                return Err(vanished(spec, remembered));
            }
            initialise(directory, known_pools)?;
        }
        _ => initialise(directory, known_pools)?,
    }
    spare::keep(directory);
    Ok(())
}

/// Returns whether the directory is gone although its filesystem is still mounted. Then somebody
/// removed it, or the disk came back blank.
fn was_removed(pool: &KnownPool) -> Result<bool> {
    Ok(files::kind(&pool.directory)?.is_none()
        && place_of(&pool.directory)?.as_ref() == Some(&pool.place))
}

fn place_of(directory: &Path) -> Result<Option<Place>> {
    let table = MountTable::read()?;
    for ancestor in directory.ancestors() {
        if let Some(real) = files::canonical(ancestor)? {
            return Ok(table.covering(&real).map(|mount| Place {
                mount_point: mount.path.clone(),
                mount_root: mount.root.clone(),
                filesystem: mount.filesystem.clone(),
            }));
        }
    }
    Ok(None)
}

fn initialise(directory: &Path, known_pools: &KnownPools) -> Result<()> {
    if read(directory)?.is_none() {
        // Otherwise a crash from here on would leave an empty directory that seems to have held a
        // pool.
        known_pools.forget(directory)?;
    }
    files::make_durable_directory(directory)?;
    let _lock = PoolLock::SetUp.acquire(directory)?;
    let uuid = match read(directory)? {
        Some(uuid) => uuid,
        None => create(directory, &[RECORDS_DIRECTORY, THICK_DIRECTORY, THIN_DIRECTORY])?,
    };
    // Whoever wrote the identity may have died before it was on disk.
    files::sync(directory)?;
    let (place, device_hint) =
        (place_of(directory)?.unwrap_or_default(), files::filesystem_of(directory)?);
    known_pools.store(&KnownPool { directory: directory.to_owned(), uuid, place, device_hint })
}

pub(crate) fn forget(directory: &Path, known_pools: &KnownPools) -> Result<()> {
    match read(directory)? {
        Some(uuid) => Err(PoolError::StillThere { directory: directory.to_owned(), uuid }),
        None => known_pools.forget(directory),
    }
}
