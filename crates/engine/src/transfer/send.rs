//! This module is the sending end of a copy.

use std::ops::Range;

use super::{BlockSource, CHECKPOINT_BYTES, Frame, FrameStream};
use crate::Result;

const CHUNK_BYTES: u64 = 1 << 20;

/// Returns the frames of `range`, which are read as they are asked for. They end with a commit or
/// with an error.
pub(super) fn send(source: impl BlockSource, range: Range<u64>) -> FrameStream {
    let Range { start: mut position, end } = range;
    let (mut extent_end, mut unsent_bytes, mut has_ended) = (position, 0, false);
    let mut next = move || -> Result<Frame> {
        let offset = position;
        if offset >= end {
            return source.confirm().map(|()| Frame::Commit(end));
        }
        if unsent_bytes >= CHECKPOINT_BYTES {
            unsent_bytes = 0;
            return Ok(Frame::Checkpoint(offset));
        }
        if offset >= extent_end {
            Range { start: position, end: extent_end } =
                source.next_extent(offset..end)?.unwrap_or(end..end);
            if position > offset {
                return Ok(Frame::Zero(offset..position));
            }
        }
        position = extent_end.min(offset.saturating_add(CHUNK_BYTES));
        let bytes = source.read(offset..position)?;
        if bytes.chunks(4096).all(|block| block == [0; 4096]) {
            unsent_bytes = unsent_bytes.saturating_add(bytes.len() as u64);
            return Ok(Frame::Zero(offset..position));
        }
        unsent_bytes = 0;
        Ok(Frame::Data { offset, checksum: crc32fast::hash(&bytes), bytes })
    };
    let frames = std::iter::from_fn(move || {
        let frame = (!has_ended).then(&mut next)?;
        has_ended = matches!(frame, Ok(Frame::Commit(_)) | Err(_));
        Some(frame)
    });
    FrameStream { frames: Box::new(frames), cancellation: Default::default() }
}
