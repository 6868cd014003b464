//! This module remembers what a receiver has, as a hash of each chunk, and turns whatever differs
//! from that into frames.

use std::ops::Range;

use bytes::Bytes;
use holdfast_host::bulk::Reader;
use holdfast_host::tracking::BLOCK_BYTES;

use crate::Result;
use crate::transfer::Frame;
use crate::transfer::device::read;

/// A chunk is one block in a small volume. It grows with the volume up to this size, so that the
/// hashes take 4 MiB, or 16 MiB for each TiB if that is more.
pub(super) const MAX_CHUNK_BYTES: u64 = 1 << 20;
const USUAL_CHUNKS: u64 = 1 << 18;

/// A hash has 128 bits of BLAKE3, or is one of the three values below. A standby sends its hashes
/// to its source, so releases must agree on them and on the size of a chunk.
pub type Hash = u128;
const ZEROS: Hash = 0;
/// A part of the chunk was sent, so its hash is not known.
const UNKNOWN: Hash = 1;
/// The chunk is still as it was in the earlier copy that the receiver began with.
const AS_BEGUN: Hash = 2;

/// This returns the hash of a chunk of the receiver's earlier copy.
pub(crate) type EarlierCopy = Box<dyn FnMut(Range<u64>) -> Result<Hash> + Send>;

pub(super) struct Sent {
    size_bytes: u64,
    pub chunk_bytes: u64,
    hashes: Vec<Hash>,
    earlier: Option<EarlierCopy>,
    /// The receiver has something for every chunk. Until then, zeros must be sent too.
    pub is_complete: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Data,
    Zero,
    Unchanged,
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|page| page == &[0; 4096][..page.len()])
}

pub(super) fn hash(bytes: &[u8]) -> Hash {
    if is_zero(bytes) {
        return ZEROS;
    }
    let digest = blake3::hash(bytes);
    digest.as_bytes().first_chunk().map_or(UNKNOWN, |half| Hash::from_le_bytes(*half) | 4)
}

/// Splits a range where it crosses a multiple of `step`.
fn split(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let from = move |start: u64| {
        (start < range.end)
            .then(|| start..start.saturating_add(1).next_multiple_of(step).min(range.end))
    };
    std::iter::successors(from(range.start), move |part| from(part.end))
}

fn chunk_bytes(size_bytes: u64) -> u64 {
    size_bytes.div_ceil(USUAL_CHUNKS).next_power_of_two().clamp(BLOCK_BYTES, MAX_CHUNK_BYTES)
}

/// Passes on the hash of each chunk of an earlier copy, in order.
pub(crate) fn hash_all(
    reader: &Reader,
    size_bytes: u64,
    mut pass_on: impl FnMut(Hash) -> Result<()>,
) -> Result<()> {
    let (chunk_bytes, mut data) = (chunk_bytes(size_bytes), 0..0);
    for part in split(0..size_bytes, MAX_CHUNK_BYTES) {
        if part.start >= data.end {
            data = reader.next_data(part.start..size_bytes)?.unwrap_or(size_bytes..size_bytes);
        }
        if part.end <= data.start {
            split(part, chunk_bytes).try_for_each(|_| pass_on(ZEROS))?;
        } else {
            let chunk_length = usize::try_from(chunk_bytes).unwrap_or(usize::MAX);
            read(reader, part)?.chunks(chunk_length).map(hash).try_for_each(&mut pass_on)?;
        }
    }
    Ok(())
}

impl Sent {
    pub fn new(size_bytes: u64) -> Self {
        Self::in_chunks(size_bytes, chunk_bytes(size_bytes))
    }

    /// The receiver lacks only what was tracked, so all that is read is sent, and no hash is kept.
    pub fn drop_hashes(&mut self) {
        (self.hashes, self.is_complete) = (Vec::new(), true);
    }

    pub fn has_hashes(&self) -> bool {
        !self.hashes.is_empty()
    }

    fn in_chunks(size_bytes: u64, chunk_bytes: u64) -> Self {
        let hashes = vec![ZEROS; size_bytes.div_ceil(chunk_bytes).try_into().unwrap_or(0)];
        Self { size_bytes, chunk_bytes, hashes, earlier: None, is_complete: false }
    }

    pub fn begin_with(&mut self, earlier: EarlierCopy) {
        self.hashes.fill(AS_BEGUN);
        (self.earlier, self.is_complete) = (Some(earlier), true);
    }

    /// Returns the frames that bring the receiver's range up to date. No `bytes` means zeros.
    pub fn update(&mut self, range: Range<u64>, bytes: Option<Bytes>) -> Result<Vec<Frame>> {
        let slice = |part: &Range<u64>| {
            let index = |at: u64| usize::try_from(at.saturating_sub(range.start)).unwrap_or(0);
            bytes.as_ref().map(|bytes| bytes.slice(index(part.start)..index(part.end)))
        };
        let mut runs: Vec<(Kind, Range<u64>)> = Vec::new();
        let mut add = |kind, part: Range<u64>| match runs.last_mut() {
            Some((last, run)) if *last == kind => run.end = part.end,
            _ => runs.push((kind, part)),
        };
        for part in split(range.clone(), self.chunk_bytes) {
            if !self.replace(&part, slice(&part).as_deref())? {
                add(Kind::Unchanged, part);
                continue;
            }
            for block in split(part, BLOCK_BYTES) {
                let is_zero = slice(&block).is_none_or(|bytes| is_zero(&bytes));
                add(if is_zero { Kind::Zero } else { Kind::Data }, block);
            }
        }
        let frame = |(kind, run): (Kind, Range<u64>)| match (kind, slice(&run)) {
            (Kind::Unchanged, _) => Frame::Unchanged(run),
            (Kind::Data, Some(bytes)) => {
                Frame::Data { offset: run.start, checksum: crc32fast::hash(&bytes), bytes }
            }
            _ => Frame::Zero(run),
        };
        Ok(runs.into_iter().map(frame).collect())
    }

    /// Notes what a part of one chunk now holds, and returns whether it must be sent.
    fn replace(&mut self, part: &Range<u64>, bytes: Option<&[u8]>) -> Result<bool> {
        let index = part.start.checked_div(self.chunk_bytes).unwrap_or(0);
        let start = index.saturating_mul(self.chunk_bytes);
        let chunk = start..start.saturating_add(self.chunk_bytes).min(self.size_bytes);
        let slot = usize::try_from(index).ok().and_then(|index| self.hashes.get_mut(index));
        let Some(slot) = slot else { return Ok(true) };
        let old = match &mut self.earlier {
            Some(hash_of) if *slot == AS_BEGUN => hash_of(chunk.clone())?,
            _ => *slot,
        };
        let new = match bytes {
            _ if *part == chunk => bytes.map_or(ZEROS, hash),
            _ if old == ZEROS && bytes.is_none_or(is_zero) => ZEROS,
            _ => UNKNOWN,
        };
        // Pages of the table that are never written take no memory.
        if *slot != new {
            *slot = new;
        }
        Ok(!self.is_complete || new == UNKNOWN || new != old)
    }
}

#[cfg(test)]
#[allow(clippy::arithmetic_side_effects, clippy::cast_possible_truncation)]
mod tests {
    use super::*;

    const BLOCK: usize = BLOCK_BYTES as usize;

    /// Sends a range, applies its frames to the copy, and returns whether any had to be sent.
    fn send(sent: &mut Sent, source: &[u8], copy: &mut [u8], range: Range<usize>) -> bool {
        let bytes = Some(Bytes::copy_from_slice(&source[range.clone()]));
        let bytes = bytes.filter(|bytes| !is_zero(bytes) || range.start.is_multiple_of(2 * BLOCK));
        let frames = sent.update(range.start as u64..range.end as u64, bytes).unwrap();
        let mut position = range.start;
        for frame in &frames {
            let part = frame.range().unwrap();
            assert_eq!(part.start as usize, position);
            let target = &mut copy[position..part.end as usize];
            match frame {
                Frame::Data { bytes, .. } => target.copy_from_slice(bytes),
                Frame::Zero(_) => target.fill(0),
                _ => {}
            }
            position = part.end as usize;
        }
        assert_eq!(position, range.end);
        frames.iter().any(|frame| !matches!(frame, Frame::Unchanged(_)))
    }

    #[test]
    fn comparing_hashes_repairs_whatever_was_not_sent_and_then_sends_nothing() {
        let mut rng = holdfast_test_support::chance(3);
        for _ in 0..holdfast_test_support::size(40, 2000) {
            let size = BLOCK * rng.usize(1..12) + 4096 * rng.usize(..2);
            let mut sent = Sent::in_chunks(size as u64, BLOCK_BYTES << rng.u8(..3));
            let (mut source, mut copy) = (vec![rng.u8(..2); size], vec![0xee; size]);
            if rng.bool() {
                let earlier = Bytes::from(source.clone());
                copy.clone_from(&source);
                sent.begin_with(Box::new(move |at| {
                    Ok(hash(&earlier[at.start as usize..at.end as usize]))
                }));
            } else {
                send(&mut sent, &source, &mut copy, 0..size);
                sent.is_complete = true;
            }
            for _ in 0..8 {
                let start = rng.usize(..size) / BLOCK * BLOCK;
                let changed = start..size.min(start + BLOCK * rng.usize(1..6));
                source[changed.clone()].fill(rng.u8(..3));
                if rng.bool() {
                    send(&mut sent, &source, &mut copy, changed.clone());
                    assert!(source[changed.clone()] == copy[changed]);
                }
            }
            send(&mut sent, &source, &mut copy, 0..size);
            assert!(source == copy);
            assert!(!send(&mut sent, &source, &mut copy, 0..size));
        }
    }
}
