//! This module shortens the wait for an RCU grace period.
//!
//! Changing a queue's limits freezes the queue for a grace period. That is about four timer ticks,
//! and more than the rest of a first mount takes. Newer kernels also end the wait after an
//! expedited grace period, which any unmount requests. On older ones this costs a few unmounts and
//! changes nothing.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::fs::CWD;
use rustix::mount::OpenTreeFlags;

const MAX_UNMOUNTS: usize = 4;
const UNMOUNT_INTERVAL: Duration = Duration::from_millis(2);

pub(super) fn expedite<T>(waiting_call: impl FnOnce() -> T) -> T {
    let (done, is_done) = mpsc::channel::<()>();
    let unmount_repeatedly = move || {
        for _ in 0..MAX_UNMOUNTS {
            if is_done.recv_timeout(UNMOUNT_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            // Nobody sees a bind that is never attached, and closing it unmounts it.
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            drop(rustix::mount::open_tree(CWD, "/sys/block", flags));
        }
    };
    std::thread::scope(|scope| {
        // Without the thread the call is only slower.
        let _ = std::thread::Builder::new().spawn_scoped(scope, unmount_repeatedly);
        let outcome = waiting_call();
        drop(done);
        outcome
    })
}
