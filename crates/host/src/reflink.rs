//! This module handles reflinks, which are files that share blocks until one of them is written.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::files::private_file;
use crate::image::{BTRFS_MAGIC, XFS_MAGIC, magic};
use crate::step::{step, unless};
use crate::{Result, sys};

const IS_LAST: u32 = 0x1;
const IS_UNWRITTEN: u32 = 0x800;
const IS_SHARED: u32 = 0x2000;

pub fn is_supported_in(directory: &Path) -> Result<bool> {
    step("try a reflink in", directory, || {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let nameless = || rustix::fs::open(directory, flags, Mode::RUSR);
        let attempt = || rustix::fs::ioctl_ficlone(nameless()?, nameless()?);
        let unsupported =
            [Errno::OPNOTSUPP, Errno::ISDIR, Errno::INVAL, Errno::NOTTY, Errno::XDEV, Errno::ROFS];
        Ok(unless(&unsupported, attempt())?.is_some())
    })
}

/// Does most of the work of [`share`] beforehand, for a source that is being written.
///
/// A reflink blocks the source's I/O for a time that grows with its extents. XFS quickly skips
/// those that the two files share already, so this shares a few at a time, and lets the writer run
/// in between. The copy is not consistent until [`share`] has followed.
pub fn share_ahead(source: &Path, copy: &Path) -> Result<()> {
    /// The second pass covers what was written during the slow first one.
    const PASSES: usize = 2;
    step("prepare to reflink", source, || {
        if magic(source)? != Some(XFS_MAGIC) {
            return Ok(());
        }
        let (source, copy) = (File::open(source)?, private_file().open(copy)?);
        let length = source.metadata()?.len();
        for _ in 0..PASSES {
            let mut offset = 0;
            while let Some(last) = sys::file_extents(&source, offset)?.pop()
                && let end = last.offset.saturating_add(last.length)
                && last.flags & IS_LAST == 0
                && (offset < end && end <= length)
            {
                sys::share_range(&source, &copy, offset, end.saturating_sub(offset))?;
                offset = end;
            }
        }
        Ok(())
    })
}

/// Makes `copy` a reflink of `source` as it is now, without a sync. `copy` must not be the longer.
pub fn share(source: &Path, copy: &Path) -> Result<()> {
    step("reflink", source, || {
        Ok(rustix::fs::ioctl_ficlone(private_file().open(copy)?, File::open(source)?)?)
    })
}

/// Returns how many bytes a reflink of the file would share.
pub fn shareable_bytes(path: &Path) -> Result<u64> {
    step("map the extents of", path, || {
        // XFS does not share extents that are allocated but unwritten.
        let left_out = if magic(path)? == Some(BTRFS_MAGIC) { 0 } else { IS_UNWRITTEN };
        sum_extents(&File::open(path)?, |flags| flags & left_out == 0)
    })
}

pub fn shared_bytes(path: &Path) -> Result<u64> {
    step("map the extents of", path, || {
        let file = unless(&[Errno::NOENT], File::open(path))?;
        file.map_or(Ok(0), |file| sum_extents(&file, |flags| flags & IS_SHARED != 0))
    })
}

/// Sums the extents whose flags count, or returns the file's length if they cannot be mapped.
fn sum_extents(file: &File, counts: impl Fn(u32) -> bool) -> io::Result<u64> {
    let (mut sum, mut offset) = (0u64, 0);
    loop {
        let Some(extents) = unless(&[Errno::OPNOTSUPP], sys::file_extents(file, offset))? else {
            return Ok(file.metadata()?.len());
        };
        for extent in extents.iter().filter(|extent| counts(extent.flags)) {
            sum = sum.saturating_add(extent.length);
        }
        match extents.last() {
            Some(last) if last.flags & IS_LAST == 0 => {
                offset = last.offset.saturating_add(last.length)
            }
            _ => return Ok(sum),
        }
    }
}
