//! Finding a file pool in its directory, and making a new one.

use std::path::Path;

use holdfast_host::files;
use holdfast_host::mount_table::MountTable;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{IDENTITY_FILE, PoolLock, THICK_DIRECTORY, THIN_DIRECTORY, directory_of};
use crate::memory::{Memory, Place, Remembered};
use crate::records::RECORDS_DIRECTORY;
use crate::{PoolError, PoolSpec, Records, Result, versioned};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Identity {
    uuid: Uuid,
}

pub(super) fn read(directory: &Path) -> Result<Option<Uuid>> {
    let identity: Option<Identity> = versioned::read(&directory.join(IDENTITY_FILE))?;
    Ok(identity.map(|identity| identity.uuid))
}

fn vanished(spec: &PoolSpec, remembered: Remembered) -> PoolError {
    let Remembered { directory, uuid, .. } = remembered;
    PoolError::Vanished { name: spec.name.clone(), directory, uuid }
}

/// `None` if there has never been a pool here.
pub(crate) fn find(spec: &PoolSpec, memory: &Memory) -> Result<Option<Uuid>> {
    let directory = directory_of(spec);
    if let Some(uuid) = read(directory)? {
        return Ok(Some(uuid));
    }
    let Some(remembered) = memory.recall(directory)? else { return Ok(None) };
    // Another process may have made the pool since the first look.
    read(directory)?.map(Some).ok_or_else(|| vanished(spec, remembered))
}

pub(crate) fn prepare(spec: &PoolSpec, memory: &Memory) -> Result<()> {
    let directory = directory_of(spec);
    let remembered = memory.recall(directory)?;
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
    Records::under(directory).keep_spare();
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
        None => create(directory)?,
    };
    // Whoever wrote the identity may have died before it was on disk.
    files::sync(directory)?;
    let (place, device_hint) =
        (place_of(directory)?.unwrap_or_default(), files::filesystem_of(directory)?);
    memory.remember(&Remembered { directory: directory.to_owned(), uuid, place, device_hint })
}

fn create(directory: &Path) -> Result<Uuid> {
    let path = directory.join(IDENTITY_FILE);
    for name in [RECORDS_DIRECTORY, THICK_DIRECTORY, THIN_DIRECTORY] {
        let part = directory.join(name);
        if files::list(&part)?.is_some_and(|names| !names.is_empty()) {
            let problem = format!(
                "is missing although {part:?} has files; \
                 restore it from a backup, or choose another directory"
            );
            return Err(PoolError::Unreadable { path, problem });
        }
        files::make_durable_directory(&part)?;
    }
    let uuid = Uuid::new_v4();
    versioned::write(&path, &Identity { uuid })?;
    Ok(uuid)
}

pub(crate) fn forget(spec: &PoolSpec, memory: &Memory) -> Result<()> {
    let directory = directory_of(spec);
    match read(directory)? {
        Some(uuid) => Err(PoolError::StillThere { directory: directory.to_owned(), uuid }),
        None => memory.forget(directory),
    }
}
