//! These tests copy between sources and sinks in memory.
#![allow(clippy::arithmetic_side_effects, clippy::cast_possible_truncation)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use holdfast_test_support::Rng;
use parking_lot::Mutex;

use super::device::first_used;
use super::*;
use crate::Error;

const BLOCK: u64 = 4096;
const MIB: u64 = 1 << 20;
const JUNK: u8 = 0xee;

/// Each block is a hole, or is filled with one byte.
#[derive(Clone, Default)]
struct Source {
    blocks: Vec<Option<u8>>,
    has_changed: bool,
    read_to: Arc<AtomicU64>,
}

fn blocks_of(range: &Range<u64>) -> Range<usize> {
    (range.start / BLOCK) as usize..(range.end / BLOCK) as usize
}

fn expand(blocks: impl Iterator<Item = u8>) -> Bytes {
    blocks.map(|byte| [byte; BLOCK as usize]).collect::<Vec<_>>().concat().into()
}

impl Source {
    fn of(runs: &[(Option<u8>, u64)]) -> Self {
        let run = |&(block, bytes): &(Option<u8>, u64)| vec![block; (bytes / BLOCK) as usize];
        Self { blocks: runs.iter().flat_map(run).collect(), ..Self::default() }
    }

    fn random(rng: &mut Rng) -> Self {
        let runs = (0..rng.usize(1..12)).map(|_| {
            let block = [None, Some(0), Some(rng.u8(1..JUNK))][rng.usize(..3)];
            (block, BLOCK * rng.u64(1..400))
        });
        Self::of(&runs.collect::<Vec<_>>())
    }

    fn size(&self) -> u64 {
        self.blocks.len() as u64 * BLOCK
    }

    fn frames(&self) -> Vec<Frame> {
        send(self.clone(), 0..self.size()).frames.map(Result::unwrap).collect()
    }
}

impl BlockSource for Source {
    fn next_extent(&self, range: Range<u64>) -> Result<Option<Range<u64>>> {
        let is_data = |index: &usize| self.blocks[*index].is_some();
        let mut data = blocks_of(&range).skip_while(|index| !is_data(index)).take_while(is_data);
        let first = data.next();
        Ok(first
            .map(|first| first as u64 * BLOCK..(data.last().unwrap_or(first) as u64 + 1) * BLOCK))
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.read_to.store(range.end, Ordering::SeqCst);
        Ok(expand(self.blocks[blocks_of(&range)].iter().map(|block| block.unwrap())))
    }

    fn confirm(&self) -> Result<()> {
        if self.has_changed { Err(Error::OwnershipChanged) } else { Ok(()) }
    }
}

/// The sink begins full of an earlier volume's bytes, and keeps only what was synced through a
/// power cut.
struct Sink {
    source: Source,
    cached: Mutex<Vec<u8>>,
    durable: Mutex<Vec<u8>>,
    checkpoints: Mutex<Vec<u64>>,
    /// This is the furthest that the source had read beyond a write.
    lead: AtomicU64,
}

impl Sink {
    fn for_copy_of(source: &Source) -> Self {
        let junk = || Mutex::new(vec![JUNK; source.blocks.len()]);
        let (checkpoints, lead) = Default::default();
        Self { source: source.clone(), cached: junk(), durable: junk(), checkpoints, lead }
    }

    fn take(&self, stream: FrameStream, from: u64, timeout: Duration) -> Result<()> {
        receive(stream, self, from..self.source.size(), timeout, |offset| {
            let expected = self.source.blocks[blocks_of(&(0..offset))].iter();
            assert!(
                expected
                    .zip(&*self.durable.lock())
                    .all(|(block, byte)| block.unwrap_or(0) == *byte)
            );
            self.checkpoints.lock().push(offset);
            Ok(())
        })
    }

    fn copy_from(&self, from: u64) -> Result<()> {
        self.take(send(self.source.clone(), from..self.source.size()), from, IDLE_TIMEOUT)
    }

    fn is_complete(&self) -> bool {
        self.checkpoints.lock().last() == Some(&self.source.size())
    }
}

impl BlockSink for Sink {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let range = offset..offset + bytes.len() as u64;
        self.lead.fetch_max(
            self.source.read_to.load(Ordering::SeqCst).saturating_sub(range.end),
            Ordering::SeqCst,
        );
        let firsts: Vec<_> = bytes.iter().step_by(BLOCK as usize).copied().collect();
        self.cached.lock()[blocks_of(&range)].copy_from_slice(&firsts);
        Ok(())
    }

    fn zero(&self, range: Range<u64>) -> Result<()> {
        self.cached.lock()[blocks_of(&range)].fill(0);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        self.durable.lock().clone_from(&self.cached.lock());
        Ok(())
    }

    fn read_back(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(expand(self.durable.lock()[blocks_of(&range)].iter().copied()))
    }
}

fn stream(frames: impl IntoIterator<Item = Frame, IntoIter: Send + 'static>) -> FrameStream {
    FrameStream { frames: Box::new(frames.into_iter().map(Ok)), cancellation: Default::default() }
}

fn for_random_sources(mut check: impl FnMut(&Source, &mut Rng)) {
    let mut rng = holdfast_test_support::chance(2);
    (0..holdfast_test_support::size(30, 2000))
        .for_each(|_| check(&Source::random(&mut rng), &mut rng));
}

#[test]
fn promise_6_a_copy_is_exact_and_shows_nothing_of_what_the_sink_held() {
    for_random_sources(|source, _| {
        let sink = Sink::for_copy_of(source);
        sink.copy_from(0).unwrap();
        assert!(sink.is_complete());
    });
}

#[test]
fn promise_5_no_copy_is_complete_if_a_frame_is_lost_repeated_or_damaged() {
    for_random_sources(|source, rng| {
        let whole = source.frames();
        let at = rng.usize(..whole.len());
        let (mut lost, mut repeated, mut damaged) = (whole.clone(), whole.clone(), whole.clone());
        lost.remove(at);
        repeated.insert(0, whole[0].clone());
        let data = damaged.iter_mut().find_map(|frame| match frame {
            Frame::Data { bytes, .. } => Some(bytes),
            _ => None,
        });
        let is_damaged = data.map(|bytes| *bytes = vec![JUNK; bytes.len()].into()).is_some();
        let early = vec![whole[0].clone(), Frame::Commit(0)];
        let uncommitted = [&whole[..whole.len() - 1], &[Frame::Checkpoint(source.size())]].concat();
        for frames in
            [lost, repeated, early, uncommitted].into_iter().chain(is_damaged.then_some(damaged))
        {
            let sink = Sink::for_copy_of(source);
            sink.take(stream(frames), 0, IDLE_TIMEOUT).unwrap_err();
            assert!(!sink.is_complete());
        }
    });
}

#[test]
fn a_later_round_overwrites_an_earlier_one_and_only_then_may_leave_a_range_unchanged() {
    let data = |offset, byte| {
        let bytes = expand([byte].into_iter());
        Frame::Data { offset, checksum: crc32fast::hash(&bytes), bytes }
    };
    let end = 3 * BLOCK;
    let first = [data(0, 1), data(BLOCK, 2), data(2 * BLOCK, 3), Frame::Round];
    let second = [Frame::Zero(0..BLOCK), Frame::Unchanged(BLOCK..2 * BLOCK), data(2 * BLOCK, 4)];
    let third = [Frame::Round, Frame::Unchanged(0..end), Frame::Commit(end)];
    let take = |frames: Vec<Frame>| {
        let (sink, mut offsets) = (Sink::for_copy_of(&Source::of(&[(None, end)])), Vec::new());
        let note = |offset| {
            offsets.push(offset);
            Ok(())
        };
        receive(stream(frames), &sink, 0..end, IDLE_TIMEOUT, note)
            .map(|()| (sink.durable.into_inner(), offsets))
    };
    // The caller hears of each round that has written, so that it can check its space.
    assert_eq!(
        take([&first[..], &second, &third].concat()).unwrap(),
        (vec![0, 2, 4], vec![0, 0, end])
    );
    take([&second[..], &third].concat()).unwrap_err();
    take([&first[1..], &second, &third].concat()).unwrap_err();
    take([&first[..], &second[..2], &third].concat()).unwrap_err();
}

#[test]
fn promise_5_no_copy_is_complete_if_its_source_has_changed() {
    let sink = Sink::for_copy_of(&Source { has_changed: true, ..Source::of(&[(Some(1), MIB)]) });
    assert!(matches!(sink.copy_from(0), Err(Error::OwnershipChanged)));
    assert!(!sink.is_complete());
}

#[test]
fn a_copy_reports_its_progress_and_resumes_from_it_after_a_power_cut() {
    let source =
        Source::of(&[(Some(1), 66 * MIB), (Some(0), 66 * MIB), (None, MIB), (Some(2), MIB)]);
    let sink = Sink::for_copy_of(&source);
    let cut_short = send(source.clone(), 0..source.size()).frames.map(Result::unwrap).take(70);
    sink.take(stream(cut_short), 0, IDLE_TIMEOUT).unwrap_err();
    assert_eq!(*sink.checkpoints.lock(), [64 * MIB]);

    sink.cached.lock().clone_from(&sink.durable.lock());
    sink.copy_from(64 * MIB).unwrap();
    assert_eq!(*sink.checkpoints.lock(), [64 * MIB, 130 * MIB, 134 * MIB]);
}

#[test]
fn the_source_is_never_read_far_ahead_of_the_sink() {
    let sink = Sink::for_copy_of(&Source::of(&[(Some(1), 40 * MIB)]));
    sink.copy_from(0).unwrap();
    assert!(sink.lead.into_inner() <= 5 * MIB);
}

#[test]
fn a_source_that_hangs_ends_the_copy() {
    let (_release, hung) = std::sync::mpsc::channel::<Frame>();
    let sink = Sink::for_copy_of(&Source::of(&[(Some(1), MIB)]));
    let error = sink.take(stream(hung), 0, Duration::from_millis(10)).unwrap_err();
    assert!(error.to_string().contains("stopped sending"));
}

#[test]
fn a_cancelled_copy_ends_and_releases_its_source() {
    let source = Source::of(&[(Some(1), 40 * MIB)]);
    let sink = Sink::for_copy_of(&source);
    let FrameStream { frames, cancellation } = send(source.clone(), 0..source.size());
    let cancel = cancellation.clone();
    let frames = Box::new(frames.inspect(move |_| cancel.cancel()));
    let error = sink.take(FrameStream { frames, cancellation }, 0, IDLE_TIMEOUT).unwrap_err();
    assert!(error.to_string().contains("cancelled") && !sink.is_complete());
    assert_eq!(Arc::strong_count(&source.read_to), 2);
}

#[test]
fn only_what_is_unused_is_left_out() {
    let unused = [0..2, 4..6, 6..7, 9..20];
    for (range, used) in
        [(0..12, 2..4), (3..30, 3..4), (4..12, 7..9), (5..8, 7..8), (9..30, 20..30)]
    {
        assert_eq!(first_used(range, &unused), used);
    }
    assert!(first_used(9..12, &unused).is_empty());
}
