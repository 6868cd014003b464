//! These locks exclude threads and processes alike, and are released when their holder dies.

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

/// A lock covers one byte of a lock file, so one empty file serves any number of locks.
#[derive(Debug)]
pub struct Lock {
    file: File,
    byte: i64,
    fallback: Option<File>,
    is_left_to_child: AtomicBool,
}

fn try_byte(file: &File, byte: i64, kind: std::ffi::c_int) -> io::Result<Option<()>> {
    unless(&[Errno::AGAIN, Errno::ACCESS], sys::lock_byte(file, byte, kind))
}

/// Returns `None` if somebody else holds a conflicting lock on the file.
pub(crate) fn try_flock(file: &File, operation: FlockOperation) -> io::Result<Option<()>> {
    unless(&[Errno::AGAIN], flock(file, operation))
}

impl Lock {
    /// Takes the lock, or returns `None` if another holder keeps it for longer than `timeout`.
    pub fn acquire(path: &Path, byte: i64, timeout: Duration) -> Result<Option<Self>> {
        step("lock", path, || {
            // Asking to create a file waits on a frozen filesystem, even if the file exists.
            let existing = unless(&[Errno::NOENT], private_file().open(path))?;
            let file = existing.map_or_else(|| private_file().create(true).open(path), Ok)?;
            let held = poll(timeout, || try_byte(&file, byte, libc::F_WRLCK))?;
            Ok(held.map(|()| Self { file, byte, fallback: None, is_left_to_child: false.into() }))
        })
    }

    /// Works like [`Self::acquire`], but on a read-only filesystem. There the byte's lock can only
    /// be shared, which excludes processes that see the filesystem as writable. An exclusive lock
    /// on `fallback`, if that path exists, excludes the others.
    pub fn acquire_read_only(
        path: &Path,
        byte: i64,
        fallback: &Path,
        timeout: Duration,
    ) -> Result<Option<Self>> {
        step("lock", path, || {
            let file = File::open(path)?;
            let fallback = unless(&[Errno::NOENT], File::open(fallback))?;
            let exclusive = FlockOperation::NonBlockingLockExclusive;
            let held = poll(timeout, || {
                let whole =
                    fallback.as_ref().map_or(Ok(Some(())), |file| try_flock(file, exclusive))?;
                Ok(whole.and(try_byte(&file, byte, libc::F_RDLCK)?))
            })?;
            Ok(held.map(|()| Self { file, byte, fallback, is_left_to_child: false.into() }))
        })
    }

    /// Keeps the lock held until a child that shares it has ended. A child that was killed in a
    /// write to a hung disk still finishes that write.
    pub(crate) fn leave_to_child(&self) {
        self.is_left_to_child.store(true, Ordering::Relaxed);
    }

    /// Returns the device number of the filesystem that the lock file is on.
    pub(crate) fn filesystem(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.dev())
    }

    /// Returns a descriptor with which a child keeps the lock held if this process dies.
    pub(crate) fn for_child(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if *self.is_left_to_child.get_mut() {
            return;
        }
        // Closing would also unlock, but late if another thread is just starting a program.
        let _ = sys::lock_byte(&self.file, self.byte, libc::F_UNLCK);
        let _ = self.fallback.as_ref().map(|file| flock(file, FlockOperation::Unlock));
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
