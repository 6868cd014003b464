//! This module copies the bytes of a move. Neither end holds the volume's lock during the copy.

use std::sync::Arc;
use std::time::Duration;

use holdfast_model::{Change, Description, IncomingReplica, Record, State, VolumeId};
use holdfast_pools::Pool;

use crate::store::{Volume, read_record};
use crate::transfer::{self, IDLE_TIMEOUT, SourceGuard};
use crate::{Engine, Error, FrameStream, Lag, Result, SealedAs};

/// A seal guards the source of a move at one epoch. A newer epoch can end it at any time.
struct Seal {
    pool: Arc<dyn Pool>,
    id: VolumeId,
    epoch: u64,
    lock_timeout: Duration,
}

impl Seal {
    fn require_on(&self, record: Option<&Record>) -> Result<()> {
        match record {
            Some(Record { state: State::Sealed, epoch, .. }) if *epoch == self.epoch => Ok(()),
            _ => Err(Error::OwnershipChanged),
        }
    }
}

impl SourceGuard for Seal {
    fn confirm(&self) -> Result<()> {
        let _lock =
            self.pool.records().lock(self.id.key(), self.lock_timeout)?.ok_or(Error::Busy)?;
        self.require_on(read_record(&*self.pool, self.id)?.as_ref())
    }
}

impl Engine {
    /// Returns the frames of a volume that is sealed at this epoch, from `offset` on.
    pub fn send_copy(&self, id: VolumeId, epoch: u64, offset: u64) -> Result<FrameStream> {
        let volume = self.lock(id)?;
        let pool = volume.locked.pool.clone();
        let seal = Seal { pool, id, epoch, lock_timeout: self.settings.lock_timeout };
        seal.require_on(Some(&volume.record))?;
        Ok(volume.open_source()?.send(offset..volume.record.size_bytes, seal))
    }

    /// Writes the stream, which begins at `incoming.copied_bytes`. Data counts as copied only when
    /// it has been synced and read back. Only one call at a time may do this for a volume.
    pub fn receive_copy(
        &self,
        source: &Description,
        mut incoming: IncomingReplica,
        stream: FrameStream,
    ) -> Result<()> {
        let id = source.id();
        let mut volume = self.lock_incoming(id, incoming)?;
        let is_next_epoch = volume.record.epoch.checked_sub(1) == Some(source.record.epoch);
        let is_same_size = incoming.total_bytes == source.record.size_bytes;
        if !is_next_epoch || !is_same_size || source.record.state != State::Sealed {
            return Err(Error::OwnershipChanged);
        }
        // The source may have changed between reserving and sealing.
        let Record { contents, parameters, .. } = &source.record;
        volume.commit(Change::SourceDescribed(*contents, parameters.clone()))?;
        let sink = volume.open_sink()?;
        drop(volume);
        let range = incoming.copied_bytes..incoming.total_bytes;
        transfer::receive(stream, &sink, range, IDLE_TIMEOUT, |copied_bytes| {
            self.lock_incoming(id, incoming)?.commit(Change::Copied(copied_bytes))?;
            incoming.copied_bytes = copied_bytes;
            Ok(())
        })
    }

    /// Returns the frames of a volume that may be in use. They go on in rounds, and end with a
    /// commit once the volume has been sealed at this epoch.
    pub fn send_ahead(&self, id: VolumeId, epoch: u64) -> Result<(FrameStream, SealedAs)> {
        let volume = self.lock_ready(id)?;
        if volume.record.epoch != epoch || volume.record.is_blank() {
            return Err(Error::OwnershipChanged);
        }
        self.followers.start(&volume)
    }

    /// Returns how far the copy of [`Self::send_ahead`] is behind, if there is one.
    pub fn lag(&self, id: VolumeId, epoch: u64) -> Option<Lag> {
        self.followers.lag(id, epoch)
    }

    /// Writes the stream of [`Self::send_ahead`] to the open-ended replica that the caller has
    /// just created. The replica is complete if this succeeds, and is of no use otherwise.
    pub fn receive_ahead(
        &self,
        source: &Description,
        mut incoming: IncomingReplica,
        (stream, sealed_as): (FrameStream, SealedAs),
    ) -> Result<()> {
        let (id, size_bytes) = (source.id(), source.record.size_bytes);
        let mut volume = self.lock_incoming(id, incoming)?;
        let is_next_epoch = volume.record.epoch.checked_sub(1) == Some(source.record.epoch);
        if !is_next_epoch || !incoming.is_open_ended() || source.record.is_blank() {
            return Err(Error::OwnershipChanged);
        }
        let describe = |source: &Description| {
            Change::SourceDescribed(source.record.contents, source.record.parameters.clone())
        };
        // The space of a blank volume would not be wiped.
        volume.commit(describe(source))?;
        let sink = volume.open_sink()?;
        drop(volume);
        transfer::receive(stream, &sink, 0..size_bytes, IDLE_TIMEOUT, |copied_bytes| {
            let mut volume = self.lock_incoming(id, incoming)?;
            if (incoming.copied_bytes.saturating_add(1)..size_bytes).contains(&copied_bytes) {
                volume.commit(Change::Copied(copied_bytes))?;
                incoming.copied_bytes = copied_bytes;
            }
            Ok(())
        })?;
        drop(sink);
        let is_same = |sealed: &&Description| {
            let Record { state, epoch, size_bytes: sealed_bytes, .. } = &sealed.record;
            (state, *epoch, *sealed_bytes) == (&State::Sealed, source.epoch(), size_bytes)
        };
        let sealed = sealed_as.get().filter(is_same).ok_or(Error::OwnershipChanged)?;
        let mut volume = self.lock_incoming(id, incoming)?;
        // A later round may have punched holes.
        volume.pool().finish_writing(volume.id())?;
        if sealed.record.contents != volume.record.contents
            || sealed.record.parameters != volume.record.parameters
        {
            volume.commit(describe(sealed))?;
        }
        volume.commit(Change::CaughtUp(size_bytes))
    }

    fn lock_incoming(&self, id: VolumeId, incoming: IncomingReplica) -> Result<Volume> {
        let volume = self.lock_replica(id)?;
        if volume.record.state != State::Incoming(incoming) || incoming.is_complete() {
            return Err(Error::OwnershipChanged);
        }
        Ok(volume)
    }
}
