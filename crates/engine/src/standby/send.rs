//! This module is the source's end of a commit.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdfast_model::{CommitId, Description, Record, State, VolumeId};
use parking_lot::{Mutex, MutexGuard};
use uuid::Uuid;

use super::{FromStandby, Link, Need, OUT_OF_ORDER, ToStandby};
use crate::stack::Quiesce;
use crate::store::{Volume, read_record};
use crate::transfer::{LiveSource, SharedTracker, Tracker, Work, require_size, send_to_standby};
use crate::{Engine, Error, Result};

/// A commit may freeze for a tenth of its interval, and in any case for this long.
const MIN_FREEZE_LIMIT: Duration = Duration::from_secs(1);

type ToStandbyLink = Arc<dyn Link<ToStandby, FromStandby>>;

/// These volumes are committed together. Each has the epoch at which its standby expects it.
pub type Protected = std::collections::BTreeMap<VolumeId, u64>;

struct Member<'a> {
    shared: &'a SharedTracker,
    tracker: MutexGuard<'a, Tracker>,
    description: Description,
}

impl Engine {
    /// Returns what a commit of these volumes would take, or `None` if none of them needs a standby
    /// any more. With `doubts_standby`, the standby may have lost what it had.
    pub fn standby_work(&self, group: &Protected, doubts_standby: bool) -> Result<Option<Work>> {
        let (checked_at, trackers) = (SystemTime::now(), self.trackers_of(group));
        let (mut members, volumes) = self.lock_sources(group, &trackers)?;
        let mut most = None;
        for (member, volume) in members.iter_mut().zip(&volumes) {
            if doubts_standby {
                member.tracker.doubt_standby();
            }
            most = most.max(Some(member.tracker.work(volume)?));
        }
        for volume in &volumes {
            self.note_check(volume.id(), checked_at, most == Some(Work::Nothing));
        }
        Ok(most)
    }

    /// Brings the standbys of these volumes to one instant.
    pub fn send_commit(&self, group: &Protected, link: ToStandbyLink) -> Result<()> {
        let (synced_at, trackers) = (SystemTime::now(), self.trackers_of(group));
        let (mut members, volumes) = self.lock_sources(group, &trackers)?;
        let (mut sources, mut bases) = (Vec::new(), Vec::new());
        let opened = members.iter_mut().zip(&volumes).try_for_each(|(member, volume)| {
            let (source, base) = member.tracker.open(volume)?;
            sources.push(source);
            bases.push(base);
            Ok(())
        });
        drop(volumes);
        let sent =
            opened.and_then(|()| self.exchange(&members, (&mut sources, bases), synced_at, &link));
        members.iter_mut().zip(sources).for_each(|(member, source)| member.tracker.close(source));
        let (instant, ids) = sent?;
        for (mut member, id) in members.into_iter().zip(ids) {
            self.note_commit(member.description.id(), instant);
            member.tracker.acknowledge(member.description.record, id);
        }
        match link.receive()? {
            FromStandby::Applied => Ok(()),
            _ => Err(OUT_OF_ORDER),
        }
    }

    fn trackers_of(&self, group: &Protected) -> Vec<Arc<SharedTracker>> {
        group.keys().map(|id| self.trackers.of(*id)).collect()
    }

    /// Locks the volumes that still need a standby, and writes out what their filesystems have
    /// cached.
    fn lock_sources<'a>(
        &self,
        group: &Protected,
        trackers: &'a [Arc<SharedTracker>],
    ) -> Result<(Vec<Member<'a>>, Vec<Volume>)> {
        let locked = trackers.iter().map(|shared| Ok((&**shared, shared.lock()?)));
        let locked = locked.collect::<Result<Vec<_>>>()?;
        let (mut members, mut volumes) = (Vec::new(), Vec::new());
        for ((&id, &epoch), (shared, tracker)) in group.iter().zip(locked) {
            let volume = self.lock_if_present(id)?;
            let Some(volume) = volume.filter(|one| one.record.protected_every().is_some()) else {
                continue;
            };
            if volume.record.epoch != epoch {
                return Err(Error::OwnershipChanged);
            }
            volume.storage()?;
            // A fenced volume has been synced, and must not wait for its fence to be lifted.
            match Quiesce::prepare(&[&volume]) {
                Ok(_) | Err(Error::Busy) => {}
                Err(error) => return Err(error),
            }
            members.push(Member { shared, tracker, description: volume.description() });
            volumes.push(volume);
        }
        Ok((members, volumes))
    }

    /// Returns the instant and the ids of the commit, once the standby has it.
    fn exchange(
        &self,
        members: &[Member],
        (sources, bases): (&mut [LiveSource], Vec<Option<CommitId>>),
        synced_at: SystemTime,
        link: &ToStandbyLink,
    ) -> Result<(SystemTime, Vec<CommitId>)> {
        let intervals = members.iter().filter_map(|one| one.description.record.protected_every());
        let every = intervals.min().ok_or(Error::OwnershipChanged)?;
        let descriptions = members.iter().map(|member| member.description.clone());
        link.send(ToStandby::Begin(descriptions.zip(bases.iter().copied()).collect()))?;
        let needs = match link.receive()? {
            FromStandby::Needs(needs) if needs.len() == members.len() => needs,
            _ => return Err(OUT_OF_ORDER),
        };
        let series = begin_series(sources, &bases, &needs, link)?;
        let freeze_limit = every.div_f32(10.0).max(MIN_FREEZE_LIMIT);
        let trackers: Vec<_> = members.iter().map(|member| member.shared).collect();
        let instant = send_to_standby(sources, (synced_at, freeze_limit), |index, frame| {
            if trackers.iter().any(|shared| shared.is_wanted()) {
                return Err(Error::CopyBroken("another call needs the volume"));
            }
            link.send(ToStandby::Frame(index, frame))
        })?;
        members.iter().try_for_each(|member| self.require_unchanged(&member.description.record))?;
        self.require_complete_group(members.iter().map(|one| one.description.id()).collect())?;
        link.send(ToStandby::Commit { instant, series: series.clone() })?;
        let FromStandby::Committed(number) = link.receive()? else { return Err(OUT_OF_ORDER) };
        Ok((instant, series.into_iter().map(|series| CommitId { series, number }).collect()))
    }

    /// Fails if the frames that were read may not be all of the volume that the record describes.
    fn require_unchanged(&self, record: &Record) -> Result<()> {
        // Nothing watches a sealed volume, and only a new epoch ends a seal.
        if record.state == State::Sealed && *self.lock(record.id)?.record != *record {
            return Err(Error::OwnershipChanged);
        }
        // A filesystem that has grown would be cut off at its old size.
        let now = read_record(&*self.pool_of(record.id)?, record.id)?;
        require_size(&now.ok_or(Error::OwnershipChanged)?, record.size_bytes)
    }
}

/// Sets each source up for what its standby needs, and returns the series of its commit.
fn begin_series(
    sources: &mut [LiveSource],
    bases: &[Option<CommitId>],
    needs: &[Need],
    link: &ToStandbyLink,
) -> Result<Vec<u64>> {
    let hashes = Arc::new(Mutex::new(VecDeque::new()));
    let begin = |((source, base), need): ((&mut LiveSource, &Option<CommitId>), &Need)| {
        if *need == Need::Changes {
            source.send_only_changes();
            return base.map(|base| base.series).ok_or(OUT_OF_ORDER);
        }
        if *need == Need::Differences {
            let (link, hashes, mut position) = (Arc::clone(link), Arc::clone(&hashes), 0);
            source.compare_with(Box::new(move |chunk| {
                let mut hashes = hashes.lock();
                if hashes.is_empty()
                    && let FromStandby::Hashes(more) = link.receive()?
                {
                    hashes.extend(more);
                }
                let is_next = std::mem::replace(&mut position, chunk.end) == chunk.start;
                hashes.pop_front().filter(|_| is_next).ok_or(OUT_OF_ORDER)
            }));
        }
        // The number is never zero, and any reader of JSON can hold it.
        let series = Uuid::new_v4().as_u64_pair().1 >> 12;
        source.begin_series(series);
        Ok(series)
    };
    sources.iter_mut().zip(bases).zip(needs).map(begin).collect()
}
