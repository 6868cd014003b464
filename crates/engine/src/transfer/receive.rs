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

/// A batch is what has been written since the last one.
#[derive(Default)]
struct Batch {
    /// These ranges are yet to be read back, and have these checksums.
    written: Vec<(Range<u64>, u32)>,
    /// All up to this offset has been written.
    checkpoint: Option<u64>,
    /// The writer may wait for this to be dropped.
    _verified: Option<mpsc::Sender<()>>,
}

/// Writes the frames of `range` to the sink. `on_checkpoint` receives each offset up to which all
/// is synced and verified. That is the end of the range only after the source's commit. Later
/// rounds repeat the first one's last offset as they write.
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
    let (batches, to_verify) = mpsc::sync_channel(1);
    let outcome = thread::scope(|scope| {
        let verify = |batch: Batch| {
            verify(sink, &batch.written)?;
            batch.checkpoint.map_or(Ok(()), &mut on_checkpoint)
        };
        let verifying = scope.spawn(|| to_verify.into_iter().try_for_each(verify));
        let written = write_all(next, sink, range, batches);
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
    batches: mpsc::SyncSender<Batch>,
) -> Result<()> {
    let (mut zeros_from, mut batch, mut batch_bytes) = (position, Batch::default(), 0u64);
    let (mut is_first_round, mut reached) = (true, position);
    loop {
        let frame = next()?;
        let range = frame.range().unwrap_or(end..end);
        let is_allowed = match frame {
            Frame::Commit(_) => position == end,
            Frame::Unchanged(_) => range.is_empty() || !is_first_round || sink.has_earlier_copy(),
            _ => true,
        };
        if !is_allowed || range.start != position || !(position..=end).contains(&range.end) {
            return Err(Error::CopyBroken("the source sent a frame out of order"));
        }
        position = range.end;
        // Runs of zeros are written together, when they end.
        if matches!(frame, Frame::Zero(_)) {
            continue;
        }
        match zeros_from..range.start {
            zeros if zeros.is_empty() => {}
            zeros if is_first_round => sink.zero(zeros)?,
            zeros => sink.erase(zeros)?,
        }
        zeros_from = position;
        let (mut is_verified, is_commit) = (None, matches!(frame, Frame::Commit(_)));
        match frame {
            Frame::Data { offset, bytes, checksum } => {
                sink.write(offset, &bytes)?;
                batch.written.push((range, checksum));
                batch_bytes = batch_bytes.saturating_add(bytes.len() as u64);
                if batch_bytes < CHECKPOINT_BYTES {
                    continue;
                }
            }
            // The next round may overwrite what is yet to be read back.
            Frame::Round => {
                let (sender, receiver) = mpsc::channel();
                (batch._verified, is_verified) = (Some(sender), Some(receiver));
                (position, zeros_from, is_first_round) = (0, 0, false);
            }
            Frame::Checkpoint(_) | Frame::Commit(_) => {}
            Frame::Zero(_) | Frame::Unchanged(_) => continue,
        }
        batch_bytes = 0;
        let has_advanced = is_commit || (is_first_round && position < end);
        reached = if has_advanced { position } else { reached };
        batch.checkpoint =
            (has_advanced || (!is_first_round && !batch.written.is_empty())).then_some(reached);
        // If the verifier has failed, the caller returns its error.
        if batches.send(std::mem::take(&mut batch)).is_err() || is_commit {
            return Ok(());
        }
        let _dropped = is_verified.map(|receiver| receiver.recv());
    }
}

/// Syncs the sink, and checks these ranges against their checksums.
pub(crate) fn verify(sink: &impl BlockSink, written: &[(Range<u64>, u32)]) -> Result<()> {
    sink.sync()?;
    for (range, checksum) in written {
        if crc32fast::hash(&sink.read_back(range.clone())?) != *checksum {
            return Err(Error::CopyDiffers);
        }
    }
    Ok(())
}
