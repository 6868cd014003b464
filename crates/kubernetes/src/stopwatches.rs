//! Stopwatches measure for how long a condition has held.

use std::time::{Duration, Instant};

use holdfast_host::ExpiringMap;

#[derive(Default)]
pub struct Stopwatches(ExpiringMap<String, Instant>);

impl Stopwatches {
    /// A stopwatch that nobody reads for this long starts again.
    const LIFETIME: Duration = Duration::from_secs(120);

    /// Returns the elapsed time, and starts the stopwatch if it is not running.
    pub fn read(&self, key: &str) -> Duration {
        let since = self.0.get(key).unwrap_or_else(Instant::now);
        self.0.insert(key.to_owned(), since, Self::LIFETIME);
        since.elapsed()
    }

    pub fn reset(&self, key: &str) {
        self.0.remove(&key.to_owned());
    }
}
