//! This module is the standby's end of a commit. It holds no volume's lock while the frames come.

use std::sync::mpsc;
use std::thread;

use holdfast_host::bulk::Reader;
use holdfast_model::{
    Change, Commit, CommitId, Description, JournalIndex, Record, VolumeId, max_journal_bytes,
};

use super::journal::{self, Journal};
use super::{FromStandby, Link, Need, OUT_OF_ORDER, ToStandby, commit};
use crate::store::Volume;
use crate::transfer::{self, DeviceSink, IDLE_TIMEOUT, hash_all};
use crate::{Engine, Error, Frame, FrameStream, Result};

const HASHES_AT_ONCE: usize = 1024;
/// A journal grows by this much if its pool has no room to double it.
const JOURNAL_STEP_BYTES: u64 = 64 << 20;

type FromSource<'a> = &'a dyn Link<FromStandby, ToStandby>;

/// This is a standby that is open for a commit.
struct Opened {
    /// The standby must still have this record when the commit is decided.
    record: Record,
    source_bytes: u64,
    need: Need,
    /// This is the journal's storage and size, or else the standby's own storage.
    sink: (DeviceSink, Option<u64>),
    /// This reads the standby for its hashes.
    reader: Option<Reader>,
}

impl Engine {
    /// Receives one commit of the volumes that the source has named in its first message. Nothing
    /// is committed once the link has been closed.
    pub fn receive_commit(
        &self,
        sources: &[(Description, Option<CommitId>)],
        link: FromSource,
    ) -> Result<()> {
        let members: Vec<_> = sources.iter().map(|(source, _)| source.id()).collect();
        if members.is_empty() || !members.is_sorted_by(|one, next| one < next) {
            return Err(OUT_OF_ORDER);
        }
        let _alone = self.begin_receiving(&members)?;
        let open = |(source, base): &(Description, _)| {
            self.with_reclaim(|| self.open_standby(&source.record, *base))
        };
        let opened = sources.iter().map(open).collect::<Result<Vec<_>>>()?;
        link.send(FromStandby::Needs(opened.iter().map(|one| one.need).collect()))?;
        let records: Vec<_> = opened.iter().map(|one| one.record.clone()).collect();
        let (end, indexes) = self.write_all(opened, link)?;
        let (instant, series) = match end {
            ToStandby::Commit { instant, series } if series.len() == members.len() => {
                (instant, series)
            }
            _ => return Err(OUT_OF_ORDER),
        };

        let mut standbys = members.iter().map(|id| self.lock(*id)).collect::<Result<Vec<_>>>()?;
        let is_unchanged = |(now, then): (&Volume, &Record)| {
            let Record { state, epoch, contents, .. } = &*now.record;
            (state, epoch, contents) == (&then.state, &then.epoch, &then.contents)
        };
        if link.is_closed() || !standbys.iter().zip(&records).all(is_unchanged) {
            return Err(Error::OwnershipChanged);
        }
        for standby in standbys.iter().filter(|one| !one.has_commit()) {
            standby.pool().finish_writing(standby.id())?;
        }
        commit::require_room(&standbys, &indexes)?;
        let numbers =
            records.iter().filter_map(|record| Some(record.standby()?.latest()?.id.number));
        let number = numbers.max().unwrap_or(0).saturating_add(1);
        let commits =
            sources.iter().zip(series).map(|((Description { record, .. }, _), series)| Commit {
                id: CommitId { series, number },
                instant,
                size_bytes: record.size_bytes,
                members: members.clone(),
                sealed_at: (record.state == holdfast_model::State::Sealed).then_some(record.epoch),
            });
        commit::decide(&mut standbys, commits.zip(indexes.iter().copied()).collect())?;
        let answered = link.send(FromStandby::Committed(number));
        standbys.iter_mut().map(Volume::apply_commit).fold(Ok(()), Result::and)?;
        for ((standby, (source, _)), index) in standbys.iter_mut().zip(sources).zip(indexes) {
            standby.describe_as(&source.record)?;
            standby.shrink_journal(journal::used_bytes(index))?;
        }
        drop((standbys, _alone));
        answered.and_then(|()| link.send(FromStandby::Applied))
    }

    /// Keeps any other commit from these volumes, until the returned guard is dropped.
    pub(super) fn begin_receiving<'a>(&'a self, ids: &'a [VolumeId]) -> Result<impl Drop + 'a> {
        let mut receiving = self.receiving.lock();
        if ids.iter().any(|id| receiving.contains(id)) {
            return Err(Error::Busy);
        }
        receiving.extend(ids);
        Ok(scopeguard::guard((), |()| self.receiving.lock().retain(|id| !ids.contains(id))))
    }

    fn open_standby(&self, source: &Record, base: Option<CommitId>) -> Result<Opened> {
        self.finish_commit(source.id)?;
        let mut volume = self.lock(source.id)?;
        let commit = match volume.record.standby() {
            Some(standby) if standby.pending.is_none() && volume.record.epoch == source.epoch => {
                standby.commit.clone()
            }
            _ => return Err(Error::OwnershipChanged),
        };
        volume.make_room_for(source)?;
        // A later commit of the same series is one whose answer the source has missed.
        let is_base = |(commit, base): (&Commit, CommitId)| {
            commit.id.series == base.series
                && commit.id.number >= base.number
                && commit.size_bytes == source.size_bytes
        };
        let need = match commit.as_ref().zip(base).is_some_and(is_base) {
            true => Need::Changes,
            false if volume.record.is_blank() => Need::Everything,
            false => Need::Differences,
        };
        let sink = if commit.is_some() {
            let open =
                |journal: &mut Volume| Ok((journal.open_sink()?, Some(journal.record.size_bytes)));
            volume.with_journal(open)?.ok_or(Error::Busy)?
        } else {
            // The space of a blank volume would not be wiped.
            volume.describe_as(source)?;
            let mut sink = volume.open_sink()?;
            sink.has_earlier_copy = need == Need::Differences;
            (sink, None)
        };
        let open_reader =
            || Ok::<_, Error>(Reader::open(&volume.pool().data_path(source.id)?.path)?);
        let reader = (need == Need::Differences).then(open_reader).transpose()?;
        Ok(Opened {
            record: volume.into_record(),
            source_bytes: source.size_bytes,
            need,
            sink,
            reader,
        })
    }

    /// Sends the hashes and writes the frames. Returns the message after the last frame, and each
    /// journal's index.
    fn write_all(
        &self,
        mut opened: Vec<Opened>,
        link: FromSource,
    ) -> Result<(ToStandby, Vec<Option<JournalIndex>>)> {
        // Any thread that fails closes the link, which ends the others. Its error is the cause.
        let cause = std::sync::OnceLock::new();
        let fail = |error: Error| {
            let _later = cause.set(error);
            link.close();
        };
        let readers: Vec<_> = opened
            .iter_mut()
            .filter_map(|one| Some((one.reader.take()?, one.source_bytes)))
            .collect();
        let written = thread::scope(|scope| {
            if !readers.is_empty() {
                scope.spawn(|| send_hashes(readers, link).map_err(fail));
            }
            let (mut channels, mut writers) = (Vec::new(), Vec::new());
            for standby in opened {
                let (channel, frames) = mpsc::sync_channel::<Frame>(0);
                let frames = Box::new(frames.into_iter().map(Ok));
                let stream = FrameStream { frames, cancellation: Default::default() };
                channels.push(channel);
                writers.push(scope.spawn(|| self.write_one(standby, stream).map_err(fail).ok()));
            }
            let end = loop {
                match link.receive() {
                    Ok(ToStandby::Frame(index, frame)) => match channels.get(index) {
                        Some(channel) if channel.send(frame).is_ok() => {}
                        Some(_) => break None,
                        None => break None,
                    },
                    other => break other.map_err(fail).ok(),
                }
            };
            drop(channels);
            let join = |writer: thread::ScopedJoinHandle<_>| {
                writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            let indexes: Vec<Option<_>> = writers.into_iter().map(join).collect();
            let written = end.zip(indexes.into_iter().collect());
            if written.is_none() {
                link.close();
            }
            written
        });
        cause.into_inner().map_or(written.ok_or(OUT_OF_ORDER), Err)
    }

    fn write_one(&self, opened: Opened, stream: FrameStream) -> Result<Option<JournalIndex>> {
        let Opened { record, source_bytes, sink: (sink, journal_bytes), .. } = opened;
        let (range, ignore) = (0..source_bytes, |_| Ok(()));
        let Some(journal_bytes) = journal_bytes else {
            return transfer::receive(stream, &sink, range, IDLE_TIMEOUT, ignore).map(|()| None);
        };
        let grow = |bytes| self.grow_journal(record.id, bytes, max_journal_bytes(source_bytes));
        let journal = Journal::new(sink, journal_bytes, grow);
        transfer::receive(stream, &journal, range, IDLE_TIMEOUT, ignore)?;
        journal.finish()
    }

    fn grow_journal(&self, id: VolumeId, bytes: u64, max_bytes: u64) -> Result<u64> {
        if bytes > max_bytes {
            return Err(Error::TooLarge { max_bytes });
        }
        let grow_to = |wanted: u64| {
            let mut journal = self.lock(id.journal())?;
            journal.grow_to(wanted.min(max_bytes)).map(|()| journal.record.size_bytes)
        };
        match grow_to(bytes.saturating_mul(2)) {
            Err(Error::NoSpace { .. }) => {
                self.with_reclaim(|| grow_to(bytes.saturating_add(JOURNAL_STEP_BYTES)))
            }
            grown => grown,
        }
    }
}

impl Volume {
    fn has_commit(&self) -> bool {
        self.record.standby().is_some_and(|standby| standby.commit.is_some())
    }

    fn describe_as(&mut self, Record { contents, parameters, .. }: &Record) -> Result<()> {
        if (contents, parameters) == (&self.record.contents, &self.record.parameters) {
            return Ok(());
        }
        self.commit(Change::SourceDescribed(*contents, parameters.clone()))
    }
}

fn send_hashes(readers: Vec<(Reader, u64)>, link: FromSource) -> Result<()> {
    for (reader, size_bytes) in readers {
        let mut hashes = Vec::new();
        hash_all(&reader, size_bytes, |hash| {
            // The batch goes out before it takes another hash, so the last one is never empty.
            if hashes.len() == HASHES_AT_ONCE {
                link.send(FromStandby::Hashes(std::mem::take(&mut hashes)))?;
            }
            hashes.push(hash);
            Ok(())
        })?;
        link.send(FromStandby::Hashes(hashes))?;
    }
    Ok(())
}
