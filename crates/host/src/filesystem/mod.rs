//! Making, recognising and growing the filesystems that volumes carry.

pub mod ext4;
mod free_space;
pub(crate) mod xfs;

use std::fmt;
use std::path::PathBuf;

use rustix::fs::Mode;
use rustix::io::Errno;

pub use self::free_space::free_ranges;
use crate::mount::DetachedMount;
use crate::step::unless;
use crate::sys::{self, Request};
use crate::{BlockDevice, Lock, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Ext4,
    Xfs,
}

/// A file or device to format.
#[derive(Clone, Debug)]
pub struct Target {
    pub path: PathBuf,
    /// It reads as zeros throughout.
    pub is_zeroed: bool,
}

/// What the start of a device says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub filesystem: Filesystem,
    /// The kernel met damage, or a resize was cut short.
    pub has_errors: bool,
}

/// The owner and mode of a new filesystem's root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Root {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

impl Root {
    /// What `mkfs` gives it.
    pub const AS_MADE: Self = Self { uid: 0, gid: 0, mode: 0o755 };
}

impl Filesystem {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }

    /// Below these, ext4 gets no journal and `mkfs.xfs` refuses.
    pub fn smallest_bytes(self) -> u64 {
        match self {
            Self::Ext4 => 8 << 20,
            Self::Xfs => 300 << 20,
        }
    }

    pub fn require_tools(self) -> Result<()> {
        match self {
            Self::Ext4 => ext4::MKFS.locate(),
            Self::Xfs => xfs::MKFS.locate(),
        }
        .map(drop)
    }

    /// Discards nothing.
    pub fn make(self, target: &Target, lock: &Lock) -> Result<()> {
        match self {
            Self::Ext4 => ext4::make(target, lock),
            Self::Xfs => xfs::make(target, lock),
        }
    }

    /// Whether this process may grow the filesystem while it is mounted.
    pub fn can_grow_mounted(self) -> bool {
        match self {
            Self::Ext4 => ext4::can_grow_mounted(),
            Self::Xfs => true,
        }
    }

    /// Grows a writable mount to `bytes`, durably. Never shrinks it.
    pub fn grow_mounted(self, mount: &DetachedMount, bytes: u64) -> Result<()> {
        mount.with_root("grow the filesystem of", |root| {
            match self {
                Self::Ext4 => ext4::grow(root, bytes),
                Self::Xfs => xfs::grow(root, bytes),
            }?;
            Ok(rustix::fs::syncfs(root)?)
        })
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

pub fn probe(device: &BlockDevice) -> Result<Option<Superblock>> {
    let mut start = [0; 2048];
    device.read_start(&mut start)?;
    Ok(xfs::recognise(&start).or_else(|| ext4::recognise(&start)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// Syncs it, and makes its writers wait.
    Freeze,
    Thaw,
    /// Makes its writers fail, also those that wait, until it is mounted anew.
    ShutDown,
}

/// It may be so already.
pub fn halt(mount: &DetachedMount, how: Halt) -> Result<()> {
    let thaw = |root: &_| unless(&[Errno::INVAL], sys::request(root, Request::Thaw)).map(drop);
    mount.with_root("freeze, thaw or shut down", |root| match how {
        Halt::Freeze => unless(&[Errno::BUSY], sys::request(root, Request::Freeze)).map(drop),
        Halt::Thaw => thaw(root),
        Halt::ShutDown => sys::shut_down_filesystem(root).and_then(|()| thaw(root)),
    })
}

/// `false` if it was frozen already.
pub fn freeze(mount: &DetachedMount) -> Result<bool> {
    mount.with_root("freeze", |root| {
        Ok(unless(&[Errno::BUSY], sys::request(root, Request::Freeze))?.is_some())
    })
}

/// For one that is mounted only in other namespaces, or nowhere any more.
pub fn thaw_unseen(device: &BlockDevice) -> Result<()> {
    let Some(Superblock { filesystem, .. }) = probe(device)? else { return Ok(()) };
    halt(&DetachedMount::of_device(device, filesystem, &[])?, Halt::Thaw)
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
