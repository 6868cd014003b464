//! This module detects that the filesystem with a pool's records does not take writes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_host::files;
use holdfast_host::stall::{Check, Verdict};

use crate::Result;
use crate::identity::IDENTITY_FILE;

/// A check of this age is recent enough before a read.
pub(crate) const READ_MAX_AGE: Duration = Duration::from_secs(1);
/// A write needs a newer check. The calls that slip in after a freeze wait for its end.
pub(crate) const WRITE_MAX_AGE: Duration = Duration::from_millis(20);
/// A new volume needs inodes for a directory, a record, its mount state and its storage.
const MIN_INODES: u64 = 8;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Sickness {
    #[error(
        "the filesystem under {0:?} is read-only, so its volumes can only be mounted read-only or \
         cloned to another pool; look in `dmesg` for a disk error, mount it read-write, and restart the agent"
    )]
    ReadOnly(PathBuf),
    #[error(
        "the filesystem under {0:?} is frozen; let the backup that froze it finish, or run \
         `fsfreeze --unfreeze` on it"
    )]
    Frozen(PathBuf),
    #[error("reads from {0:?} do not return; check the disk, and look in `dmesg`")]
    Hung(PathBuf),
    #[error("the filesystem under {0:?} has no inodes left; remove files from it (`df -i`)")]
    NoInodes(PathBuf),
}

impl Sickness {
    /// Returns whether a write would block for as long as this condition lasts.
    pub fn blocks_writes(&self) -> bool {
        matches!(self, Self::Frozen(_) | Self::Hung(_))
    }

    pub fn refuses_writes(&self) -> bool {
        !matches!(self, Self::NoInodes(_))
    }

    /// Returns what a helper process finds when it tries the filesystem. The pool need not exist
    /// yet.
    pub(crate) fn by_check(root: &Path, max_age: Duration) -> Option<Self> {
        let path = root.to_owned();
        match check(root, max_age).verdict() {
            Verdict::Responsive => None,
            Verdict::ReadOnly => Some(Self::ReadOnly(path)),
            Verdict::Frozen => Some(Self::Frozen(path)),
            Verdict::Hung => Some(Self::Hung(path)),
        }
    }

    pub(crate) fn of(root: &Path) -> Result<Option<Self>> {
        if let Some(sickness) = Self::by_check(root, WRITE_MAX_AGE) {
            return Ok(Some(sickness));
        }
        let usage = files::usage(root)?;
        // btrfs counts no inodes, and XFS has none to offer whenever it has no bytes.
        let lacks_inodes = usage.total_inodes > 0
            && usage.available_inodes < MIN_INODES
            && usage.available_bytes > 1 << 20;
        Ok(lacks_inodes.then(|| Self::NoInodes(root.to_owned())))
    }
}

pub(crate) fn check(root: &Path, max_age: Duration) -> Arc<Check> {
    Check::of_file(&root.join(IDENTITY_FILE), max_age)
}

/// Fails if a read from the pool's filesystem would hang.
pub(crate) fn require_reads(root: &Path) -> Result<()> {
    if check(root, READ_MAX_AGE).is_hung() {
        Err(Sickness::Hung(root.to_owned()).into())
    } else {
        Ok(())
    }
}
