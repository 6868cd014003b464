//! A witness says what has changed in a source, and whether a round has read one instant of it.

use std::ops::Range;
use std::time::Duration;

use holdfast_host::DeviceNumber;
use holdfast_host::tracking::{Audit, Counters, DirectWrites, Watch};

use super::Outrun;
use crate::stack::Quiesce;
use crate::store::Volume;
use crate::transfer::SourceGuard;
use crate::{Error, Result};

/// A running device is given this long to be without a write in flight, before it is frozen for that.
pub(super) const RUNNING_PATIENCE: Duration = Duration::from_millis(50);
/// A frozen filesystem may still be discarding blocks.
pub(super) const FROZEN_PATIENCE: Duration = Duration::from_millis(250);
/// Waiting for a raw volume stalls nobody.
pub(super) const RAW_PATIENCE: Duration = Duration::from_secs(2);

pub(super) enum Witness {
    /// Changes are tracked. `seen` is the watch's count at the round's instant.
    Tracked { watch: Watch, direct_writes: Option<DirectWrites>, seen: u64 },
    /// Every round compares everything. `counters` are the kernel's at the round's instant.
    Hashed { device: DeviceNumber, why: String, counters: Option<Counters> },
    /// The volume is sealed, and the watch has all of its changes up to then.
    Ended(Watch),
    /// Nothing can write to what is read, for as long as the guard lives.
    Still(#[expect(dead_code, reason = "it is only dropped")] Box<dyn SourceGuard>),
}

fn watch_file(volume: &Volume) -> Result<Option<DirectWrites>> {
    let (pool, id) = (volume.pool(), volume.id());
    if pool.needs_device_for_io() {
        return Ok(None);
    }
    let has_direct_io = pool.has_direct_io(id, volume.record.sector_bytes)?;
    // Nodes do run out of inotify instances, and only a foreign program writes to the file.
    let watched = DirectWrites::watch(&pool.data_path(id)?.path, has_direct_io);
    let warn = |error: &_| tracing::warn!(volume = %id, %error, "its file is not watched");
    Ok(watched.inspect_err(warn).ok())
}

impl Witness {
    pub fn hashed(device: DeviceNumber, why: &impl ToString) -> Self {
        Self::Hashed { device, why: why.to_string(), counters: None }
    }

    /// Begins to track the volume if this node can. The next round must read all of it.
    pub fn begin(volume: &Volume, device: DeviceNumber) -> Result<Self> {
        Self::begin_with(volume, device, Watch::start(device))
    }

    pub fn begin_with(
        volume: &Volume,
        device: DeviceNumber,
        started: holdfast_host::Result<Watch>,
    ) -> Result<Self> {
        let watch = match started {
            Ok(watch) => watch,
            Err(error) => return Ok(Self::hashed(device, &error.without_remedy())),
        };
        let direct_writes = watch_file(volume)?;
        let mut has_baseline = watch.set_baseline(RUNNING_PATIENCE)?;
        if !has_baseline {
            let quiesce = Quiesce::prepare(&[volume])?;
            let is_raw = quiesce.is_empty();
            quiesce.run(|| {
                has_baseline =
                    watch.set_baseline(if is_raw { RAW_PATIENCE } else { FROZEN_PATIENCE })?;
                Ok(())
            })?;
            if is_raw && !has_baseline {
                return Err(Error::CannotCopyInUse(Outrun::NeverStill));
            }
        }
        Ok(Self::Tracked { watch, direct_writes, seen: 0 })
    }

    /// Goes on with a watch that an earlier process has pinned.
    pub fn resume(volume: &Volume, watch: Watch) -> Result<Self> {
        Ok(Self::Tracked { watch, direct_writes: watch_file(volume)?, seen: 0 })
    }

    pub fn watch(&self) -> Option<&Watch> {
        match self {
            Self::Tracked { watch, .. } | Self::Ended(watch) => Some(watch),
            Self::Hashed { .. } | Self::Still(_) => None,
        }
    }

    /// Returns why the tracked changes must not be believed.
    pub fn doubt(&self) -> Result<Option<String>> {
        let Self::Tracked { watch, direct_writes, .. } = self else { return Ok(None) };
        Ok(match watch.audit(Duration::ZERO)? {
            Audit::Failed(doubt) => Some(doubt.to_string()),
            _ if direct_writes.as_ref().is_some_and(DirectWrites::have_happened) => {
                Some("another program has written to the volume's file".to_owned())
            }
            _ => None,
        })
    }

    /// Takes the changes up to now, and returns `false` if writes were in flight. The instant
    /// counts only if [`Self::is_at_instant`] confirms it once all sources have taken theirs.
    pub fn take(&mut self) -> Result<bool> {
        match self {
            Self::Tracked { watch, seen, .. } => {
                let Audit::Settled(count) = watch.audit(Duration::ZERO)? else { return Ok(false) };
                *seen = count;
                watch.take()?;
            }
            Self::Hashed { device, counters, .. } => *counters = Counters::of(*device)?,
            Self::Ended(_) | Self::Still(_) => {}
        }
        Ok(true)
    }

    /// Takes the last changes of a device that has been removed.
    pub fn take_last(&mut self) {
        if let Self::Tracked { watch, .. } = self {
            watch.take_last();
        }
    }

    /// Returns the size of the tracked changes, whether they have been taken or not.
    pub fn changed_bytes(&self) -> u64 {
        self.watch().map_or(0, Watch::changed_bytes)
    }

    /// Returns whether tracking has seen every write so far. Writes in flight could make up for
    /// unseen ones in the count, so this waits for them.
    pub fn has_seen_all(&self, patience: Duration) -> Result<bool> {
        let Self::Tracked { watch, .. } = self else { return Ok(false) };
        Ok(matches!(watch.audit(patience)?, Audit::Settled(_)) && self.doubt()?.is_none())
    }

    pub fn is_at_instant(&self) -> bool {
        !matches!(self, Self::Tracked { watch, seen, .. } if watch.seen_sectors() != *seen)
    }

    /// Returns whether a range that has just been read may have been written since the instant.
    pub fn has_changed(&self, range: Range<u64>) -> bool {
        matches!(self, Self::Tracked { watch, .. } if watch.has_changed(range))
    }

    /// Returns whether a round that saw no such write has read the source as it was at the instant.
    pub fn confirms(&self, is_frozen: bool, has_sent_changes: bool) -> Result<bool> {
        Ok(match self {
            Self::Tracked { .. } => self.has_seen_all(FROZEN_PATIENCE)?,
            // The kernel's counters can be switched off, so the hashes must agree with them.
            Self::Hashed { device, counters, .. } if !is_frozen => {
                !has_sent_changes
                    && counters.is_some_and(|then| !then.has_writes_in_flight)
                    && Counters::of(*device)? == *counters
            }
            Self::Hashed { .. } | Self::Ended(_) | Self::Still(_) => true,
        })
    }
}
