//! Programs rely on these types as JSON: fields may be added, never changed or removed.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use holdfast_model::text::{duration, time};
use holdfast_model::{Backup, BackupKind};
use serde::{Deserialize, Serialize};

/// A backup has one row for each of its volumes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BackupRow {
    /// The volume is restored by this id.
    pub id: String,
    pub name: String,
    pub repository: String,
    /// This is the id of the whole backup, if that is not the same as this one volume.
    pub group_id: Option<String>,
    pub namespace: Option<String>,
    pub claim: Option<String>,
    pub volume: String,
    pub volume_id: String,
    pub node: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub size_bytes: u64,
    pub created_at: String,
    pub scheduled: bool,
    pub parameters: BTreeMap<String, String>,
}

impl BackupRow {
    pub fn all_of(backup: &Backup) -> impl Iterator<Item = Self> {
        backup.members().map(|(id, volume)| Self {
            id: id.to_string(),
            name: backup.name.clone(),
            repository: backup.repository.clone(),
            group_id: (!backup.is_single()).then(|| backup.id.to_string()),
            namespace: volume.namespace().map(str::to_owned),
            claim: volume.claim().map(str::to_owned),
            volume: volume.name.clone(),
            volume_id: volume.id.to_string(),
            node: backup.node.clone(),
            kind: volume.access.name().to_owned(),
            size_bytes: volume.usable_bytes(),
            created_at: time::rfc3339(backup.instant),
            scheduled: backup.kind == BackupKind::Scheduled,
            parameters: volume.parameters.clone(),
        })
    }
}

/// This is the last good backup of a volume. Its fields are unset if it has had none.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastBackup {
    pub instant: Option<String>,
    pub age_seconds: Option<u64>,
}

impl From<&holdfast_peer::proto::BackupReport> for LastBackup {
    fn from(report: &holdfast_peer::proto::BackupReport) -> Self {
        let instant = report.instant.map(time::from_unix_millis).map(time::rfc3339);
        Self { age_seconds: instant.as_ref().map(|_| report.age_seconds), instant }
    }
}

impl fmt::Display for LastBackup {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.age_seconds.map(Duration::from_secs) {
            Some(age) => write!(formatter, "{} ago", duration::rough(age)),
            None => formatter.write_str("none yet"),
        }
    }
}
