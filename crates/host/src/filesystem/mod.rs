//! This module formats, recognises, grows and freezes the filesystems on volumes.

pub mod ext4;
mod free_space;
mod freeze;
pub(crate) mod xfs;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use holdfast_model::{Filesystem, Root};
use rustix::fs::Mode;
use rustix::io::Errno;

pub use self::free_space::free_ranges;
pub use self::freeze::while_frozen;
use crate::mount::DetachedMount;
use crate::mount_table::Mount;
use crate::stall::{Check, Verdict};
use crate::step::{step, unless};
use crate::sys::{self, Request};
use crate::{BlockDevice, Lock, Result};

/// A target is a file or a device to format or write.
#[derive(Clone, Debug)]
pub struct Target {
    pub path: PathBuf,
    pub unwritten: Unwritten,
}

/// This is what a target reads as where it has not been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unwritten {
    Zeros,
    /// The target decrypts with a new key, so nothing on it looks like an earlier filesystem.
    Noise,
    Anything,
}

/// These are the facts that a filesystem's superblock gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub filesystem: Filesystem,
    /// The kernel found damage, or a resize was interrupted.
    pub has_errors: bool,
}

pub fn require_tools(kind: Filesystem) -> Result<()> {
    match kind {
        Filesystem::Ext4 => ext4::MKFS.locate(),
        Filesystem::Xfs => xfs::MKFS.locate(),
    }
    .map(drop)
}

/// Formats the target without discarding it. Only ext4 takes `bytes_per_inode`, since XFS makes
/// inodes as it needs them.
pub fn make(
    kind: Filesystem,
    target: &Target,
    bytes_per_inode: Option<u64>,
    lock: &Lock,
) -> Result<()> {
    match kind {
        Filesystem::Ext4 => ext4::make(target, bytes_per_inode, lock),
        Filesystem::Xfs => xfs::make(target, lock),
    }
}

/// Returns whether this process may grow the filesystem while it is mounted.
pub fn can_grow_mounted(kind: Filesystem) -> bool {
    match kind {
        Filesystem::Ext4 => ext4::can_grow_mounted(),
        Filesystem::Xfs => true,
    }
}

/// Durably grows a writable mount's filesystem to `bytes`. It never shrinks it.
pub fn grow_mounted(kind: Filesystem, mount: &DetachedMount, bytes: u64) -> Result<()> {
    mount.with_root("grow the filesystem of", |root| {
        match kind {
            Filesystem::Ext4 => ext4::grow(root, bytes),
            Filesystem::Xfs => xfs::grow(root, bytes),
        }?;
        Ok(rustix::fs::syncfs(root)?)
    })
}

pub fn probe(device: &BlockDevice) -> Result<Option<Superblock>> {
    let mut start = [0; 2048];
    device.read_start(&mut start)?;
    Ok(xfs::recognise(&start).or_else(|| ext4::recognise(&start)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// A freeze syncs the filesystem, and blocks its writers.
    Freeze,
    Thaw,
    /// A shutdown fails all writes, blocked ones too, until the filesystem is mounted again.
    ShutDown,
}

/// Freezes, thaws or shuts down a filesystem, which may be in that state already.
pub fn halt(mount: &DetachedMount, how: Halt) -> Result<()> {
    mount.with_root("freeze, thaw or shut down", |root| match how {
        Halt::Freeze => unless(&[Errno::BUSY], sys::request(root, Request::Freeze)).map(drop),
        Halt::Thaw => thaw_root(root).map(drop),
        Halt::ShutDown => sys::shut_down_filesystem(root).and_then(|()| thaw_root(root).map(drop)),
    })
}

/// Returns whether the filesystem was frozen.
fn thaw_root(root: &File) -> io::Result<bool> {
    Ok(unless(&[Errno::INVAL], sys::request(root, Request::Thaw))?.is_some())
}

/// Thaws the filesystem of a mount that nothing covers, and returns whether it was frozen.
pub fn thaw(mount: &Mount) -> Result<bool> {
    step("thaw", &mount.path, || {
        let root = File::open(&mount.path)?;
        Ok(root.metadata()?.dev() == mount.device.raw() && thaw_root(&root)?)
    })
}

/// Thaws the filesystem that has claimed the device, though it is mounted only in other
/// namespaces, or nowhere any more. Returns whether it was frozen.
pub fn thaw_unseen(device: &BlockDevice) -> Result<bool> {
    let Some(Superblock { filesystem, .. }) = probe(device)? else { return Ok(false) };
    match DetachedMount::of_device(device, filesystem, &[]) {
        Ok(mount) => mount.with_root("thaw", thaw_root),
        // Something other than that filesystem has the claim.
        Err(error) if error.is_busy() => Ok(false),
        Err(error) => Err(error),
    }
}

/// Returns whether a write would wait for a thaw. If so, the first call takes two seconds.
pub fn is_frozen(mount: &DetachedMount) -> Result<bool> {
    let subject = mount.device()?.to_string();
    Ok(Check::of_writes(Path::new(&subject), &mount.link()).verdict() == Verdict::Frozen)
}

pub fn is_read_only(mount: &DetachedMount) -> Result<bool> {
    let stats = mount.with_root("look at", |root| Ok(rustix::fs::fstatvfs(root)?))?;
    Ok(stats.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

pub fn sync(mount: &DetachedMount) -> Result<()> {
    mount.with_root("sync the filesystem of", |root| Ok(rustix::fs::syncfs(root)?))
}

/// Gives a filesystem's root its owner and mode, durably.
pub fn set_root(mount: &DetachedMount, wanted: Root) -> Result<()> {
    mount.with_root("prepare the root directory of", |root| {
        std::os::unix::fs::fchown(root, Some(wanted.uid), Some(wanted.gid))?;
        rustix::fs::fchmod(root, Mode::from_raw_mode(wanted.mode))?;
        root.sync_all()
    })
}
