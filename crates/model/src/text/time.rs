//! This module prints times, and converts them to and from the numbers that are stored and sent.

use std::time::{Duration, SystemTime};

/// Returns the time in RFC 3339, rounded down to a second.
pub fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

pub fn to_unix_millis(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_millis().try_into().unwrap_or(u64::MAX)
}

/// A number past the year 9999, which RFC 3339 cannot spell, stands for the end of that year.
pub fn from_unix_millis(millis: u64) -> SystemTime {
    const LAST: u64 = 253_402_300_799_000;
    let since = Duration::from_millis(millis.min(LAST));
    SystemTime::UNIX_EPOCH.checked_add(since).unwrap_or(SystemTime::UNIX_EPOCH)
}
