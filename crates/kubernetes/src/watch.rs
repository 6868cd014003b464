//! A cache watches one kind of object, and keeps only the few facts of each that are needed.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::api::Object;

const MISSING_KIND_RETRY: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// Returns `NAMESPACE/NAME`, or `NAME` for an object that has no namespace.
pub fn key_of(object: &impl Resource) -> String {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    }
}

/// A cache may lag behind the API server, so nothing is destroyed on its evidence alone.
pub struct Cache<T> {
    entries: Mutex<BTreeMap<String, Arc<T>>>,
    is_filled: watch::Sender<bool>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { entries: Mutex::default(), is_filled: watch::Sender::new(false) }
    }
}

impl<T: PartialEq> Cache<T> {
    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.entries.lock().get(key).cloned()
    }

    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<(String, Arc<T>)> {
        let entries = self.entries.lock();
        let selected = entries.iter().filter(|(_, facts)| wanted(facts));
        selected.map(|(key, facts)| (key.clone(), Arc::clone(facts))).collect()
    }

    /// Waits for the first complete list.
    pub async fn filled(&self) {
        // The sender is ours, so the channel cannot close.
        let _ = self.is_filled.subscribe().wait_for(|is_filled| *is_filled).await;
    }

    /// Calls `changed` with the new facts of each object whose facts change, or with the last
    /// facts of one that goes.
    pub async fn follow<K: Object>(
        &self,
        api: Api<K>,
        selection: watcher::Config,
        facts_of: impl Fn(K) -> Option<T>,
        changed: impl Fn(&str, &T),
    ) -> Infallible {
        let mut events = watcher::watcher(api, selection).boxed();
        let mut unlisted = HashSet::new();
        let store = |key: String, facts| self.store(key, facts, &changed);
        loop {
            match events.next().await {
                Some(Ok(Event::Init)) => unlisted = self.entries.lock().keys().cloned().collect(),
                Some(Ok(Event::InitApply(object) | Event::Apply(object))) => {
                    let key = key_of(&object);
                    unlisted.remove(&key);
                    store(key, facts_of(object));
                }
                Some(Ok(Event::Delete(object))) => store(key_of(&object), None),
                Some(Ok(Event::InitDone)) => {
                    std::mem::take(&mut unlisted).into_iter().for_each(|key| store(key, None));
                    self.is_filled.send_replace(true);
                }
                // A cluster may lack the kind, and get it later.
                Some(Err(watcher::Error::InitialListFailed(kube::Error::Api(status))))
                    if status.code == 404 =>
                {
                    tokio::time::sleep(MISSING_KIND_RETRY).await;
                }
                failed => {
                    let error = failed.and_then(Result::err).map(|error| error.to_string());
                    tracing::warn!(kind = %K::kind(&()), error, "a watch failed");
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    fn store(&self, key: String, facts: Option<T>, changed: impl Fn(&str, &T)) {
        if self.get(&key).as_deref() == facts.as_ref() {
            return;
        }
        let now = facts.map(Arc::new);
        let before = match &now {
            Some(now) => self.entries.lock().insert(key.clone(), Arc::clone(now)),
            None => self.entries.lock().remove(&key),
        };
        if let Some(facts) = now.or(before) {
            changed(&key, &facts);
        }
    }
}
