//! The one gate that calls into the kernel pass through.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::{HostError, Result};

/// Runs one call. `action` completes the sentence "cannot ...".
pub(crate) fn step<T>(
    action: &'static str,
    subject: &Path,
    call: impl FnOnce() -> io::Result<T>,
) -> Result<T> {
    let failed = |source| HostError::Call { action, subject: subject.to_owned(), source };
    #[cfg(feature = "fault-injection")]
    crate::faults::reach(action).map_err(failed)?;
    call().map_err(failed)
}

/// Turns the listed errors, and only those, into `None`.
pub(crate) fn unless<T>(
    expected: &[Errno],
    result: std::result::Result<T, impl Into<io::Error>>,
) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if Errno::from_io_error(&error).is_some_and(|e| expected.contains(&e)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// How long to wait out a passing user of a device or mount, such as udev's probe.
pub(crate) const BRIEFLY: Duration = Duration::from_secs(1);

/// Repeats `attempt` until it gives a value, fails, or `lock_timeout` runs out.
pub(crate) fn poll<T>(
    lock_timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    let began = Instant::now();
    loop {
        let outcome = attempt()?;
        let waited = began.elapsed();
        if outcome.is_some() || waited >= lock_timeout {
            return Ok(outcome);
        }
        let pause = waited.div_f32(16.0);
        std::thread::sleep(pause.clamp(Duration::from_micros(100), Duration::from_millis(20)));
    }
}
