//! To CSI, each volume in a backup is a snapshot, and a backup of several is a group snapshot.

use std::collections::HashMap;

use holdfast_engine::Error;
use holdfast_model::parameters::{Key, Parameters, workload};
use holdfast_model::text::excerpt;
use holdfast_model::{Backup, BackupKind, BackupRequest, VolumeId};

use crate::Plugin;
use crate::codes::{Failure, Result};
use crate::responses::signed;
use crate::v1::{Snapshot, VolumeGroupSnapshot};

/// Returns the repository that a snapshot's parameters name. They may have nothing else but the keys
/// by which an orchestrator describes the request.
pub(crate) fn repository_in(parameters: &HashMap<String, String>) -> Result<Option<String>> {
    let mut given: Vec<_> = parameters.iter().collect();
    given.retain(|(key, _)| !key.trim().to_lowercase().starts_with(workload::PREFIX));
    let name = Key::BackupRepository.to_string();
    if let Some((key, _)) = given.iter().find(|(key, _)| !key.trim().eq_ignore_ascii_case(&name)) {
        let key = excerpt(key);
        return Err(Failure::invalid(format!(
            "a snapshot takes no parameters but {name}; remove {key:?}"
        )));
    }
    let is_backup = !given.is_empty();
    let repository = Parameters::parse(given)?.backup_repository();
    Ok(is_backup.then_some(repository))
}

pub fn snapshots(backup: &Backup) -> impl Iterator<Item = (VolumeId, Snapshot)> {
    backup.members().map(|(id, volume)| {
        let snapshot = Snapshot {
            size_bytes: signed(volume.usable_bytes()),
            snapshot_id: id.to_string(),
            source_volume_id: volume.id.to_string(),
            creation_time: Some(backup.instant.into()),
            ready_to_use: true,
            group_snapshot_id: if backup.is_single() {
                String::new()
            } else {
                backup.id.to_string()
            },
        };
        (id, snapshot)
    })
}

pub(crate) fn group_snapshot(backup: &Backup) -> VolumeGroupSnapshot {
    VolumeGroupSnapshot {
        group_snapshot_id: backup.id.to_string(),
        snapshots: snapshots(backup).map(|(_, snapshot)| snapshot).collect(),
        creation_time: Some(backup.instant.into()),
        ready_to_use: true,
    }
}

impl Plugin {
    pub(crate) fn back_up(
        &self,
        (repository, name): (String, &str),
        kind: BackupKind,
        volumes: Vec<VolumeId>,
    ) -> Result<Backup> {
        self.engine.require_repository(&repository)?;
        self.uploads.finish(
            &self.engine,
            &BackupRequest { repository, name: name.to_owned(), kind, volumes },
        )
    }

    pub(crate) fn backup_snapshot(&self, id: VolumeId) -> Result<Option<Snapshot>> {
        let backup = self.engine.find_backup(id)?;
        Ok(backup
            .iter()
            .flat_map(snapshots)
            .find_map(|(own, snapshot)| (own == id).then_some(snapshot)))
    }

    pub(crate) fn delete_backup_snapshot(&self, id: VolumeId) -> Result<()> {
        match self.engine.find_backup(id)?.filter(|backup| backup.member(id).is_some()) {
            Some(backup) if backup.is_single() => Ok(self.engine.delete_backup(&backup)?),
            Some(backup) => Err(Error::MemberOfGroup(backup.name).into()),
            None => Ok(()),
        }
    }
}
