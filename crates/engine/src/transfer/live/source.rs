//! This module reads one volume, round after round. It holds the volume's lock only between
//! rounds, so that the volume can be mounted and unmounted meanwhile.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use holdfast_host::bulk::Reader;
use holdfast_host::tracking::BLOCK_BYTES;
use holdfast_model::VolumeId;

use super::Outrun;
use super::origin::Origin;
use super::sent::{EarlierCopy, MAX_CHUNK_BYTES, Sent, hash};
use super::witness::Witness;
use crate::store::{Volume, require_ready};
use crate::transfer::device::{first_used, read};
use crate::transfer::{CHECKPOINT_BYTES, Frame, SourceGuard};
use crate::{Error, Result};

/// After tracking has failed this often, the copy goes on with hashes alone.
const MAX_DOUBTS: u32 = 3;

/// This returns a device that shows the volume as it is now, for when the rounds cannot keep up.
pub(crate) type LastResort = fn(&Volume) -> Result<(PathBuf, Box<dyn SourceGuard>)>;

pub(crate) struct LiveSource {
    pub(super) origin: Origin,
    /// The reader comes before the witness, whose guard may remove the device. A move closes it
    /// between rounds, since an open device cannot be sealed.
    pub(super) reader: Option<Reader>,
    sent: Sent,
    pub(super) witness: Witness,
    pub last_resort: Option<LastResort>,
    doubts: u32,
    /// The next round cannot go by tracked changes.
    pub(super) must_read_all: bool,
    /// The round began with writes in flight, so its changes must be read once more.
    pub(super) keeps_changes: bool,
    /// The first round sends whole mebibytes, and leaves out the filesystem's free space.
    pub(super) is_for_backup: bool,
    round: Round,
    /// The last round that read everything spent this long reading.
    time_for_all: Duration,
    time_per_block: Duration,
}

#[derive(Default)]
struct Round {
    reads_all: bool,
    position: u64,
    /// All up to these offsets is known to need reading, and to hold data.
    wanted_end: u64,
    data_end: u64,
    read_bytes: u64,
    reading_time: Duration,
    bytes_since_data: u64,
    has_sent_changes: bool,
    /// Something that the round has read was written after its instant.
    is_torn: bool,
    /// These ranges are sent as zeros without being read.
    unused: Vec<Range<u64>>,
}

impl LiveSource {
    /// Opens a volume that is in use, and begins to track it.
    pub fn in_use(volume: &Volume) -> Result<Self> {
        let stack = volume.locked.stack()?.ok_or(Error::Busy)?;
        Self::with(volume, Witness::begin(volume, stack.base.number)?)
    }

    /// Opens a volume that is not in use, and keeps it so.
    pub fn idle(volume: Volume) -> Result<Self> {
        let mut source = Self::with(&volume, Witness::Still(Box::new(())))?;
        source.witness = Witness::Still(Box::new(Idle(volume)));
        Ok(source)
    }

    pub(super) fn with(volume: &Volume, witness: Witness) -> Result<Self> {
        Ok(Self {
            origin: Origin::of(volume),
            reader: Some(open_reader(volume)?),
            sent: Sent::new(volume.record.size_bytes),
            witness,
            last_resort: None,
            doubts: 0,
            must_read_all: true,
            keeps_changes: false,
            is_for_backup: false,
            round: Round::default(),
            time_for_all: Duration::MAX,
            time_per_block: Duration::from_micros(500),
        })
    }

    /// The receiver begins with the copy at this path, which was taken after this source was
    /// opened.
    pub fn begin_with(&mut self, earlier: &Path) -> Result<()> {
        let reader = Reader::open(earlier)?;
        self.sent.begin_with(Box::new(move |range| Ok(hash(&read(&reader, range)?))));
        self.must_read_all = false;
        Ok(())
    }

    /// The first round compares everything with the receiver's earlier copy, chunk by chunk in order.
    pub fn compare_with(&mut self, earlier: EarlierCopy) {
        self.sent.begin_with(earlier);
    }

    /// The receiver lacks nothing but the tracked changes.
    pub fn send_only_changes(&mut self) {
        self.sent.drop_hashes();
        self.must_read_all = false;
    }

    /// Ties the tracked changes to a series that begins with this copy. No receiver has that series
    /// until it has the copy, so this is right even if its answer is lost.
    pub fn begin_series(&self, series: u64) {
        self.witness.watch().inspect(|watch| watch.set_base(Some((series, 0))));
    }

    /// Prepares to compare everything, which needs the hashes of what the receiver has.
    fn fall_back_on_hashes(&mut self) -> Result<()> {
        self.witness.watch().inspect(|watch| watch.set_base(None));
        self.must_read_all = true;
        match self.sent.has_hashes() {
            true => Ok(()),
            false => Err(Error::CopyBroken("its tracked changes cannot be trusted")),
        }
    }

    pub(super) fn id(&self) -> VolumeId {
        self.origin.id
    }

    /// Returns why changes are not tracked, if they would be needed.
    pub fn untracked(&self) -> Option<&str> {
        if let Witness::Hashed { why, .. } = &self.witness { Some(why) } else { None }
    }

    /// Finds out what has happened to the volume, and returns it locked if it is still in use.
    pub(super) fn review(&mut self) -> Result<Option<Volume>> {
        if matches!(self.witness, Witness::Ended(_) | Witness::Still(_)) {
            return Ok(None);
        }
        let volume = self.origin.lock_unchanged()?;
        require_ready(&volume.record)?;
        let Some(stack) = volume.locked.stack()? else {
            volume.prove_unused()?;
            self.fall_back_on_hashes()?;
            self.witness = Witness::Still(Box::new(Idle(volume)));
            return Ok(None);
        };
        if let Some(doubt) = self.witness.doubt()? {
            self.distrust(&volume, &doubt)?;
        }
        if let Witness::Hashed { device, .. } = &mut self.witness {
            *device = stack.base.number;
        }
        Ok(Some(volume))
    }

    /// Drops the tracked changes. The next round compares everything.
    pub(super) fn distrust(&mut self, volume: &Volume, doubt: &str) -> Result<()> {
        tracing::warn!(volume = %self.id(), doubt, "comparing hashes of the whole volume");
        let device = volume.locked.stack()?.ok_or(Error::Busy)?.base.number;
        self.fall_back_on_hashes()?;
        self.witness = Witness::hashed(device, &doubt);
        self.doubts = self.doubts.saturating_add(1);
        if self.doubts < MAX_DOUBTS {
            match Witness::begin(volume, device) {
                Err(Error::CannotCopyInUse(why)) => self.give_up(volume, why)?,
                witness => self.witness = witness?,
            }
        }
        Ok(())
    }

    /// Goes on from the last resort's device if there is one, or else fails.
    pub(super) fn give_up(&mut self, volume: &Volume, why: Outrun) -> Result<()> {
        let Some(last_resort) = self.last_resort.take() else {
            return Err(Error::CannotCopyInUse(why));
        };
        self.fall_back_on_hashes()?;
        tracing::warn!(volume = %self.id(), %why, "reading a temporary snapshot");
        let (device, guard) = match last_resort(volume) {
            Err(Error::NoSpace { .. }) => return Err(Error::CannotCopyInUse(why)),
            outcome => outcome?,
        };
        self.reader = Some(Reader::open(&device)?);
        self.witness = Witness::Still(guard);
        Ok(())
    }

    /// Returns a number that grows whenever the source must be read again for a reason that says
    /// nothing about its workload.
    pub(super) fn setbacks(&self) -> u32 {
        self.doubts.saturating_add(matches!(self.witness, Witness::Still(_)).into())
    }

    pub(super) fn will_read_all(&self) -> bool {
        self.must_read_all || self.untracked().is_some()
    }

    /// Returns how many bytes the next round has to read, and how long that should take.
    pub(super) fn backlog(&self) -> (u64, Duration) {
        if self.will_read_all() {
            return (self.origin.size_bytes, self.time_for_all);
        }
        let bytes = self.witness.changed_bytes();
        let blocks = (bytes / BLOCK_BYTES).try_into().unwrap_or(u32::MAX);
        (bytes, self.time_per_block.saturating_mul(blocks))
    }

    /// Begins a round from the witness's last take, and returns its first frames.
    pub(super) fn begin_round(&mut self) -> Vec<Frame> {
        let is_first = self.round.position == 0;
        self.round = Round { reads_all: self.will_read_all(), ..Round::default() };
        if is_first && self.is_for_backup {
            self.witness.watch().inspect(|watch| watch.widen_taken());
        }
        if is_first { Vec::new() } else { vec![Frame::Round] }
    }

    /// Leaves the free space out of a backup's first round, which has just begun. Whatever is put
    /// there from now on is tracked.
    pub(super) fn skip_free_space(&mut self, volume: &Volume) -> Result<()> {
        let is_first = !self.sent.is_complete && self.round.position == 0;
        if self.is_for_backup && is_first && self.witness.watch().is_some() {
            self.round.unused = volume.free_space(MAX_CHUNK_BYTES)?;
            // The disk may not show yet that the space is free, so a round must follow a sync.
            self.round.is_torn |= !self.round.unused.is_empty();
        }
        Ok(())
    }

    /// Reads a little more of the round. Returns frames and the memory that they hold, or `None`
    /// when the round is complete.
    pub(super) fn step(&mut self) -> Result<Option<(Vec<Frame>, u64)>> {
        let (start, size_bytes, began) =
            (self.round.position, self.origin.size_bytes, Instant::now());
        if start >= size_bytes {
            return Ok(None);
        }
        let (mut frames, read_bytes) = match self.next_wanted() {
            wanted if wanted.start > start => {
                self.round.position = wanted.start;
                (vec![Frame::Unchanged(start..wanted.start)], 0)
            }
            wanted => self.read_from(wanted)?,
        };
        let round = &mut self.round;
        round.read_bytes = round.read_bytes.saturating_add(read_bytes);
        round.reading_time = round.reading_time.saturating_add(began.elapsed());
        // Zeros are not sent over the network, so a long run of them would look like silence.
        let only_zeros = frames.iter().all(|frame| matches!(frame, Frame::Zero(_)));
        round.bytes_since_data =
            if only_zeros { round.bytes_since_data.saturating_add(read_bytes) } else { 0 };
        if round.position >= size_bytes {
            self.end_round();
        } else if round.bytes_since_data >= CHECKPOINT_BYTES {
            round.bytes_since_data = 0;
            frames.push(Frame::Checkpoint(round.position));
        }
        Ok(Some((frames, read_bytes)))
    }

    /// Returns the next range that the round must read, which is empty at the end of the volume.
    fn next_wanted(&mut self) -> Range<u64> {
        let (start, size_bytes) = (self.round.position, self.origin.size_bytes);
        let wanted = match self.witness.watch() {
            _ if self.round.reads_all => Some(start..size_bytes),
            _ if start < self.round.wanted_end => Some(start..self.round.wanted_end),
            watch => watch.and_then(|watch| watch.taken(start..size_bytes).next()),
        };
        wanted
            .inspect(|wanted| self.round.wanted_end = wanted.end)
            .unwrap_or(size_bytes..size_bytes)
    }

    /// Reads the beginning of the range, or passes a hole there.
    fn read_from(&mut self, wanted: Range<u64>) -> Result<(Vec<Frame>, u64)> {
        let (chunk_bytes, start) = (self.sent.chunk_bytes, wanted.start);
        let read_end = start.saturating_add(1).next_multiple_of(MAX_CHUNK_BYTES).min(wanted.end);
        let reader = self.reader.as_ref().ok_or(Error::CopyBroken("its source is not open"))?;
        let mut hole_end = first_used(wanted.clone(), &self.round.unused).start.min(wanted.end);
        // Looking for the end of a file's data can take longer than a small read.
        if hole_end == start && start >= self.round.data_end && read_end < wanted.end {
            let data = reader.next_data(wanted.clone())?;
            let before = |at: u64| at.saturating_sub(at.checked_rem(chunk_bytes).unwrap_or(0));
            hole_end = data.as_ref().map_or(wanted.end, |data| before(data.start));
            self.round.data_end = data.map_or(0, |data| data.end);
        }
        let (range, bytes) = if hole_end > start {
            (start..hole_end, None)
        } else {
            (start..read_end, Some(read(reader, start..read_end)?))
        };
        let read_bytes = bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
        self.round.position = range.end;
        self.round.is_torn |= self.witness.has_changed(range.clone());
        let frames = self.sent.update(range, bytes)?;
        self.round.has_sent_changes |=
            frames.iter().any(|frame| !matches!(frame, Frame::Unchanged(_)));
        Ok((frames, read_bytes))
    }

    fn end_round(&mut self) {
        let Round { reads_all, read_bytes, reading_time, .. } = self.round;
        if reads_all {
            (self.time_for_all, self.must_read_all) = (reading_time, false);
        }
        let blocks = u32::try_from(read_bytes / BLOCK_BYTES).unwrap_or(u32::MAX);
        self.time_per_block = reading_time.checked_div(blocks).unwrap_or(self.time_per_block);
        self.sent.is_complete = true;
        if let Some(watch) = self.witness.watch()
            && !self.keeps_changes
        {
            watch.clear_taken();
        }
    }

    /// Returns whether the completed round has left the receiver with the round's instant.
    pub(super) fn has_sent_instant(&self, is_frozen: bool) -> Result<bool> {
        Ok(!self.round.is_torn && self.witness.confirms(is_frozen, self.round.has_sent_changes)?)
    }

    /// Releases a device that only this copy has kept active.
    pub(super) fn close(self) {
        let origin = &self.origin;
        let volume = origin.pool.needs_device_for_io().then(|| origin.lock(Duration::ZERO).ok());
        drop(self);
        drop(volume.flatten().map(Idle));
    }

    /// Returns how much the round has yet to pass.
    pub(super) fn rest_of_round(&self) -> u64 {
        self.origin.size_bytes.saturating_sub(self.round.position)
    }
}

pub(super) fn open_reader(volume: &Volume) -> Result<Reader> {
    Ok(Reader::open(&volume.pool().data_path(volume.id())?.path)?)
}

/// Nothing can mount a volume whose lock is held.
pub(super) struct Idle(pub Volume);

impl SourceGuard for Idle {}
impl SourceGuard for () {}

impl Drop for Idle {
    fn drop(&mut self) {
        if let Err(error) = self.0.locked.release_if_abandoned(self.0.record.access) {
            tracing::info!(%error, "what a copy has used is left to the next sweep");
        }
    }
}
