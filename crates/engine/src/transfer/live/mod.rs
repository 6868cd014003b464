//! These modules copy volumes that are in use, and end with all of them at one instant.
//!
//! The first round sends everything while the workload runs. Each further round sends what has
//! changed since. The last one is small, and runs while the filesystems are frozen. For a volume
//! that cannot be frozen, a round is the last if nothing that it read was written meanwhile.
//!
//! Tracking says what has changed. Without it, or on any doubt, a round reads the whole volume and
//! compares it with hashes of what was sent.
//!
//! | Module | Job |
//! | --- | --- |
//! | `outbox` | It queues the frames for the receivers. |
//! | `sent` | It remembers what a receiver has, and turns what differs into frames. |
//! | `witness` | It knows what has changed in a source, and whether a round shows one instant. |
//! | `origin`, `source` | They lock and read one volume, round after round. |
//! | `pace` | It decides when to freeze, and when to give up. |
//! | `rounds` | It runs the rounds of all the sources together. |
//! | `lag`, `follower` | They run the rounds of a move, whose last one follows the seal instead of a freeze. |
//! | `backup` | It sets a source up for a backup. |
//! | `tracker` | It keeps a source's changes from one commit to its standby to the next. |

mod backup;
mod follower;
mod lag;
mod origin;
mod outbox;
mod pace;
mod rounds;
mod sent;
mod source;
mod tracker;
mod witness;

use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

pub(crate) use self::follower::Followers;
pub use self::follower::SealedAs;
pub use self::lag::{Lag, Standing};
pub(crate) use self::origin::require_size;
use self::outbox::Outbox;
pub use self::sent::Hash;
pub(crate) use self::sent::hash_all;
pub(crate) use self::source::{LastResort, LiveSource};
pub use self::tracker::Work;
pub(crate) use self::tracker::{SharedTracker, Tracker, Trackers};
use super::{Frame, FrameStream};
use crate::Result;

const FRAMES_IN_FLIGHT: usize = 4;

/// This is the instant that a copy shows. It is set before the copy's commit is sent.
pub type TakenAt = Arc<OnceLock<SystemTime>>;

/// This is why no instant of a volume in use could be copied.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Outrun {
    #[error("it changes faster than it can be copied")]
    TooFast,
    #[error("a raw volume cannot be paused, and this one's writes never left an instant to copy")]
    NeverStill,
    #[error(
        "comparing all of it would pause its workload too long, and changes are not tracked: {0}"
    )]
    Untracked(String),
    #[error("the node that wants the copy has yet to be upgraded")]
    OlderReceiver,
}

/// This waits for the sending thread, so that a copy has released its sources when it returns.
struct Sender(Option<JoinHandle<()>>);

impl Drop for Sender {
    fn drop(&mut self) {
        let _reported_its_own_panic = self.0.take().map(JoinHandle::join);
    }
}

/// The channel is dropped first, which ends a sender that is still at work.
struct Frames {
    channel: mpsc::Receiver<Result<Frame>>,
    _sender: Arc<Sender>,
}

impl Iterator for Frames {
    type Item = Result<Frame>;

    fn next(&mut self) -> Option<Self::Item> {
        self.channel.recv().ok()
    }
}

/// Returns a stream for each source. All must be received at the same time. The first has the
/// cause of any failure, and the others then just end.
pub(crate) fn send_live(mut sources: Vec<LiveSource>) -> (Vec<FrameStream>, TakenAt) {
    let taken_at = TakenAt::default();
    let instant = Arc::clone(&taken_at);
    let streams = in_thread(sources.len(), move |mut outbox| {
        let copied = rounds::run(&mut sources, &mut outbox);
        sources.into_iter().for_each(LiveSource::close);
        outbox.end(copied.map(|time| _ = instant.set(time)));
    });
    (streams, taken_at)
}

/// Passes the frames of each source to `send`, with the source's position. Returns the instant that
/// they show.
pub(crate) fn send_to_standby(
    sources: &mut [LiveSource],
    (synced_at, freeze_limit): (SystemTime, Duration),
    send: impl Fn(usize, Frame) -> Result<()> + Sync,
) -> Result<SystemTime> {
    thread::scope(|scope| {
        let (send, mut channels, mut senders) = (&send, Vec::new(), Vec::new());
        for index in 0..sources.len() {
            let (channel, frames) = mpsc::sync_channel::<Result<Frame>>(FRAMES_IN_FLIGHT);
            channels.push(channel);
            senders
                .push(scope.spawn(move || frames.iter().try_for_each(|frame| send(index, frame?))));
        }
        let mut outbox = Outbox::new(channels);
        let instant = rounds::run_for_standby(sources, &mut outbox, synced_at, freeze_limit);
        if instant.is_ok() {
            outbox.end(Ok(()));
        } else {
            drop(outbox);
        }
        // The rounds know only that a sender has stopped, and the sender knows why.
        let join = |sender: thread::ScopedJoinHandle<_>| {
            sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        senders.into_iter().map(join).fold(Ok(()), Result::and).and(instant)
    })
}

/// Sends the frames of all the sources through one channel, and sets `taken_at` before the commits.
pub(crate) fn send_in_order(
    sources: &mut [LiveSource],
    channel: mpsc::SyncSender<Result<Frame>>,
    taken_at: &TakenAt,
) {
    let mut outbox = Outbox::new(vec![channel; sources.len()]);
    // An upload is slow, and a backup has a process of its own.
    outbox.max_queued_bytes = 80 << 20;
    let copied = rounds::run(sources, &mut outbox);
    outbox.end(copied.map(|time| _ = taken_at.set(time)));
}

/// Returns this many streams, which `send` fills from a thread of its own.
fn in_thread(count: usize, send: impl FnOnce(Outbox) + Send + 'static) -> Vec<FrameStream> {
    let (channels, receivers): (Vec<_>, Vec<_>) =
        (0..count).map(|_| mpsc::sync_channel(FRAMES_IN_FLIGHT)).unzip();
    let sender = Arc::new(Sender(Some(thread::spawn(move || send(Outbox::new(channels))))));
    let stream = |channel| {
        let frames = Box::new(Frames { channel, _sender: Arc::clone(&sender) });
        FrameStream { frames, cancellation: Default::default() }
    };
    receivers.into_iter().map(stream).collect()
}
