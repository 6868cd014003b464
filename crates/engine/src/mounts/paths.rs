//! This module finds, creates and removes mount points. Nothing here is recursive.

use std::path::{Component, Path, PathBuf};

use holdfast_host::BlockDevice;
use holdfast_host::files::{self, Kind};
use holdfast_host::mount_table::{Mount, MountTable};
use holdfast_model::{Access, text};
use holdfast_pools::devices::DeviceSet;

use super::staged_device;
use crate::{Error, Result};

const MAX_BYTES: usize = 4000;

pub(super) fn bad(path: &Path, problem: &'static str) -> Error {
    Error::BadPath { path: text::excerpt(&path.to_string_lossy()).into(), problem }
}

/// Returns the path as the mount table would spell it. Its last component is not examined, since a
/// filesystem that is mounted there may hang.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if !path.is_absolute() || bytes.len() > MAX_BYTES || bytes.contains(&0) {
        return Err(bad(path, "give an absolute path of at most 4000 bytes"));
    }
    for ancestor in path.ancestors().skip(1) {
        let (Some(real), Ok(rest)) = (files::canonical(ancestor)?, path.strip_prefix(ancestor))
        else {
            continue;
        };
        if rest.components().any(|part| part == Component::ParentDir) {
            break;
        }
        return Ok(real.join(rest.components().collect::<PathBuf>()));
    }
    Err(bad(path, "give a path that ends in a name, with no `..` after its last existing part"))
}

/// Returns whether the mount point is missing. Fails if the wrong kind of file is in its place.
pub(super) fn is_missing(path: &Path, access: Access) -> Result<bool> {
    match (files::kind(path)?, access) {
        (None, _) => Ok(true),
        (Some(Kind::Directory), Access::Filesystem(_)) | (Some(Kind::EmptyFile), Access::Block) => {
            Ok(false)
        }
        (Some(Kind::Symlink), _) => Err(bad(path, "it is a link; give the path that it leads to")),
        (_, Access::Filesystem(_)) => Err(bad(path, "it is not a directory; choose another path")),
        (_, Access::Block) => {
            Err(bad(path, "a block volume needs a new or empty file; choose another path"))
        }
    }
}

pub(super) fn make(path: &Path, access: Access) -> Result<()> {
    if access != Access::Block {
        return Ok(files::make_directory(path)?);
    }
    path.parent().map(files::make_directory).transpose()?;
    Ok(files::make_empty_file(path)?)
}

/// Removes a mount point that has nothing mounted on it, if it is empty.
pub(super) fn remove(path: &Path) -> Result<()> {
    let is_gone = match files::kind(path)? {
        None => true,
        Some(Kind::EmptyFile) => files::remove_file(path).map(|()| true)?,
        Some(Kind::Directory) => files::remove_empty_directory(path)?,
        Some(Kind::File | Kind::Symlink | Kind::Other) => false,
    };
    if !is_gone {
        let path = path.to_str();
        tracing::warn!(path, "the mount point holds data that is in no volume, and was kept");
    }
    Ok(())
}

/// Returns the volume's mount at a target or staging path, and the device that it shows.
pub(crate) fn find_at<'a>(
    table: &'a MountTable,
    device_set: &'a DeviceSet,
    path: &Path,
) -> Result<(&'a Mount, &'a BlockDevice)> {
    let missing = || Error::NotMountedAt(text::excerpt(&path.to_string_lossy()).into());
    let path = match resolve(path) {
        Err(Error::BadPath { .. }) => return Err(missing()),
        resolved => resolved?,
    };
    let top = |path: &PathBuf| {
        let mount = table.layers(path).pop()?;
        Some((mount, device_set.device_in(mount)?))
    };
    [path.clone(), staged_device(&path)].iter().find_map(top).ok_or_else(missing)
}
