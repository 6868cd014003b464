//! Making, recognising and growing the filesystems that volumes carry.

pub mod ext4;
mod xfs;

use std::fmt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode};
use rustix::io::Errno;

use crate::mount::DetachedMount;
use crate::step::unless;
use crate::{BlockDevice, Lock, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Ext4,
    Xfs,
}

/// What the start of a device says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub filesystem: Filesystem,
    /// The kernel met damage, or a resize was cut short.
    pub has_errors: bool,
}

/// The owner and mode of a new filesystem's root.
#[derive(Clone, Copy, Debug)]
pub struct Root {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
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

    /// Formats `target`, which must read as zeros throughout. Discards nothing.
    pub fn make(self, target: &Path, lock: &Lock) -> Result<()> {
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

/// Empties a new filesystem's root and gives it its owner, durably.
pub fn prepare_root(mount: &DetachedMount, wanted: Root) -> Result<()> {
    remove_empty_lost_and_found(mount)?;
    mount.with_root("prepare the root directory of", |root| {
        std::os::unix::fs::fchown(root, Some(wanted.uid), Some(wanted.gid))?;
        rustix::fs::fchmod(root, Mode::from_raw_mode(wanted.mode))?;
        root.sync_all()
    })
}

/// Databases refuse to start in a directory that has it. `e2fsck` makes one when it needs it.
pub fn remove_empty_lost_and_found(mount: &DetachedMount) -> Result<()> {
    mount.with_root("remove lost+found from", |root| {
        let removed = rustix::fs::unlinkat(root, "lost+found", AtFlags::REMOVEDIR);
        unless(&[Errno::NOENT, Errno::NOTEMPTY, Errno::NOTDIR], removed).map(drop)
    })
}
