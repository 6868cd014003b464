//! This module queues frames for the receivers, so that a frozen source need not wait for them.

use std::collections::VecDeque;
use std::sync::mpsc::{SyncSender, TrySendError};
use std::time::{Duration, Instant};

use crate::transfer::Frame;
use crate::{Error, Result};

/// While the sources are frozen, this much may wait in memory.
pub(super) const MAX_QUEUED_BYTES: u64 = 32 << 20;
/// A receiver whose source has nothing to send must hear something before its timeout.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);
/// The receivers' rate is judged by about this much data.
const RATE_WINDOW_BYTES: u64 = 512 << 20;
const GONE: Error = Error::CopyBroken("its receiver has stopped");

pub(super) struct Outbox {
    /// Each receiver has a channel, and an offset at which its next frame begins.
    receivers: Vec<(SyncSender<Result<Frame>>, u64)>,
    /// Each frame has its receiver's index, and the memory that is freed once it is sent.
    queue: VecDeque<(usize, Frame, u64)>,
    queued_bytes: u64,
    pub max_queued_bytes: u64,
    /// The receivers have lately taken this many bytes, and were waited for this long.
    flushed: (u64, Duration),
    last_heartbeat: Instant,
    /// A heartbeat also shows whether the receivers are still there.
    pub heartbeat_interval: Duration,
}

impl Outbox {
    pub fn new(channels: Vec<SyncSender<Result<Frame>>>) -> Self {
        let receivers = channels.into_iter().map(|channel| (channel, 0)).collect();
        Self {
            receivers,
            queue: VecDeque::new(),
            queued_bytes: 0,
            max_queued_bytes: MAX_QUEUED_BYTES,
            flushed: Default::default(),
            last_heartbeat: Instant::now(),
            heartbeat_interval: HEARTBEAT_INTERVAL,
        }
    }

    /// Queues frames that share a buffer of this size.
    pub fn push(&mut self, index: usize, frames: Vec<Frame>, buffer_bytes: u64) {
        let last_data = frames.iter().rposition(|frame| matches!(frame, Frame::Data { .. }));
        for (number, frame) in frames.into_iter().enumerate() {
            if let Some((_, position)) = self.receivers.get_mut(index) {
                *position = frame.range().map_or(0, |range| range.end);
            }
            let bytes = if Some(number) == last_data { buffer_bytes } else { 0 };
            self.queued_bytes = self.queued_bytes.saturating_add(bytes);
            self.queue.push_back((index, frame, bytes));
        }
    }

    fn push_to_each(&mut self, frame_at: fn(u64) -> Frame) {
        let frames = self.receivers.iter().map(|(_, position)| frame_at(*position));
        self.queue.extend(frames.enumerate().map(|(index, frame)| (index, frame, 0)));
    }

    /// Sends all that is queued, however long that takes.
    pub fn flush(&mut self) -> Result<()> {
        if self.last_heartbeat.elapsed() > self.heartbeat_interval {
            self.last_heartbeat = Instant::now();
            self.push_to_each(|position| Frame::Unchanged(position..position));
        }
        let (began, bytes) = (Instant::now(), std::mem::take(&mut self.queued_bytes));
        for (index, frame, _) in self.queue.drain(..) {
            self.receivers.get(index).ok_or(GONE)?.0.send(Ok(frame)).map_err(|_| GONE)?;
        }
        let (bytes, waited) =
            (self.flushed.0.saturating_add(bytes), self.flushed.1.saturating_add(began.elapsed()));
        self.flushed = if bytes > RATE_WINDOW_BYTES {
            (bytes / 2, waited.div_f32(2.0))
        } else {
            (bytes, waited)
        };
        Ok(())
    }

    /// Returns how long a frozen round of this many bytes would wait for the receivers.
    pub fn expected_wait(&self, bytes: u64) -> Duration {
        let excess = bytes.saturating_sub(self.max_queued_bytes) as f64;
        let seconds = self.flushed.1.as_secs_f64() * excess / self.flushed.0.max(1) as f64;
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }

    /// Sends frames until more may be queued, or until the deadline.
    pub fn make_room(&mut self, deadline: Instant) -> Result<()> {
        while self.queued_bytes >= self.max_queued_bytes
            && Instant::now() < deadline
            && let Some((index, frame, bytes)) = self.queue.front()
        {
            match self.receivers.get(*index).ok_or(GONE)?.0.try_send(Ok(frame.clone())) {
                Ok(()) => {
                    self.queued_bytes = self.queued_bytes.saturating_sub(*bytes);
                    self.queue.pop_front();
                }
                Err(TrySendError::Full(_)) => std::thread::sleep(Duration::from_micros(200)),
                Err(TrySendError::Disconnected(_)) => return Err(GONE),
            }
        }
        Ok(())
    }

    /// Commits every copy, or tells the first receiver why none is committed.
    pub fn end(mut self, outcome: Result<()>) {
        let committed = outcome.and_then(|()| {
            self.push_to_each(Frame::Commit);
            self.flush()
        });
        if let (Err(error), Some((channel, _))) = (committed, self.receivers.first()) {
            let _it_has_its_own_error = channel.send(Err(error));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_queue_cannot_hold_keeps_a_frozen_round_waiting() {
        let outbox =
            Outbox { flushed: (10 << 20, Duration::from_secs(1)), ..Outbox::new(Vec::new()) };
        assert_eq!(outbox.expected_wait(MAX_QUEUED_BYTES), Duration::ZERO);
        assert_eq!(outbox.expected_wait(MAX_QUEUED_BYTES + (50 << 20)), Duration::from_secs(5));
    }
}
