//! A volume's bytes as a stream of checked pieces, for moves, restores and clones.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc;

use bytes::Bytes;
use holdfast_host::bulk::{Reader, Writer};
use holdfast_host::filesystem::Target;

use crate::{Error, Result};

const PIECE_BYTES: u64 = 1 << 20;
/// How much is written before it is synced and read back.
const CHECKPOINT_BYTES: u64 = 64 << 20;

/// Pieces come in order, with zeros between them. The last has no data, and the volume's size
/// as its offset. By it the source vouches for all the others, so no copy is complete without it.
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
    pub(crate) fn mark(offset: u64) -> Self {
        Self { offset, data: Bytes::new(), checksum: 0 }
    }

    fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.data.len() as u64)
    }
}

/// All of them but the last mark.
pub(crate) struct Pieces {
    reader: Reader,
    /// What is yet to be looked at.
    ranges: VecDeque<Range<u64>>,
    /// What is yet to be read, of the data that was found last.
    data: Range<u64>,
    reported: u64,
    end: u64,
}

impl Pieces {
    pub fn open(path: &Path, whole: Range<u64>, unused: &[Range<u64>]) -> Result<Self> {
        let Range { start: reported, end } = whole;
        Ok(Self {
            reader: Reader::open(path)?,
            ranges: used_ranges(whole, unused).into(),
            data: 0..0,
            reported,
            end,
        })
    }

    pub fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            if self.data.is_empty() {
                let Some(rest) = self.ranges.pop_front() else { return Ok(None) };
                if let Some(data) = self.reader.next_data(rest.clone())? {
                    self.ranges.push_front(data.end..rest.end);
                    self.data = data;
                }
                continue;
            }
            let end = self.data.end.min(self.data.start.saturating_add(PIECE_BYTES));
            let piece = Piece::read(&self.reader, self.data.start..end)?;
            self.data.start = end;
            let is_zeros = piece.data.chunks(4096).all(|block| block == [0; 4096]);
            let is_mark_due =
                end.saturating_sub(self.reported) >= CHECKPOINT_BYTES && end < self.end;
            if !is_zeros || is_mark_due {
                self.reported = end;
                return Ok(Some(if is_zeros { Piece::mark(end) } else { piece }));
            }
        }
    }
}

/// What is left of `whole` without the `unused` ranges.
fn used_ranges(whole: Range<u64>, unused: &[Range<u64>]) -> Vec<Range<u64>> {
    let (mut used, mut start) = (Vec::new(), whole.start);
    for gap in unused.iter().chain([&(whole.end..whole.end)]) {
        used.extend(Some(start..gap.start.min(whole.end)).filter(|range| !range.is_empty()));
        start = start.max(gap.end);
    }
    used
}

/// What has been written up to an offset, and is yet to be read back.
#[derive(Default)]
struct Checkpoint {
    end: u64,
    written: Vec<(Range<u64>, u32)>,
    bytes: u64,
}

pub(crate) struct Sink {
    writer: Writer,
    reader: Reader,
    is_zeroed: bool,
}

impl Sink {
    pub fn open(Target { path, is_zeroed }: &Target) -> Result<Self> {
        Ok(Self { writer: Writer::open(path)?, reader: Reader::open(path)?, is_zeroed: *is_zeroed })
    }

    /// Writes what `next` gives. `advance` is told each offset up to which all has been synced and
    /// read back.
    pub fn write(
        self,
        whole: Range<u64>,
        next: impl FnMut() -> Result<Option<Piece>>,
        mut advance: impl FnMut(u64) -> Result<()> + Send,
    ) -> Result<()> {
        let (checkpoints, to_verify) = mpsc::sync_channel(1);
        std::thread::scope(|scope| {
            let verify = |checkpoint: Checkpoint| {
                self.verify(&checkpoint).and_then(|()| advance(checkpoint.end))
            };
            let verifying = scope.spawn(|| to_verify.into_iter().try_for_each(verify));
            let written = self.write_all(whole, next, checkpoints);
            verifying.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(written)
        })
    }

    fn write_all(
        &self,
        whole: Range<u64>,
        mut next: impl FnMut() -> Result<Option<Piece>>,
        checkpoints: mpsc::SyncSender<Checkpoint>,
    ) -> Result<()> {
        let mut open = Checkpoint { end: whole.start, ..Checkpoint::default() };
        let mut is_vouched_for = whole.is_empty();
        while !is_vouched_for {
            let piece = next()?.ok_or(Error::CopyBroken("the source stopped sending"))?;
            let range = piece.range();
            if range.start < open.end || range.end > whole.end {
                return Err(Error::CopyBroken("the source sent a piece out of order"));
            }
            if !self.is_zeroed && open.end < range.start {
                self.writer.zero(open.end..range.start)?;
            }
            if !range.is_empty() {
                self.writer.write(range.start, &piece.data)?;
                open.written.push((range.clone(), piece.checksum));
            }
            (open.end, open.bytes) =
                (range.end, open.bytes.saturating_add(piece.data.len() as u64));
            is_vouched_for = range.start == whole.end;
            if range.is_empty() || (open.bytes >= CHECKPOINT_BYTES && open.end < whole.end) {
                let fresh = Checkpoint { end: open.end, ..Checkpoint::default() };
                if checkpoints.send(std::mem::replace(&mut open, fresh)).is_err() {
                    break;
                }
            }
        }
        Ok(())
    }

    fn verify(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.writer.sync()?;
        for (range, checksum) in &checkpoint.written {
            if Piece::read(&self.reader, range.clone())?.checksum != *checksum {
                return Err(Error::CopyDiffers);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_unused_is_left_out() {
        let unused = [0..2, 4..6, 6..7, 9..20];
        assert_eq!(used_ranges(0..12, &unused), [2..4, 7..9]);
        assert_eq!(used_ranges(5..8, &unused), vec![7..8; 1]);
        assert_eq!(used_ranges(3..30, &unused), [3..4, 7..9, 20..30]);
    }
}
