//! The log that `dm-log-writes` keeps: each write, in the order in which it became durable.

use std::fs::File;
use std::os::unix::fs::FileExt;

const MAGIC: u64 = 0x6a_7366_7773_6872;
const FLUSH: u64 = 1;
const FORCED: u64 = 2;
const DISCARD: u64 = 4;
const MARK: u64 = 8;

pub struct Entry {
    /// Where on the disk.
    offset: u64,
    /// Where in the log.
    data: std::ops::Range<u64>,
    /// A power cut just after it could leave the disk as the log has it up to here.
    pub is_flush_point: bool,
    pub is_mark: bool,
}

impl Entry {
    pub fn has_data(&self) -> bool {
        !self.data.is_empty()
    }

    fn bytes(&self, log: &File) -> Vec<u8> {
        let mut bytes = vec![0; usize::try_from(self.data.end - self.data.start).unwrap()];
        log.read_exact_at(&mut bytes, self.data.start).unwrap();
        bytes
    }

    /// Whether it is a write of less than 256 KiB that has these bytes.
    pub fn writes(&self, log: &File, part: impl AsRef<[u8]>) -> bool {
        let part = part.as_ref();
        self.data.end - self.data.start < 256 << 10
            && self.bytes(log).windows(part.len()).any(|window| window == part)
    }

    pub fn replay(&self, log: &File, disk: &File, start: u64) {
        disk.write_all_at(&self.bytes(log), start + self.offset).unwrap();
    }
}

pub fn read(log: &File) -> Vec<Entry> {
    let header = |at: u64| -> [u64; 4] {
        let mut bytes = [0; 32];
        log.read_exact_at(&mut bytes, at).unwrap();
        std::array::from_fn(|index| u64::from_le_bytes(*bytes[index * 8..].first_chunk().unwrap()))
    };
    let [magic, _version, count, sector_bytes] = header(0);
    let sector_bytes = sector_bytes & u64::from(u32::MAX);
    assert_eq!(magic, MAGIC);
    let mut at = sector_bytes;
    let entry = |_| {
        let [sector, sectors, flags, _] = header(at);
        // A discard promises nothing of the contents, so the old ones may stay.
        let length = if flags & DISCARD == 0 { sectors * sector_bytes } else { 0 };
        let data = at + sector_bytes..at + sector_bytes + length;
        at = data.end;
        let (is_flush_point, is_mark) = (flags & (FLUSH | FORCED) != 0, flags & MARK != 0);
        Entry { offset: sector * sector_bytes, data, is_flush_point, is_mark }
    };
    (0..count).map(entry).collect()
}
