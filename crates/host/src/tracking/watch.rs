//! A watch tells one reader which blocks of one device have changed, and whether to believe that.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::bitmap::{Bitmap, Bitmaps, Field};
use super::counters::{self, Counters};
use super::{BLOCK_BYTES, program};
use crate::step::{poll, step};
use crate::sys::bpf::Key;
use crate::{DeviceNumber, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audit {
    /// Every write since the baseline was seen and has completed. The number changes with any
    /// further write.
    Settled(u64),
    /// Writes are in flight, so the counts cannot be compared yet.
    Busy,
    /// The bitmap must not be used.
    Failed(Doubt),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    #[error("the kernel has counted writes that tracking did not see")]
    MissedWrites,
    #[error("the device has been removed since tracking began")]
    DeviceGone,
    #[error("tracking has no point from which it counts")]
    NoBaseline,
}

pub struct Watch {
    pub(super) device: DeviceNumber,
    pub(super) reader: u8,
    pub(super) bitmaps: Bitmaps,
    pub(super) bitmap: Bitmap,
    /// A pinned watch has no link of its own.
    pub(super) _link: Option<OwnedFd>,
}

pub(super) fn key(device: DeviceNumber, reader: u8) -> Key {
    [device.major << 20 | device.minor, reader.into()]
}

pub(super) fn device_in([number, _]: Key) -> DeviceNumber {
    DeviceNumber { major: number >> 20, minor: number & 0xf_ffff }
}

fn size_of_device(device: DeviceNumber) -> io::Result<u64> {
    let sectors = std::fs::read_to_string(counters::directory(device).join("size"))?;
    Ok(sectors.trim().parse::<u64>().map_err(io::Error::other)?.saturating_mul(512))
}

impl Bitmap {
    pub(super) fn identity(&self) -> [u64; 2] {
        [Field::Incarnation, Field::DiskSequence].map(|field| self.field(field).load(SeqCst))
    }

    fn for_device(device: DeviceNumber, identity: [u64; 2]) -> io::Result<Self> {
        let bitmap = Self::covering(size_of_device(device)?)?;
        bitmap.field(Field::Incarnation).store(identity[0], SeqCst);
        bitmap.field(Field::DiskSequence).store(identity[1], SeqCst);
        Ok(bitmap)
    }
}

impl Watch {
    /// Starts a watch that ends when it is dropped, or with this process. It needs a baseline.
    pub fn start(device: DeviceNumber) -> Result<Self> {
        let bitmaps = step("make a BPF map for", &counters::directory(device), || Bitmaps::new(1))?;
        let link = program::attach(&bitmaps, 1)?;
        Self::start_in(bitmaps, device, 0, Some(link))
    }

    pub(super) fn start_in(
        bitmaps: Bitmaps,
        device: DeviceNumber,
        reader: u8,
        _link: Option<OwnedFd>,
    ) -> Result<Self> {
        counters::require_enabled(device)?;
        step("begin to track", &counters::directory(device), || {
            let counters = Counters::read(device)?.ok_or(rustix::io::Errno::NODEV)?;
            let bitmap = Bitmap::for_device(device, counters.identity)?;
            bitmaps.insert(key(device, reader), &bitmap.0)?;
            Ok(Self { device, reader, bitmaps, bitmap, _link })
        })
    }

    pub fn seen_sectors(&self) -> u64 {
        self.bitmap.field(Field::SeenSectors).load(SeqCst)
    }

    /// Waits for moments with no write in flight, and lets audits count from there. Returns
    /// whether there was one. The reader must then read the whole device.
    ///
    /// A write that has been submitted but is not yet in flight makes a sample too low, which would
    /// fail the next audit. The baseline is therefore the highest of several samples.
    pub fn set_baseline(&self, timeout: Duration) -> Result<bool> {
        const ENOUGH_MOMENTS: usize = 8;
        const ENOUGH_TIME: Duration = Duration::from_millis(50);
        // The program's count tells one moment from another.
        let (began, mut moments, mut highest) = (Instant::now(), HashSet::new(), None);
        let sample = || {
            let seen = self.seen_sectors();
            let (first, second) = (Counters::read(self.device)?, Counters::read(self.device)?);
            let is_still = first == second && seen == self.seen_sectors();
            if let Some(idle) = second.filter(|now| is_still && !now.has_writes_in_flight) {
                moments.insert(seen);
                highest = highest.max(Some(idle.sectors.wrapping_sub(seen).cast_signed()));
            }
            Ok(highest.filter(|_| moments.len() >= ENOUGH_MOMENTS || began.elapsed() > ENOUGH_TIME))
        };
        step("count the writes of", &counters::directory(self.device), || poll(timeout, sample))?;
        if let Some(baseline) = highest {
            self.bitmap.field(Field::Baseline).store(baseline.cast_unsigned(), SeqCst);
            self.bitmap.field(Field::HasBaseline).store(1, SeqCst);
        }
        Ok(highest.is_some())
    }

    /// Compares the program's count with the kernel's, and waits for writes in flight for at most
    /// `timeout`.
    pub fn audit(&self, timeout: Duration) -> Result<Audit> {
        let attempt = || Ok(Some(self.audit_now()?).filter(|audit| *audit != Audit::Busy));
        let path = counters::directory(self.device);
        Ok(step("audit the writes of", &path, || poll(timeout, attempt))?.unwrap_or(Audit::Busy))
    }

    fn audit_now(&self) -> io::Result<Audit> {
        if self.bitmap.field(Field::HasBaseline).load(SeqCst) == 0 {
            return Ok(Audit::Failed(Doubt::NoBaseline));
        }
        let seen_before = self.seen_sectors();
        let counters = Counters::read(self.device)?;
        let Some(counters) = counters.filter(|now| now.identity == self.bitmap.identity()) else {
            return Ok(Audit::Failed(Doubt::DeviceGone));
        };
        // The program counts a write before the kernel does, so the kernel can never be ahead.
        let (seen, has_missed) = (self.seen_sectors(), self.bitmap.field(Field::HasMissedWrites));
        let counted =
            counters.sectors.wrapping_sub(self.bitmap.field(Field::Baseline).load(SeqCst));
        if counted > seen || has_missed.load(SeqCst) != 0 {
            has_missed.store(1, SeqCst);
            return Ok(Audit::Failed(Doubt::MissedWrites));
        }
        let is_settled = counted == seen && seen == seen_before && !counters.has_writes_in_flight;
        Ok(if is_settled { Audit::Settled(seen) } else { Audit::Busy })
    }

    /// Adds the blocks that have changed to the taken ones. A block is marked when its write is
    /// submitted, so these may be read only after an audit has settled.
    pub fn take(&mut self) -> Result<()> {
        step("take the changes of", &counters::directory(self.device), || {
            if size_of_device(self.device)? > self.bitmap.covered_bytes() {
                self.follow_growth()?;
            }
            self.bitmap.take();
            Ok(())
        })
    }

    /// Does the same as [`Self::take`], for a device that has been removed.
    pub fn take_last(&mut self) {
        self.bitmap.take();
    }

    /// The baseline is copied last, so that a kill in here fails the next audit. The base is not
    /// copied, since it named a smaller device.
    fn follow_growth(&mut self) -> io::Result<()> {
        let larger = Bitmap::for_device(self.device, self.bitmap.identity())?;
        self.bitmaps.insert(key(self.device, self.reader), &larger.0)?;
        let smaller = std::mem::replace(&mut self.bitmap, larger);
        self.bitmap.inherit(&smaller, size_of_device(self.device)?);
        for field in
            [Field::SeenSectors, Field::HasMissedWrites, Field::Baseline, Field::HasBaseline]
        {
            self.bitmap.field(field).fetch_add(smaller.field(field).load(SeqCst), SeqCst);
        }
        Ok(())
    }

    /// Returns the taken parts of a range that begins with a block, in order.
    pub fn taken(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (limit, mut blocks) = (within.end, self.bitmap.taken_blocks(within).peekable());
        std::iter::from_fn(move || {
            let start = blocks.next()?;
            let mut end = start.saturating_add(BLOCK_BYTES);
            while blocks.next_if_eq(&end).is_some() {
                end = end.saturating_add(BLOCK_BYTES);
            }
            Some(start..end.min(limit))
        })
    }

    /// Takes the blocks that begin in the range, whether they have changed or not.
    pub fn take_range(&self, range: Range<u64>) {
        self.bitmap.take_range(range);
    }

    /// Takes all of each mebibyte of which a block is taken.
    pub fn widen_taken(&self) {
        self.bitmap.widen_taken();
    }

    /// Clears the taken blocks. The reader calls this once it has read them.
    pub fn clear_taken(&self) {
        self.bitmap.clear_taken();
    }

    /// Takes again what has been cleared since the last [`Self::set_base`]. A reader calls this
    /// when its receiver may have dropped those blocks.
    pub fn retake_cleared(&self) {
        self.bitmap.retake_cleared();
    }

    /// Returns the series and the number that the reader has last set.
    pub fn base(&self) -> Option<(u64, u64)> {
        let [series, number] =
            [Field::Series, Field::Number].map(|at| self.bitmap.field(at).load(SeqCst));
        (series != 0).then_some((series, number))
    }

    /// Notes what the changes are now relative to, and forgets the cleared blocks. A kill in here
    /// leaves no base.
    pub fn set_base(&self, base: Option<(u64, u64)>) {
        let (series, number) = base.unwrap_or_default();
        self.bitmap.field(Field::Series).store(0, SeqCst);
        self.bitmap.forget_cleared();
        self.bitmap.field(Field::Number).store(number, SeqCst);
        self.bitmap.field(Field::Series).store(series, SeqCst);
    }

    /// Returns how much would be among the taken blocks after a [`Self::take`].
    pub fn changed_bytes(&self) -> u64 {
        self.bitmap.changed_blocks().saturating_mul(BLOCK_BYTES)
    }

    /// Returns whether a write to the range has been submitted since the last [`Self::take`].
    pub fn has_changed(&self, range: Range<u64>) -> bool {
        self.bitmap.is_marked(range)
    }
}
