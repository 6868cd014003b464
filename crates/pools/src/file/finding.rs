//! Finding a file pool in its directory, and making a new one.

use std::path::Path;

use holdfast_host::files;
use holdfast_host::mount_table::MountTable;
use uuid::Uuid;

use super::{THICK_DIRECTORY, THIN_DIRECTORY};
use crate::identity::{create, read};
use crate::memory::{Memory, Place, Remembered};
use crate::records::{PoolLock, RECORDS_DIRECTORY};
use crate::sickness::{self, FRESH};
use crate::{PoolError, PoolSpec, Result, Sickness, host_view, spare};

fn vanished(spec: &PoolSpec, remembered: Remembered) -> PoolError {
    let Remembered { directory, uuid, .. } = remembered;
    PoolError::Vanished { name: spec.name.clone(), directory, uuid }
}

/// `None` if there has never been a pool here.
pub(crate) fn find(spec: &PoolSpec, directory: &Path, memory: &Memory) -> Result<Option<Uuid>> {
    if let Some(uuid) = read(directory)? {
        return Ok(Some(uuid));
    }
    let Some(remembered) = memory.recall(directory)? else { return Ok(None) };
    host_view::take_up(directory, remembered.uuid)?;
    // Another process may also have made the pool since the first look.
    read(directory)?.map(Some).ok_or_else(|| vanished(spec, remembered))
}

pub(crate) fn prepare(spec: &PoolSpec, directory: &Path, memory: &Memory) -> Result<()> {
    sickness::require_reads(directory)?;
    if let Some(sickness) = Sickness::by_check(directory, FRESH) {
        // A pool that is there opens as it is, and says what is wrong with it.
        return find(spec, directory, memory)?.map(drop).ok_or(sickness.into());
    }
    let remembered = memory.recall(directory)?;
    if let (None, Some(remembered)) = (read(directory)?, &remembered) {
        host_view::take_up(directory, remembered.uuid)?;
    }
    match (read(directory)?, remembered) {
        (Some(uuid), Some(remembered))
            if remembered.uuid == uuid
                && remembered.device_hint == files::filesystem_of(directory)? => {}
        (None, Some(remembered)) if !was_removed(&remembered)? => {
            // Unless another process has just begun a new pool in place of a removed one.
            if memory.recall(directory)?.as_ref() == Some(&remembered) {
                return Err(vanished(spec, remembered));
            }
            establish(directory, memory)?;
        }
        _ => establish(directory, memory)?,
    }
    spare::keep(directory);
    Ok(())
}

/// Whether the directory is gone although its filesystem is still mounted: somebody removed
/// it, or the disk came back blank.
fn was_removed(pool: &Remembered) -> Result<bool> {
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

fn establish(directory: &Path, memory: &Memory) -> Result<()> {
    if read(directory)?.is_none() {
        // Or a crash from here on would leave an empty directory that seems to have held a pool.
        memory.forget(directory)?;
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
    memory.remember(&Remembered { directory: directory.to_owned(), uuid, place, device_hint })
}

pub(crate) fn forget(directory: &Path, memory: &Memory) -> Result<()> {
    match read(directory)? {
        Some(uuid) => Err(PoolError::StillThere { directory: directory.to_owned(), uuid }),
        None => memory.forget(directory),
    }
}
