//! The frames of all of a backup's volumes come through one channel. Each round has the volumes one
//! after another, so a frame's position in the stream says whose it is.

use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::time::SystemTime;

use crate::{Error, Frame, Result, TakenAt};

const OUT_OF_ORDER: Error = Error::CopyBroken("the source sent a frame out of order");

/// A piece is a frame with data, with zeros, or with no change.
pub struct Piece {
    /// The rounds are numbered from 0.
    pub round: u32,
    /// This is the position of the volume.
    pub volume: usize,
    pub range: Range<u64>,
    pub frame: Frame,
}

pub struct Pieces {
    frames: Receiver<Result<Frame>>,
    sizes: Vec<u64>,
    taken_at: TakenAt,
    round: u32,
    volume: usize,
    position: u64,
    is_committed: bool,
}

impl Pieces {
    pub(super) fn new(frames: Receiver<Result<Frame>>, sizes: Vec<u64>, taken_at: TakenAt) -> Self {
        Self { frames, sizes, taken_at, round: 0, volume: 0, position: 0, is_committed: false }
    }

    /// Returns the instant that the pieces show, once all of them have been read.
    pub fn instant(&self) -> Option<SystemTime> {
        self.taken_at.get().copied().filter(|_| self.is_committed)
    }

    /// Returns `None` after the last piece.
    pub fn read(&mut self) -> Result<Option<Piece>> {
        while !self.is_committed {
            let frame =
                self.frames.recv().map_err(|_| Error::CopyBroken("its source stopped"))??;
            let is_between_rounds = self.volume == self.sizes.len();
            let Some(range) = frame.range() else {
                // Every volume announces a round, before any of them sends a part of it.
                if is_between_rounds {
                    (self.round, self.volume) = (self.round.saturating_add(1), 0);
                }
                if (self.volume, self.position) != (0, 0) {
                    return Err(OUT_OF_ORDER);
                }
                continue;
            };
            self.is_committed = is_between_rounds && matches!(frame, Frame::Commit(_));
            if !range.is_empty() {
                return self.pass(range, frame).map(Some);
            }
        }
        Ok(None)
    }

    fn pass(&mut self, range: Range<u64>, frame: Frame) -> Result<Piece> {
        let Self { round, volume, position, .. } = *self;
        let size_bytes = self.sizes.get(volume).copied().unwrap_or(0);
        if range.start != position || range.end > size_bytes {
            return Err(OUT_OF_ORDER);
        }
        (self.volume, self.position) = if range.end == size_bytes {
            (volume.saturating_add(1), 0)
        } else {
            (volume, range.end)
        };
        Ok(Piece { round, volume, range, frame })
    }
}
