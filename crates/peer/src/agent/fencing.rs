//! `fenceAfter`: a volume may be written only while the controller keeps confirming its owner.
//!
//! A confirmation proves that the node was ready after it was asked for. The node is given up on
//! no sooner than `lostAfter` from then, and `fenceAfter` is shorter.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_csi::{Kind, Plugin, status_of};
use holdfast_engine::{Engine, Lease};
use holdfast_model::VolumeId;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::blocking;
use super::controller_link::{ControllerLink, Renewal};

/// Time for the mount that follows an admission, and for a burst of changes.
const LOOK_AFTER: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_secs(60);
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(30);

type Action = fn(&Engine, VolumeId) -> holdfast_engine::Result<()>;

/// A guard's task, which ends when this is dropped.
struct Running {
    guard: Guard,
    _task: JoinSet<Infallible>,
}

/// Keeps a guard on each mounted volume that has `fenceAfter`.
pub(super) async fn keep_guard(plugin: Arc<Plugin>, controller_link: ControllerLink) -> Infallible {
    let mut guards: HashMap<VolumeId, Running> = HashMap::new();
    let mut changes = plugin.changes.subscribe();
    let mut looked_at = Instant::now();
    loop {
        let known = guards.values().map(|running| running.guard.lease.clone()).collect();
        let look =
            |plugin: &Plugin| Ok((plugin.engine.leases(known), plugin.engine.leased_volumes()));
        if let Ok((leases, stored)) = blocking(&plugin, look).await {
            let mut ended: BTreeSet<_> = guards.keys().copied().chain(stored).collect();
            for lease in leases {
                ended.remove(&lease.id);
                let earlier = guards.get(&lease.id).map(|running| &running.guard);
                if earlier.is_none_or(|earlier| earlier.lease != lease) {
                    let guard = Guard {
                        plugin: Arc::clone(&plugin),
                        controller_link: controller_link.clone(),
                        acting: earlier
                            .map(|earlier| Arc::clone(&earlier.acting))
                            .unwrap_or_default(),
                        storing: Arc::new(Semaphore::new(1)),
                        lease,
                    };
                    let _task = JoinSet::from_iter([guard.clone().run(looked_at)]);
                    guards.insert(guard.lease.id, Running { guard, _task });
                }
            }
            for id in ended {
                let acting = guards.remove(&id).map(|running| running.guard.acting);
                act(&plugin, &acting.unwrap_or_default(), id, Engine::end_lease).await;
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            () = controller_link.admitted.notified() => {}
            () = sleep(LOOK_EVERY) => {}
        }
        looked_at = Instant::now();
        sleep(LOOK_AFTER).await;
    }
}

/// Returns whether it worked. An action outlives a task that is ended, so `acting` keeps the next
/// one from overtaking it.
async fn act(plugin: &Arc<Plugin>, acting: &Arc<Mutex<()>>, id: VolumeId, action: Action) -> bool {
    let turn = Arc::clone(acting).lock_owned().await;
    let work = move |plugin: &Plugin| {
        let _turn = turn;
        action(&plugin.engine, id).map_err(|error| status_of(Kind::Read, &error))
    };
    let complain = |status: &Status| tracing::warn!(volume = %id, error = status.message(), "a fence was not set or lifted");
    blocking(plugin, work).await.inspect_err(complain).is_ok()
}

#[derive(Clone)]
struct Guard {
    plugin: Arc<Plugin>,
    controller_link: ControllerLink,
    lease: Lease,
    acting: Arc<Mutex<()>>,
    storing: Arc<Semaphore>,
}

impl Guard {
    async fn act(&self, action: Action) -> bool {
        act(&self.plugin, &self.acting, self.lease.id, action).await
    }

    /// Does not wait, since a disk that hangs must not keep the fence from being set.
    fn store(&self, confirmed_at: Instant) {
        let Ok(turn) = Arc::clone(&self.storing).try_acquire_owned() else { return };
        let (engine, lease) = (Arc::clone(&self.plugin.engine), self.lease.clone());
        tokio::task::spawn_blocking(move || {
            let _turn = turn;
            if let Err(error) = engine.renew_lease(&lease, confirmed_at.elapsed()) {
                tracing::warn!(volume = %lease.id, %error, "a restart may miscount fenceAfter");
            }
        });
    }

    /// The count goes on from the last confirmation that any agent has stored. With none, the
    /// volume has just been mounted, at `mounted_at`.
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
        let pause = fence_after.div_f32(4.0).clamp(PAUSES.start, PAUSES.end);
        let left = |since: Instant| fence_after.saturating_sub(since.elapsed());
        let until_due = |since: Instant| {
            Some(left(since)).filter(|left| !left.is_zero()).map_or(pause, |left| left.min(pause))
        };
        let mut confirmed_at = self.last_confirmation(mounted_at).await;
        // An earlier agent may have fenced it, or have died before it could.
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
                // It has been deleted, and frozen writers could never end.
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
            sleep(until_due(confirmed_at).min(if was_due { LOOK_AFTER } else { pause })).await;
            if !was_due && left(confirmed_at).is_zero() {
                may_be_fenced = true;
                self.act(Engine::fence).await;
            }
        }
    }
}
