//! This module has the commands for one node. They work on the pools directly, under the same locks
//! as the agent, so it does not matter whether an agent is running.

pub mod backup;
mod passphrase;
pub mod pool;
pub mod snapshot;
pub mod volume;

use std::time::Duration;

/// A command waits this long for another call on the same volume.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
