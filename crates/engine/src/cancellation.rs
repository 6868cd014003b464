//! This module tracks whether the caller of this thread's call is still waiting.
//!
//! A caller that gives up goes on to other calls. If the first call had not begun by then, it could
//! run after them, and mount or create what they have just removed. A cancelled call therefore
//! takes no further lock.

use std::cell::RefCell;

use tokio_util::sync::CancellationToken;

thread_local! {
    static CALLER: RefCell<CancellationToken> = RefCell::default();
}

/// Runs `call` for a caller that cancels the token when it stops waiting.
pub fn on_behalf_of<T>(caller: CancellationToken, call: impl FnOnce() -> T) -> T {
    CALLER.set(caller);
    let _restore = scopeguard::guard((), |()| drop(CALLER.take()));
    call()
}

/// Returns whether the caller of this thread's call has stopped waiting.
pub fn is_cancelled() -> bool {
    CALLER.with_borrow(CancellationToken::is_cancelled)
}
