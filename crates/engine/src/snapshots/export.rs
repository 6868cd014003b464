//! This module reads a source as it was at one instant.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdfast_model::{Description, Provisioning, Source, VolumeId};
use holdfast_pools::Pool;
use uuid::Uuid;

use crate::stack::Quiesce;
use crate::store::{Locked, Volume};
use crate::transfer::{
    DeviceSource, LastResort, LiveSource, Outrun, SourceGuard, TakenAt, send_live,
};
use crate::{Engine, Error, FrameStream, Result};

/// An export streams a source as it was at one instant.
pub struct Export {
    pub description: Description,
    pub taken_at: TakenAt,
    pub stream: FrameStream,
}

/// This trait opens sources that are on other nodes.
pub trait RemoteSources: Send + Sync {
    /// Returns `None` unless the controller has said that the source is on another node. It blocks.
    fn open(&self, source: Source) -> Result<Option<Export>>;
}

/// A guard keeps the source from changing while it is read.
enum Guard {
    /// A snapshot never changes, and is not deleted while it is open. Its lock is not held.
    Snapshot(Arc<dyn Pool>, VolumeId, Duration),
    /// Nothing can mount a volume whose lock is held.
    Idle(Volume),
    /// This temporary snapshot never becomes ready.
    Temporary(Volume),
}

impl SourceGuard for Guard {}

impl Drop for Guard {
    fn drop(&mut self) {
        let outcome = match self {
            Self::Temporary(snapshot) => snapshot.destroy(),
            Self::Idle(volume) => volume.locked.release(None),
            Self::Snapshot(pool, id, timeout) => match pool.records().lock(id.key(), *timeout) {
                Ok(Some(lock)) => Locked { id: *id, pool: pool.clone(), lock }.release(None),
                _ => Ok(()),
            },
        };
        if let Err(error) = outcome {
            tracing::info!(%error, "what a copy has used is left to the next sweep");
        }
    }
}

impl Engine {
    /// Locks a source that has all of its storage. It is not blank, so no copy of it is formatted.
    pub(crate) fn lock_source(&self, source: Source) -> Result<Volume> {
        let mut volume = match source {
            Source::Snapshot(id) => self.lock_snapshot(id)?,
            Source::Volume(id) => self.lock_ready(id)?,
        };
        volume.storage()?;
        volume.reconcile_growth()?;
        volume.initialize_if_blank()?;
        Ok(volume)
    }

    /// Opens the source for another node, whose release may know only copies of one round.
    pub fn export(&self, source: Source, knows_rounds: bool) -> Result<Export> {
        let source = self.lock_source(source)?;
        let (pool, id) = (source.pool(), source.id());
        if knows_rounds
            || source.record.is_snapshot
            || pool.can_share(id, None)?
            || source.is_idle()?
        {
            return self.export_from(source, 0);
        }
        if !pool.has_temporary_snapshots() {
            return Err(Error::CannotCopyInUse(Outrun::OlderReceiver));
        }
        source.require_temporary_snapshot_space(0)?;
        source.export_temporary_snapshot()
    }

    /// Opens the source for reading. The copy will take `copy_bytes` in the source's own pool.
    pub(super) fn export_from(&self, source: Volume, copy_bytes: u64) -> Result<Export> {
        let (description, size_bytes) = (source.description(), source.record.size_bytes);
        let (opened, guard) = if source.record.is_snapshot {
            let pool = source.locked.pool.clone();
            let opened = source.open_source();
            let id = source.into_record().id;
            (opened, Guard::Snapshot(pool, id, self.settings.lock_timeout))
        } else if source.pool().can_share(source.id(), None)? {
            let mut temporary = source.new_temporary()?;
            let shared = temporary.fill_by_sharing(&source);
            (shared.and_then(|()| temporary.open_source()), Guard::Temporary(temporary))
        } else if source.is_idle()? {
            (source.open_source(), Guard::Idle(source))
        } else if let Some(live) = source.open_live(copy_bytes)? {
            drop(source);
            let (mut streams, taken_at) = send_live(vec![live]);
            return Ok(Export { description, taken_at, stream: streams.swap_remove(0) });
        } else {
            return source.export_temporary_snapshot();
        };
        let taken_at = Arc::new(SystemTime::now().into());
        Ok(Export { description, taken_at, stream: opened?.send(0..size_bytes, guard) })
    }
}

impl Volume {
    /// Opens a volume that is in use for a copy in rounds. Returns `None` if that may well fail, and
    /// the pool has room for a temporary snapshot.
    fn open_live(&self, copy_bytes: u64) -> Result<Option<LiveSource>> {
        let live = LiveSource::in_use(self);
        if !self.pool().has_temporary_snapshots() {
            return live.map(Some);
        }
        let has_room = || self.require_temporary_snapshot_space(copy_bytes).is_ok();
        match live {
            Ok(live) if live.untracked().is_some() && has_room() => Ok(None),
            Err(Error::CannotCopyInUse(_)) if has_room() => Ok(None),
            live => {
                let mut live = live?;
                live.last_resort = self.last_resort()?;
                Ok(Some(live))
            }
        }
    }

    /// Returns the way in which the pool can hold an instant of the volume, if it has one.
    pub(crate) fn last_resort(&self) -> Result<Option<LastResort>> {
        if self.pool().can_share(self.id(), None)? {
            return Ok(Some(|volume| {
                let mut temporary = volume.new_temporary()?;
                let shared = temporary.fill_by_sharing(volume);
                let data = shared.and_then(|()| Ok(temporary.pool().data_path(temporary.id())?));
                let guard = Guard::Temporary(temporary);
                Ok((data?.path, Box::new(guard)))
            }));
        }
        Ok(self.pool().has_temporary_snapshots().then_some(|volume| {
            volume.require_temporary_snapshot_space(0)?;
            let (device, guard) = volume.take_temporary_snapshot()?;
            Ok((device, Box::new(guard)))
        }))
    }

    fn fill_by_sharing(&mut self, source: &Self) -> Result<()> {
        self.begin_filling(None)?;
        self.share_from(source, None).map(drop)
    }

    fn export_temporary_snapshot(self) -> Result<Export> {
        let (device, guard) = self.take_temporary_snapshot()?;
        let taken_at = Arc::new(SystemTime::now().into());
        let stream =
            DeviceSource::open(&device, Vec::new())?.send(0..self.record.size_bytes, guard);
        Ok(Export { description: self.description(), taken_at, stream })
    }

    /// Returns a locked snapshot with a name of its own, which is not on disk yet.
    fn new_temporary(&self) -> Result<Self> {
        let name = format!("passing-{}", Uuid::new_v4().simple());
        let (record, pool) =
            (self.record.snapshot(&name, self.pool().uuid()), self.locked.pool.clone());
        let lock = pool.records().lock(record.id.key(), self.settings.lock_timeout)?;
        let lock = lock.ok_or(Error::Busy)?;
        pool.records().announce(record.id)?;
        Ok(Self::new(Locked { id: record.id, pool, lock }, record, &self.settings))
    }

    /// Returns a device that shows the volume as it is now, for as long as the guard lives.
    fn take_temporary_snapshot(&self) -> Result<(PathBuf, Guard)> {
        let mut temporary = self.new_temporary()?;
        let device = temporary.begin_filling(None).and_then(|()| {
            Quiesce::prepare(&[self])?;
            Ok(self.pool().take_temporary_snapshot(self.id(), temporary.id())?)
        });
        let guard = Guard::Temporary(temporary);
        Ok((device?.path(), guard))
    }

    /// Checks the space first, because a temporary snapshot stalls the writers and leaves space to
    /// be wiped.
    fn require_temporary_snapshot_space(&self, copy_bytes: u64) -> Result<()> {
        let (provisioning, pool) = (Provisioning::Thick, self.pool().spec().name.clone());
        let needed_bytes = self.record.size_bytes.saturating_add(copy_bytes);
        let available_bytes = self.pool().capacity()?.available(provisioning);
        if needed_bytes > available_bytes {
            return Err(Error::NoSpace { pool, needed_bytes, available_bytes, provisioning });
        }
        Ok(())
    }

    pub(super) fn is_idle(&self) -> Result<bool> {
        // The proof would take the device away from the backup.
        if self.locked.is_being_backed_up() {
            return Ok(false);
        }
        match self.prove_unused() {
            Err(Error::InUse(_) | Error::MaybeMounted { .. }) => Ok(false),
            proved => proved.map(|()| true),
        }
    }
}
