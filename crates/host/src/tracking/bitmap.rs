//! A bitmap holds what one reader has yet to copy of one device.
//!
//! Its first entry is a header. Each further entry covers 256 MiB of the device, with four parts:
//!
//! | Words | Set by | A bit stands for |
//! | --- | --- | --- |
//! | 1 coarse | the program, for a bio of more than 64 blocks | 64 blocks |
//! | 64 fine | the program | a block |
//! | 64 taken | the reader, from the other two | a block |
//! | 64 cleared | the reader, from the taken ones | a block |
//!
//! A bit is set in its new place before it is cleared where it was, so a reader that is killed
//! at any point loses none.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::BLOCK_BYTES;
use crate::sys::bpf::{Array, Table};

const ENTRY_WORDS: usize = 193;
const WORD_BYTES: u64 = 64 * BLOCK_BYTES;
const ENTRY_BYTES: u64 = 64 * WORD_BYTES;

pub(super) type Bitmaps = Table<ENTRY_WORDS>;

/// These are the words of the header.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// The program has seen this many sectors.
    SeenSectors,
    /// The kernel had counted this many more when the reader began.
    Baseline,
    HasBaseline,
    /// An audit has failed. Later writes in flight could make the counts look equal again.
    HasMissedWrites,
    /// These two tell the device from a later one that has its number.
    Incarnation,
    DiskSequence,
    /// The reader keeps these two, to name what the changes are relative to.
    Series,
    Number,
}

pub(super) struct Bitmap(pub Array<ENTRY_WORDS>);

/// A group holds the bits of 64 blocks.
struct Group<'a> {
    start: u64,
    coarse: &'a AtomicU64,
    coarse_bit: u64,
    fine: &'a AtomicU64,
    taken: &'a AtomicU64,
    cleared: &'a AtomicU64,
}

impl Group<'_> {
    fn is_coarsely_marked(&self) -> bool {
        self.coarse.load(SeqCst) & self.coarse_bit != 0
    }

    fn marked(&self) -> u64 {
        if self.is_coarsely_marked() { u64::MAX } else { self.fine.load(SeqCst) }
    }

    fn blocks(&self, mut bits: u64) -> impl Iterator<Item = u64> + use<> {
        let start = self.start;
        std::iter::from_fn(move || {
            let lowest = u64::from(bits.trailing_zeros());
            bits &= bits.checked_sub(1)?;
            Some(start.saturating_add(lowest.saturating_mul(BLOCK_BYTES)))
        })
    }
}

impl Bitmap {
    pub fn covering(bytes: u64) -> io::Result<Self> {
        let entries = bytes.div_ceil(ENTRY_BYTES).saturating_add(1);
        Array::new(entries.try_into().map_err(io::Error::other)?).map(Self)
    }

    pub fn covered_bytes(&self) -> u64 {
        (self.0.entries().len() as u64).saturating_sub(1).saturating_mul(ENTRY_BYTES)
    }

    pub fn field(&self, field: Field) -> &AtomicU64 {
        // The kernel makes no array without an entry.
        &self.0.entries()[0][field as usize]
    }

    fn groups(&self, range: Range<u64>) -> impl Iterator<Item = Group<'_>> {
        (range.start / WORD_BYTES..range.end.div_ceil(WORD_BYTES)).map_while(|index| {
            let entry = self.0.entries().get(1..)?.get(usize::try_from(index / 64).ok()?)?;
            let (coarse, words) = entry.split_first()?;
            let word = |part: usize| words.chunks(64).nth(part)?.get((index % 64) as usize);
            let (start, coarse_bit) = (index.saturating_mul(WORD_BYTES), 1 << (index % 64));
            Some(Group {
                start,
                coarse,
                coarse_bit,
                fine: word(0)?,
                taken: word(1)?,
                cleared: word(2)?,
            })
        })
    }

    fn all_groups(&self) -> impl Iterator<Item = Group<'_>> {
        self.groups(0..self.covered_bytes())
    }

    pub fn take(&self) {
        for group in self.all_groups() {
            if group.is_coarsely_marked() {
                group.taken.store(u64::MAX, SeqCst);
                group.coarse.fetch_and(!group.coarse_bit, SeqCst);
            }
            let fine = group.fine.load(SeqCst);
            if fine != 0 {
                group.taken.fetch_or(fine, SeqCst);
                group.fine.fetch_and(!fine, SeqCst);
            }
        }
    }

    /// Takes what a smaller bitmap has, and all from its end up to `size_bytes`.
    pub fn inherit(&self, smaller: &Self, size_bytes: u64) {
        for (group, old) in self.all_groups().zip(smaller.all_groups()) {
            group.taken.fetch_or(old.marked() | old.taken.load(SeqCst), SeqCst);
            group.cleared.fetch_or(old.cleared.load(SeqCst), SeqCst);
        }
        let unseen = self.groups(smaller.covered_bytes()..size_bytes);
        unseen.for_each(|group| group.taken.store(u64::MAX, SeqCst));
    }

    /// Returns the offsets of the taken blocks that begin in the range, in order.
    pub fn taken_blocks(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        let blocks =
            self.groups(range.clone()).flat_map(|group| group.blocks(group.taken.load(SeqCst)));
        blocks.filter(move |block| range.contains(block))
    }

    /// Takes the blocks that begin in the range, whether they have changed or not.
    pub fn take_range(&self, range: Range<u64>) {
        for group in self.groups(range.clone()) {
            let bits = (0..64).zip(group.blocks(u64::MAX)).filter(|(_, at)| range.contains(at));
            group.taken.fetch_or(bits.fold(0, |all, (bit, _)| all | 1 << bit), SeqCst);
        }
    }

    /// Takes all of each mebibyte of which a block is taken.
    pub fn widen_taken(&self) {
        const MEBIBYTES: [u64; 4] = [0xffff, 0xffff << 16, 0xffff << 32, 0xffff << 48];
        for group in self.all_groups() {
            let taken = group.taken.load(SeqCst);
            for bits in MEBIBYTES.into_iter().filter(|bits| taken & bits != 0) {
                group.taken.fetch_or(bits, SeqCst);
            }
        }
    }

    pub fn clear_taken(&self) {
        for group in self.all_groups() {
            group.cleared.fetch_or(group.taken.load(SeqCst), SeqCst);
            group.taken.store(0, SeqCst);
        }
    }

    pub fn retake_cleared(&self) {
        for group in self.all_groups() {
            group.taken.fetch_or(group.cleared.load(SeqCst), SeqCst);
        }
    }

    pub fn forget_cleared(&self) {
        self.all_groups().for_each(|group| group.cleared.store(0, SeqCst));
    }

    /// Counts the blocks that are marked or taken.
    pub fn changed_blocks(&self) -> u64 {
        let bits = |group: Group| (group.marked() | group.taken.load(SeqCst)).count_ones();
        self.all_groups().map(bits).map(u64::from).sum()
    }

    pub fn is_marked(&self, range: Range<u64>) -> bool {
        let overlaps =
            |block: u64| block < range.end && block.saturating_add(BLOCK_BYTES) > range.start;
        self.groups(range.clone()).any(|group| group.blocks(group.marked()).any(overlaps))
    }
}
