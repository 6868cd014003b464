//! The bytes of a move. Neither end holds the volume's lock while they flow.

use std::ops::Range;
use std::sync::mpsc;

use bytes::Bytes;
use holdfast_host::bulk::{Reader, Writer};
use holdfast_pools::VolumeId;

use super::Description;
use super::unused::used_ranges;
use crate::volume::Volume;
use crate::{Arrival, Engine, Error, Result, State};

const PIECE_BYTES: usize = 1 << 20;
/// How much is copied again after a crash.
const CHECKPOINT_BYTES: u64 = 64 << 20;

/// Pieces come in order, with zeros between them. The last has no data, and the volume's size
/// as its offset.
#[derive(Clone, Debug)]
pub struct Piece {
    pub offset: u64,
    pub data: Bytes,
    /// Taken as it came off the source's disk.
    pub checksum: u32,
}

impl Piece {
    fn read(reader: &Reader, range: Range<u64>) -> Result<Self> {
        let length = usize::try_from(range.end.saturating_sub(range.start)).unwrap_or(0);
        let (buffer, part) = reader.read(range.start, length)?;
        let data = Bytes::from(buffer).slice(part);
        Ok(Self { offset: range.start, checksum: crc32fast::hash(&data), data })
    }

    /// Says only how far the source has got.
    fn mark(offset: u64) -> Self {
        Self { offset, data: Bytes::new(), checksum: 0 }
    }

    fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.data.len() as u64)
    }
}

/// What has been written up to an offset, and is yet to be read back.
#[derive(Default)]
struct Checkpoint {
    end: u64,
    written: Vec<(Range<u64>, u32)>,
    bytes: u64,
}

impl Engine {
    /// Gives `send` the pieces from `offset` on, until it says to stop.
    pub fn send_copy(
        &self,
        id: VolumeId,
        epoch: u64,
        offset: u64,
        mut send: impl FnMut(Piece) -> bool,
    ) -> Result<()> {
        let sealed = || {
            let volume = self.hold(id)?;
            (volume.record.state == State::Sealed && volume.record.epoch == epoch)
                .then_some(volume)
                .ok_or(Error::OwnershipChanged)
        };
        let volume = sealed()?;
        let (size_bytes, unused) = (volume.record.size_bytes, volume.unused_ranges()?);
        let reader = Reader::open(&volume.pool().begin_writing(id)?.path)?;
        drop(volume);
        let mut reported = offset;
        for mut rest in used_ranges(offset..size_bytes, &unused) {
            while let Some(data) = reader.next_data(rest.clone())? {
                for start in data.clone().step_by(PIECE_BYTES) {
                    let end = data.end.min(start.saturating_add(PIECE_BYTES as u64));
                    let piece = Piece::read(&reader, start..end)?;
                    let is_zeros = piece.data.chunks(4096).all(|block| block == [0; 4096]);
                    if !is_zeros || end.saturating_sub(reported) >= CHECKPOINT_BYTES {
                        reported = end;
                        if !send(if is_zeros { Piece::mark(end) } else { piece }) {
                            return Ok(());
                        }
                    }
                }
                rest.start = data.end;
            }
        }
        sealed()?;
        send(Piece::mark(size_bytes));
        Ok(())
    }

    /// Writes what `next` gives, which begins at `arrival.copied_bytes`. It counts as copied only
    /// when it has been synced and read back. One call at a time may do this for a volume.
    pub fn receive_copy(
        &self,
        source: &Description,
        arrival: Arrival,
        mut next: impl FnMut() -> Option<Piece>,
    ) -> Result<()> {
        let id = source.id();
        let mut volume = self.hold_arrival(id, arrival)?;
        if (volume.record.epoch.checked_sub(1), arrival.total_bytes, &State::Sealed)
            != (Some(source.record.epoch), source.record.size_bytes, &source.record.state)
        {
            return Err(Error::OwnershipChanged);
        }
        // The source may have changed between reserving and sealing.
        volume.commit(|record| {
            (record.contents, record.parameters) =
                (source.record.contents, source.record.parameters.clone())
        })?;
        let target = volume.pool().begin_writing(id)?;
        let (writer, reader) = (Writer::open(&target.path)?, Reader::open(&target.path)?);
        drop(volume);
        let (checkpoints, to_verify) = mpsc::sync_channel(1);
        let mut write_all = move |writer: &Writer| -> Result<()> {
            let mut open = Checkpoint { end: arrival.copied_bytes, ..Checkpoint::default() };
            while open.end < arrival.total_bytes {
                let piece = next().ok_or(Error::CopyBroken("the source stopped sending"))?;
                let range = piece.range();
                if range.start < open.end || range.end > arrival.total_bytes {
                    return Err(Error::CopyBroken("the source sent a piece out of order"));
                }
                if !target.is_zeroed && open.end < range.start {
                    writer.zero(open.end..range.start)?;
                }
                if !range.is_empty() {
                    writer.write(range.start, &piece.data)?;
                    open.written.push((range.clone(), piece.checksum));
                }
                (open.end, open.bytes) =
                    (range.end, open.bytes.saturating_add(piece.data.len() as u64));
                if open.bytes >= CHECKPOINT_BYTES
                    || range.is_empty()
                    || open.end == arrival.total_bytes
                {
                    let fresh = Checkpoint { end: open.end, ..Checkpoint::default() };
                    if checkpoints.send(std::mem::replace(&mut open, fresh)).is_err() {
                        break;
                    }
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let verifying = scope.spawn(|| {
                to_verify.into_iter().try_fold(arrival, |arrival, checkpoint| {
                    self.verify(id, arrival, &checkpoint, &writer, &reader)
                })
            });
            let written = write_all(&writer);
            drop(write_all);
            verifying.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(written)
        })
    }

    fn verify(
        &self,
        id: VolumeId,
        arrival: Arrival,
        checkpoint: &Checkpoint,
        writer: &Writer,
        reader: &Reader,
    ) -> Result<Arrival> {
        writer.sync()?;
        for (range, checksum) in &checkpoint.written {
            if Piece::read(reader, range.clone())?.checksum != *checksum {
                return Err(Error::CopyDiffers);
            }
        }
        let advanced = Arrival { copied_bytes: checkpoint.end, ..arrival };
        self.hold_arrival(id, arrival)?
            .commit(|record| record.state = State::Incoming(advanced))?;
        Ok(advanced)
    }

    fn hold_arrival(&self, id: VolumeId, arrival: Arrival) -> Result<Volume<'_>> {
        let volume = self.hold(id)?;
        (volume.record.state == State::Incoming(arrival) && !arrival.is_complete())
            .then_some(volume)
            .ok_or(Error::OwnershipChanged)
    }
}
