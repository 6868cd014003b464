use std::path::{Path, PathBuf};

use holdfast_host::HostError;
use holdfast_model::versioned::FormatError;
use holdfast_model::{Provisioning, VolumeId};
use uuid::Uuid;

use crate::Sickness;

pub type Result<T> = std::result::Result<T, PoolError>;

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Sick(#[from] Sickness),
    #[error(
        "{directory:?} held the pool {uuid} and no longer does, so its disk is probably not \
         mounted; mount it, and the pool is back. Only if its data is gone for good, run \
         `holdfast pool forget {name}` to start a new pool there"
    )]
    Vanished { name: String, directory: PathBuf, uuid: Uuid },
    #[error(
        "this node has a pool with volumes at {0:?}, which its settings do not name; put that \
         location back into them, and check it for a typo. Only to go on without those volumes, \
         run `holdfast pool forget` with that location"
    )]
    Unconfigured(String),
    #[error(
        "this node misses no pool at {0:?}; give a location that `holdfast doctor` names, or the \
         name of a configured pool"
    )]
    NotUnconfigured(String),
    #[error("{directory:?} still holds the pool {uuid}, so there is nothing to forget")]
    StillThere { directory: PathBuf, uuid: Uuid },
    #[error(
        "it has not been made yet; run `holdfast doctor` to see why not, or `holdfast pool list` to make it"
    )]
    NotMade,
    #[error("{path:?} {problem}")]
    Unreadable { path: PathBuf, problem: String },
    #[error("the pools {first} and {second} are one pool ({uuid}); configure it once")]
    Twice { first: String, second: String, uuid: Uuid },
    #[error("the pool {pool} has room for {available_bytes} bytes, not {needed_bytes}")]
    NoSpace { pool: String, needed_bytes: u64, available_bytes: u64, provisioning: Provisioning },
    #[error(
        "the filesystem under {directory:?} does not keep reserved space; \
         use provisioning=thin, or put the pool on ext4 or XFS"
    )]
    CannotReserve { directory: PathBuf },
    #[error("its storage is missing from the pool {pool}")]
    StorageMissing { pool: String },
    #[error("its storage was replaced while {device:?} had it open; unmount the volume first")]
    StorageReplaced { device: PathBuf },
    #[error("both {thick:?} and {thin:?} exist; move the one that is not the volume elsewhere")]
    TwoImages { thick: PathBuf, thin: PathBuf },
    #[error("{device:?}, which Holdfast did not attach, uses it; detach that with `losetup -d`")]
    ForeignDevice { device: PathBuf },
    #[error(
        "there is no volume group {0} on this node's disks; attach them, make the group, or see \
         with `holdfast pool plan` why no disk is taken for it"
    )]
    NoSuchGroup(String),
    #[error(
        "the volume group {group} has the system ID {system_id:?}, which reserves it for one host's \
         own LVM; if no other host uses it, run `vgchange --systemid '' {group}` on that host"
    )]
    ForeignGroup { group: String, system_id: String },
    #[error("{0}")]
    NotAssembled(String),
    #[error("several volume groups are named {name} ({}); give all but one another name with `vgrename`", .uuids.join(", "))]
    TwoGroups { name: String, uuids: Vec<String> },
    #[error(
        "the volume group {0} has Holdfast's volumes, but not their records; restore its volume holdfast-records"
    )]
    RecordsLost(String),
    #[error("the volume group {0} lacks the 256Mi that the records need; make room, or add a disk")]
    NoRoomForRecords(String),
    #[error("the disk {disk} of the volume group {group} is missing; attach it again")]
    DiskMissing { group: String, disk: String },
    #[error(
        "the thin pool is nearly full, and takes no new volumes; add a disk, or delete or trim volumes"
    )]
    ThinPoolFull,
    #[error(
        "the thin pool has failed or is still being checked, and takes no new volumes; if that \
         lasts, unmount its volumes and run `holdfast pool repair {0}`"
    )]
    ThinPoolStopped(String),
    #[error("the thin volume {0} is active; unmount every thin volume of the pool first")]
    ThinPoolInUse(VolumeId),
    #[error("LVM's report cannot be understood ({0}); use LVM 2.03.12 or later")]
    BadReport(String),
    #[error(transparent)]
    Unsuitable(#[from] Unsuitable),
    #[error("the volume is being copied for a snapshot or a clone; try again")]
    BeingCopied,
    #[error("another call has been changing the pool for too long; try again")]
    Busy,
}

/// A pool cannot serve these requests, however much free space it has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsuitable {
    #[error("only a thick volume of an LVM pool can have a temporary snapshot")]
    NoTemporarySnapshots,
    #[error("only a snapshot in a file pool with reflinks can be captured again")]
    NoRecapture,
    #[error("the pool has no LVM thin pool, and only that can be repaired; name another pool")]
    NoThinPool,
    #[error("stripes and stripeSize are only for LVM pools; remove them")]
    OnlyForLvm,
    #[error("thin volumes share the stripes of their thin pool; remove stripes and stripeSize")]
    ThinStripes,
    #[error("{stripes} stripes need as many disks, and the pool has {disks}; ask for fewer")]
    TooFewDisks { stripes: u32, disks: usize },
    #[error("stripeSize is above the group's extent size of {extent_bytes} bytes; ask for less")]
    WideStripes { extent_bytes: u64 },
    #[error(
        "a thin volume of an LVM pool cannot become thick; copy its data to a new thick volume"
    )]
    ThinToThick,
    #[error(
        "the pool's disks have another sector size than this block volume; use a node with the same"
    )]
    OtherSectors,
}

impl PoolError {
    pub fn unreadable(error: FormatError, path: &Path) -> Self {
        Self::Unreadable { path: path.to_owned(), problem: error.to_string() }
    }

    /// Returns whether the pool is frozen or hung.
    pub fn blocks_writes(&self) -> bool {
        matches!(self, Self::Sick(sickness) if sickness.blocks_writes())
    }
}
