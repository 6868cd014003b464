//! This module runs the rounds of all of a copy's sources together, until one shows an instant.

use std::time::{Duration, Instant, SystemTime};

use super::outbox::Outbox;
use super::pace::{Next, Pace};
use super::witness::{FROZEN_PATIENCE, RAW_PATIENCE, RUNNING_PATIENCE};
use super::{LiveSource, Outrun};
use crate::stack::Quiesce;
use crate::store::Volume;
use crate::{Error, Result};

/// Returns the instant at which the queued frames show every source.
pub(super) fn run(sources: &mut [LiveSource], outbox: &mut Outbox) -> Result<SystemTime> {
    Rounds { sources, outbox, setbacks: 0, has_instant: true }.finish(Pace::default())
}

/// Does the same as [`run`], but first tries one round with no freeze. A thaw writes to the
/// volume, so a volume that was frozen for every commit would never be idle.
///
/// The filesystems were synced after `synced_at`, so that round has all that was written before.
pub(super) fn run_for_standby(
    sources: &mut [LiveSource],
    outbox: &mut Outbox,
    synced_at: SystemTime,
    freeze_limit: Duration,
) -> Result<SystemTime> {
    let mut rounds = Rounds { sources, outbox, setbacks: 0, has_instant: true };
    if rounds.begin(RUNNING_PATIENCE)?.is_some()
        && rounds.send(None)?
        && rounds.has_sent_instant(None)?
    {
        return Ok(synced_at);
    }
    rounds.finish(Pace::freezing_at_most(freeze_limit))
}

struct Rounds<'a> {
    sources: &'a mut [LiveSource],
    outbox: &'a mut Outbox,
    setbacks: u32,
    /// The last round found a moment with no write in flight.
    has_instant: bool,
}

impl Rounds<'_> {
    fn finish(&mut self, mut pace: Pace) -> Result<SystemTime> {
        loop {
            if let Some(instant) = self.next(&mut pace)? {
                return Ok(instant);
            }
        }
    }

    /// Runs one round, and returns its instant if it was the last.
    fn next(&mut self, pace: &mut Pace) -> Result<Option<SystemTime>> {
        self.outbox.flush()?;
        let volumes =
            self.sources.iter_mut().map(LiveSource::review).collect::<Result<Vec<_>>>()?;
        let quiesce = Quiesce::prepare(&volumes.iter().flatten().collect::<Vec<_>>())?;
        let setbacks = self.sources.iter().map(LiveSource::setbacks).sum();
        if std::mem::replace(&mut self.setbacks, setbacks) != setbacks {
            pace.restart();
        }
        let (bytes, expected) = self
            .sources
            .iter()
            .map(LiveSource::backlog)
            .fold((0_u64, Duration::ZERO), |sum, (bytes, time)| {
                (sum.0.saturating_add(bytes), sum.1.saturating_add(time))
            });
        // An upload is far slower than the disk, and a freeze that would wait for it is of no use.
        let uploads_all = self.sources.iter().all(|one| one.is_for_backup && !one.will_read_all());
        let expected =
            expected.saturating_add(self.outbox.expected_wait(if uploads_all { bytes } else { 0 }));
        let can_freeze = !quiesce.is_empty();
        let next = pace.next(bytes, expected, can_freeze);
        tracing::debug!(bytes, ?expected, ?next, "beginning a round");

        let mut instant = None;
        match next {
            Next::GiveUp => {
                return self.give_up(&volumes, &quiesce, expected).map(|()| None);
            }
            Next::Run if !can_freeze => instant = self.begin(RAW_PATIENCE)?,
            Next::Run => instant = self.begin(RUNNING_PATIENCE)?,
            Next::FreezeFor(_) => {}
        }
        if instant.is_none() && can_freeze && !self.has_doubt()? {
            let (mut is_last, mut unsettled) = (false, Vec::new());
            quiesce.run(|| {
                let frozen_at = Instant::now();
                instant = self.begin(FROZEN_PATIENCE)?;
                match (instant, next) {
                    (None, _) => unsettled = self.unsettled(&quiesce)?,
                    (Some(_), Next::FreezeFor(limit)) => {
                        is_last = self.send(frozen_at.checked_add(limit))?
                            && self.has_sent_instant(Some(&quiesce))?;
                    }
                    _ => {}
                }
                Ok(())
            })?;
            if is_last {
                return Ok(instant);
            }
            for (source, volume) in self.sources.iter_mut().zip(&volumes) {
                if let Some(volume) =
                    volume.as_ref().filter(|volume| unsettled.contains(&volume.id()))
                {
                    source.distrust(volume, "its count differed from the kernel's at a freeze")?;
                }
            }
        }
        drop(quiesce);
        for (source, volume) in self.sources.iter_mut().zip(&volumes) {
            if let Some(volume) = volume.as_ref().filter(|_| instant.is_some()) {
                source.skip_free_space(volume)?;
            }
        }
        drop(volumes);
        self.has_instant = instant.is_some();
        if instant.is_none() {
            pace.count_long_wait();
            return Ok(None);
        }
        self.send(None)?;
        // A frozen filesystem has a clean journal, so it is worth a further round if that is short.
        let may_be_last = next == Next::Run
            && (!can_freeze || self.sources.iter().any(|source| source.untracked().is_some()));
        Ok(if may_be_last && self.has_sent_instant(None)? { instant } else { None })
    }

    /// Waits for an instant at which no source has a write in flight, and begins a round from it.
    fn begin(&mut self, patience: Duration) -> Result<Option<SystemTime>> {
        let (began, mut instant) = (Instant::now(), SystemTime::now());
        while !self.take_all()? {
            if began.elapsed() > patience || self.has_doubt()? {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_micros(200));
            instant = SystemTime::now();
        }
        for (index, source) in self.sources.iter_mut().enumerate() {
            self.outbox.push(index, source.begin_round(), 0);
        }
        Ok(Some(instant))
    }

    /// The next review of the sources deals with a doubt.
    fn has_doubt(&self) -> Result<bool> {
        self.sources
            .iter()
            .try_fold(false, |so_far, one| Ok(so_far || one.witness.doubt()?.is_some()))
    }

    fn take_all(&mut self) -> Result<bool> {
        for source in self.sources.iter_mut() {
            if !source.witness.take()? {
                return Ok(false);
            }
        }
        Ok(self.sources.iter().all(|source| source.witness.is_at_instant()))
    }

    /// Returns the frozen sources that still seem to have writes in flight.
    fn unsettled(&mut self, frozen: &Quiesce) -> Result<Vec<holdfast_model::VolumeId>> {
        let mut found = Vec::new();
        for source in self.sources.iter_mut().filter(|source| frozen.covers(source.id())) {
            if !source.witness.take()? {
                found.push(source.id());
            }
        }
        Ok(found)
    }

    /// Goes on with the round, and returns whether it was complete before the deadline.
    fn send(&mut self, deadline: Option<Instant>) -> Result<bool> {
        for (index, source) in self.sources.iter_mut().enumerate() {
            while let Some((frames, buffer_bytes)) = source.step()? {
                self.outbox.push(index, frames, buffer_bytes);
                match deadline {
                    Some(deadline) => self.outbox.make_room(deadline)?,
                    None => self.outbox.flush()?,
                }
                if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn has_sent_instant(&self, frozen: Option<&Quiesce>) -> Result<bool> {
        self.sources.iter().try_fold(true, |so_far, source| {
            Ok(so_far
                && source.has_sent_instant(frozen.is_some_and(|all| all.covers(source.id())))?)
        })
    }

    fn give_up(
        &mut self,
        volumes: &[Option<Volume>],
        quiesce: &Quiesce,
        expected: Duration,
    ) -> Result<()> {
        let has_raw = volumes.iter().flatten().any(|volume| !quiesce.covers(volume.id()));
        let why = match self.sources.iter().find_map(LiveSource::untracked) {
            Some(why) => Outrun::Untracked(why.to_owned()),
            None if has_raw && (!self.has_instant || expected < RAW_PATIENCE) => Outrun::NeverStill,
            None => Outrun::TooFast,
        };
        match (&mut *self.sources, volumes) {
            ([source], [Some(volume)]) => source.give_up(volume, why),
            _ => Err(Error::CannotCopyInUse(why)),
        }
    }
}
