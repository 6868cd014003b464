//! A tracker knows, from one commit to the next, what a volume's standby lacks.
//!
//! Its watch is pinned, and carries the id of the commit that the changes are relative to. An agent
//! that restarts therefore goes on where it was. The volume keeps its device while it is unmounted,
//! since only that device can be audited.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use holdfast_host::tracking::{Counters, Reader, Watch};
use holdfast_model::{CommitId, Record, State, VolumeId};
use parking_lot::{Mutex, MutexGuard};

use super::LiveSource;
use super::witness::{RUNNING_PATIENCE, Witness};
use crate::store::Volume;
use crate::{Error, Result};

/// A commit gets this long to end by itself before it is interrupted.
const COMMIT_PATIENCE: Duration = Duration::from_secs(2);

/// This says what it takes to bring a standby up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Nothing,
    /// Only the tracked changes are read.
    Changes,
    /// Both copies are read whole, and their hashes are compared.
    Comparison,
}

#[derive(Clone, Default)]
pub(crate) struct Trackers(Arc<Mutex<HashMap<VolumeId, Arc<SharedTracker>>>>);

/// A tracker is locked for the whole of a commit, and always before its volume.
#[derive(Default)]
pub(crate) struct SharedTracker {
    tracker: Mutex<Tracker>,
    is_wanted: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Tracker {
    witness: Option<Witness>,
    has_looked_for_pin: bool,
    /// The witness has ended with the seal at this epoch.
    ended_at: Option<u64>,
    /// The last commit succeeded, and the volume had this record.
    committed: Option<Record>,
}

impl std::fmt::Debug for Trackers {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_set().entries(self.ids()).finish()
    }
}

impl Trackers {
    pub fn of(&self, id: VolumeId) -> Arc<SharedTracker> {
        Arc::clone(self.0.lock().entry(id).or_default())
    }

    pub fn get(&self, id: VolumeId) -> Option<Arc<SharedTracker>> {
        self.0.lock().get(&id).cloned()
    }

    pub fn ids(&self) -> Vec<VolumeId> {
        self.0.lock().keys().copied().collect()
    }

    /// Forgets the tracker unless it is in use, and returns whether it is gone.
    pub fn forget(&self, id: VolumeId) -> bool {
        let mut all = self.0.lock();
        let is_unused = all.get(&id).is_none_or(|shared| Arc::strong_count(shared) == 1);
        is_unused.then(|| all.remove(&id)).is_some()
    }
}

impl SharedTracker {
    pub fn lock(&self) -> Result<MutexGuard<'_, Tracker>> {
        self.tracker.try_lock_for(COMMIT_PATIENCE).ok_or(Error::Busy)
    }

    /// Locks the tracker, and interrupts a commit that would take long.
    pub fn seize(&self) -> Result<MutexGuard<'_, Tracker>> {
        self.lock().or_else(|_| {
            self.is_wanted.store(true, SeqCst);
            let locked = self.lock();
            self.is_wanted.store(false, SeqCst);
            locked
        })
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(SeqCst)
    }
}

impl Tracker {
    /// Returns the commit that the tracked changes are relative to, if they can be trusted.
    fn base(&mut self, volume: &Volume) -> Result<Option<CommitId>> {
        let is_sealed = volume.record.state == State::Sealed;
        if !std::mem::replace(&mut self.has_looked_for_pin, true)
            && !is_sealed
            && let Some(stack) = volume.locked.stack()?
            && let Ok(Some(watch)) = Watch::find_pinned(stack.base.number, Reader::Standby)
        {
            self.witness = Some(Witness::resume(volume, watch)?);
        }
        let is_trusted = match &self.witness {
            Some(Witness::Ended(_)) => is_sealed && self.ended_at == Some(volume.record.epoch),
            Some(witness) => !is_sealed && witness.doubt()?.is_none(),
            None => false,
        };
        let Some(watch) = self.witness.as_ref().and_then(Witness::watch) else { return Ok(None) };
        if !is_trusted {
            watch.set_base(None);
        }
        Ok(watch.base().map(|(series, number)| CommitId { series, number }))
    }

    pub fn work(&mut self, volume: &Volume) -> Result<Work> {
        let base = self.base(volume)?;
        let is_unchanged = match &self.witness {
            _ if self.committed.as_ref() != Some(&*volume.record) => false,
            _ if volume.record.state == State::Sealed => true,
            Some(witness @ Witness::Hashed { device, .. }) => {
                Counters::are_kept(*device) && witness.confirms(false, false)?
            }
            Some(witness) => {
                base.is_some()
                    && witness.changed_bytes() == 0
                    && witness.has_seen_all(RUNNING_PATIENCE)?
                    && witness.changed_bytes() == 0
            }
            None => false,
        };
        Ok(match base {
            _ if is_unchanged => Work::Nothing,
            Some(_) => Work::Changes,
            None => Work::Comparison,
        })
    }

    /// Opens the volume for a commit. The caller hands the source to [`Self::close`] afterwards.
    pub fn open(&mut self, volume: &Volume) -> Result<(LiveSource, Option<CommitId>)> {
        let base = self.base(volume)?;
        self.committed = None;
        let witness = match self.witness.take().filter(|_| base.is_some()) {
            Some(witness) => witness,
            None if volume.record.state == State::Sealed => Witness::Still(Box::new(())),
            None => {
                let device = volume.open_stack()?.base.number;
                // Without a bpffs, tracking lasts as long as this process.
                let watch =
                    Watch::start_pinned(device, Reader::Standby).or_else(|_| Watch::start(device));
                Witness::begin_with(volume, device, watch)?
            }
        };
        // An earlier attempt may have sent blocks that were never committed.
        witness.watch().inspect(|watch| watch.retake_cleared());
        Ok((LiveSource::with(volume, witness)?, base))
    }

    pub fn close(&mut self, source: LiveSource) {
        self.witness = Some(source.witness).filter(|witness| !matches!(witness, Witness::Still(_)));
    }

    /// Notes that the standby has this commit of the volume, which had this record.
    pub fn acknowledge(&mut self, record: Record, CommitId { series, number }: CommitId) {
        let watch = self.witness.as_ref().and_then(Witness::watch);
        watch.inspect(|watch| watch.set_base(Some((series, number))));
        self.committed = Some(record);
    }

    /// Makes the next commit ask the standby what it has, even if nothing has changed.
    pub fn doubt_standby(&mut self) {
        self.committed = None;
    }

    /// Runs `seal`, which removes the volume's device, and audits that device first.
    pub fn around_seal(&mut self, epoch: u64, seal: impl FnOnce() -> Result<()>) -> Result<()> {
        let audit = |witness: &Witness| witness.has_seen_all(RUNNING_PATIENCE);
        let has_seen_all = self.witness.as_ref().map_or(Ok(false), audit)?;
        seal()?;
        if let Some(Witness::Tracked { mut watch, .. }) = self.witness.take()
            && has_seen_all
        {
            watch.take_last();
            (self.witness, self.ended_at) = (Some(Witness::Ended(watch)), Some(epoch));
        }
        Ok(())
    }
}
