//! This module finds out whether a filesystem or a disk responds, without blocking on it.
//!
//! A call into a frozen filesystem or a hung disk cannot be interrupted, and its process cannot
//! even exit. So a helper process makes the call, and this one waits only for a limited time. A
//! subject has one helper at a time, however many calls ask about it.
//!
//! Checks do not pass through `step`, since their number depends on timing.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::container;
use crate::sys::helpers::{self, Helper, Probe};

/// A disk that takes longer for one small read counts as hung.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A filesystem counts as frozen if no write can begin for this long. Beginning one needs no I/O.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The subject responds, though perhaps with an error, which the caller will then meet itself.
    Responsive,
    ReadOnly,
    Frozen,
    Hung,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Reading,
    Writing,
    Done(Verdict),
}

/// A check is either under way or has ended.
#[derive(Debug)]
pub struct Check {
    /// This holds the phase, and the time at which it began.
    progress: Mutex<(Phase, Instant)>,
    advanced: Condvar,
    /// The previous check ended recently, so the subject responded then.
    was_responsive: bool,
}

static CHECKS: Mutex<BTreeMap<PathBuf, Arc<Check>>> = Mutex::new(BTreeMap::new());

fn c_strings(paths: &[&Path]) -> Vec<CString> {
    paths.iter().filter_map(|path| CString::new(path.as_os_str().as_bytes()).ok()).collect()
}

impl Check {
    /// Checks the filesystem on which `file` is, or would be made. Like the other constructors, it
    /// reuses a check that is under way or ended less than `max_age` ago.
    pub fn of_file(file: &Path, max_age: Duration) -> Arc<Self> {
        let directories: Vec<_> = file.ancestors().skip(1).collect();
        Self::start(file, max_age, &[file], &directories)
    }

    pub fn of_disk(device: &Path, max_age: Duration) -> Arc<Self> {
        Self::start(device, max_age, &[device], &[])
    }

    /// Checks only whether writes can begin in `directory`. `subject` names its filesystem.
    pub(crate) fn of_writes(subject: &Path, directory: &Path) -> Arc<Self> {
        Self::start(subject, Duration::ZERO, &[], &[directory])
    }

    fn start(subject: &Path, max_age: Duration, reads: &[&Path], writes: &[&Path]) -> Arc<Self> {
        const FORGET_AFTER: Duration = Duration::from_secs(60);
        let mut checks = CHECKS.lock();
        if let Some(check) = checks.get(subject).filter(|check| !check.is_older_than(max_age)) {
            return Arc::clone(check);
        }
        checks.retain(|_, check| !check.is_older_than(FORGET_AFTER));
        let progress = Mutex::new((Phase::Reading, Instant::now()));
        let was_responsive = checks.contains_key(subject);
        let check = Arc::new(Self { progress, advanced: Condvar::new(), was_responsive });
        let probe = Probe { samples: c_strings(reads), directories: c_strings(writes) };
        if let Err(error) = helpers::start_probe(probe, Arc::clone(&check), Self::follow) {
            check.give_up(&error);
        }
        checks.insert(subject.to_owned(), Arc::clone(&check));
        check
    }

    fn is_older_than(&self, age: Duration) -> bool {
        matches!(*self.progress.lock(), (Phase::Done(_), ended) if ended.elapsed() >= age)
    }

    fn advance(&self, phase: Phase) {
        *self.progress.lock() = (phase, Instant::now());
        self.advanced.notify_all();
    }

    /// Passes a check that cannot run, since that is no reason to refuse the work that it guards.
    fn give_up(&self, error: &io::Error) {
        tracing::warn!(%error, "a check for a frozen filesystem or a hung disk did not run");
        self.advance(Phase::Done(Verdict::Responsive));
    }

    fn follow(self: Arc<Self>, helper: io::Result<Helper>) {
        let helper = match helper {
            Ok(helper) => helper,
            Err(error) => return self.give_up(&error),
        };
        match next_report(&helper).and_then(|_| {
            self.advance(Phase::Writing);
            next_report(&helper)
        }) {
            Ok(0) => self.advance(Phase::Done(Verdict::Responsive)),
            Ok(_) => self.advance(Phase::Done(Verdict::ReadOnly)),
            Err(error) => self.give_up(&error),
        }
        helper.reap();
    }

    /// Waits only for the reads, so a frozen filesystem does not delay it.
    pub fn is_hung(&self) -> bool {
        self.wait_past(Phase::Reading, READ_TIMEOUT) == Phase::Reading
    }

    /// Works like [`Self::is_hung`], but does not wait for a subject that responded last time. A
    /// slow disk then delays no call that only looks at its pool in passing.
    pub fn is_known_to_hang(&self) -> bool {
        if !self.was_responsive {
            return self.is_hung();
        }
        matches!(*self.progress.lock(), (Phase::Reading, since) if since.elapsed() >= READ_TIMEOUT)
    }

    pub fn verdict(&self) -> Verdict {
        if self.is_hung() {
            return Verdict::Hung;
        }
        match self.wait_past(Phase::Writing, WRITE_TIMEOUT) {
            Phase::Done(verdict) => verdict,
            Phase::Reading | Phase::Writing => Verdict::Frozen,
        }
    }

    /// Waits for `phase` to end, and returns the current phase. The limit counts from the start of
    /// the phase, so only the first callers ever wait for it.
    fn wait_past(&self, phase: Phase, limit: Duration) -> Phase {
        let mut progress = self.progress.lock();
        let left = limit.saturating_sub(progress.1.elapsed());
        self.advanced.wait_while_for(&mut progress, |(current, _)| *current == phase, left);
        progress.0
    }
}

fn next_report(helper: &Helper) -> io::Result<u8> {
    let (mut channel, mut byte) = (&helper.channel, [0]);
    channel.set_read_timeout(Some(WRITE_TIMEOUT))?;
    if let Err(error) = channel.read_exact(&mut byte) {
        if error.kind() != io::ErrorKind::WouldBlock {
            return Err(error);
        }
        // A process that cannot be killed would keep its container from being replaced.
        container::move_out(helper.pid());
        channel.set_read_timeout(None)?;
        channel.read_exact(&mut byte)?;
    }
    Ok(byte[0])
}
