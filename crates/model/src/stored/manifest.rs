//! A manifest is the stored description of a backup.

use serde::{Deserialize, Serialize};

use super::{StoredContents, Text, damaged, time};
use crate::versioned::{self, FormatError, Versioned};
use crate::{Backup, BackupKind, BackupVolume, Contents, Group, VolumeId};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    name: String,
    serial: u32,
    kind: BackupKind,
    instant: String,
    node: String,
    generation: u64,
    volumes: Vec<StoredVolume>,
}

impl Versioned for Manifest {}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct StoredVolume {
    id: VolumeId,
    name: String,
    created_at: String,
    workload: Text,
    size_bytes: u64,
    sector_bytes: u32,
    access: String,
    contents: StoredContents,
    parameters: Text,
    epoch: u64,
    files: u64,
    bytes: u64,
}

pub fn encode(backup: &Backup) -> Result<Vec<u8>, FormatError> {
    let volume = |volume: &BackupVolume| StoredVolume {
        id: volume.id,
        name: volume.name.clone(),
        created_at: time(volume.created_at),
        workload: volume.workload.clone(),
        size_bytes: volume.size_bytes,
        sector_bytes: volume.sector_bytes,
        access: volume.access.name().to_owned(),
        contents: volume.contents.into(),
        parameters: volume.parameters.clone(),
        epoch: volume.epoch,
        files: volume.files,
        bytes: volume.bytes,
    };
    versioned::encode(&Manifest {
        name: backup.name.clone(),
        serial: backup.id.backup_serial(),
        kind: backup.kind,
        instant: time(backup.instant),
        node: backup.node.clone(),
        generation: backup.generation,
        volumes: backup.volumes.iter().map(volume).collect(),
    })
}

/// Decodes a manifest from the repository of this name. The ids depend on that name, so that each
/// leads to its repository.
pub fn decode(repository: &str, bytes: &[u8]) -> Result<Backup, FormatError> {
    let Manifest { name, serial, kind, instant, node, generation, volumes } =
        versioned::decode(bytes)?;
    Group::check_size(volumes.len()).map_err(damaged)?;
    Ok(Backup {
        id: VolumeId::of_backup(repository, &name, serial),
        repository: repository.to_owned(),
        name,
        kind,
        instant: humantime::parse_rfc3339(&instant).map_err(damaged)?,
        node,
        generation,
        volumes: volumes.into_iter().map(StoredVolume::decode).collect::<Result<_, _>>()?,
    })
}

impl StoredVolume {
    fn decode(self) -> Result<BackupVolume, FormatError> {
        let (access, contents) = self.contents.decode(&self.access)?;
        // A restored volume that passed for blank would be formatted.
        if matches!(contents, Contents::Blank { .. }) {
            return Err(damaged("it describes a blank volume"));
        }
        Ok(BackupVolume {
            id: self.id,
            name: self.name,
            created_at: humantime::parse_rfc3339(&self.created_at).map_err(damaged)?,
            workload: self.workload,
            size_bytes: self.size_bytes,
            sector_bytes: self.sector_bytes,
            access,
            contents,
            parameters: self.parameters,
            epoch: self.epoch,
            files: self.files,
            bytes: self.bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str = include_str!("../../golden/format-1/manifest.json");

    #[test]
    fn the_golden_manifest_is_read_and_written_back_unchanged() {
        let backup = decode("default", GOLDEN.as_bytes()).unwrap();
        assert_eq!(String::from_utf8(encode(&backup).unwrap()).unwrap(), GOLDEN);
        let (id, volume) = backup.members().last().unwrap();
        assert_eq!((volume.namespace(), volume.claim()), (Some("shop"), Some("wal-db-0")));
        // Orchestrators store these ids.
        assert_eq!(id.to_string(), "6107ae19bbbc2891-04b5a1c2-37a8eec1ce19387d132fe29051dca629");
        assert!(id.is_backup() && id.is_in_repository("default") && !id.is_in_repository("other"));
        assert!(!volume.id.is_backup() && backup.has_id(id) && !backup.has_id(id.backup_member(3)));
    }

    #[test]
    fn fuzzed_manifests_are_refused_or_describe_no_blank_volume() {
        holdfast_test_support::fuzz(&[GOLDEN], |bytes| {
            let Ok(backup) = decode("default", bytes) else { return false };
            assert!(backup.members().all(|(id, _)| id != backup.id));
            decode("default", &encode(&backup).unwrap()).is_ok()
        });
        let blank = GOLDEN.replace(r#""raw""#, r#"{"blank": {"formatBegun": false}}"#);
        assert!(decode("default", blank.as_bytes()).is_err());
    }
}
