//! Helper processes are forked, and never run another program.
//!
//! They make the calls that may never return, or that must be made even if this process dies.
//! A fork of a process with threads may not allocate or take a lock, so each helper makes only
//! system calls, on values that were prepared before the fork.

use std::ffi::{CStr, CString, c_uint};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};

use super::{Request, block_signals, checked, request, unshare_descriptors};

/// A helper reports one byte at a time on its socket.
pub(crate) struct Helper {
    pid: Pid,
    pub channel: UnixStream,
}

impl Helper {
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    /// Waits until the helper has ended.
    pub fn reap(&self) {
        let wait = || rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        let _already_reaped = rustix::io::retry_on_intr(wait);
    }
}

/// Runs `work` in a process that has only its channel and the `kept` descriptors, and that only
/// SIGKILL can end early.
///
/// # Safety
/// `work` must not allocate, take a lock, panic or use any other descriptor that is open now.
unsafe fn fork(name: &CStr, kept: &[&File], work: impl FnOnce(&UnixStream)) -> io::Result<Helper> {
    let (channel, theirs) = UnixStream::pair()?;
    let mut kept: Vec<RawFd> = kept.iter().map(|file| file.as_raw_fd()).collect();
    kept.push(theirs.as_raw_fd());
    kept.sort_unstable();
    // SAFETY: the child makes only system calls until it exits, as the caller vouches for `work`.
    let pid = unsafe { libc::fork() };
    checked(pid)?;
    if let Some(pid) = Pid::from_raw(pid) {
        return Ok(Helper { pid, channel });
    }
    block_signals();
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(name);
    let mut first: c_uint = 0;
    for end in kept.iter().map(|descriptor| descriptor.unsigned_abs()).chain([c_uint::MAX]) {
        if let Some(last) = end.checked_sub(1).filter(|last| first <= *last) {
            // SAFETY: no owner of these descriptors runs again in this process.
            unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
        }
        first = end.saturating_add(1);
    }
    work(&theirs);
    // SAFETY: this ends the process without running anything of the parent's.
    unsafe { libc::_exit(0) }
}

fn report(channel: &UnixStream, byte: u8) {
    let _nobody_listens = rustix::io::write(channel, &[byte]);
}

/// Reports 0, or the number of the error.
fn report_outcome(channel: &UnixStream, outcome: &io::Result<()>) {
    let number = |error: &io::Error| error.raw_os_error().and_then(|raw| raw.try_into().ok());
    report(channel, outcome.as_ref().err().map_or(0, |error| number(error).unwrap_or(u8::MAX)));
}

/// The helper waits for a byte, freezes the filesystem and reports how that went. It then thaws
/// as soon as the channel is shut or `limit` has passed, and reports again: `ETIMEDOUT` if it was
/// the limit. It shares `lock` until it ends.
pub(crate) fn start_freeze(root: &File, lock: &File, limit: Duration) -> io::Result<Helper> {
    let milliseconds = limit.as_millis().try_into().map_err(io::Error::other)?;
    let work = |channel: &UnixStream| {
        if rustix::io::read(channel, &mut [0]) != Ok(1) {
            return;
        }
        let frozen = request(root, Request::Freeze);
        report_outcome(channel, &frozen);
        if frozen.is_err() {
            return;
        }
        let mut watched =
            libc::pollfd { fd: channel.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is good for one `pollfd`.
        let is_in_time = unsafe { libc::poll(&raw mut watched, 1, milliseconds) } > 0;
        let timely = if is_in_time { Ok(()) } else { Err(Errno::TIMEDOUT.into()) };
        report_outcome(channel, &request(root, Request::Thaw).and(timely));
    };
    // SAFETY: `work` makes only system calls, and errors that hold a number do not allocate.
    unsafe { fork(c"hf-freeze", &[root, lock], work) }
}

/// A probe lists the reads and the write that a stall check tries.
pub(crate) struct Probe {
    /// The start of each of these files is read from its disk.
    pub samples: Vec<CString>,
    /// A write is begun in the first of these that exists.
    pub directories: Vec<CString>,
}

/// Runs a [`Probe`] in a helper. The helper reports 0 once it has read, and then whether the
/// filesystem is read-only. `follow` runs on a new thread that sees none of this process's
/// descriptors, so the helper never holds a mount or a device that another thread has open.
pub(crate) fn start_probe<T: Send + 'static>(
    probe: Probe,
    state: T,
    follow: fn(T, io::Result<Helper>),
) -> io::Result<()> {
    #[repr(align(4096))]
    struct Sector([u8; 4096]);
    // No file can have so long a name, so removing it removes nothing.
    let impossible = CString::new([b'x'; 1024])?;
    let work = move |channel: &UnixStream| {
        let open = |path: &CString, flags| rustix::fs::open(&**path, flags, Mode::empty());
        let mut sector = Sector([0; 4096]);
        for sample in &probe.samples {
            let file = open(sample, OFlags::RDONLY | OFlags::DIRECT | OFlags::NOATIME);
            let _any_answer_will_do = file.and_then(|file| rustix::io::read(file, &mut sector.0));
        }
        report(channel, 0);
        let mut directories = probe.directories.iter();
        let is_read_only =
            directories.find_map(|path| open(path, OFlags::PATH).ok()).is_some_and(|directory| {
                // The kernel waits for a thaw, and refuses a read-only mount, before it looks the
                // name up. ext4 shows that an error has stopped it only when a file is opened.
                rustix::fs::unlinkat(directory, &*impossible, AtFlags::empty()) == Err(Errno::ROFS)
                    || probe.samples.first().and_then(|file| open(file, OFlags::WRONLY).err())
                        == Some(Errno::ROFS)
            });
        report(channel, is_read_only.into());
    };
    let run = move || {
        // SAFETY: the thread has been given no descriptor, and `work` makes only system calls, on
        // strings that are already terminated. It is borrowed, so the helper frees nothing.
        let helper = unsafe { unshare_descriptors().and_then(|()| fork(c"hf-check", &[], &work)) };
        follow(state, helper);
    };
    std::thread::Builder::new().spawn(run).map(drop)
}
