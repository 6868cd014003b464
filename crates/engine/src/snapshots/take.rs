//! This module gives snapshots their data, all at one instant.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::SystemTime;

use holdfast_pools::Capture;

use super::Progress;
use crate::stack::Quiesce;
use crate::store::Volume;
use crate::transfer::{LiveSource, TakenAt, send_live};
use crate::{Engine, Error, Result};

type Member<'a> = (Volume, &'a mut Volume);

impl Engine {
    /// Each member is a locked source, and a snapshot in its pool that is filling and has no
    /// storage yet. On success all of the data is on disk, and the caller marks the snapshots as
    /// ready with the instant that this returns. After a failure the caller removes them.
    pub(super) fn take_together(
        &self,
        members: Vec<Member>,
        progress: Progress,
    ) -> Result<SystemTime> {
        match <[Member; 1]>::try_from(members) {
            Ok([(source, snapshot)]) => self.take_one(source, snapshot, progress),
            Err(members) if can_share_in_one_freeze(&members)? => share_in_one_freeze(&members),
            Err(members) => copy_in_rounds(members, progress),
        }
    }

    fn take_one(
        &self,
        source: Volume,
        snapshot: &mut Volume,
        progress: Progress,
    ) -> Result<SystemTime> {
        let (source_id, size_bytes) = (source.id(), snapshot.record.size_bytes);
        if source.pool().can_share(source_id, None)? {
            return snapshot.share_from(&source, None).map(|_| SystemTime::now());
        }
        let export = self.export_from(source, size_bytes)?;
        snapshot.pool().allocate_snapshot(source_id, snapshot.id())?;
        snapshot.receive(export.stream, size_bytes, false, progress)?;
        Ok(instant(&export.taken_at))
    }
}

fn instant(taken_at: &TakenAt) -> SystemTime {
    taken_at.get().copied().unwrap_or_else(SystemTime::now)
}

fn can_share_in_one_freeze(members: &[Member]) -> Result<bool> {
    for (source, _) in members {
        let pool = source.pool();
        if !pool.can_recapture()
            || !pool.can_share(source.id(), None)?
            || !(source.is_idle()? || Quiesce::prepare(&[source])?.covers(source.id()))
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Each member is first captured alone, which admits its space and does most of the work.
fn share_in_one_freeze(members: &[Member]) -> Result<SystemTime> {
    for (source, snapshot) in members {
        snapshot.share_from(source, None)?;
    }
    let (mut takes, mut finishes) = (Vec::new(), Vec::new());
    for (source, snapshot) in members {
        let Capture { take, finish, .. } =
            source.pool().prepare_recapture(source.id(), snapshot.id())?;
        takes.push(take);
        finishes.push(finish);
    }
    let sources: Vec<_> = members.iter().map(|(source, _)| source).collect();
    Quiesce::prepare(&sources)?.run(|| Ok(takes.into_iter().try_for_each(|take| take())?))?;
    let taken_at = SystemTime::now();
    finishes.into_iter().try_for_each(|finish| finish().map(drop))?;
    Ok(taken_at)
}

/// A member that can share its source's blocks begins with them, and receives only what changes.
fn copy_in_rounds(mut members: Vec<Member>, progress: Progress) -> Result<SystemTime> {
    // Each round locks the sources again, and two groups must do that in the same order.
    members.sort_by_key(|(source, _)| source.id());
    let (mut sources, mut snapshots) = (Vec::new(), Vec::new());
    for (source, snapshot) in members {
        // Tracking must begin before the blocks are shared.
        let in_use = (!source.is_idle()?).then(|| LiveSource::in_use(&source)).transpose()?;
        let is_shared = source.pool().can_share(source.id(), None)?;
        if is_shared {
            snapshot.share_from(&source, None)?;
        } else {
            source.pool().allocate_snapshot(source.id(), snapshot.id())?;
        }
        let mut live = in_use.map_or_else(|| LiveSource::idle(source), Ok)?;
        if is_shared {
            live.begin_with(&snapshot.pool().data_path(snapshot.id())?.path)?;
        }
        sources.push(live);
        snapshots.push((snapshot, is_shared));
    }
    let total_bytes = snapshots
        .iter()
        .map(|(snapshot, _)| snapshot.record.size_bytes)
        .fold(0, u64::saturating_add);
    let copied: Vec<_> = snapshots.iter().map(|_| AtomicU64::new(0)).collect();
    let (streams, taken_at) = send_live(sources);
    let failures: Vec<_> = thread::scope(|scope| {
        let all = &copied;
        let start =
            |(((snapshot, is_shared), stream), own): (((&mut Volume, _), _), &AtomicU64)| {
                let report = |copied_bytes, _| {
                    own.store(copied_bytes, Ordering::Relaxed);
                    let sum = all
                        .iter()
                        .map(|one| one.load(Ordering::Relaxed))
                        .fold(0, u64::saturating_add);
                    progress(sum, total_bytes);
                };
                snapshot.receive(stream, snapshot.record.size_bytes, is_shared, &report)
            };
        let jobs = snapshots.into_iter().zip(streams).zip(all);
        let threads: Vec<_> = jobs.map(|job| scope.spawn(move || start(job))).collect();
        let outcomes = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        outcomes.filter_map(Result::err).collect()
    });
    // One member's failure breaks off the others' copies.
    let cause = failures.into_iter().min_by_key(|error| matches!(error, Error::CopyBroken(_)));
    cause.map_or(Ok(instant(&taken_at)), Err)
}
