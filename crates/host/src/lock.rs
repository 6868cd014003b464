//! Locks that exclude threads and processes alike, and end with their holder.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::files::private_file;
use crate::step::{poll, step, unless};
use crate::{Result, sys};

/// One byte of a lock file. A file serves any number of locks and takes no space.
#[derive(Debug)]
pub struct Lock {
    file: File,
    byte: i64,
    stand_in: Option<File>,
    is_left_to_child: AtomicBool,
}

fn try_byte(file: &File, byte: i64, kind: std::ffi::c_int) -> io::Result<Option<()>> {
    unless(&[Errno::AGAIN, Errno::ACCESS], sys::lock_byte(file, byte, kind))
}

impl Lock {
    /// `None` if another holder outlasts `lock_timeout`.
    pub fn acquire(path: &Path, byte: i64, lock_timeout: Duration) -> Result<Option<Self>> {
        step("lock", path, || {
            // Asking to create a file waits on a frozen filesystem, even if the file exists.
            let existing = unless(&[Errno::NOENT], private_file().open(path))?;
            let file = existing.map_or_else(|| private_file().create(true).open(path), Ok)?;
            let held = poll(lock_timeout, || try_byte(&file, byte, libc::F_WRLCK))?;
            Ok(held.map(|()| Self { file, byte, stand_in: None, is_left_to_child: false.into() }))
        })
    }

    /// As [`Self::acquire`], on a read-only filesystem. There the byte can only be shared, which
    /// keeps out those who see the filesystem writable. A lock on the whole of `stand_in`, if that
    /// exists, keeps out the rest.
    pub fn acquire_read_only(
        path: &Path,
        byte: i64,
        stand_in: &Path,
        lock_timeout: Duration,
    ) -> Result<Option<Self>> {
        step("lock", path, || {
            let (file, stand_in) =
                (File::open(path)?, unless(&[Errno::NOENT], File::open(stand_in))?);
            let exclusive = FlockOperation::NonBlockingLockExclusive;
            let held = poll(lock_timeout, || {
                let whole = stand_in.as_ref().map_or(Ok(()), |file| flock(file, exclusive));
                Ok(unless(&[Errno::AGAIN], whole)?.and(try_byte(&file, byte, libc::F_RDLCK)?))
            })?;
            Ok(held.map(|()| Self { file, byte, stand_in, is_left_to_child: false.into() }))
        })
    }

    /// Keeps the lock held until a child that shares it has ended. A child that was killed in a
    /// write to a hung disk still finishes that write.
    pub(crate) fn leave_to_child(&self) {
        self.is_left_to_child.store(true, Ordering::Relaxed);
    }

    /// The device number of the filesystem that the lock's file is on.
    pub(crate) fn filesystem(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.dev())
    }

    /// A descriptor that keeps the lock held if this process dies.
    pub(crate) fn for_child(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if *self.is_left_to_child.get_mut() {
            return;
        }
        // Closing would do too, but late if another thread is just starting a program.
        let _ = sys::lock_byte(&self.file, self.byte, libc::F_UNLCK);
        let _ = self.stand_in.as_ref().map(|file| flock(file, FlockOperation::Unlock));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_has_one_holder_even_within_a_process() {
        let directory = tempfile::tempdir().unwrap();
        let take = |byte| Lock::acquire(&directory.path().join("l"), byte, Duration::ZERO).unwrap();
        let first = take(7).unwrap();
        assert!(take(7).is_none());
        assert!(take(8).is_some());
        drop(first);
        assert!(take(7).is_some());
    }

    #[test]
    fn a_read_only_holder_keeps_out_both_kinds_of_holder() {
        let directory = tempfile::tempdir().unwrap();
        let (path, now) = (directory.path().join("l"), Duration::ZERO);
        let write = || Lock::acquire(&path, 7, now).unwrap();
        let read = || Lock::acquire_read_only(&path, 7, directory.path(), now).unwrap();
        let writer = write().unwrap();
        assert!(read().is_none());
        drop(writer);
        let _reader = read().unwrap();
        assert!(read().is_none() && write().is_none());
    }
}
