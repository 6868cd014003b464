//! Waiting for a cluster to get somewhere.

use std::time::{Duration, Instant};

use serde_json::Value;

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}

pub fn check(is_so: bool, seen: impl std::fmt::Debug) -> Result<(), String> {
    if is_so { Ok(()) } else { Err(format!("{seen:?}")) }
}

/// Repeats `attempt` until it succeeds.
#[track_caller]
pub fn eventually<T>(attempt: impl FnMut() -> Result<T, String>) -> T {
    within(Duration::from_secs(180), attempt)
}

#[track_caller]
pub fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(began.elapsed() < limit, "gave up: {error}"),
        }
        std::thread::sleep(Duration::from_millis(400));
    }
}
