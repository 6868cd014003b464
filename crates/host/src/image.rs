//! This module handles the image files that hold volumes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FallocateFlags, IFlags, SeekFrom, StatxFlags};
use rustix::io::Errno;

use crate::files::private_file;
use crate::step::{step, unless};
use crate::{DeviceNumber, Result, sys};

pub(crate) const BTRFS_MAGIC: u32 = 0x9123_683e;
pub(crate) const XFS_MAGIC: u32 = 0x5846_5342;
const EXT4_MAGIC: u32 = 0xef53;

/// This identifies a file under any name, and in any namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileIdentity {
    pub filesystem: u64,
    pub inode: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Image {
    pub identity: FileIdentity,
    pub length: u64,
    pub allocated: u64,
}

pub fn inspect(path: &Path) -> Result<Option<Image>> {
    let found = step("look at", path, || unless(&[Errno::NOENT], fs::symlink_metadata(path)))?;
    Ok(found.map(|metadata| Image {
        identity: FileIdentity { filesystem: metadata.dev(), inode: metadata.ino() },
        length: metadata.len(),
        allocated: metadata.blocks().saturating_mul(512),
    }))
}

/// Makes a file of length zero, or fails if there is one.
pub fn create(path: &Path) -> Result<()> {
    step("create", path, || {
        let file = private_file().create_new(true).open(path)?;
        if magic(path)? == Some(BTRFS_MAGIC) {
            // Copy-on-write would need new space for each overwrite, reserved or not.
            let flags = rustix::fs::ioctl_getflags(&file)?;
            rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW)?;
        }
        Ok(())
    })
}

/// Allocates every block up to `length`. Existing data stays, and the rest reads as zeros.
pub fn reserve(path: &Path, length: u64) -> Result<()> {
    change("reserve space for", path, |file| allocate(file, 0, length))
}

/// Sets the length, and allocates only these parts.
pub fn reserve_parts(path: &Path, length: u64, parts: &[std::ops::Range<u64>]) -> Result<()> {
    change("reserve space for", path, |file| {
        file.set_len(length)?;
        parts
            .iter()
            .try_for_each(|part| allocate(file, part.start, part.end.saturating_sub(part.start)))
    })
}

/// Allocates a range, and halves it if space is short. XFS needs free space for the whole range,
/// even for the parts that are allocated already.
fn allocate(file: &File, offset: u64, length: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::empty(), offset, length) {
        Err(Errno::NOSPC) if length > 1 << 20 => {
            let half = (length / 2).next_multiple_of(1 << 16);
            allocate(file, offset, half)?;
            allocate(file, offset.saturating_add(half), length.saturating_sub(half))
        }
        outcome => Ok(outcome?),
    }
}

pub fn set_length(path: &Path, length: u64) -> Result<()> {
    change("set the length of", path, |file| file.set_len(length))
}

/// Turns the whole file into a hole.
pub fn erase(path: &Path) -> Result<()> {
    change("erase", path, |file| {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(file, flags, 0, file.metadata()?.len())?)
    })
}

fn change(
    action: &'static str,
    path: &Path,
    apply: impl FnOnce(&File) -> io::Result<()>,
) -> Result<()> {
    step(action, path, || {
        let file = private_file().open(path)?;
        apply(&file)?;
        file.sync_all()
    })
}

/// Returns whether any byte at or after `offset` is not zero.
pub fn holds_data(path: &Path, mut offset: u64) -> Result<bool> {
    step("look for data in", path, || {
        let file = File::open(path)?;
        // Cached pages count as data, so read-ahead would keep the search going for ever.
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
        let mut chunk = vec![0; 64 << 10];
        while let Some(start) =
            unless(&[Errno::NXIO], rustix::fs::seek(&file, SeekFrom::Data(offset)))?
        {
            let count = file.read_at(&mut chunk, start)?;
            if count == 0 {
                break;
            }
            if chunk.iter().take(count).any(|byte| *byte != 0) {
                return Ok(true);
            }
            offset = start.saturating_add(count as u64);
        }
        Ok(false)
    })
}

/// Returns true only if the kernel confirms that no process or loop device has the file open.
pub fn is_surely_closed(path: &Path) -> Result<bool> {
    step("look for users of", path, || Ok(sys::is_only_opener(&File::open(path)?)))
}

/// Returns the smallest sector size that allows a loop device direct I/O on files beside this one.
pub fn sector_bytes(sample_file: &Path) -> Result<u32> {
    step("find the sector size under", sample_file, || {
        let alignment = direct_io_alignment(sample_file)?;
        Ok(if alignment.is_some_and(|bytes| bytes <= 512) { 512 } else { 4096 })
    })
}

/// Returns whether a loop device with sectors of this size can do direct I/O on the file.
pub fn allows_direct_io(file: &Path, sector_bytes: u32) -> Result<bool> {
    step("find the sector size under", file, || suits_direct_io(file, sector_bytes))
}

pub(crate) fn suits_direct_io(file: &Path, sector_bytes: u32) -> io::Result<bool> {
    Ok(direct_io_alignment(file)?.is_none_or(|bytes| bytes <= sector_bytes))
}

fn direct_io_alignment(file: &Path) -> io::Result<Option<u32>> {
    let stat = rustix::fs::statx(CWD, file, AtFlags::empty(), StatxFlags::DIOALIGN)?;
    let disk = DeviceNumber { major: stat.stx_dev_major, minor: stat.stx_dev_minor };
    // Kernels before 6.1 do not report the alignment, so the disk's sector size stands in for it.
    let of_disk = || {
        ["queue", "../queue"].iter().find_map(|queue| {
            let path = format!("/sys/dev/block/{disk}/{queue}/logical_block_size");
            fs::read_to_string(path).ok()?.trim().parse().ok()
        })
    };
    Ok(Some(stat.stx_dio_offset_align).filter(|bytes| *bytes > 0).or_else(of_disk))
}

/// Returns whether a file there needs block-aligned direct I/O once it has a reflink, as on XFS.
pub fn sharing_coarsens_direct_io(directory: &Path) -> Result<bool> {
    Ok(step("measure the filesystem at", directory, || magic(directory))? == Some(XFS_MAGIC))
}

/// Returns the limit on a file's length in this directory, if it is low enough to matter.
pub fn length_limit(directory: &Path) -> Result<Option<u64>> {
    let found = step("measure the filesystem at", directory, || magic(directory))?;
    Ok((found == Some(EXT4_MAGIC)).then_some((1 << 44) - 4096))
}

pub(crate) fn magic(path: &Path) -> io::Result<Option<u32>> {
    Ok(u32::try_from(rustix::fs::statfs(path)?.f_type).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytes_that_are_not_zero_count_as_data() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        create(&path).unwrap();
        reserve(&path, 8 << 20).unwrap();
        fs::read(&path).unwrap();
        assert!(!holds_data(&path, 0).unwrap());

        private_file().open(&path).unwrap().write_all_at(b"x", 5 << 20).unwrap();
        assert!(holds_data(&path, 0).unwrap());
        assert!(holds_data(&path, 5 << 20).unwrap());
        assert!(!holds_data(&path, (5 << 20) + 1).unwrap());
    }
}
