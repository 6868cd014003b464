//! This module opens volumes for a backup.
//!
//! A pinned watch tracks a volume from one backup to the next, for as long as it stays mounted. It
//! carries the generation of the backup that the changes are relative to. An unmounted volume may be
//! written by a tool such as `e2fsck`, which no watch would see.

use std::ops::Range;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use holdfast_host::Lock;
use holdfast_host::tracking::{self, Reader};
use holdfast_model::text::time::{from_unix_millis, to_unix_millis};
use holdfast_model::{Description, NameKey, Source, VolumeId};

use super::{BackupFault, Pieces, status};
use crate::store::{Locked, MountState};
use crate::transfer::{LiveSource, send_in_order};
use crate::{Engine, Result, TakenAt};

/// The first round of a backup has whole segments of this size.
pub const SEGMENT_BYTES: u64 = 1 << 20;
/// A volume is read whole at least this often, which bounds the harm of a write beside its device.
const FULL_READ_INTERVAL: Duration = Duration::from_hours(7 * 24);

/// This holds the volumes of one backup, which stay in use meanwhile.
pub struct BackupSource<'a> {
    engine: &'a Engine,
    sources: Vec<LiveSource>,
    members: Vec<Member>,
    locks: Vec<(VolumeId, Lock)>,
    /// An earlier backup of one of the volumes has ended halfway.
    pub follows_interruption: bool,
}

struct Member {
    description: Description,
    /// The tracked changes are relative to the backup of this generation.
    base: Option<u64>,
    /// The volume was last read whole at this time.
    read_whole_at: SystemTime,
    is_incremental: bool,
}

fn lock_key(id: VolumeId) -> NameKey {
    NameKey::of_backup(&id.to_string())
}

impl Engine {
    pub fn open_for_backup(&self, ids: &[VolumeId]) -> Result<BackupSource<'_>> {
        let (sources, members, locks) = Default::default();
        let mut source =
            BackupSource { engine: self, sources, members, locks, follows_interruption: false };
        ids.iter().try_for_each(|id| source.add(*id)).map(|()| source)
    }
}

impl BackupSource<'_> {
    fn add(&mut self, id: VolumeId) -> Result<()> {
        let engine = self.engine;
        let lock =
            engine.pool_of(id)?.records().lock(lock_key(id), engine.settings.lock_timeout)?;
        let busy = || BackupFault::Busy.error("another backup of the volume is running; try again");
        self.locks.push((id, lock.ok_or_else(busy)?));
        let volume = engine.lock_source(Source::Volume(id))?;
        self.follows_interruption |= status::note_begun(&volume.locked);
        let (source, base) = LiveSource::for_backup(&volume)?;
        let read_whole_at = from_unix_millis(base.map_or(0, |(_, millis)| millis));
        let is_recent = read_whole_at.elapsed().is_ok_and(|age| age < FULL_READ_INTERVAL);
        let base = base.filter(|_| is_recent).map(|(generation, _)| generation);
        let description = volume.description();
        self.members.push(Member { description, base, read_whole_at, is_incremental: false });
        self.sources.push(source);
        Ok(())
    }

    /// Returns each volume, with the generation of the backup that its changes are relative to.
    pub fn volumes(&self) -> Vec<(Description, Option<u64>)> {
        self.members.iter().map(|member| (member.description.clone(), member.base)).collect()
    }

    /// Makes the first round read only the segments of a volume that have changed, or that overlap
    /// one of these ranges.
    pub fn read_only_changes(&mut self, volume: usize, also: &[Range<u64>]) -> Result<()> {
        if let Some((source, member)) = self.sources.iter_mut().zip(&mut self.members).nth(volume) {
            source.send_only_changed_segments(also)?;
            member.is_incremental = true;
        }
        Ok(())
    }

    /// Reads the volumes in rounds, while `consume` takes the pieces.
    pub fn read<T>(&mut self, consume: impl FnOnce(Pieces) -> T) -> T {
        let sizes = self.members.iter().map(|one| one.description.record.size_bytes).collect();
        let ((channel, frames), taken_at) = (mpsc::sync_channel(4), TakenAt::default());
        let sources = &mut self.sources;
        thread::scope(|scope| {
            scope.spawn(|| send_in_order(sources, channel, &taken_at));
            consume(Pieces::new(frames, sizes, taken_at.clone()))
        })
    }

    /// Notes that the repository has all that was read, as the backup of this generation.
    pub fn acknowledge(self, generation: u64) {
        for (source, member) in self.sources.iter().zip(&self.members) {
            let at = if member.is_incremental { member.read_whole_at } else { SystemTime::now() };
            source.set_base((generation, to_unix_millis(at)));
        }
    }
}

impl Drop for BackupSource<'_> {
    fn drop(&mut self) {
        self.sources.clear();
        for (id, lock) in self.locks.drain(..) {
            let release = || {
                let volume = self.engine.lock(id)?;
                drop(lock);
                if MountState::read(&volume.locked)?.mounts.is_empty() {
                    volume.locked.stop_tracking_for_backups()?;
                    volume.locked.release_if_abandoned(volume.record.access)?;
                }
                Result::Ok(())
            };
            if let Err(error) = release() {
                tracing::info!(volume = %id, %error, "what a backup has used is left to the next sweep");
            }
        }
    }
}

impl Locked {
    /// Returns whether any process is backing the volume up, and so needs its device.
    pub(crate) fn is_being_backed_up(&self) -> bool {
        status::exists(self)
            && matches!(
                self.pool.records().lock_to_read(lock_key(self.id), Duration::ZERO),
                Ok(None)
            )
    }

    /// Unpins the watch of a volume that is no longer mounted, unless a backup is using it.
    pub(crate) fn stop_tracking_for_backups(&self) -> Result<()> {
        if status::exists(self)
            && !self.is_being_backed_up()
            && let Some(stack) = self.stack()?
        {
            tracking::stop_pinned(stack.base.number, Reader::Backup)?;
        }
        Ok(())
    }
}
