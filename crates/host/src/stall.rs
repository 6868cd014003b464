//! Finding out whether a filesystem or a disk answers, without getting stuck on it.
//!
//! A call into a frozen filesystem or a hung disk cannot be interrupted, and its process cannot
//! even exit. So a helper process makes the call, and this one waits only for a limited time. A
//! subject has one helper at a time, however many calls ask about it.
//!
//! Checks do not pass the gate for injected faults, since their number depends on timing.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::container;
use crate::sys::helpers::{self, Helper, Trial};

/// A disk that takes longer for one small read counts as hung.
pub const READ_LIMIT: Duration = Duration::from_secs(5);
/// A filesystem that lets no write begin for longer counts as frozen. This needs no I/O.
const WRITE_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It answers, though perhaps with an error, which the caller will then meet by itself.
    Answers,
    ReadOnly,
    Frozen,
    Hung,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Reading,
    Writing,
    Done(Verdict),
}

/// A check that is under way, or has ended.
#[derive(Debug)]
pub struct Check {
    /// The phase, and when it began.
    progress: Mutex<(Phase, Instant)>,
    advanced: Condvar,
    /// The check before it ended lately, so the subject answered then.
    follows_an_answer: bool,
}

static CHECKS: Mutex<BTreeMap<PathBuf, Arc<Check>>> = Mutex::new(BTreeMap::new());

fn terminated<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Vec<CString> {
    paths.into_iter().filter_map(|path| CString::new(path.as_os_str().as_bytes()).ok()).collect()
}

impl Check {
    /// Checks the filesystem on which `file` is, or would be made. Like the other constructors, it
    /// reuses a check that is under way or ended less than `max_age` ago.
    pub fn of_file(file: &Path, max_age: Duration) -> Arc<Self> {
        Self::start(file, max_age, || Trial {
            samples: terminated([file]),
            directories: terminated(file.ancestors().skip(1)),
        })
    }

    pub fn of_disk(device: &Path, max_age: Duration) -> Arc<Self> {
        Self::start(device, max_age, || Trial {
            samples: terminated([device]),
            directories: Vec::new(),
        })
    }

    /// Checks only whether writes can begin in `directory`. `subject` names its filesystem.
    pub(crate) fn of_writes(subject: &Path, directory: &Path) -> Arc<Self> {
        Self::start(subject, Duration::ZERO, || Trial {
            samples: Vec::new(),
            directories: terminated([directory]),
        })
    }

    fn start(subject: &Path, max_age: Duration, trial: impl FnOnce() -> Trial) -> Arc<Self> {
        const FORGET_AFTER: Duration = Duration::from_secs(60);
        let mut checks = CHECKS.lock();
        if let Some(check) = checks.get(subject).filter(|check| !check.is_older_than(max_age)) {
            return Arc::clone(check);
        }
        checks.retain(|_, check| !check.is_older_than(FORGET_AFTER));
        let progress = Mutex::new((Phase::Reading, Instant::now()));
        let check = Arc::new(Self {
            progress,
            advanced: Condvar::new(),
            follows_an_answer: checks.contains_key(subject),
        });
        if let Err(error) = helpers::start_trial(trial(), Arc::clone(&check), Self::follow) {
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

    /// A check that cannot run is no reason to refuse the work that it was to guard.
    fn give_up(&self, error: &io::Error) {
        tracing::warn!(%error, "a check for a frozen filesystem or a hung disk did not run");
        self.advance(Phase::Done(Verdict::Answers));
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
            Ok(0) => self.advance(Phase::Done(Verdict::Answers)),
            Ok(_) => self.advance(Phase::Done(Verdict::ReadOnly)),
            Err(error) => self.give_up(&error),
        }
        helper.reap();
    }

    /// Waits for the reads alone, so a frozen filesystem does not delay it.
    pub fn is_hung(&self) -> bool {
        matches!(
            self.wait_past(|phase| matches!(phase, Phase::Reading), READ_LIMIT),
            Phase::Reading
        )
    }

    /// As [`Self::is_hung`], but it does not wait for a subject that answered the last time. A slow
    /// disk then delays no call that only looks at its pool in passing.
    pub fn is_known_to_hang(&self) -> bool {
        if !self.follows_an_answer {
            return self.is_hung();
        }
        matches!(*self.progress.lock(), (Phase::Reading, since) if since.elapsed() >= READ_LIMIT)
    }

    pub fn verdict(&self) -> Verdict {
        if self.is_hung() {
            return Verdict::Hung;
        }
        match self.wait_past(|phase| matches!(phase, Phase::Writing), WRITE_LIMIT) {
            Phase::Done(verdict) => verdict,
            Phase::Reading | Phase::Writing => Verdict::Frozen,
        }
    }

    /// The limit counts from the start of the phase, so only the first callers ever wait for it.
    fn wait_past(&self, is_in_phase: impl Fn(Phase) -> bool, limit: Duration) -> Phase {
        let mut progress = self.progress.lock();
        let left = limit.saturating_sub(progress.1.elapsed());
        self.advanced.wait_while_for(&mut progress, |(phase, _)| is_in_phase(*phase), left);
        progress.0
    }
}

fn next_report(helper: &Helper) -> io::Result<u8> {
    let (mut channel, mut byte) = (&helper.channel, [0]);
    channel.set_read_timeout(Some(WRITE_LIMIT))?;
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
