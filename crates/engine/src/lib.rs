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
//! | Module | Job |
//! | --- | --- |
//! | `text` | sizes, durations and names as people write them |
//! | `parameters` | what can be asked of a volume |
//! | `catalog`, `interest` | finding and locking volumes, for callers that still wait |
//! | `volume` | one volume: its record, its lock, its device, its contents |
//! | `operations` | create, reserve, change, delete, undelete, inspect, recover; the pools' room |
//! | `mounts` | stage, publish and their reverses |
//! | `moves` | settling, sealing, copying and fencing an availability volume |
//! | `snapshots` | snapshots, restores and clones |
//! | `pieces` | a volume's bytes as a checked stream |

mod catalog;
mod error;
mod interest;
mod mounts;
mod moves;
mod operations;
mod pieces;
mod snapshots;
mod volume;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_pools::Pools;

pub use catalog::Prefer;
pub use error::{Error, Result};
pub use interest::on_behalf_of;
pub use mounts::{
    Caller, LVM_FILTER, MountRequest, Sharing, check_mount_options, require_host_sees,
    staged_device,
};
pub use moves::Lease;
pub use operations::{
    Created, Deleted, Deletion, Listing, MountStatus, NotReserved, PoolStatus, Problem, Reserved,
    Room, Stats, VolumeStatus,
};
pub use pieces::Piece;
pub use snapshots::{Elsewhere, Feed, Filling, Progress};

#[derive(Clone, Debug)]
pub struct Settings {
    /// The cgroup above the workloads, on which I/O limits are set.
    pub io_cgroup: Option<PathBuf>,
    /// Directories under which mounts must reach the caller for the node to be healthy.
    pub mount_roots: Vec<PathBuf>,
    /// How long a call waits for another on the same volume.
    pub patience: Duration,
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
