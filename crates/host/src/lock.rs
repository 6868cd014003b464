//! Locks that exclude threads and processes alike, and end with their holder.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;

use crate::files::private_file;
use crate::step::{poll, step, unless};
use crate::{Result, sys};

/// One byte of a lock file. A file serves any number of locks and takes no space.
#[derive(Debug)]
pub struct Lock {
    file: File,
    byte: i64,
}

impl Lock {
    /// `None` if another holder outlasts `patience`.
    pub fn acquire(path: &Path, byte: i64, patience: Duration) -> Result<Option<Self>> {
        step("lock", path, || {
            let file = private_file().create(true).open(path)?;
            let held = poll(patience, || {
                unless(&[Errno::AGAIN, Errno::ACCESS], sys::lock_byte(&file, byte, true))
            })?;
            Ok(held.map(|()| Self { file, byte }))
        })
    }

    /// A descriptor that keeps the lock held if this process dies.
    pub(crate) fn for_child(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would do too, but late if another thread is just starting a program.
        let _ = sys::lock_byte(&self.file, self.byte, false);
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
}
