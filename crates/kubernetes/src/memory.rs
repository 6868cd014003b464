//! What a loop remembers for a while. A new leader knows none of it, and does no harm by that.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use tokio::time::Instant;

pub struct Memory<K, V>(RefCell<HashMap<K, (V, Instant, Duration)>>);

impl<K, V> Default for Memory<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memory<K, V> {
    pub fn keep(&self, key: K, value: V, span: Duration) {
        let mut entries = self.0.borrow_mut();
        if entries.len() == entries.capacity() {
            entries.retain(|_, (_, since, span)| since.elapsed() < *span);
        }
        entries.insert(key, (value, Instant::now(), span));
    }

    /// The value, and for how much longer it is kept.
    pub fn recall(&self, key: &K) -> Option<(V, Duration)> {
        let entries = self.0.borrow();
        let (value, since, span) = entries.get(key)?;
        let left = span.checked_sub(since.elapsed()).filter(|left| !left.is_zero())?;
        Some((value.clone(), left))
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.recall(key).map(|(value, _)| value)
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }

    pub fn forget(&self, key: &K) {
        self.0.borrow_mut().remove(key);
    }
}

/// For how long something has been so.
#[derive(Default)]
pub struct Stopwatches(Memory<String, Instant>);

impl Stopwatches {
    /// One that nobody reads for this long starts again.
    const SPAN: Duration = Duration::from_secs(120);

    /// Starts it, if it is not running.
    pub fn read(&self, key: &str) -> Duration {
        let since = self.0.get(&key.to_owned()).unwrap_or_else(Instant::now);
        self.0.keep(key.to_owned(), since, Self::SPAN);
        since.elapsed()
    }

    pub fn reset(&self, key: &str) {
        self.0.forget(&key.to_owned());
    }
}
