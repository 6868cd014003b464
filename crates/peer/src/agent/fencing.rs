//! This module enforces `fenceAfter`: a volume may be written only while the controller keeps
//! confirming its owner.
//!
//! A confirmation proves that the node was ready at some time after the request was sent. The node
//! is declared lost no sooner than `lostAfter` from then, and `fenceAfter` is shorter.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_csi::Plugin;
use holdfast_engine::{Engine, Lease};
use holdfast_model::VolumeId;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::controller_link::{ControllerLink, Renewal};
use super::{blocking, read_error};

/// A scan waits this long, for the mount that follows an admission and for a burst of changes to
/// end. A fenced volume is also renewed at least this often.
const SHORT_DELAY: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_secs(60);
const RENEW_INTERVAL: std::ops::Range<Duration> =
    Duration::from_millis(200)..Duration::from_secs(30);

type Action = fn(&Engine, VolumeId) -> holdfast_engine::Result<()>;

/// The guard's task ends when this is dropped.
struct GuardTask {
    guard: Guard,
    _task: JoinSet<Infallible>,
}

/// Keeps a guard on each mounted volume that has `fenceAfter`.
pub(super) async fn run_guards(plugin: Arc<Plugin>, controller_link: ControllerLink) -> Infallible {
    let mut guards: HashMap<VolumeId, GuardTask> = HashMap::new();
    let mut changes = plugin.changes.subscribe();
    let mut woken_at = Instant::now();
    loop {
        let known = guards.values().map(|task| task.guard.lease.clone()).collect();
        let scan =
            |plugin: &Plugin| Ok((plugin.engine.leases(known), plugin.engine.leased_volumes()));
        if let Ok((leases, stored)) = blocking(&plugin, scan).await {
            let mut ended: BTreeSet<_> = guards.keys().copied().chain(stored).collect();
            for lease in leases {
                ended.remove(&lease.id);
                let earlier = guards.get(&lease.id).map(|task| &task.guard);
                if earlier.is_none_or(|earlier| earlier.lease != lease) {
                    let guard = Guard {
                        plugin: Arc::clone(&plugin),
                        controller_link: controller_link.clone(),
                        lock: earlier.map(|earlier| Arc::clone(&earlier.lock)).unwrap_or_default(),
                        store_permit: Arc::new(Semaphore::new(1)),
                        lease,
                    };
                    let _task = JoinSet::from_iter([guard.clone().run(woken_at)]);
                    guards.insert(guard.lease.id, GuardTask { guard, _task });
                }
            }
            for id in ended {
                let lock = guards.remove(&id).map(|task| task.guard.lock);
                act(&plugin, &lock.unwrap_or_default(), id, Engine::end_lease).await;
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            () = controller_link.admitted.notified() => {}
            () = sleep(POLL_INTERVAL) => {}
        }
        woken_at = Instant::now();
        sleep(SHORT_DELAY).await;
    }
}

/// Runs the action, and returns whether it succeeded. An action outlives an aborted task, so
/// `lock` keeps the next one from overtaking it.
async fn act(plugin: &Arc<Plugin>, lock: &Arc<Mutex<()>>, id: VolumeId, action: Action) -> bool {
    let held = Arc::clone(lock).lock_owned().await;
    let work = move |plugin: &Plugin| {
        let _held = held;
        action(&plugin.engine, id).map_err(read_error)
    };
    let warn = |status: &Status| tracing::warn!(volume = %id, error = status.message(), "a fence was not set or lifted");
    blocking(plugin, work).await.inspect_err(warn).is_ok()
}

#[derive(Clone)]
struct Guard {
    plugin: Arc<Plugin>,
    controller_link: ControllerLink,
    lease: Lease,
    /// The lock orders the actions on this volume, across successive guards.
    lock: Arc<Mutex<()>>,
    store_permit: Arc<Semaphore>,
}

impl Guard {
    async fn act(&self, action: Action) -> bool {
        act(&self.plugin, &self.lock, self.lease.id, action).await
    }

    /// Stores the confirmation in the background, since a hung disk must not delay the fence.
    fn store(&self, confirmed_at: Instant) {
        let Ok(held) = Arc::clone(&self.store_permit).try_acquire_owned() else { return };
        let (engine, lease) = (Arc::clone(&self.plugin.engine), self.lease.clone());
        tokio::task::spawn_blocking(move || {
            let _held = held;
            if let Err(error) = engine.renew_lease(&lease, confirmed_at.elapsed()) {
                tracing::warn!(volume = %lease.id, %error, "a restart may miscount fenceAfter");
            }
        });
    }

    /// Returns the time of the last confirmation that any run of the agent has stored. If there is
    /// none, the volume has just been mounted, so this stores and returns `mounted_at`.
    async fn last_confirmation(&self, mounted_at: Instant) -> Instant {
        let id = self.lease.id;
        let age = blocking(&self.plugin, move |plugin| Ok(plugin.engine.lease_age(id))).await;
        let stored = age.ok().flatten().and_then(|age| Instant::now().checked_sub(age));
        stored.unwrap_or_else(|| {
            self.store(mounted_at);
            mounted_at
        })
    }

    async fn run(self, mounted_at: Instant) -> Infallible {
        let Lease { id, ref name, fence_after } = self.lease;
        let pause = fence_after.div_f32(4.0).clamp(RENEW_INTERVAL.start, RENEW_INTERVAL.end);
        let left = |since: Instant| fence_after.saturating_sub(since.elapsed());
        let until_due = |since: Instant| match left(since) {
            Duration::ZERO => pause,
            left => left.min(pause),
        };
        let mut confirmed_at = self.last_confirmation(mounted_at).await;
        // An earlier run of the agent may have fenced the volume, or have died before it could.
        let mut may_be_fenced = true;
        if left(confirmed_at).is_zero() {
            self.act(Engine::fence).await;
        }
        loop {
            let asked_at = Instant::now();
            match timeout(until_due(confirmed_at), self.controller_link.renew(id, name)).await {
                Ok(Ok(Renewal::Owner)) => {
                    confirmed_at = asked_at;
                    self.store(confirmed_at);
                    may_be_fenced = may_be_fenced && !self.act(Engine::unfence).await;
                }
                Ok(Ok(Renewal::NotOwner)) => {
                    self.act(Engine::cut_off).await;
                }
                // The volume has been deleted, so frozen writers would never be thawed.
                Ok(Ok(Renewal::Deleted)) if left(confirmed_at).is_zero() => {
                    self.act(Engine::cut_off).await;
                }
                _ if left(confirmed_at).is_zero() => {
                    may_be_fenced = true;
                    self.act(Engine::fence).await;
                }
                _ => {}
            }
            let was_due = left(confirmed_at).is_zero();
            // A fenced workload should not wait long for a controller that is back.
            sleep(until_due(confirmed_at).min(if was_due { SHORT_DELAY } else { pause })).await;
            if !was_due && left(confirmed_at).is_zero() {
                may_be_fenced = true;
                self.act(Engine::fence).await;
            }
        }
    }
}
