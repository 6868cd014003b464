//! These modules copy a volume's bytes for every move, standby, clone and restore.
//!
//! [`send`] turns a [`BlockSource`] into [`Frame`]s, and [`receive`] writes those to a
//! [`BlockSink`]. The frames may cross the network in between. A copy can begin at any checkpoint
//! of an earlier one, and holds only a few frames in memory. [`send_live`] does the same for volumes
//! that are in use, in rounds.

mod device;
mod live;
mod receive;
mod send;
#[cfg(test)]
mod tests;
mod unused;

use std::ops::Range;

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

pub(crate) use self::device::{DeviceSink, DeviceSource, SourceGuard};
pub(crate) use self::live::{
    Followers, LastResort, LiveSource, SharedTracker, Tracker, Trackers, hash_all, require_size,
    send_in_order, send_live, send_to_standby,
};
pub use self::live::{Hash, Lag, Outrun, SealedAs, Standing, TakenAt, Work};
pub(crate) use self::receive::{IDLE_TIMEOUT, receive, verify};
use self::send::send;
use crate::Result;

/// The receiver syncs and verifies after writing this much. The sender sends a checkpoint after
/// reading this many zeros.
pub(crate) const CHECKPOINT_BYTES: u64 = 64 << 20;

/// Each frame begins where the one before it ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// The checksum is a CRC-32, taken as the bytes came off the source's disk.
    Data { offset: u64, bytes: Bytes, checksum: u32 },
    /// The range reads as zeros.
    Zero(Range<u64>),
    /// The receiver has this range already. An empty one only shows that the source is alive.
    Unchanged(Range<u64>),
    /// The source has reached its end, and begins again at offset 0 to send what has changed.
    Round,
    /// The source has reached this offset, and the receiver should store its progress.
    Checkpoint(u64),
    /// The source ends here, and the frames so far show one instant of it. No copy is complete
    /// without this.
    Commit(u64),
}

impl Frame {
    /// Returns the bytes that the frame covers, or `None` for the beginning of a round.
    pub fn range(&self) -> Option<Range<u64>> {
        Some(match *self {
            Self::Data { offset, ref bytes, .. } => {
                offset..offset.saturating_add(bytes.len() as u64)
            }
            Self::Zero(ref range) | Self::Unchanged(ref range) => range.clone(),
            Self::Checkpoint(offset) | Self::Commit(offset) => offset..offset,
            Self::Round => return None,
        })
    }
}

/// A stream yields the frames of one copy.
pub struct FrameStream {
    pub frames: Box<dyn Iterator<Item = Result<Frame>> + Send>,
    /// Cancelling it stops the copy. The receiver also cancels it when it ends, so that frames which
    /// wait for the network can give up.
    pub cancellation: CancellationToken,
}

pub(crate) trait BlockSource: Send + 'static {
    /// Returns the first part of `range` that may hold data. What lies before it reads as zeros.
    fn next_extent(&self, range: Range<u64>) -> Result<Option<Range<u64>>>;
    fn read(&self, range: Range<u64>) -> Result<Bytes>;
    /// Fails if the source may have changed since it was opened.
    fn confirm(&self) -> Result<()>;
}

pub(crate) trait BlockSink: Sync {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;
    /// Zeroes a range that this copy has not written.
    fn zero(&self, range: Range<u64>) -> Result<()>;
    /// Zeroes a range that an earlier round may have written.
    fn erase(&self, range: Range<u64>) -> Result<()> {
        self.zero(range)
    }
    /// Returns whether the sink begins with an earlier copy of the source, so that even the first
    /// round may leave ranges unchanged.
    fn has_earlier_copy(&self) -> bool {
        false
    }
    fn sync(&self) -> Result<()>;
    /// Reads from the disk itself, and not from a cache.
    fn read_back(&self, range: Range<u64>) -> Result<Bytes>;
}
