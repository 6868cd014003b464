//! A backup holds one or more volumes of one instant, in a repository.

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::parameters::workload;
use crate::{Access, Contents, Description, Inherited, VolumeId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backup {
    /// Each of its volumes has an id of its own, which is derived from this one.
    pub id: VolumeId,
    /// This is the repository's name in the reader's settings.
    pub repository: String,
    pub name: String,
    pub kind: BackupKind,
    pub instant: SystemTime,
    pub node: String,
    /// The node ties the changes that it tracks to this random number, and never to a clock.
    pub generation: u64,
    pub volumes: Vec<BackupVolume>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BackupKind {
    Single,
    /// It was asked for as a group snapshot, and is deleted only as one.
    Group,
    /// `backupEvery` has made it, and `backupKeep` thins it out.
    Scheduled,
}

/// This describes a volume as it was at the instant of a backup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupVolume {
    pub id: VolumeId,
    pub name: String,
    /// A volume that restarts empty keeps its id, and gets a new time here.
    pub created_at: SystemTime,
    pub workload: BTreeMap<String, String>,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    pub access: Access,
    pub contents: Contents,
    /// These include `pool`. They are kept as text, so that a release can restore the data of a
    /// volume whose parameters it does not know.
    pub parameters: BTreeMap<String, String>,
    pub epoch: u64,
    /// A restore fails unless it finds this many files, of this many bytes together.
    pub files: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct BackupRequest {
    pub repository: String,
    pub name: String,
    pub kind: BackupKind,
    /// The volumes are in the order of their ids.
    pub volumes: Vec<VolumeId>,
}

impl Backup {
    /// Returns each volume with the id by which it is restored.
    pub fn members(&self) -> impl Iterator<Item = (VolumeId, &BackupVolume)> {
        (1..).zip(&self.volumes).map(|(number, volume)| (self.id.backup_member(number), volume))
    }

    pub fn member(&self, id: VolumeId) -> Option<&BackupVolume> {
        self.members().find_map(|(member, volume)| (member == id).then_some(volume))
    }

    /// Returns whether the id is that of the backup, or of one of its volumes.
    pub fn has_id(&self, id: VolumeId) -> bool {
        id == self.id || self.member(id).is_some()
    }

    /// Returns whether the id of a volume stands for the whole backup.
    pub fn is_single(&self) -> bool {
        self.kind != BackupKind::Group && self.volumes.len() == 1
    }
}

impl BackupVolume {
    pub fn of(Description { pool_name, record }: &Description) -> Self {
        let mut parameters = record.intended_parameters().to_text();
        parameters.insert("pool".to_owned(), pool_name.clone());
        Self {
            id: record.id,
            name: record.name.clone(),
            created_at: record.created_at,
            workload: record.workload.clone(),
            size_bytes: record.size_bytes,
            sector_bytes: record.sector_bytes,
            access: record.access,
            contents: record.contents,
            parameters,
            epoch: record.epoch,
            files: 0,
            bytes: 0,
        }
    }

    /// Returns the size that the volume's user saw.
    pub fn usable_bytes(&self) -> u64 {
        Inherited::of_backup(self).usable_bytes()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.workload.get(workload::NAMESPACE).map(String::as_str)
    }

    pub fn claim(&self) -> Option<&str> {
        self.workload.get(workload::CLAIM).map(String::as_str)
    }
}
