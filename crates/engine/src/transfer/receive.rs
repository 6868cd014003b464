//! This module is the receiving end of a copy. One thread fetches frames, one writes them, and one
//! verifies them.

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::{BlockSink, CHECKPOINT_BYTES, Frame, FrameStream};
use crate::{Error, Result};

/// A source whose disk hangs may still answer pings, so every wait for it has this limit.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const FRAMES_IN_FLIGHT: usize = 4;

/// A checkpoint has an offset, and the ranges before it that are yet to be read back, with their
/// checksums.
type Checkpoint = (u64, Vec<(Range<u64>, u32)>);

/// Writes the frames of `range` to the sink. `on_checkpoint` receives each offset up to which all
/// is synced and verified. That is the end of the range only after the source's commit.
pub(crate) fn receive(
    FrameStream { mut frames, cancellation }: FrameStream,
    sink: &impl BlockSink,
    range: Range<u64>,
    idle_timeout: Duration,
    mut on_checkpoint: impl FnMut(u64) -> Result<()> + Send,
) -> Result<()> {
    let (sender, fetched) = mpsc::sync_channel(FRAMES_IN_FLIGHT);
    // The frames are handed back, since dropping them releases the source.
    let fetching =
        thread::spawn(move || (frames.try_for_each(|frame| sender.send(frame)).is_ok(), frames));
    let mut has_stalled = false;
    let next = || match fetched.recv_timeout(idle_timeout) {
        _ if cancellation.is_cancelled() => Err(Error::CopyBroken("it was cancelled")),
        Ok(frame) => frame,
        Err(silence) => {
            has_stalled = silence == RecvTimeoutError::Timeout;
            Err(Error::CopyBroken("the source has stopped sending; check its disk"))
        }
    };
    let (checkpoints, to_verify) = mpsc::sync_channel::<Checkpoint>(1);
    let outcome = thread::scope(|scope| {
        let verify = |(offset, written): Checkpoint| {
            verify(sink, &written).and_then(|()| on_checkpoint(offset))
        };
        let verifying = scope.spawn(|| to_verify.into_iter().try_for_each(verify));
        let written = write_all(next, sink, range, checkpoints);
        verifying.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(written)
    });
    cancellation.cancel();
    drop(fetched);
    // A read that hangs cannot be interrupted. Its thread releases the source if it ever returns.
    if !has_stalled {
        drop(fetching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
    }
    outcome
}

fn write_all(
    mut next: impl FnMut() -> Result<Frame>,
    sink: &impl BlockSink,
    Range { start: mut position, end }: Range<u64>,
    checkpoints: mpsc::SyncSender<Checkpoint>,
) -> Result<()> {
    let (mut zeros_from, mut written, mut written_bytes) = (position, Vec::new(), 0u64);
    loop {
        let frame = next()?;
        let range = match frame {
            Frame::Data { offset, ref bytes, .. } => {
                offset..offset.saturating_add(bytes.len() as u64)
            }
            Frame::Zero(ref range) => range.clone(),
            Frame::Checkpoint(offset) | Frame::Commit(offset) => offset..offset,
        };
        let is_commit = matches!(frame, Frame::Commit(_));
        let is_next = range.start == position && (position..=end).contains(&range.end);
        if !is_next || (is_commit && position < end) {
            return Err(Error::CopyBroken("the source sent a frame out of order"));
        }
        position = range.end;
        // Runs of zeros are written together, when they end.
        if matches!(frame, Frame::Zero(_)) {
            continue;
        }
        if zeros_from < range.start {
            sink.zero(zeros_from..range.start)?;
        }
        zeros_from = position;
        let mut is_due = true;
        if let Frame::Data { offset, bytes, checksum } = frame {
            sink.write(offset, &bytes)?;
            written.push((range, checksum));
            written_bytes = written_bytes.saturating_add(bytes.len() as u64);
            is_due = written_bytes >= CHECKPOINT_BYTES;
        }
        if is_commit || (is_due && position < end) {
            written_bytes = 0;
            // If the verifier has failed, the caller returns its error.
            if checkpoints.send((position, std::mem::take(&mut written))).is_err() || is_commit {
                return Ok(());
            }
        }
    }
}

fn verify(sink: &impl BlockSink, written: &[(Range<u64>, u32)]) -> Result<()> {
    sink.sync()?;
    for (range, checksum) in written {
        if crc32fast::hash(&sink.read_back(range.clone())?) != *checksum {
            return Err(Error::CopyDiffers);
        }
    }
    Ok(())
}
