use std::path::PathBuf;

use holdfast_host::HostError;
use uuid::Uuid;

use crate::Provisioning;

pub type Result<T> = std::result::Result<T, PoolError>;

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(
        "{directory:?} held the pool {uuid} and no longer does, so its disk is probably not \
         mounted. Mount it; if the data is gone for good, run `holdfast pool forget {name}` \
         to start a new pool there"
    )]
    Vanished { name: String, directory: PathBuf, uuid: Uuid },
    #[error("{directory:?} still holds the pool {uuid}, so there is nothing to forget")]
    StillThere { directory: PathBuf, uuid: Uuid },
    #[error("it has not been made yet; run `holdfast pool list` to make it, or to see why not")]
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
    #[error("another call has been changing the pool for too long; try again")]
    Busy,
}
