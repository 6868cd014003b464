//! Shortening the wait for an RCU grace period.
//!
//! Changing a queue's limits freezes the queue for one: about four timer ticks, and more than
//! all else in a first mount. Newer kernels also end that wait after an expedited grace period,
//! which any unmount asks for. On the others this costs a few unmounts and changes nothing.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::fs::CWD;
use rustix::mount::OpenTreeFlags;

const MAX_NUDGES: usize = 4;
const BETWEEN_NUDGES: Duration = Duration::from_millis(2);

pub(super) fn hurried<T>(waiting_call: impl FnOnce() -> T) -> T {
    let (done, is_done) = mpsc::channel::<()>();
    let nudge = move || {
        for _ in 0..MAX_NUDGES {
            if is_done.recv_timeout(BETWEEN_NUDGES) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            // A bind that is never attached: nobody sees it, and closing it unmounts it.
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            drop(rustix::mount::open_tree(CWD, "/sys/block", flags));
        }
    };
    std::thread::scope(|scope| {
        // Without the thread the call is only slower.
        let _ = std::thread::Builder::new().spawn_scoped(scope, nudge);
        let outcome = waiting_call();
        drop(done);
        outcome
    })
}
