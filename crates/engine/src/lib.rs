//! The life of the volumes on one node. It knows neither gRPC nor any orchestrator.
//!
//! **No state in memory.** Each call reads the pool and the kernel afresh, under a lock that
//! other processes honour too. So the agent and any number of commands can work side by
//! side, and a restart loses nothing.
//!
//! **Intent, then effect, then commit.** A change is written to the volume's record before
//! it is made and again when it is done. A retry and [`Engine::recover`] finish it with the
//! same code.
//!
//! **The kernel says what is mounted.** Notes beside the record hold only the terms on which
//! a mount was made, and count only while the mount table bears them out.
//!
//! Calls block. One whose caller has gone away never begins, and never stops halfway.
//!
//! Each module uses only those above it in this table.
//!
//! | Module | Job |
//! | --- | --- |
//! | `store` | It finds and locks volumes, and reads and writes their records. |
//! | `stack` | It owns a volume's devices, and quiesces volumes. |
//! | `contents` | It formats, checks and grows filesystems. |
//! | `status` | It lists volumes and pools, with their health. |
//! | `lifecycle` | It allocates, grows, modifies, deletes and undeletes. |
//! | `transfer` | It copies a volume's bytes, for every kind of copy. |
//! | `mounts` | It stages and publishes, and undoes both. |
//! | `snapshots` | It takes snapshots, and fills volumes from a source. |
//! | `moves` | It seals, receives, reconciles and fences an availability volume. |
//! | `provision` | It creates and reserves volumes. |
//! | `recovery` | It finishes what a crash cut short. |

mod cancellation;
mod contents;
mod error;
mod lifecycle;
mod mounts;
mod moves;
mod provision;
mod recovery;
mod snapshots;
mod stack;
mod status;
mod store;
mod transfer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_pools::Pools;

pub use cancellation::on_behalf_of;
pub use error::{Error, Result};
pub use lifecycle::{Created, Deleted, Deletion};
pub use mounts::{
    Caller, MountRequest, Sharing, Stats, check_mount_options, require_host_sees, staged_device,
};
pub use moves::Lease;
pub use provision::{NotReserved, Reserved};
pub use snapshots::{Export, Filling, Progress, RemoteSources};
pub use stack::LVM_FILTER;
pub use status::{ClassCapacity, Listing, MountStatus, PoolStatus, Problem, VolumeStatus};
pub use store::Prefer;
pub use transfer::{Frame, FrameStream};

#[derive(Clone, Debug)]
pub struct Settings {
    /// The cgroup above the workloads, on which I/O limits are set.
    pub io_cgroup: Option<PathBuf>,
    /// Directories under which mounts must reach the caller for the node to be healthy.
    pub mount_roots: Vec<PathBuf>,
    /// How long a call waits for another on the same volume.
    pub lock_timeout: Duration,
}

#[derive(Debug)]
pub struct Engine {
    pools: Pools,
    settings: Arc<Settings>,
}

impl Engine {
    /// Touches nothing. [`Engine::prepare_pool`] makes a pool that does not exist yet.
    pub fn new(pools: Pools, settings: Settings) -> Self {
        Self { pools, settings: settings.into() }
    }

    pub fn io_cgroup(&self) -> Option<&Path> {
        self.settings.io_cgroup.as_deref()
    }
}
