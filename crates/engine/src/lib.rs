//! This crate manages the volumes on one node. It knows neither gRPC nor any orchestrator.
//!
//! **The pool is the only state that counts.** Each call reads the volume's record afresh, under a
//! lock on the volume's name that other processes honour too. The agent and any number of commands
//! can therefore work side by side, and a restart loses nothing. What an agent keeps in memory,
//! such as recent measurements, can be obtained again.
//!
//! **The intent is stored before the effect, and committed after it.** A retry and
//! [`Engine::recover`] finish an interrupted change with the same code.
//!
//! **The kernel's mount table says what is mounted.** The stored mount state adds only the terms of
//! a mount, and counts only while the mount table shows that mount.
//!
//! Calls block. A call does not begin if its caller has gone away, and never stops halfway.
//!
//! Apart from the shared `error` and `cancellation`, the modules are listed from the lowest layer
//! up.
//!
//! | Module | Job |
//! | --- | --- |
//! | `store` | It finds and locks volumes, and reads and writes their records. |
//! | `stack` | It owns a volume's devices, and quiesces volumes. |
//! | `encryption` | It writes the header of an encrypted volume, unlocks it, and changes its passphrase. |
//! | `contents` | It formats, checks and grows filesystems. |
//! | `status` | It lists volumes and pools with their health, chooses sizes, and maintains pools. |
//! | `lifecycle` | It allocates, grows, modifies, deletes and undeletes. |
//! | `transfer` | It copies a volume's bytes, for every kind of copy. |
//! | `mounts` | It stages and publishes, and undoes both. |
//! | `snapshots` | It takes snapshots, and fills volumes from a source. |
//! | `moves` | It sends, seals, receives, reconciles and fences a volume that moves. |
//! | `standby` | It commits a volume to its standby, and keeps a standby for another node. |
//! | `backups` | It reads volumes for a backup, and restores them from one. |
//! | `provision` | It creates and reserves volumes. |
//! | `recovery` | It finishes what a crash interrupted. |

mod backups;
mod cancellation;
mod contents;
mod encryption;
mod error;
mod lifecycle;
mod mounts;
mod moves;
mod provision;
mod recovery;
mod snapshots;
mod stack;
mod standby;
mod status;
mod store;
mod transfer;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_model::VolumeId;
use holdfast_pools::Pools;
use parking_lot::Mutex;

pub use backups::{
    BackupFault, BackupSource, BackupStatus, Piece, Pieces, Repositories, SEGMENT_BYTES,
};
pub use cancellation::{is_cancelled, on_behalf_of};
pub use encryption::check_encryption;
pub use error::{Error, Result};
pub use lifecycle::{Created, Deleted, Deletion};
pub use mounts::{
    Caller, MountRequest, Sharing, Stats, check_mount_options, require_host_sees, staged_device,
    user_of,
};
pub use moves::Lease;
pub use provision::{NotReserved, Reserved};
pub use snapshots::{Export, Filling, GroupSnapshot, Progress, RemoteSources};
pub use stack::LVM_FILTER;
pub use standby::{Assignment, FromStandby, Link, Need, Protected, Protection, ToStandby};
pub use status::{ClassCapacity, Listing, MountStatus, PoolStatus, Problem, VolumeStatus};
pub use store::Prefer;
pub use transfer::{Frame, FrameStream, Lag, Outrun, SealedAs, Standing, TakenAt, Work};

#[derive(Clone, Debug)]
pub struct Settings {
    /// I/O limits are set on this cgroup, which is above the workloads.
    pub io_cgroup: Option<PathBuf>,
    /// The node is healthy only if mounts under these directories reach the caller.
    pub mount_roots: Vec<PathBuf>,
    /// A call waits this long for another call on the same volume.
    pub lock_timeout: Duration,
}

#[derive(Debug)]
pub struct Engine {
    pools: Pools,
    settings: Arc<Settings>,
    followers: transfer::Followers,
    trackers: transfer::Trackers,
    statuses: standby::Statuses,
    complete_groups: standby::CompleteGroups,
    /// A commit is being received for these standbys.
    receiving: Mutex<HashSet<VolumeId>>,
    repositories: Option<Arc<dyn Repositories>>,
}

impl Engine {
    /// Does no I/O. [`Engine::prepare_pool`] creates a pool that does not exist yet.
    pub fn new(pools: Pools, settings: Settings) -> Self {
        let (followers, trackers, statuses, complete_groups, receiving, repositories) =
            Default::default();
        let settings = settings.into();
        Self {
            pools,
            settings,
            followers,
            trackers,
            statuses,
            complete_groups,
            receiving,
            repositories,
        }
    }

    #[must_use]
    pub fn with_repositories(self, repositories: Arc<dyn Repositories>) -> Self {
        Self { repositories: Some(repositories), ..self }
    }

    pub fn io_cgroup(&self) -> Option<&Path> {
        self.settings.io_cgroup.as_deref()
    }
}
