//! A journal holds the changes of one commit until they are applied.
//!
//! Its storage is divided into slots of one block each, and a block that is sent again reuses its
//! slot. The index follows the last slot. It has 12 bytes for each slot: the block's offset, or all
//! ones for a free slot, and its CRC-32. Then come 16 bytes for each range of zeros: its start and
//! its end. Numbers are little-endian. The zeros are applied first.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use holdfast_host::tracking::BLOCK_BYTES;
use holdfast_model::JournalIndex;
use parking_lot::Mutex;

use crate::transfer::{BlockSink, CHECKPOINT_BYTES, verify};
use crate::{Error, Result};

const BLOCK_LENGTH: usize = 64 << 10;
const _: () = assert!(BLOCK_LENGTH as u64 == BLOCK_BYTES);
const READ_BYTES: u64 = 1 << 20;
const FREE: u64 = u64::MAX;
const MISALIGNED: Error = Error::CopyBroken("the source sent a part of a block");

fn position(slot: usize) -> u64 {
    (slot as u64).saturating_mul(BLOCK_BYTES)
}

fn blocks(range: Range<u64>) -> impl Iterator<Item = u64> {
    range.step_by(BLOCK_LENGTH)
}

/// Returns where the index lies. It is padded, so that it can be read without the page cache.
fn place_of(JournalIndex { slots, zero_ranges, .. }: JournalIndex) -> Range<u64> {
    let start = slots.saturating_mul(BLOCK_BYTES);
    let bytes = slots.saturating_mul(12).saturating_add(zero_ranges.saturating_mul(16));
    start..start.saturating_add(bytes.checked_next_multiple_of(4096).unwrap_or(u64::MAX))
}

pub(super) fn used_bytes(index: Option<JournalIndex>) -> u64 {
    index.map_or(0, |index| place_of(index).end)
}

#[derive(Default)]
struct Contents {
    /// Each slot has its block's offset and checksum.
    slots: Vec<(u64, u32)>,
    slot_of: BTreeMap<u64, usize>,
    free: Vec<usize>,
    zeros: BTreeSet<(u64, u64)>,
    /// The storage is known to have this size.
    size_bytes: u64,
}

/// This sink takes a volume's frames, and leaves the volume as it is.
pub(super) struct Journal<S, G> {
    storage: S,
    /// This grows the storage to at least the given size, and returns its size.
    grow: G,
    contents: Mutex<Contents>,
    /// These bytes were read ahead from this position.
    window: Mutex<(u64, Bytes)>,
}

impl<S: BlockSink, G: Fn(u64) -> Result<u64> + Sync> Journal<S, G> {
    pub fn new(storage: S, size_bytes: u64, grow: G) -> Self {
        let contents = Mutex::new(Contents { size_bytes, ..Contents::default() });
        Self { storage, grow, contents, window: Mutex::default() }
    }

    fn make_room(&self, contents: &mut Contents, end: u64) -> Result<()> {
        if end > contents.size_bytes {
            contents.size_bytes = (self.grow)(end)?;
        }
        Ok(())
    }

    /// Writes and verifies the index. There is none if the journal is empty.
    pub fn finish(self) -> Result<Option<JournalIndex>> {
        let mut contents = self.contents.lock();
        if contents.slots.is_empty() && contents.zeros.is_empty() {
            return Ok(None);
        }
        let (slots, zero_ranges) = (contents.slots.len() as u64, contents.zeros.len() as u64);
        let (index, mut bytes) = (JournalIndex { slots, zero_ranges, checksum: 0 }, Vec::new());
        for &(offset, checksum) in &contents.slots {
            bytes.put_u64_le(offset);
            bytes.put_u32_le(checksum);
        }
        contents
            .zeros
            .iter()
            .flat_map(|&(start, end)| [start, end])
            .for_each(|at| bytes.put_u64_le(at));
        bytes.resize(bytes.len().next_multiple_of(4096), 0);
        let (place, checksum) = (place_of(index), crc32fast::hash(&bytes));
        self.make_room(&mut contents, place.end)?;
        self.storage.write(place.start, &bytes)?;
        verify(&self.storage, &[(place, checksum)])?;
        Ok(Some(JournalIndex { checksum, ..index }))
    }

    /// Reads a slot. Slots are mostly read in order, and then several are read at once.
    fn read_slot(&self, slot: usize, slots: usize) -> Result<Bytes> {
        let (start, (from, bytes)) = (position(slot), &mut *self.window.lock());
        let end = from.saturating_add(bytes.len() as u64);
        if !(*from..end).contains(&start) {
            let length = if start == end { READ_BYTES } else { BLOCK_BYTES };
            let range = start..start.saturating_add(length).min(position(slots));
            (*from, *bytes) = (start, self.storage.read_back(range)?);
        }
        let within = usize::try_from(start.saturating_sub(*from)).unwrap_or(0);
        Ok(bytes.slice(within..within.saturating_add(BLOCK_LENGTH)))
    }
}

impl<S: BlockSink, G: Fn(u64) -> Result<u64> + Sync> BlockSink for Journal<S, G> {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        if !offset.is_multiple_of(BLOCK_BYTES) || !bytes.len().is_multiple_of(BLOCK_LENGTH) {
            return Err(MISALIGNED);
        }
        let (mut contents, mut places) = (self.contents.lock(), Vec::new());
        let Contents { slots, slot_of, free, .. } = &mut *contents;
        for (offset, block) in blocks(offset..FREE).zip(bytes.chunks(BLOCK_LENGTH)) {
            let slot = *slot_of.entry(offset).or_insert_with(|| free.pop().unwrap_or(slots.len()));
            let entry = (offset, crc32fast::hash(block));
            match slots.get_mut(slot) {
                Some(earlier) => *earlier = entry,
                None => slots.push(entry),
            }
            places.push(slot);
        }
        let end = position(slots.len());
        self.make_room(&mut contents, end)?;
        drop(contents);
        let mut rest = bytes;
        for run in places.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
            let part =
                rest.split_off(..run.len().saturating_mul(BLOCK_LENGTH)).ok_or(MISALIGNED)?;
            self.storage.write(position(*run.first().ok_or(MISALIGNED)?), part)?;
        }
        Ok(())
    }

    fn zero(&self, range: Range<u64>) -> Result<()> {
        if !range.start.is_multiple_of(BLOCK_BYTES) || !range.end.is_multiple_of(BLOCK_BYTES) {
            return Err(MISALIGNED);
        }
        let Contents { slots, slot_of, free, zeros, .. } = &mut *self.contents.lock();
        zeros.insert((range.start, range.end));
        for (_, slot) in slot_of.extract_if(range, |_, _| true) {
            slots.get_mut(slot).into_iter().for_each(|entry| *entry = (FREE, 0));
            free.push(slot);
        }
        Ok(())
    }

    fn has_earlier_copy(&self) -> bool {
        true
    }

    fn sync(&self) -> Result<()> {
        self.window.lock().1.clear();
        self.storage.sync()
    }

    fn read_back(&self, range: Range<u64>) -> Result<Bytes> {
        let mut all = Vec::new();
        for offset in blocks(range) {
            let contents = self.contents.lock();
            let (slot, slots) = (contents.slot_of.get(&offset).copied(), contents.slots.len());
            // A slot may be counted before the storage has grown for it.
            let slots =
                slots.min(usize::try_from(contents.size_bytes / BLOCK_BYTES).unwrap_or(slots));
            drop(contents);
            all.extend_from_slice(&self.read_slot(slot.ok_or(Error::CopyDiffers)?, slots)?);
        }
        Ok(all.into())
    }
}

/// Applies the journal to the volume, and reads back what it has written. It can be repeated.
/// [`Error::CopyDiffers`] means that a repeat would not help.
pub(super) fn apply(
    journal: &impl BlockSink,
    index: JournalIndex,
    volume: &impl BlockSink,
) -> Result<()> {
    let mut entries = journal.read_back(place_of(index))?;
    if crc32fast::hash(&entries) != index.checksum {
        return Err(Error::CopyDiffers);
    }
    let mut zeros = entries.split_off(usize::try_from(index.slots.saturating_mul(12)).unwrap_or(0));
    for _ in 0..index.zero_ranges {
        volume.erase(zeros.get_u64_le()..zeros.get_u64_le())?;
    }
    let (end, mut written, mut unverified_bytes) = (place_of(index).start, Vec::new(), 0_u64);
    for start in (0..end).step_by(1 << 20) {
        let bytes = journal.read_back(start..end.min(start.saturating_add(READ_BYTES)))?;
        let mut slots = Vec::new();
        for block in bytes.chunks(BLOCK_LENGTH) {
            let (offset, checksum) = (entries.get_u64_le(), entries.get_u32_le());
            if offset != FREE && crc32fast::hash(block) != checksum {
                return Err(Error::CopyDiffers);
            }
            slots.push((offset, checksum));
        }
        let mut rest = &bytes[..];
        for run in slots.chunk_by(|one, next| one.0.checked_add(BLOCK_BYTES) == Some(next.0)) {
            let part =
                rest.split_off(..run.len().saturating_mul(BLOCK_LENGTH)).ok_or(MISALIGNED)?;
            let Some(&(offset, first)) = run.first().filter(|slot| slot.0 != FREE) else {
                continue;
            };
            volume.write(offset, part)?;
            let checksum = if run.len() == 1 { first } else { crc32fast::hash(part) };
            written.push((offset..offset.saturating_add(part.len() as u64), checksum));
        }
        unverified_bytes = unverified_bytes.saturating_add(READ_BYTES);
        if unverified_bytes >= CHECKPOINT_BYTES {
            verify(volume, &std::mem::take(&mut written))?;
            unverified_bytes = 0;
        }
    }
    verify(volume, &written)
}

#[cfg(test)]
#[allow(clippy::arithmetic_side_effects, clippy::cast_possible_truncation)]
mod tests {
    use super::*;
    use crate::transfer::{Frame, FrameStream, IDLE_TIMEOUT, receive};

    struct Memory(Mutex<Vec<u8>>);

    impl BlockSink for &Memory {
        fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
            self.0.lock()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }

        fn zero(&self, range: Range<u64>) -> Result<()> {
            self.0.lock()[range.start as usize..range.end as usize].fill(0);
            Ok(())
        }

        fn sync(&self) -> Result<()> {
            Ok(())
        }

        fn read_back(&self, range: Range<u64>) -> Result<Bytes> {
            Ok(Bytes::copy_from_slice(&self.0.lock()[range.start as usize..range.end as usize]))
        }
    }

    fn filled(bytes: usize, byte: u8) -> Memory {
        Memory(Mutex::new(vec![byte; bytes]))
    }

    fn journal_in(storage: &Memory) -> Journal<&Memory, impl Fn(u64) -> Result<u64> + Sync> {
        Journal::new(storage, 0, |bytes| {
            storage.0.lock().resize(bytes as usize, 0xee);
            Ok(bytes)
        })
    }

    #[test]
    fn a_journal_replays_any_rounds_within_its_bound_and_any_number_of_times() {
        let mut rng = holdfast_test_support::chance(5);
        for _ in 0..holdfast_test_support::size(30, 1000) {
            let count = rng.usize(1..40);
            let size = count * BLOCK_LENGTH;
            let (storage, source, standby) = (filled(0, 0), filled(size, 1), filled(size, 1));
            let journal = journal_in(&storage);
            for _ in 0..rng.usize(1..60) {
                let first = rng.usize(..count);
                let range = position(first)..position(count.min(first + rng.usize(1..20)));
                if rng.u8(..3) == 0 {
                    journal.zero(range.clone()).and((&source).zero(range)).unwrap();
                    continue;
                }
                let parts = blocks(range.clone()).map(|_| vec![rng.u8(..); BLOCK_LENGTH]);
                let bytes = parts.collect::<Vec<_>>().concat();
                journal
                    .write(range.start, &bytes)
                    .and((&source).write(range.start, &bytes))
                    .unwrap();
                verify(&journal, &[(range, crc32fast::hash(&bytes))]).unwrap();
            }
            let index = journal.finish().unwrap().unwrap();
            assert!(
                storage.0.lock().len() as u64 <= holdfast_model::max_journal_bytes(size as u64)
            );
            for _ in 0..2 {
                apply(&&storage, index, &&standby).unwrap();
                assert!(*standby.0.lock() == *source.0.lock());
            }
        }
    }

    /// The sample has block 0, a free slot and block 2, and zeros for the blocks 1 and 2.
    #[test]
    fn the_first_format_is_written_and_applied_whole_and_damage_is_noticed() {
        let hex = include_str!("../../golden/format-5/journal-index.hex")
            .replace(char::is_whitespace, "");
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let sample: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
        let (storage, standby) = (filled(0, 0), filled(4 * BLOCK_LENGTH, 9));
        let journal = journal_in(&storage);
        journal
            .write(0, &[[7; BLOCK_LENGTH], [6; BLOCK_LENGTH], [5; BLOCK_LENGTH]].concat())
            .unwrap();
        journal.zero(position(1)..position(3)).unwrap();
        journal.write(position(2), &[4; BLOCK_LENGTH]).unwrap();
        let index = journal.finish().unwrap().unwrap();
        assert_eq!(storage.0.lock()[3 * BLOCK_LENGTH..][..sample.len()], sample);
        apply(&&storage, index, &&standby).unwrap();
        assert!(*standby.0.lock() == [7, 0, 4, 9].map(|byte| [byte; BLOCK_LENGTH]).concat());

        for at in [5, 3 * BLOCK_LENGTH + 1] {
            storage.0.lock()[at] ^= 1;
            assert!(matches!(apply(&&storage, index, &&standby), Err(Error::CopyDiffers)));
            storage.0.lock()[at] ^= 1;
        }
    }

    /// Each three bytes are a frame: its kind, its start and its length, in halves of a block.
    fn frames_in(bytes: &[u8]) -> Vec<Frame> {
        let frame = |&[kind, start, length]: &[u8; 3]| {
            let [start, length] =
                [start, length].map(|halves| u64::from(halves % 8) * BLOCK_BYTES / 2);
            match kind % 8 {
                0 => Frame::Zero(start..start + length),
                1 => Frame::Unchanged(start..start + length),
                2 => Frame::Round,
                3 => Frame::Checkpoint(start),
                4 => Frame::Commit(start),
                how => {
                    let bytes = Bytes::from(vec![kind; length as usize]);
                    let checksum = crc32fast::hash(&bytes) ^ u32::from(how == 7);
                    Frame::Data { offset: start, bytes, checksum }
                }
            }
        };
        bytes.as_chunks().0.iter().take(16).map(frame).collect()
    }

    #[test]
    fn fuzzed_frames_are_refused_or_give_the_standby_what_they_describe() {
        let sample = [5, 0, 2, 1, 2, 2, 2, 0, 0, 0, 0, 2, 3, 2, 0, 6, 2, 2, 4, 4, 0];
        holdfast_test_support::fuzz(&[sample], |bytes| {
            let (frames, storage) = (frames_in(bytes), filled(0, 0));
            let journal = journal_in(&storage);
            let sent = Box::new(frames.clone().into_iter().map(Ok));
            let stream = FrameStream { frames: sent, cancellation: Default::default() };
            if receive(stream, &journal, 0..position(2), IDLE_TIMEOUT, |_| Ok(())).is_err() {
                return false;
            }
            let [source, standby] = [(); 2].map(|()| filled(2 * BLOCK_LENGTH, 9));
            for frame in frames {
                match frame {
                    Frame::Data { offset, bytes, checksum } => {
                        assert_eq!(crc32fast::hash(&bytes), checksum);
                        (&source).write(offset, &bytes).unwrap();
                    }
                    Frame::Zero(range) => (&source).zero(range).unwrap(),
                    Frame::Commit(_) => break,
                    Frame::Unchanged(_) | Frame::Round | Frame::Checkpoint(_) => {}
                }
            }
            if let Some(index) = journal.finish().unwrap() {
                apply(&&storage, index, &&standby).unwrap();
            }
            assert!(*standby.0.lock() == *source.0.lock());
            true
        });
    }
}
