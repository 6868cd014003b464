//! This module notices writes to a loop device's file that do not pass through the device. Neither
//! the program nor the kernel's counters see those.
//!
//! All watches share one inotify instance, since a node has few of those and kubelet needs some.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::Result;
use crate::step::step;

static QUEUE: Mutex<Option<Queue>> = Mutex::new(None);

struct Queue {
    inotify: OwnedFd,
    /// The kernel gives all watches of one file the same descriptor.
    files: BTreeMap<i32, WatchedFile>,
}

#[derive(Default)]
struct WatchedFile {
    watches: usize,
    events: u64,
}

impl Queue {
    fn count_events(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let event = reader.next();
            let only = match &event {
                Err(Errno::AGAIN) => return,
                Ok(event) if !event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    Some(event.wd())
                }
                // Events have been lost, so any file may have had one.
                _ => None,
            };
            for (_, file) in self.files.range_mut(only.map_or(0..=i32::MAX, |one| one..=one)) {
                file.events = file.events.wrapping_add(1);
            }
            if event.is_err() {
                return;
            }
        }
    }
}

pub struct DirectWrites {
    descriptor: i32,
    /// The file had had this many events when the watch began.
    events: u64,
}

impl DirectWrites {
    /// Without direct I/O, a loop device's own writes count as modifications on some kernels.
    /// Another writer is then noticed only when it closes the file.
    pub fn watch(file: &Path, device_has_direct_io: bool) -> Result<Self> {
        let mut events = WatchFlags::CLOSE_WRITE;
        events.set(WatchFlags::MODIFY, device_has_direct_io);
        step("watch for writes to", file, || -> io::Result<Self> {
            let mut shared = QUEUE.lock();
            let queue = match &mut *shared {
                Some(queue) => queue,
                none => none.insert(Queue {
                    inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
                    files: BTreeMap::new(),
                }),
            };
            queue.count_events();
            let descriptor = inotify::add_watch(&queue.inotify, file, events)?;
            let watched = queue.files.entry(descriptor).or_default();
            watched.watches = watched.watches.saturating_add(1);
            Ok(Self { descriptor, events: watched.events })
        })
    }

    /// Returns whether there may have been one since the watch began.
    pub fn have_happened(&self) -> bool {
        QUEUE.lock().as_mut().is_none_or(|queue| {
            queue.count_events();
            queue.files.get(&self.descriptor).is_none_or(|file| file.events != self.events)
        })
    }
}

impl Drop for DirectWrites {
    fn drop(&mut self) {
        let mut shared = QUEUE.lock();
        let Some(queue) = shared.as_mut() else { return };
        let Some(file) = queue.files.get_mut(&self.descriptor) else { return };
        file.watches = file.watches.saturating_sub(1);
        if file.watches == 0 {
            queue.files.remove(&self.descriptor);
            let _gone_with_its_file = inotify::remove_watch(&queue.inotify, self.descriptor);
        }
    }
}
