//! Whether anybody still waits for the call that this thread is running.
//!
//! A caller that gives up goes on to other calls. Had the first one not begun by then, it could
//! come after them, and mount or create what they have just removed. So it takes no further lock.

use std::cell::RefCell;
use std::sync::Weak;

thread_local! {
    static CALLER: RefCell<Option<Weak<()>>> = const { RefCell::new(None) };
}

/// Runs `call` for a caller that holds the other end of `caller` for as long as it waits.
pub fn on_behalf_of<T>(caller: Weak<()>, call: impl FnOnce() -> T) -> T {
    struct Forget;
    impl Drop for Forget {
        fn drop(&mut self) {
            CALLER.set(None);
        }
    }
    CALLER.set(Some(caller));
    let _afterwards = Forget;
    call()
}

pub(crate) fn caller_has_left() -> bool {
    CALLER.with_borrow(|caller| caller.as_ref().is_some_and(|caller| caller.strong_count() == 0))
}
