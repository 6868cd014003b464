//! This module handles small files and directories. A file counts as missing only when the kernel
//! says so. Every other failure is an error.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use crate::step::{step, unless};
use crate::{DeviceNumber, Result};

/// [`replace`] adds this suffix to a file's name while it writes the file.
pub const PARTIAL_SUFFIX: &str = ".partial";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persistence {
    /// The file is on disk before the call returns.
    PowerCut,
    /// The file survives a crash of the process, but may be stale or garbage after a power cut.
    Crash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Directory,
    EmptyFile,
    File,
    Symlink,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub total_bytes: u64,
    pub used_bytes: u64,
    /// This excludes the space that the filesystem reserves for root.
    pub available_bytes: u64,
    pub total_inodes: u64,
    pub available_inodes: u64,
    pub is_read_only: bool,
}

/// Reads a file, and refuses one of more than `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
    step("read", path, || {
        let Some(file) = unless(&[Errno::NOENT], File::open(path))? else { return Ok(None) };
        let mut bytes = Vec::new();
        if file.take(limit.saturating_add(1)).read_to_end(&mut bytes)? as u64 > limit {
            let message = format!("it is larger than the limit of {limit} bytes");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        Ok(Some(bytes))
    })
}

pub fn partial(path: &Path) -> PathBuf {
    let mut partial = path.as_os_str().to_owned();
    partial.push(PARTIAL_SUFFIX);
    partial.into()
}

/// Replaces a file atomically. The caller must hold a lock that covers the file.
pub fn replace(path: &Path, bytes: &[u8], persistence: Persistence) -> Result<()> {
    let partial = partial(path);
    let replaced = step("write", &partial, || {
        let mut file = private_file().create(true).truncate(true).open(&partial)?;
        file.write_all(bytes)?;
        if persistence == Persistence::PowerCut { file.sync_all() } else { Ok(()) }
    })
    .and_then(|()| step("replace", path, || fs::rename(&partial, path)));
    if replaced.is_err() {
        // The first error is the one worth reporting.
        let _ = fs::remove_file(&partial);
    }
    replaced?;
    match (persistence, path.parent()) {
        (Persistence::PowerCut, Some(parent)) => sync(parent),
        _ => Ok(()),
    }
}

pub(crate) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

/// Flushes a file, or the entries of a directory.
pub fn sync(path: &Path) -> Result<()> {
    step("sync", path, || File::open(path)?.sync_all())
}

/// Renames a file, and fails if `to` exists.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    step("rename", from, || {
        Ok(rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
    })
}

/// Makes a directory and its missing parents, and flushes their entries.
pub fn make_durable_directory(path: &Path) -> Result<()> {
    let Some(parent) = path.parent() else { return Ok(()) };
    if kind(parent)?.is_none() {
        make_durable_directory(parent)?;
    }
    step("make the directory", path, || {
        unless(&[Errno::EXIST], DirBuilder::new().mode(0o700).create(path))
    })?;
    sync(parent)
}

/// Makes a directory that others may enter, with its missing parents.
pub fn make_directory(path: &Path) -> Result<()> {
    step("make the directory", path, || DirBuilder::new().recursive(true).mode(0o755).create(path))
}

pub fn make_empty_file(path: &Path) -> Result<()> {
    step("make the file", path, || private_file().create_new(true).open(path).map(drop))
}

/// Creates a file whose existence is all that matters. The file may exist already.
pub fn make_marker(path: &Path) -> Result<()> {
    step("make the file", path, || private_file().create(true).open(path).map(drop))
}

/// Works like [`remove_file`], but looks first. Removing even a missing file fails on a read-only
/// filesystem, and blocks on a frozen one.
pub fn remove_if_present(path: &Path) -> Result<()> {
    step("remove", path, || match unless(&[Errno::NOENT], fs::symlink_metadata(path))? {
        Some(_) => unless(&[Errno::NOENT], fs::remove_file(path)).map(drop),
        None => Ok(()),
    })
}

pub fn remove_file(path: &Path) -> Result<()> {
    step("remove", path, || unless(&[Errno::NOENT], fs::remove_file(path)).map(drop))
}

/// Removes a directory if it is empty, and returns whether it is gone.
pub fn remove_empty_directory(path: &Path) -> Result<bool> {
    step("remove the directory", path, || {
        let removed = unless(&[Errno::NOENT], fs::remove_dir(path));
        Ok(unless(&[Errno::NOTEMPTY, Errno::EXIST], removed)?.is_some())
    })
}

/// Returns the names in a directory. Bytes that are not UTF-8 become replacement characters.
pub fn list(path: &Path) -> Result<Option<Vec<String>>> {
    step("list", path, || {
        let Some(entries) = unless(&[Errno::NOENT], fs::read_dir(path))? else { return Ok(None) };
        entries
            .map(|entry| Ok(Some(entry?.file_name().to_string_lossy().into_owned())))
            .collect::<io::Result<_>>()
    })
}

/// Returns the names in a directory that `parse` accepts, or none if the directory is missing.
pub fn list_parsed<T>(path: &Path, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
    Ok(list(path)?.iter().flatten().filter_map(|name| parse(name)).collect())
}

/// Returns the kind of file at a path, without following a link.
pub fn kind(path: &Path) -> Result<Option<Kind>> {
    let found = step("look at", path, || {
        unless(&[Errno::NOENT, Errno::NOTDIR], fs::symlink_metadata(path))
    })?;
    Ok(found.map(|metadata| match metadata.file_type() {
        kind if kind.is_dir() => Kind::Directory,
        kind if kind.is_symlink() => Kind::Symlink,
        kind if kind.is_file() && metadata.len() == 0 => Kind::EmptyFile,
        kind if kind.is_file() => Kind::File,
        _ => Kind::Other,
    }))
}

pub fn modified(path: &Path) -> Result<Option<SystemTime>> {
    step("look at", path, || {
        let found = unless(&[Errno::NOENT, Errno::NOTDIR], fs::symlink_metadata(path))?;
        found.map(|metadata| metadata.modified()).transpose()
    })
}

/// Returns the device's number, if the path leads to a block device.
pub fn block_device_at(path: &Path) -> Result<Option<DeviceNumber>> {
    let found = step("look at", path, || unless(&[Errno::NOENT], fs::metadata(path)))?;
    let device = found.filter(|metadata| metadata.file_type().is_block_device());
    Ok(device.map(|metadata| DeviceNumber::from_raw(metadata.rdev())))
}

/// Returns the path with its links resolved, as the mount table would show it.
pub fn canonical(path: &Path) -> Result<Option<PathBuf>> {
    step("resolve", path, || unless(&[Errno::NOENT, Errno::NOTDIR], fs::canonicalize(path)))
}

/// Returns the device number of the filesystem that the path is on.
pub fn filesystem_of(path: &Path) -> Result<Option<u64>> {
    let found = step("look at", path, || unless(&[Errno::NOENT], fs::metadata(path)))?;
    Ok(found.map(|metadata| metadata.dev()))
}

pub fn usage(path: &Path) -> Result<Usage> {
    let stats = step("measure the filesystem at", path, || Ok(rustix::fs::statvfs(path)?))?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
    Ok(Usage {
        total_bytes: bytes(stats.f_blocks),
        used_bytes: bytes(stats.f_blocks.saturating_sub(stats.f_bfree)),
        available_bytes: bytes(stats.f_bavail),
        total_inodes: stats.f_files,
        available_inodes: stats.f_ffree,
        is_read_only: stats.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY),
    })
}

/// Sets or clears the flag that stops even root from adding to a directory. It does nothing if the
/// filesystem lacks the flag, or the process may not change it.
pub fn set_immutable(directory: &Path, is_immutable: bool) -> Result<()> {
    step("set the attributes of", directory, || {
        let directory = File::open(directory)?;
        let change = || {
            let mut flags = rustix::fs::ioctl_getflags(&directory)?;
            flags.set(rustix::fs::IFlags::IMMUTABLE, is_immutable);
            rustix::fs::ioctl_setflags(&directory, flags)
        };
        unless(&[Errno::NOTTY, Errno::OPNOTSUPP, Errno::PERM], change()).map(drop)
    })
}
