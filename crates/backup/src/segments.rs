//! This module turns the pieces of one volume into the files of a backup.

use std::ops::Range;

use bytes::Bytes;
use holdfast_engine::{Frame, Piece, SEGMENT_BYTES};

use crate::error::{Error, Result};
use crate::layout::segment_of;

#[derive(Debug, PartialEq, Eq)]
pub enum Part {
    /// This is a new file at this offset.
    File(u64, Bytes),
    /// These segments are as the parent has them in its first round.
    Unchanged(Range<u64>),
    /// These were not zeros in an earlier round, and now are.
    Zeros(Range<u64>),
}

pub struct Segments {
    size_bytes: u64,
    /// This is the data so far of the segment that the first round has reached.
    partial: Option<Vec<u8>>,
    /// This says of each segment whether the backup has a file in it.
    has_files: Vec<bool>,
}

pub fn index(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

/// Splits a range where it crosses from one segment into the next.
pub fn split(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let from = move |start: u64| {
        (start < range.end)
            .then(|| start..segment_of(start).saturating_add(SEGMENT_BYTES).min(range.end))
    };
    std::iter::successors(from(range.start), move |part| from(part.end))
}

impl Segments {
    pub fn new(size_bytes: u64) -> Self {
        let has_files = vec![false; index(size_bytes.div_ceil(SEGMENT_BYTES))];
        Self { size_bytes, partial: None, has_files }
    }

    pub fn note_file(&mut self, offset: u64) {
        if let Some(has_files) = self.has_files.get_mut(index(offset / SEGMENT_BYTES)) {
            *has_files = true;
        }
    }

    pub fn has_files(&self, offset: u64) -> bool {
        self.has_files.get(index(offset / SEGMENT_BYTES)) != Some(&false)
    }

    fn is_boundary(&self, offset: u64) -> bool {
        offset.is_multiple_of(SEGMENT_BYTES) || offset == self.size_bytes
    }

    /// Takes the next piece, and returns the part of the backup that it completes.
    pub fn take(&mut self, Piece { round, range, frame, .. }: Piece) -> Result<Option<Part>> {
        let start = segment_of(range.start);
        let end = start.saturating_add(SEGMENT_BYTES).min(self.size_bytes);
        let is_whole = self.is_boundary(range.start) && self.is_boundary(range.end);
        match frame {
            Frame::Data { .. } if range.end > end => return Err(Error::Incomplete),
            Frame::Data { bytes, .. } if round > 0 || is_whole => {
                return Ok(Some(Part::File(range.start, bytes)));
            }
            Frame::Data { bytes, .. } => {
                let partial =
                    self.partial.get_or_insert_with(|| vec![0; index(end.saturating_sub(start))]);
                let within = index(range.start.saturating_sub(start))
                    ..index(range.end.saturating_sub(start));
                partial.get_mut(within).ok_or(Error::Incomplete)?.copy_from_slice(&bytes);
            }
            Frame::Zero(_) if round > 0 => return Ok(Some(Part::Zeros(range))),
            Frame::Zero(_) => {}
            _ if round > 0 => return Ok(None),
            _ if is_whole => return Ok(Some(Part::Unchanged(range))),
            _ => return Err(Error::Incomplete),
        }
        let completed = self.partial.take_if(|_| range.end >= end);
        Ok(completed.map(|bytes| Part::File(start, bytes.into())))
    }
}

#[cfg(test)]
#[allow(clippy::arithmetic_side_effects)]
mod tests {
    use super::*;

    #[test]
    fn the_files_of_a_first_round_are_whole_segments_that_give_the_volume_back() {
        const BLOCK: u64 = 64 << 10;
        let mut rng = holdfast_test_support::chance(7);
        for _ in 0..holdfast_test_support::size(30, 1000) {
            let size = BLOCK * rng.u64(1..80);
            let (mut segments, mut position) = (Segments::new(size), 0);
            let [mut volume, mut image] = [(); 2].map(|()| vec![0; index(size)]);
            while position < size {
                let mut range = position..size.min(position + BLOCK * rng.u64(1..40));
                let mut frame = Frame::Zero(range.clone());
                if rng.bool() {
                    range = split(range).next().unwrap();
                    let data = &mut volume[index(range.start)..index(range.end)];
                    data.fill(rng.u8(1..));
                    frame =
                        Frame::Data { offset: position, bytes: data.to_vec().into(), checksum: 0 };
                }
                position = range.end;
                if let Some(part) =
                    segments.take(Piece { round: 0, volume: 0, range, frame }).unwrap()
                {
                    let Part::File(offset, bytes) = part else { unreachable!() };
                    assert_eq!(
                        split(offset..size).next().unwrap(),
                        segment_of(offset)..offset + bytes.len() as u64
                    );
                    image[index(offset)..][..bytes.len()].copy_from_slice(&bytes);
                }
            }
            assert!(image == volume);
        }
    }
}
