//! A committer is the task that commits one group of this node's volumes to their standbys.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use holdfast_engine::{Engine, Error, Protected, Work};
use holdfast_model::VolumeId;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::link::{Duplex, MESSAGES_IN_FLIGHT, Progress, ToStandbyNode, failed_on};
use super::schedule::{Failure, Schedule};
use crate::agent::limits::Throttle;
use crate::agent::transfer_client::TransferClient;
use crate::proto;

/// These limits bound the agent's memory. Comparisons take long, so they have their own.
const CHECKS_AT_ONCE: usize = 4;
const COMMITS_AT_ONCE: usize = 4;
const COMPARISONS_AT_ONCE: usize = 2;

pub(super) struct Order {
    pub volumes: Protected,
    pub standby: proto::Source,
    pub every: Duration,
    /// The controller has seen no commit in one of the standbys.
    pub doubts_standby: bool,
}

struct Shared {
    engine: Arc<Engine>,
    transfers: TransferClient,
    throttle: Throttle,
    checks: Semaphore,
    commits: Semaphore,
    comparisons: Semaphore,
}

struct Committer {
    volumes: Protected,
    node: String,
    /// This has the standby's address, and the interval.
    terms: Mutex<(String, Duration)>,
    doubts_standby: AtomicBool,
    schedule: Mutex<Schedule>,
    progress: Arc<Progress>,
    wake: Notify,
    ended: CancellationToken,
}

pub(in crate::agent) struct Committers {
    shared: Arc<Shared>,
    running: Mutex<BTreeMap<Protected, Arc<Committer>>>,
}

impl Committers {
    pub fn new(engine: Arc<Engine>, transfers: TransferClient, throttle: Throttle) -> Self {
        let [checks, commits, comparisons] =
            [CHECKS_AT_ONCE, COMMITS_AT_ONCE, COMPARISONS_AT_ONCE].map(Semaphore::new);
        let shared = Arc::new(Shared { engine, transfers, throttle, checks, commits, comparisons });
        Self { shared, running: Mutex::default() }
    }

    /// Starts, updates and ends committers, so that these orders are all that is carried out.
    pub(super) fn replace(&self, orders: Vec<Order>) {
        let mut running = self.running.lock();
        let mut earlier = std::mem::take(&mut *running);
        for Order { volumes, standby: proto::Source { node, address }, every, doubts_standby } in
            orders
        {
            let is_same = |old: &Arc<Committer>| old.node == node && !old.ended.is_cancelled();
            let committer = match earlier.get(&volumes).is_some_and(is_same) {
                true => earlier.remove(&volumes),
                false => (!address.is_empty())
                    .then(|| self.start(&volumes, node, (address.clone(), every))),
            };
            let Some(committer) = committer else { continue };
            committer.update(address, every, doubts_standby);
            running.insert(volumes, committer);
        }
        earlier.values().for_each(|committer| committer.ended.cancel());
    }

    fn start(
        &self,
        volumes: &Protected,
        node: String,
        terms: (String, Duration),
    ) -> Arc<Committer> {
        let committer = Arc::new(Committer {
            volumes: volumes.clone(),
            node,
            terms: terms.into(),
            doubts_standby: true.into(),
            schedule: Mutex::default(),
            progress: Arc::default(),
            wake: Notify::new(),
            ended: CancellationToken::new(),
        });
        let (task, shared) = (Arc::clone(&committer), Arc::clone(&self.shared));
        tokio::spawn(async move {
            task.ended.run_until_cancelled(task.run(&shared)).await;
            task.ended.cancel();
        });
        committer
    }

    fn find(&self, id: VolumeId, epoch: u64, node: &str) -> Option<Arc<Committer>> {
        let is_it =
            |one: &&Arc<Committer>| one.node == node && one.volumes.get(&id) == Some(&epoch);
        self.running.lock().values().find(is_it).cloned()
    }

    /// Commits the volume at once, if its standby is on this node.
    pub fn wake(&self, id: VolumeId, epoch: u64, node: &str) {
        self.find(id, epoch, node).inspect(|committer| committer.wake.notify_one());
    }

    /// Makes commits frequent while a move waits for the standby on this node, and says how far
    /// behind that is. Returns `None` if the volume has no such standby.
    pub fn hurry(&self, id: VolumeId, epoch: u64, node: &str) -> Option<tonic::Result<proto::Lag>> {
        let committer = self.find(id, epoch, node)?;
        let mut schedule = committer.schedule.lock();
        if schedule.hurry(Instant::now()) {
            committer.wake.notify_one();
        }
        let is_outrun = match schedule.lasting_failure() {
            Some(Failure::Unsuitable(why)) => return Some(Err(Status::resource_exhausted(why))),
            Some(Failure::Other(why)) => return Some(Err(Status::aborted(why))),
            outrun => outrun.is_some(),
        };
        // The figures cover the whole group, so its first volume reports them.
        let is_first = committer.volumes.keys().next() == Some(&id);
        let Progress { sent_bytes, left_bytes } = &*committer.progress;
        let [read_bytes, left_bytes] =
            [sent_bytes, left_bytes].map(|it| if is_first { it.load(Relaxed) } else { 0 });
        let has_caught_up = schedule.has_caught_up();
        Some(Ok(proto::Lag { is_followed: true, read_bytes, left_bytes, has_caught_up, is_outrun }))
    }
}

impl Committer {
    fn update(&self, address: String, every: Duration, doubts_standby: bool) {
        let mut terms = self.terms.lock();
        let next = (if address.is_empty() { terms.0.clone() } else { address }, every);
        self.doubts_standby.fetch_or(doubts_standby, Relaxed);
        let has_changed = std::mem::replace(&mut *terms, next.clone()) != next;
        if has_changed || (doubts_standby && !self.schedule.lock().is_failing()) {
            self.wake.notify_one();
        }
    }

    /// Runs until no volume of the group needs a standby any more.
    async fn run(&self, shared: &Arc<Shared>) {
        loop {
            let began = Instant::now();
            let failure = match self.take_turn(shared).await {
                Ok(None) => return,
                Ok(Some(_)) => None,
                Err(error) => Some(self.report(shared, error).await),
            };
            let every = self.terms.lock().1;
            let pause = self.schedule.lock().end_turn((began, Instant::now()), every, failure);
            let _is_due = tokio::time::timeout(pause, self.wake.notified()).await;
        }
    }

    async fn take_turn(&self, shared: &Arc<Shared>) -> Result<Option<Work>, Error> {
        let (volumes, doubts) = (self.volumes.clone(), self.doubts_standby.swap(false, Relaxed));
        let permit = shared.checks.acquire().await;
        let work = on_engine(shared, move |engine| engine.standby_work(&volumes, doubts)).await;
        self.doubts_standby.fetch_or(doubts && work.is_err(), Relaxed);
        drop(permit);
        let _permit = match work? {
            Some(Work::Changes) => shared.commits.acquire().await,
            Some(Work::Comparison) => shared.comparisons.acquire().await,
            nothing => return Ok(nothing),
        };
        let (volumes, link) = (self.volumes.clone(), self.connect(shared).await?);
        let (began, sent_before) = (Instant::now(), self.progress.sent_bytes.load(Relaxed));
        on_engine(shared, move |engine| {
            let sent = engine.send_commit(&volumes, link);
            holdfast_host::release_freed_memory();
            sent
        })
        .await?;
        let sent_bytes = self.progress.sent_bytes.load(Relaxed).saturating_sub(sent_before);
        tracing::debug!(volumes = ?self.volumes, sent_bytes, took = ?began.elapsed(), "committed");
        Ok(Some(Work::Changes))
    }

    async fn connect(&self, shared: &Shared) -> Result<Arc<ToStandbyNode>, Error> {
        let standby =
            proto::Source { node: self.node.clone(), address: self.terms.lock().0.clone() };
        let (outgoing, messages) = mpsc::channel(MESSAGES_IN_FLIGHT);
        let opened = shared
            .transfers
            .call(&standby, async |mut client| client.commit(ReceiverStream::new(messages)).await);
        let answers = opened.await.map_err(|status| failed_on(&self.node, &status))?;
        Ok(Arc::new(ToStandbyNode {
            duplex: Duplex {
                runtime: Handle::current(),
                closed: self.ended.child_token(),
                outgoing,
                incoming: answers.into_inner().into(),
                throttle: shared.throttle.clone(),
            },
            own_node: shared.transfers.node.clone(),
            standby_node: standby.node,
            progress: Arc::clone(&self.progress),
            unread: Mutex::default(),
        }))
    }

    async fn report(&self, shared: &Arc<Shared>, error: Error) -> Failure {
        let why = match &error {
            Error::CannotCopyInUse(why) => format!("no commit can be made, since {why}"),
            error => error.to_string(),
        };
        if !self.schedule.lock().is_failing() {
            tracing::warn!(volumes = ?self.volumes, error = why, "a commit failed, and will be tried again");
        }
        let (volumes, text) = (self.volumes.clone(), why.clone());
        let note = move |engine: &Engine| {
            volumes.keys().for_each(|id| engine.note_failure(*id, &text));
            Ok(())
        };
        let _cannot_fail = on_engine(shared, note).await;
        match error {
            Error::CannotCopyInUse(_) => Failure::Outrun,
            Error::StandbyFailed { is_node_specific: true, .. } => Failure::Unsuitable(why),
            _ => Failure::Other(why),
        }
    }
}

async fn on_engine<T: Send + 'static>(
    shared: &Shared,
    work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let engine = Arc::clone(&shared.engine);
    let done = tokio::task::spawn_blocking(move || work(&engine)).await;
    done.unwrap_or(Err(Error::CopyBroken("its thread has ended")))
}
