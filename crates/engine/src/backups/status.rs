//! This module keeps the status of a volume's backups in a file on its node, so that the command
//! line shows what the agent knows.

use std::time::{Duration, SystemTime};

use holdfast_host::files;
use holdfast_model::text::time::{from_unix_millis, to_unix_millis};
use holdfast_model::versioned::{self, Versioned};
use holdfast_model::{Backup, BackupKind, BackupRequest, Record, VolumeId};
use holdfast_pools::{Document, NodeFile, NodeFiles, Pool, PoolError};
use serde::{Deserialize, Serialize};

use super::BackupFault;
use crate::store::Locked;
use crate::{Engine, Error, Problem, Result};

/// A backup is overdue when the last one's age exceeds two intervals by this much.
const ALLOWANCE: Duration = Duration::from_mins(10);

/// The times are in Unix milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Stored {
    instant: Option<u64>,
    /// The last scheduled backup has this instant, in this repository, with this volume first.
    scheduled: Option<(u64, String, VolumeId)>,
    /// The last scheduled backup failed for this reason.
    failure: Option<String>,
    /// The last backup that began has not been completed.
    unfinished: bool,
}

impl Versioned for Stored {}

/// This is the state of a volume that has been backed up, or has `backupEvery`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupStatus {
    pub every: Option<Duration>,
    /// This is the instant of the last good backup that this node has made.
    pub instant: Option<SystemTime>,
    /// This is the instant of the last scheduled backup in the volume's repository.
    pub scheduled_at: Option<SystemTime>,
    /// The volumes of that backup have the lowest of their ids here.
    pub group: Option<VolumeId>,
    /// Without a backup, this is the time since the volume's record last changed.
    pub age: Duration,
    failure: Option<String>,
}

fn read(files: &NodeFiles, id: VolumeId) -> Stored {
    let bytes = files.read(id, NodeFile::Backup).ok().flatten();
    bytes.and_then(|bytes| versioned::decode(&bytes).ok()).unwrap_or_default()
}

/// A status that cannot be written shows a growing age, and is no reason to fail a backup.
fn change<T>(files: &NodeFiles, id: VolumeId, change: impl FnOnce(&mut Stored) -> T) -> T {
    let before = read(files, id);
    let mut after = before.clone();
    let outcome = change(&mut after);
    let write = || {
        let unreadable = |error| PoolError::unreadable(error, &files.path(id, NodeFile::Backup));
        files.write(id, NodeFile::Backup, &versioned::encode(&after).map_err(unreadable)?)
    };
    if after != before
        && let Err(error) = write()
    {
        tracing::warn!(volume = %id, %error, "the status of its backups was not written");
    }
    outcome
}

pub(super) fn exists(volume: &Locked) -> bool {
    volume.pool.records().node_files().path(volume.id, NodeFile::Backup).exists()
}

/// Notes that a backup has begun, and returns whether the last one was left unfinished.
pub(super) fn note_begun(volume: &Locked) -> bool {
    let files = volume.pool.records().node_files();
    change(files, volume.id, |stored| std::mem::replace(&mut stored.unfinished, true))
}

impl BackupStatus {
    pub(crate) fn read(pool: &dyn Pool, record: &Record) -> Result<Option<Self>> {
        let Stored { instant, scheduled, failure, .. } =
            read(pool.records().node_files(), record.id);
        let (every, instant) = (record.backed_up_every(), instant.map(from_unix_millis));
        let since = match (instant, every) {
            (None, None) => return Ok(None),
            (None, Some(_)) => files::modified(&pool.records().path(record.id, Document::Record))?,
            (instant, _) => instant,
        };
        let repository = record.parameters.backup_repository();
        let scheduled = scheduled.filter(|(_, made_in, _)| *made_in == repository);
        Ok(Some(Self {
            every,
            instant,
            scheduled_at: scheduled.as_ref().map(|(at, ..)| from_unix_millis(*at)),
            group: scheduled.map(|(.., group)| group),
            age: since.and_then(|since| since.elapsed().ok()).unwrap_or_default(),
            failure,
        }))
    }

    pub(crate) fn problem(&self) -> Option<Problem> {
        let is_overdue = self.age > self.every?.saturating_mul(2).saturating_add(ALLOWANCE);
        let overdue = is_overdue.then_some(Problem::BackupOverdue(self.age));
        self.failure.clone().map(Problem::BackupFailed).or(overdue)
    }
}

impl Engine {
    /// Changes the status of a volume of this node. One that is gone must not get a file.
    fn change_backup_status(&self, id: VolumeId, how: impl FnOnce(&mut Stored)) {
        if self.pool_of(id).is_ok() {
            change(self.pools.node_files(), id, how);
        }
    }

    pub(super) fn note_backup(
        &self,
        request: &BackupRequest,
        outcome: std::result::Result<&Backup, &Error>,
    ) {
        let is_scheduled = request.kind == BackupKind::Scheduled;
        let note = |stored: &mut Stored| match outcome {
            Ok(backup) => {
                let at = to_unix_millis(backup.instant);
                (stored.instant, stored.unfinished) = (stored.instant.max(Some(at)), false);
                if let Some(first) = request.volumes.first().filter(|_| is_scheduled) {
                    stored.scheduled = Some((at, request.repository.clone(), *first));
                    stored.failure = None;
                }
            }
            Err(Error::Busy | Error::Backup { fault: BackupFault::Busy, .. }) => {}
            Err(error) if is_scheduled => stored.failure = Some(error.to_string()),
            Err(_) => {}
        };
        request.volumes.iter().for_each(|id| self.change_backup_status(*id, note));
    }

    pub(super) fn note_deleted_backup(&self, backup: &Backup) {
        let at = to_unix_millis(backup.instant);
        for volume in &backup.volumes {
            self.change_backup_status(volume.id, |stored| {
                stored.scheduled.take_if(|(instant, ..)| *instant == at);
                if stored.instant == Some(at) {
                    stored.instant = stored.scheduled.as_ref().map(|(instant, ..)| *instant);
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_golden_status_is_read_and_written_back_unchanged() {
        let golden = include_bytes!("../../golden/format-1/backup.json");
        let stored: Stored = versioned::decode(golden).unwrap();
        assert_eq!(versioned::encode(&stored).unwrap(), golden);
    }

    #[test]
    fn only_a_volume_with_a_schedule_is_unhealthy_for_an_old_or_a_failed_backup() {
        let (instant, scheduled_at, group, failure) = Default::default();
        let (every, age) = (Some(Duration::from_hours(1)), Duration::from_hours(2));
        let good = BackupStatus { every, instant, scheduled_at, group, age, failure };
        let old = BackupStatus { age: Duration::from_hours(3), ..good.clone() };
        let failed = BackupStatus { failure: Some("why".into()), ..good.clone() };
        assert_eq!(good.problem(), None);
        assert_eq!(old.problem(), Some(Problem::BackupOverdue(old.age)));
        assert_eq!(failed.problem(), Some(Problem::BackupFailed("why".into())));
        assert_eq!(
            [old, failed].map(|one| BackupStatus { every: None, ..one }.problem()),
            [None, None]
        );
    }
}
