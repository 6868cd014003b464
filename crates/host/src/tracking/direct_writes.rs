//! This module notices writes to a loop device's file that do not pass through the device. Neither
//! the program nor the kernel's counters see those.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::Result;
use crate::step::step;

pub struct DirectWrites(OwnedFd);

impl DirectWrites {
    /// Without direct I/O, a loop device's own writes count as modifications on some kernels.
    /// Another writer is then noticed only when it closes the file.
    pub fn watch(file: &Path, device_has_direct_io: bool) -> Result<Self> {
        let mut events = WatchFlags::CLOSE_WRITE;
        events.set(WatchFlags::MODIFY, device_has_direct_io);
        step("watch for writes to", file, || {
            let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            inotify::add_watch(&queue, file, events)?;
            Ok(Self(queue))
        })
    }

    /// Returns whether there may have been one since the watch began.
    pub fn have_happened(&self) -> bool {
        rustix::io::ioctl_fionread(&self.0) != Ok(0)
    }
}
