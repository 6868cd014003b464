//! This module has the function that host calls pass through, and helpers for errors and retries.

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
    crate::faults::inject(action).map_err(failed)?;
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

/// A device or a mount is given this long to lose a passing user, such as udev's probe.
pub(crate) const BUSY_TIMEOUT: Duration = Duration::from_secs(1);

/// Repeats `attempt` until it returns a value, fails, or `timeout` runs out.
pub(crate) fn poll<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    let began = Instant::now();
    loop {
        let outcome = attempt()?;
        let waited = began.elapsed();
        if outcome.is_some() || waited >= timeout {
            return Ok(outcome);
        }
        let pause = waited.div_f32(16.0);
        std::thread::sleep(pause.clamp(Duration::from_micros(100), Duration::from_millis(20)));
    }
}
