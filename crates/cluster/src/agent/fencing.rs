//! `fenceAfter`: a volume may be written only while the controller keeps confirming its owner.
//!
//! A confirmation proves that the node was ready after it was asked for. The node is given up on
//! no sooner than `lostAfter` from then, and `fenceAfter` is shorter.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_csi::{Kind, Plugin, status_of};
use holdfast_engine::{Engine, State, VolumeId, VolumeStatus};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};

use super::{ControllerGate, blocking};

/// Time for the mount that follows an admission, and for a burst of changes.
const LOOK_AFTER: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_secs(60);
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(30);

/// Keeps a guard on each mounted volume that has `fenceAfter`.
pub(super) async fn keep_guard(plugin: Arc<Plugin>, gate: ControllerGate) -> Infallible {
    let mut guards: HashMap<(VolumeId, Duration), JoinSet<Infallible>> = HashMap::new();
    let mut changes = plugin.changes.subscribe();
    let mut looked_at = Instant::now();
    loop {
        if let Ok(wanted) = blocking(&plugin, |plugin| guarded(&plugin.engine)).await {
            for (id, _) in guards.keys().filter(|key| !wanted.contains_key(key)) {
                if wanted.keys().all(|(other, _)| other != id) {
                    act(&plugin, *id, Engine::unfence).await;
                }
            }
            guards.retain(|key, _| wanted.contains_key(key));
            for ((id, fence_after), ledger) in wanted {
                guards.entry((id, fence_after)).or_insert_with(|| {
                    let guard = Guard {
                        plugin: Arc::clone(&plugin),
                        gate: gate.clone(),
                        id,
                        ledger,
                        fence_after,
                    };
                    JoinSet::from_iter([guard.run(looked_at)])
                });
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            () = gate.admitted.notified() => {}
            () = sleep(LOOK_EVERY) => {}
        }
        looked_at = Instant::now();
        sleep(LOOK_AFTER).await;
    }
}

/// With their names in the ledger.
fn guarded(engine: &Engine) -> Result<HashMap<(VolumeId, Duration), String>, Status> {
    let listing = engine.list(None, usize::MAX, |volume| volume.device.is_some());
    let entry = |volume: VolumeStatus| {
        let record =
            volume.record.filter(|record| record.is_tracked && record.state == State::Ready)?;
        Some(((record.id, record.parameters.fence_after()?), record.name))
    };
    Ok(listing
        .map_err(|error| status_of(Kind::Read, &error))?
        .volumes
        .into_iter()
        .filter_map(entry)
        .collect())
}

/// Tells whether it worked.
async fn act(
    plugin: &Arc<Plugin>,
    id: VolumeId,
    action: fn(&Engine, VolumeId) -> holdfast_engine::Result<()>,
) -> bool {
    let work = move |plugin: &Plugin| {
        action(&plugin.engine, id).map_err(|error| status_of(Kind::Read, &error))
    };
    let complain = |status: &Status| tracing::warn!(volume = %id, error = status.message(), "a fence was not set or lifted");
    blocking(plugin, work).await.inspect_err(complain).is_ok()
}

struct Guard {
    plugin: Arc<Plugin>,
    gate: ControllerGate,
    id: VolumeId,
    ledger: String,
    fence_after: Duration,
}

impl Guard {
    async fn run(self, mut confirmed_at: Instant) -> Infallible {
        let pause = self.fence_after.div_f32(4.0).clamp(PAUSES.start, PAUSES.end);
        let left = |since: Instant| self.fence_after.saturating_sub(since.elapsed());
        let until_due = |since: Instant| {
            Some(left(since)).filter(|left| !left.is_zero()).map_or(pause, |left| left.min(pause))
        };
        // An earlier agent may have fenced it.
        let mut may_be_fenced = true;
        loop {
            let asked_at = Instant::now();
            let renew = async {
                self.gate.controller().await?.renew(self.gate.claimant(self.id, &self.ledger)).await
            };
            match timeout(until_due(confirmed_at), renew).await {
                Ok(Ok(answer)) if answer.get_ref().is_owner => {
                    confirmed_at = asked_at;
                    may_be_fenced =
                        may_be_fenced && !act(&self.plugin, self.id, Engine::unfence).await;
                }
                Ok(Ok(_)) => {
                    act(&self.plugin, self.id, Engine::cut_off).await;
                }
                // It has been deleted, and frozen writers could never end.
                Ok(Err(gone)) if gone.code() == Code::NotFound && left(confirmed_at).is_zero() => {
                    act(&self.plugin, self.id, Engine::cut_off).await;
                }
                _ if left(confirmed_at).is_zero() => {
                    may_be_fenced = true;
                    act(&self.plugin, self.id, Engine::fence).await;
                }
                _ => {}
            }
            let was_due = left(confirmed_at).is_zero();
            sleep(until_due(confirmed_at)).await;
            if !was_due && left(confirmed_at).is_zero() {
                may_be_fenced = true;
                act(&self.plugin, self.id, Engine::fence).await;
            }
        }
    }
}
