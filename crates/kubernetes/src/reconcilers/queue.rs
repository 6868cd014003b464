//! A queue holds the keys that need work. A key is never worked on twice at once, and is retried if
//! its work fails.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::Result;

const MAX_AT_ONCE: usize = 32;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(30);
const AFTER_A_CONFLICT: Duration = Duration::from_millis(100);

pub type Forever<'a> = futures_util::future::LocalBoxFuture<'a, Infallible>;

pub enum Next {
    /// The key needs no work until it is added again.
    Done,
    After(Duration),
}

#[derive(Default)]
pub struct Queue {
    due: RefCell<Due>,
    added: Notify,
}

#[derive(Default)]
struct Due {
    by_key: HashMap<String, Instant>,
    by_time: BTreeSet<(Instant, String)>,
}

impl Queue {
    pub fn add(&self, key: &str) {
        self.add_after(key, Duration::ZERO);
    }

    /// Queues the key. If it is already due sooner, that time stands.
    pub fn add_after(&self, key: &str, delay: Duration) {
        let Some(time) = Instant::now().checked_add(delay) else { return };
        let Due { by_key, by_time } = &mut *self.due.borrow_mut();
        let earliest = by_key.entry(key.to_owned()).or_insert(time);
        by_time.remove(&(*earliest, key.to_owned()));
        *earliest = time.min(*earliest);
        by_time.insert((*earliest, key.to_owned()));
        self.added.notify_one();
    }

    fn first_outside(&self, running: &HashSet<String>) -> Option<(Instant, String)> {
        self.due.borrow().by_time.iter().find(|(_, key)| !running.contains(key)).cloned()
    }

    fn take(&self, entry: &(Instant, String)) {
        let Due { by_key, by_time } = &mut *self.due.borrow_mut();
        by_key.remove(&entry.1);
        by_time.remove(entry);
    }

    /// Calls `work` for each key when it is due. `job` names the reconciler in the log.
    pub fn run<'a>(
        &'a self,
        job: &'a str,
        work: impl AsyncFn(&str) -> Result<Next> + 'a,
    ) -> Forever<'a> {
        Box::pin(self.drain(job, work))
    }

    async fn drain(&self, job: &str, work: impl AsyncFn(&str) -> Result<Next>) -> Infallible {
        let (mut running, mut tasks) = (HashSet::new(), FuturesUnordered::new());
        let mut delays: HashMap<String, Duration> = HashMap::new();
        let start = async |key: String| (work(&key).await, key);
        loop {
            let first = self.first_outside(&running).filter(|_| running.len() < MAX_AT_ONCE);
            if let Some(entry) = first.as_ref().filter(|(time, _)| *time <= Instant::now()) {
                self.take(entry);
                running.insert(entry.1.clone());
                tasks.push(start(entry.1.clone()));
                continue;
            }
            let wake_at = first.as_ref().map_or_else(Instant::now, |(time, _)| *time);
            let (outcome, key) = tokio::select! {
                Some(ended) = tasks.next() => ended,
                () = self.added.notified() => continue,
                () = tokio::time::sleep_until(wake_at), if first.is_some() => continue,
            };
            running.remove(&key);
            let last_delay = delays.remove(&key);
            match outcome {
                Ok(Next::Done) => {}
                Ok(Next::After(delay)) => self.add_after(&key, delay),
                Err(error) => {
                    let first = if error.is_conflict() { AFTER_A_CONFLICT } else { FIRST_RETRY };
                    let delay =
                        last_delay.map_or(first, |last| last.saturating_mul(2)).min(MAX_RETRY);
                    if delay >= FIRST_RETRY {
                        tracing::warn!(job, key, %error, "failed, and will be tried again");
                    }
                    self.add_after(&key, delay);
                    delays.insert(key, delay);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    /// Returns the whole seconds at which the work starts, within the first 100.
    async fn starts(work: impl AsyncFn(&Queue, usize) -> Result<Next>) -> Vec<u64> {
        let (queue, began, starts) = (Queue::default(), Instant::now(), RefCell::new(Vec::new()));
        queue.add_after("key", Duration::from_secs(9));
        queue.add("key");
        queue.add("key");
        let running = queue.run("test", async |_| {
            starts.borrow_mut().push(began.elapsed().as_secs());
            let count = starts.borrow().len();
            work(&queue, count).await
        });
        tokio::time::timeout(Duration::from_secs(100), running).await.unwrap_err();
        starts.take()
    }

    #[tokio::test(start_paused = true)]
    async fn failures_are_retried_ever_more_slowly() {
        assert_eq!(
            starts(async |_, _| Err(Error::NoAuthority)).await,
            [0, 1, 3, 7, 15, 31, 61, 91]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_that_is_added_while_it_runs_runs_once_more_afterwards() {
        let work = async |queue: &Queue, count| {
            if count == 1 {
                queue.add("key");
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
            Ok(Next::Done)
        };
        assert_eq!(starts(work).await, [0, 5]);
    }
}
