//! This module has a map whose entries expire.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Debug)]
pub struct ExpiringMap<K, V>(Mutex<HashMap<K, (V, Instant, Duration)>>);

impl<K, V> Default for ExpiringMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> ExpiringMap<K, V> {
    pub fn insert(&self, key: K, value: V, lifetime: Duration) {
        let mut entries = self.0.lock();
        // Expired entries are removed whenever the map would have to grow.
        if entries.len() == entries.capacity() {
            entries.retain(|_, (_, since, lifetime)| since.elapsed() < *lifetime);
        }
        entries.insert(key, (value, Instant::now(), lifetime));
    }

    /// Returns the value, and the time until it expires.
    pub fn get_with_time_left<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<(V, Duration)>
    where
        K: Borrow<Q>,
    {
        let (value, since, lifetime) = self.0.lock().get(key)?.clone();
        Some((value, lifetime.checked_sub(since.elapsed()).filter(|left| !left.is_zero())?))
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.get_with_time_left(key).map(|(value, _)| value)
    }

    pub fn remove(&self, key: &K) {
        self.0.lock().remove(key);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expired_entries_are_not_seen_and_do_not_pile_up() {
        let map = ExpiringMap::default();
        map.insert(0, "lasting", Duration::MAX);
        (1..10_000).for_each(|key| map.insert(key, "expired", Duration::ZERO));
        assert_eq!((map.get(&0), map.get(&9_999)), (Some("lasting"), None));
        assert!(map.0.lock().len() < 16);
    }
}
