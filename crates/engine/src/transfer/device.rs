//! This module makes a volume's file or block device the source or the sink of a copy.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use holdfast_host::bulk::{Reader, Writer};
use holdfast_host::filesystem::{Target, Unwritten};

use super::{BlockSink, BlockSource, FrameStream, send};
use crate::Result;
use crate::store::Volume;

/// A guard keeps a source from changing while it is read. It is dropped when the copy ends.
pub(crate) trait SourceGuard: Send + 'static {
    /// Fails if the source may have changed after all.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct DeviceSource {
    reader: Reader,
    /// These ranges are in order, and are sent as zeros without being read.
    unused: Vec<Range<u64>>,
}

impl DeviceSource {
    pub fn open(path: &Path, unused: Vec<Range<u64>>) -> Result<Self> {
        Ok(Self { reader: Reader::open(path)?, unused })
    }

    pub fn send(self, range: Range<u64>, guard: impl SourceGuard) -> FrameStream {
        // The device comes first, so that it is closed before the guard cleans up.
        send((self, guard), range)
    }
}

/// Returns the first part of `range` that is not among the `unused` ranges.
pub(super) fn first_used(mut range: Range<u64>, unused: &[Range<u64>]) -> Range<u64> {
    let passed = unused.partition_point(|gap| gap.end <= range.start);
    for gap in unused.iter().skip(passed) {
        if gap.start > range.start {
            return range.start..gap.start.min(range.end);
        }
        range.start = range.start.max(gap.end);
    }
    range
}

impl<G: SourceGuard> BlockSource for (DeviceSource, G) {
    fn next_extent(&self, mut range: Range<u64>) -> Result<Option<Range<u64>>> {
        loop {
            let used = first_used(range.clone(), &self.0.unused);
            match self.0.reader.next_data(used.clone())? {
                None if used.end < range.end => range.start = used.end,
                found => return Ok(found),
            }
        }
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        read(&self.0.reader, range)
    }

    fn confirm(&self) -> Result<()> {
        self.1.confirm()
    }
}

pub(crate) fn read(reader: &Reader, range: Range<u64>) -> Result<Bytes> {
    let length = usize::try_from(range.end.saturating_sub(range.start)).unwrap_or(0);
    let (buffer, part) = reader.read(range.start, length)?;
    Ok(Bytes::from(buffer).slice(part))
}

pub(crate) struct DeviceSink {
    writer: Writer,
    reader: Reader,
    /// The storage is new and reads as zeros, so none need be written.
    is_zeroed: bool,
    pub has_earlier_copy: bool,
}

impl BlockSink for DeviceSink {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.writer.write(offset, bytes)?)
    }

    fn zero(&self, range: Range<u64>) -> Result<()> {
        if self.is_zeroed && !self.has_earlier_copy { Ok(()) } else { self.erase(range) }
    }

    fn erase(&self, range: Range<u64>) -> Result<()> {
        Ok(self.writer.zero(range)?)
    }

    fn has_earlier_copy(&self) -> bool {
        self.has_earlier_copy
    }

    fn sync(&self) -> Result<()> {
        Ok(self.writer.sync()?)
    }

    fn read_back(&self, range: Range<u64>) -> Result<Bytes> {
        read(&self.reader, range)
    }
}

impl Volume {
    pub(crate) fn open_source(&self) -> Result<DeviceSource> {
        let unused = self.unused_ranges()?;
        DeviceSource::open(&self.pool().data_path(self.id())?.path, unused)
    }

    pub(crate) fn open_sink(&self) -> Result<DeviceSink> {
        let Target { path, unwritten } = self.pool().data_path(self.id())?;
        let is_zeroed = unwritten == Unwritten::Zeros;
        let (writer, reader) = (Writer::open(&path)?, Reader::open(&path)?);
        Ok(DeviceSink { writer, reader, is_zeroed, has_earlier_copy: false })
    }
}
