//! This module detects a volume's problems.

use std::time::Duration;

use holdfast_host::filesystem::ext4;
use holdfast_host::mount_table::{Mount, MountTable};
use holdfast_host::{BlockDevice, files};
use holdfast_model::text::duration;
use holdfast_model::{Contents, Provisioning, Record};
use holdfast_pools::{Pool, Sickness, Storage};

use crate::Result;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    /// Any call on the volume would fail with this error.
    #[error("{0}")]
    Unusable(String),
    #[error("its storage is missing; restore it, or delete the volume")]
    StorageMissing,
    #[error("its storage is shorter than it was; restore it from a backup")]
    StorageShort,
    #[error("part of its space is not reserved; make room, and modify it with provisioning=thick")]
    NotReserved,
    #[error("it is thin and its pool is running out of space; free some before writes fail")]
    PoolRunningOut,
    #[error(
        "it shares blocks with a snapshot or a clone, and its pool is running out of the space \
         that overwriting them takes; free space or delete snapshots before writes fail"
    )]
    NoRoomToOverwrite,
    #[error("its pool is unhealthy: {0}")]
    SickPool(Sickness),
    #[error("its last mount failed: {0}")]
    MountFailed(String),
    #[error(
        "it is fenced, since the controller has not confirmed its owner within its fenceAfter; \
         check the controller, and the volume's PV or variable"
    )]
    Fenced,
    #[error("its filesystem has met errors; check the disk, then unmount and mount the volume")]
    FilesystemErrors,
    #[error("it is unprotected: {0}")]
    Unprotected(String),
    #[error("its standby on {node} is {} behind: {why}", duration::rough(*.lag))]
    StandbyBehind { node: String, lag: Duration, why: String },
    #[error("its last scheduled backup failed: {0}")]
    BackupFailed(String),
    #[error(
        "it has had no backup for {}; check that its agent runs, and has the volume's \
         backupRepository",
        duration::rough(*.0)
    )]
    BackupOverdue(Duration),
}

pub(super) fn of_storage(
    pool: &dyn Pool,
    record: &Record,
    storage: Option<&Storage>,
) -> Result<Option<Problem>> {
    let Some(storage) = storage else { return Ok(Some(Problem::StorageMissing)) };
    let is_being_formatted = record.contents == Contents::Blank { format_begun: true };
    Ok(match storage.provisioning {
        _ if storage.size_bytes < record.size_bytes => Some(Problem::StorageShort),
        _ if record.is_snapshot => None,
        Provisioning::Thick if storage.allocated_bytes < Some(record.size_bytes) => {
            // A standby has holes for a moment, while a commit zeroes blocks.
            (!is_being_formatted && record.standby().is_none()).then_some(Problem::NotReserved)
        }
        Provisioning::Thick => {
            pool.lacks_room_to_overwrite(record.id, storage)?.then_some(Problem::NoRoomToOverwrite)
        }
        Provisioning::Thin => pool.is_running_out()?.then_some(Problem::PoolRunningOut),
    })
}

pub(super) fn of_filesystem(
    device: &BlockDevice,
    mount: &Mount,
    table: &MountTable,
) -> Result<Option<Problem>> {
    let is_reachable = || table.covering(&mount.path) == Some(mount);
    // A rescue mount is read-only on purpose.
    let failed = (mount.filesystem_has_stopped() && !device.is_read_only()?)
        || ext4::error_count(device)? > 0
        // XFS shows that it has shut down only by failing every call.
        || (mount.filesystem == "xfs" && is_reachable() && files::kind(&mount.path).is_err());
    Ok(failed.then_some(Problem::FilesystemErrors))
}
