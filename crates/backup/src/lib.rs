//! This crate keeps backups of volumes in restic repositories, through `rustic_core`.
//!
//! A backup is one restic snapshot. It is saved last, and only after everything in it has been
//! counted, so an interrupted backup is never listed.
//!
//! | Module | Job |
//! | --- | --- |
//! | `settings`, `location` | They say where a repository is, and how to open it. |
//! | `store`, `cache` | They read and write objects on S3 or in a directory. |
//! | `backend` | It gives `rustic_core` a view of the store. |
//! | `lock` | It keeps a prune apart from all other work, in the same way as restic. |
//! | `init`, `repository` | They make, open and list a repository. |
//! | `layout`, `segments`, `entries` | They arrange the rounds of a backup as files. |
//! | `create`, `restore` | They write a backup, and read one back. |
//! | `maintenance`, `retention` | They delete, prune and check, and choose what to thin out. |
//! | `direct` | It does all of that in this process, for the command line. |
//! | `worker` | It does all of that in a child process, for the agent. |
//! | `schedule` | It makes the backups that `backupEvery` asks for. |

mod backend;
mod cache;
mod create;
mod direct;
mod entries;
mod error;
mod init;
mod layout;
mod location;
mod lock;
mod maintenance;
mod repository;
mod restore;
mod retention;
pub mod schedule;
mod segments;
mod settings;
mod store;
pub mod worker;

pub use direct::Direct;
pub use maintenance::Pruning;
pub use settings::{RepositorySpec, Settings};

fn sha256(bytes: &[u8]) -> rustic_core::Id {
    use sha2::Digest;
    rustic_core::Id::new(sha2::Sha256::digest(bytes).into())
}
