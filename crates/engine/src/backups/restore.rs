//! This module fills a volume from a backup. Unlike other copies, a restore goes on from its last
//! checkpoint, since a backup never changes and may take hours to download.

use std::time::Duration;

use holdfast_host::files;
use holdfast_model::{BackupVolume, Change, Record, VolumeId};
use holdfast_pools::{Document, Pool};

use super::BackupFault;
use crate::store::Volume;
use crate::transfer::{self, IDLE_TIMEOUT};
use crate::{Engine, Error, Progress, Result};

/// A restore that has made no progress for this long is given up.
const KEPT_FOR: Duration = Duration::from_hours(1);

/// Returns whether the record is that of a restore which is worth keeping for a retry.
pub(crate) fn may_resume(pool: &dyn Pool, record: &Record) -> bool {
    let is_recent = || {
        let written = files::modified(&pool.records().path(record.id, Document::Record));
        written.ok().flatten().and_then(|at| at.elapsed().ok()).is_some_and(|age| age < KEPT_FOR)
    };
    record.restore_progress().is_some_and(|(_, copied_bytes)| copied_bytes > 0) && is_recent()
}

impl Engine {
    pub(crate) fn backup_volume(&self, id: VolumeId) -> Result<BackupVolume> {
        let found = self.find_backup(id)?.and_then(|backup| backup.member(id).cloned());
        found.ok_or_else(|| {
            BackupFault::NotFound.error(format!("the repository has no backup of a volume as {id}"))
        })
    }

    /// Writes the rest of the backup, whose volume has `total_bytes`.
    pub(crate) fn restore(
        &self,
        volume: &mut Volume,
        total_bytes: u64,
        progress: Progress,
    ) -> Result<()> {
        let (id, offset) = volume.record.restore_progress().ok_or(Error::Busy)?;
        let repository = self.repository_of(id)?;
        let stream = self.repositories_with(&repository)?.read(&repository, id, offset)?;
        let sink = volume.open_sink()?;
        transfer::receive(stream, &sink, offset..total_bytes, IDLE_TIMEOUT, |copied_bytes| {
            progress(copied_bytes, total_bytes);
            volume.commit(Change::Copied(copied_bytes))
        })
    }
}

impl Volume {
    /// Returns whether a restore that failed with this error is kept for a retry.
    pub(crate) fn outlasts(&self, error: &Error) -> bool {
        let may_pass = matches!(
            error,
            Error::Backup { fault: BackupFault::Busy | BackupFault::Store, .. }
                | Error::CopyBroken(_)
        );
        may_pass && may_resume(self.pool(), &self.record)
    }
}
