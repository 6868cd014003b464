//! An agent does each job on a repository in a child process, a worker. The memory that the job
//! takes ends with that process, and the agent never reads a repository's secrets.
//!
//! | Module | Job |
//! | --- | --- |
//! | `protocol` | It defines the job on the worker's input, and the messages on its output. |
//! | `serve` | It is the worker. |
//! | `workers` | It starts workers for the agent, and limits their number. |

mod protocol;
mod serve;
mod workers;

pub use self::serve::serve;
pub use self::workers::Workers;

/// A worker has its agent's arguments and then this flag, so that both have the same settings.
pub const FLAG: &str = "backup-worker";
