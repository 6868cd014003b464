//! This module reads and writes a volume's whole file or device, and keeps it out of the page
//! cache.

use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, FlockOperation, SeekFrom};
use rustix::io::Errno;

use crate::Result;
use crate::lock::try_flock;
use crate::step::{BUSY_TIMEOUT, poll, step, unless};

/// The offset and the length of each read must be multiples of this.
const ALIGNMENT: usize = 4096;

pub struct Reader {
    file: File,
    path: PathBuf,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file = step("open", path, || {
            let direct = OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(path);
            let file = unless(&[Errno::INVAL], direct)?.map_or_else(|| File::open(path), Ok)?;
            try_flock(&file, FlockOperation::NonBlockingLockShared)?;
            Ok(file)
        })?;
        Ok(Self { file, path: path.to_owned() })
    }

    /// Returns the first part of `range` that is not a hole. A device shows no holes.
    pub fn next_data(&self, range: Range<u64>) -> Result<Option<Range<u64>>> {
        let block = ALIGNMENT as u64;
        step("look for data in", &self.path, || {
            if range.is_empty() {
                return Ok(None);
            }
            let seek = |to| unless(&[Errno::NXIO], rustix::fs::seek(&self.file, to));
            let found = match unless(&[Errno::INVAL], seek(SeekFrom::Data(range.start)))? {
                None => range,
                Some(None) => return Ok(None),
                Some(Some(start)) => {
                    let end = seek(SeekFrom::Hole(start))?.unwrap_or(range.end);
                    start.saturating_sub(start.checked_rem(block).unwrap_or(0))
                        ..end.next_multiple_of(block).min(range.end)
                }
            };
            Ok(Some(found).filter(|found| !found.is_empty()))
        })
    }

    /// Returns a buffer, and the part of it that was filled from the disk.
    pub fn read(&self, offset: u64, length: usize) -> Result<(Vec<u8>, Range<usize>)> {
        step("read", &self.path, || {
            let mut buffer = vec![0; length.saturating_add(ALIGNMENT)];
            let start = buffer.as_ptr().align_offset(ALIGNMENT);
            let part = start..start.saturating_add(length);
            self.file.read_exact_at(buffer.get_mut(part.clone()).ok_or(Errno::INVAL)?, offset)?;
            Ok((buffer, part))
        })
    }
}

/// Returns whether a [`Reader`] in any process has the file open.
pub fn is_being_read(path: &Path) -> Result<bool> {
    step("look for readers of", path, || {
        let file = File::open(path)?;
        let lock = || try_flock(&file, FlockOperation::NonBlockingLockExclusive);
        Ok(poll(BUSY_TIMEOUT, lock)?.is_none())
    })
}

pub struct Writer {
    file: File,
    path: PathBuf,
}

impl Writer {
    pub fn open(path: &Path) -> Result<Self> {
        let file = step("open", path, || OpenOptions::new().write(true).open(path))?;
        Ok(Self { file, path: path.to_owned() })
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        step("write", &self.path, || {
            self.file.write_all_at(bytes, offset)?;
            let length = (bytes.len() as u64).try_into().ok();
            // This advice starts the writeback at once.
            Ok(rustix::fs::fadvise(&self.file, offset, length, Advice::DontNeed)?)
        })
    }

    /// Zeroes a range. In a file this punches a hole.
    pub fn zero(&self, range: Range<u64>) -> Result<()> {
        let length = range.end.saturating_sub(range.start);
        step("zero", &self.path, || crate::block::zero_range(&self.file, range.start, length))
    }

    /// Syncs the written data, and drops it from the page cache.
    pub fn sync(&self) -> Result<()> {
        step("sync", &self.path, || {
            self.file.sync_all()?;
            Ok(rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed)?)
        })
    }
}
