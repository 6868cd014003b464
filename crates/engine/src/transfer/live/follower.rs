//! A follower sends the source of a move in rounds while its workload runs, and a last round once
//! it is sealed.
//!
//! The last round can go by the tracked changes only if they pass an audit, which needs the device.
//! A volume that is followed therefore keeps its device after its last unmount, and the seal
//! audits that device before it removes it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use holdfast_model::{Description, State, VolumeId};
use parking_lot::{Condvar, Mutex};

use super::lag::{Judge, Lag, Standing};
use super::origin::{LOCK_TIMEOUT, Origin};
use super::outbox::Outbox;
use super::source::{Idle, open_reader};
use super::witness::{FROZEN_PATIENCE, RAW_PATIENCE, RUNNING_PATIENCE, Witness};
use super::{LiveSource, in_thread};
use crate::stack::Quiesce;
use crate::store::{Volume, require_ready};
use crate::{Error, FrameStream, Result};

/// A copy that has caught up waits this long between rounds.
const PAUSE: Duration = Duration::from_millis(200);
/// A quiet source is looked at this often, and so is its receiver.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// This describes the source as it was sealed. It is set before the copy's commit is sent.
pub type SealedAs = Arc<OnceLock<Description>>;

/// This has the latest follower of each volume.
#[derive(Clone, Debug, Default)]
pub(crate) struct Followers(Arc<Mutex<HashMap<VolumeId, Weak<Follower>>>>);

struct Follower {
    origin: Origin,
    /// This is locked for the whole of a round, so that no seal falls into one.
    source: Mutex<LiveSource>,
    lag: Mutex<Lag>,
    /// This is set by the seal, and says whether the tracked changes are complete.
    audit: Mutex<Option<bool>>,
    sealed: Condvar,
}

impl Followers {
    fn get(&self, id: VolumeId) -> Option<Arc<Follower>> {
        self.0.lock().get(&id)?.upgrade()
    }

    pub fn follow(&self, id: VolumeId) -> bool {
        self.get(id).is_some()
    }

    pub fn lag(&self, id: VolumeId, epoch: u64) -> Option<Lag> {
        self.get(id)
            .filter(|follower| follower.origin.epoch == epoch)
            .map(|follower| *follower.lag.lock())
    }

    /// Returns the frames of the volume, which end with a commit once it has been sealed.
    pub fn start(&self, volume: &Volume) -> Result<(FrameStream, SealedAs)> {
        let device = volume.open_stack()?.base.number;
        let witness = match Witness::begin(volume, device) {
            Err(Error::CannotCopyInUse(why)) => Witness::hashed(device, &why),
            witness => witness?,
        };
        let origin = Origin::of(volume);
        let follower = Arc::new(Follower {
            source: Mutex::new(LiveSource::with(volume, witness)?),
            lag: Mutex::new(Lag { left_bytes: origin.size_bytes, ..Lag::default() }),
            origin: origin.clone(),
            audit: Mutex::default(),
            sealed: Condvar::new(),
        });
        self.0.lock().insert(origin.id, Arc::downgrade(&follower));
        let (all, sealed_as) = (self.clone(), SealedAs::default());
        let description = Arc::clone(&sealed_as);
        let mut streams = in_thread(1, move |mut outbox| {
            outbox.heartbeat_interval = CHECK_INTERVAL;
            let sealed = follower.run(&mut outbox);
            drop(follower);
            all.0.lock().retain(|_, follower| follower.strong_count() > 0);
            outbox.end(sealed.map(|sealed| _ = description.set(sealed)));
            drop(origin.lock(LOCK_TIMEOUT).ok().filter(|_| !all.follow(origin.id)).map(Idle));
        });
        Ok((streams.swap_remove(0), sealed_as))
    }

    /// Runs `seal`, which removes the volume's device. The caller holds the volume's lock.
    pub fn around_seal(&self, id: VolumeId, seal: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(follower) = self.get(id) else { return seal() };
        let mut source = follower.source.try_lock().ok_or(Error::Busy)?;
        source.reader = None;
        let has_seen_all = source.witness.has_seen_all(RUNNING_PATIENCE)?;
        seal()?;
        source.witness.take_last();
        *follower.audit.lock() = Some(has_seen_all);
        follower.sealed.notify_one();
        Ok(())
    }
}

impl Follower {
    fn run(&self, outbox: &mut Outbox) -> Result<Description> {
        let mut judge = Judge::default();
        loop {
            outbox.flush()?;
            let volume = self.origin.lock_unchanged()?;
            if volume.record.state == State::Sealed {
                return self.last_round(volume, outbox);
            }
            require_ready(&volume.record)?;
            self.round(volume, outbox, &mut judge)?;
            self.wait_for_changes();
        }
    }

    /// Waits until there is a reason for another round, or for a look at the volume.
    fn wait_for_changes(&self) {
        let began = Instant::now();
        while self.lag.lock().standing != Standing::Gaining && began.elapsed() < CHECK_INTERVAL {
            let mut audit = self.audit.lock();
            if audit.is_some() || !self.sealed.wait_for(&mut audit, PAUSE).timed_out() {
                return;
            }
            drop(audit);
            if self.source.lock().witness.changed_bytes() > 0 {
                return;
            }
        }
    }

    fn round(&self, volume: Volume, outbox: &mut Outbox, judge: &mut Judge) -> Result<()> {
        let mut source = self.source.lock();
        if let Some(doubt) = source.witness.doubt()? {
            volume.open_stack()?;
            match source.distrust(&volume, &doubt) {
                Err(Error::CannotCopyInUse(_)) => {}
                outcome => outcome?,
            }
        }
        let changed_bytes = source.witness.changed_bytes();
        // Without tracking, the last round reads everything however many come before it.
        if !source.must_read_all && changed_bytes == 0 {
            self.report(0, Standing::CaughtUp);
            return Ok(());
        }
        if !take_changes(&mut source, &volume)? && !source.must_read_all {
            self.report(changed_bytes, Judge::without_rounds(changed_bytes));
            return Ok(());
        }
        source.reader = Some(open_reader(&volume)?);
        drop(volume);
        let took = self.send(&mut source, outbox, judge)?;
        // The receiver verifies a round when the next begins, and should not leave that to the last.
        outbox.push(0, source.begin_round(), 0);
        outbox.flush()?;
        self.report(source.witness.changed_bytes(), judge.end_round(took));
        Ok(())
    }

    fn last_round(&self, volume: Volume, outbox: &mut Outbox) -> Result<Description> {
        let mut source = self.source.lock();
        if *self.audit.lock() != Some(true) {
            tracing::info!(volume = %volume.id(), "comparing hashes of the whole volume");
            source.must_read_all = true;
        }
        source.reader = Some(open_reader(&volume)?);
        drop(volume);
        self.send(&mut source, outbox, &Judge::default())?;
        // Only a new epoch ends a seal.
        let volume = self.origin.lock_unchanged()?;
        if volume.record.state != State::Sealed {
            return Err(Error::OwnershipChanged);
        }
        Ok(volume.description())
    }

    /// Sends one round, and returns how long that took.
    fn send(
        &self,
        source: &mut LiveSource,
        outbox: &mut Outbox,
        judge: &Judge,
    ) -> Result<Duration> {
        let (began, reads_all) = (Instant::now(), source.will_read_all());
        let (mut left_bytes, _) = source.backlog();
        outbox.push(0, source.begin_round(), 0);
        while let Some((frames, read_bytes)) = source.step()? {
            outbox.push(0, frames, read_bytes);
            outbox.flush()?;
            left_bytes = if reads_all {
                source.rest_of_round()
            } else {
                left_bytes.saturating_sub(read_bytes)
            };
            let mut lag = self.lag.lock();
            (lag.read_bytes, lag.left_bytes) =
                (lag.read_bytes.saturating_add(read_bytes), left_bytes);
            if lag.standing == Standing::CaughtUp {
                lag.standing =
                    if reads_all { Standing::Gaining } else { judge.standing(began.elapsed()) };
            }
        }
        source.reader = None;
        Ok(began.elapsed())
    }

    fn report(&self, left_bytes: u64, standing: Standing) {
        let mut lag = self.lag.lock();
        *lag = Lag { left_bytes, standing, ..*lag };
    }
}

/// Takes the changes at a moment with no write in flight, and returns whether there was one. A
/// write in flight could end after its block has been read. Without such a moment, the changes
/// stay marked.
fn take_changes(source: &mut LiveSource, volume: &Volume) -> Result<bool> {
    let mut take = |patience| -> Result<bool> {
        let began = Instant::now();
        while !(source.witness.take()? && source.witness.is_at_instant()) {
            if began.elapsed() > patience || source.witness.doubt()?.is_some() {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(true)
    };
    let mut has_taken = take(RAW_PATIENCE)?;
    if !has_taken {
        Quiesce::prepare(&[volume])?.run(|| take(FROZEN_PATIENCE).map(|took| has_taken = took))?;
    }
    source.keeps_changes = !has_taken;
    Ok(has_taken)
}
