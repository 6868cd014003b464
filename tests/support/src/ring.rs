//! A ring is a file whose slots are overwritten in turn with numbered records.
//!
//! At any instant it has the latest records and no others. An image whose parts are from different
//! instants has a gap in its numbers, so it can be told from a whole one without any other knowledge.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::Rng;

const SLOTS: u64 = 24;
/// Each slot is in another of the pieces by which changes are tracked and backed up.
const SLOT_BYTES: u64 = 1 << 20;
const RECORD_BYTES: usize = 4096;
pub const BYTES: u64 = SLOTS * SLOT_BYTES;

/// The default is the position of a ring that has no record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub number: u64,
    /// Each start of a writer is another run. After a rollback, numbers repeat in a new run.
    pub run: u64,
}

impl Position {
    /// Successive records lie far apart, so that a copy in order meets them out of order.
    fn offset(self) -> u64 {
        ((self.number % SLOTS).saturating_mul(7) % SLOTS).saturating_mul(SLOT_BYTES)
    }

    fn record(self) -> Vec<u8> {
        let mut record = [self.number, self.run].map(u64::to_le_bytes).concat();
        let mut chance = Rng::with_seed(self.number ^ self.run);
        record.resize_with(RECORD_BYTES, || chance.u8(..));
        record
    }

    pub fn write(self, ring: &File) -> io::Result<()> {
        ring.write_all_at(&self.record(), self.offset()).and_then(|()| ring.sync_data())
    }
}

#[derive(Debug)]
pub enum Flaw {
    Unreadable(io::Error),
    Torn(String),
}

fn read_slot(ring: &File, offset: u64) -> Result<Option<Position>, Flaw> {
    let mut record = [0; RECORD_BYTES];
    match ring.read_exact_at(&mut record, offset) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
        outcome => outcome.map_err(Flaw::Unreadable)?,
    }
    let (words, _) = record.as_chunks();
    let [number, run] = [words[0], words[1]].map(u64::from_le_bytes);
    let position = Position { number, run };
    if record == [0; RECORD_BYTES] {
        Ok(None)
    } else if position.offset() == offset && position.record() == record {
        Ok(Some(position))
    } else {
        Err(Flaw::Torn(format!("the record at {offset} is damaged")))
    }
}

/// Returns the ring's records in order.
fn read(ring: &File) -> Result<Vec<Position>, Flaw> {
    let slots = (0..SLOTS).map(|slot| read_slot(ring, slot.saturating_mul(SLOT_BYTES)));
    let mut records = slots.filter_map(Result::transpose).collect::<Result<Vec<_>, _>>()?;
    records.sort_unstable();
    let last = records.last().map_or(0, |record| record.number);
    let latest = last.saturating_sub(SLOTS).saturating_add(1)..=last;
    if records.iter().map(|record| record.number).eq(latest) {
        Ok(records)
    } else {
        Err(Flaw::Torn(format!("a ring has a gap: {records:?}")))
    }
}

/// Returns the last record that all the rings have. A writer gives each record to one ring after
/// the other, so at any instant the first is at most one record ahead of the last.
pub fn examine(rings: &[File]) -> Result<Position, Flaw> {
    let all = rings.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let ends: Vec<_> = all.iter().map(|ring| ring.last().copied().unwrap_or_default()).collect();
    let common = ends.last().copied().unwrap_or_default();
    let agrees = |(ring, end): (&Vec<Position>, &Position)| {
        (common.number == 0 || ring.contains(&common))
            && end.number <= common.number.saturating_add(1)
    };
    if all.iter().zip(&ends).all(agrees) {
        Ok(common)
    } else {
        Err(Flaw::Torn(format!("the rings show different instants: {ends:?}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(numbers: impl IntoIterator<Item = u64>, run: u64) -> File {
        let file = tempfile::tempfile().unwrap();
        for position in numbers.into_iter().map(|number| Position { number, run }) {
            file.write_all_at(&position.record(), position.offset()).unwrap();
        }
        file
    }

    fn is_torn(rings: &[File]) -> bool {
        matches!(examine(rings), Err(Flaw::Torn(_)))
    }

    #[test]
    fn rings_of_one_instant_are_whole() {
        for (first, last) in [(0, 0), (1, 0), (5, 5), (100, 99)] {
            assert_eq!(examine(&[ring(1..=first, 9), ring(1..=last, 9)]).unwrap().number, last);
        }
    }

    #[test]
    fn a_missed_write_a_damaged_record_another_instant_and_another_run_are_torn() {
        assert!((77..100).all(|missed| is_torn(&[ring((1..=100).filter(|n| *n != missed), 9)])));
        let damaged = ring(1..=30, 9);
        damaged.write_all_at(&[0; 512], 512).unwrap();
        assert!(is_torn(&[damaged]));
        assert!(is_torn(&[ring(1..=52, 9), ring(1..=50, 9)]));
        assert!(is_torn(&[ring(1..=50, 9), ring(1..=51, 9)]));
        assert!(is_torn(&[ring(1..=50, 9), ring(1..=50, 8)]));
    }
}
