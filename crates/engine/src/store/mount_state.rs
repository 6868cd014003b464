//! This module stores the terms on which a volume's mounts were made, which the mount table does
//! not show.
//!
//! An entry is written before its mount is made, so it proves nothing by itself.

use std::path::{Path, PathBuf};

use holdfast_model::VolumeId;
use holdfast_model::versioned::{self, FormatError, Versioned};
use holdfast_pools::{Document, Pool, PoolError};
use serde::{Deserialize, Serialize};

use super::Locked;
use crate::Result;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct MountState {
    pub mounts: Vec<MountEntry>,
    /// These options were given at the filesystem's first mount. The kernel ignores those of later
    /// mounts.
    pub filesystem_options: Vec<String>,
    /// The device's I/O limits have been set on this cgroup.
    pub io_cgroup: Option<PathBuf>,
    #[serde(default, rename = "fenced", skip_serializing_if = "std::ops::Not::not")]
    pub is_fenced: bool,
}

impl Versioned for MountState {}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MountEntry {
    pub path: PathBuf,
    pub role: Role,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
pub(crate) enum Role {
    Stage,
    Publish { stage: PathBuf, exclusive: bool },
    Direct { made_path: bool },
}

impl MountState {
    pub fn read(volume: &Locked) -> Result<Self> {
        Self::read_in(&*volume.pool, volume.id)
    }

    /// Reads the state without a lock, and may therefore miss a concurrent write.
    pub fn read_in(pool: &dyn Pool, id: VolumeId) -> Result<Self> {
        let records = pool.records();
        match records.read(id, Document::MountState)?.map(|bytes| versioned::decode(&bytes)) {
            Some(Ok(state)) => Ok(state),
            // A power cut can damage the file, but it ends the mounts too.
            None | Some(Err(FormatError::Damaged(_))) => Ok(Self::default()),
            Some(Err(newer)) => {
                Err(PoolError::unreadable(newer, &records.path(id, Document::MountState)).into())
            }
        }
    }

    /// Returns `None` if the state cannot be read, since teardown goes on without it.
    pub fn read_for_teardown(volume: &Locked) -> Option<Self> {
        let warn = |error: &_| tracing::warn!(%error, "tearing down without the notes on mounts");
        Self::read(volume).inspect_err(warn).ok()
    }

    pub fn write(&self, volume: &Locked) -> Result<()> {
        let records = volume.pool.records();
        let path = records.path(volume.id, Document::MountState);
        let bytes = versioned::encode(self).map_err(|error| PoolError::unreadable(error, &path))?;
        Ok(records.write(volume.id, Document::MountState, &bytes)?)
    }

    pub(crate) fn at(&self, path: &Path) -> Option<&MountEntry> {
        self.mounts.iter().find(|entry| entry.path == path)
    }

    /// Returns whether there was an entry for the path.
    pub(crate) fn remove(&mut self, path: &Path) -> bool {
        self.mounts.extract_if(.., |entry| entry.path == path).count() > 0
    }

    pub(crate) fn add(&mut self, entry: MountEntry) {
        self.remove(&entry.path);
        self.mounts.push(entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../../golden/format-1/mounts.json");
        let state: MountState = versioned::decode(sample).unwrap();
        let publish = Role::Publish { stage: "/stage".into(), exclusive: true };
        assert_eq!(state.at(Path::new("/pod")).unwrap().role, publish);
        assert_eq!(versioned::encode(&state).unwrap(), sample);
    }

    #[test]
    fn fuzzed_states_are_refused_or_read_back_the_same() {
        use holdfast_model::versioned::{decode, encode};
        holdfast_test_support::fuzz(
            &[include_bytes!("../../golden/format-1/mounts.json")],
            |bytes| {
                let store =
                    |bytes: &[u8]| Some(encode(&decode::<MountState>(bytes).ok()?).unwrap());
                store(bytes)
                    .inspect(|stored| assert_eq!(store(stored).as_ref(), Some(stored)))
                    .is_some()
            },
        );
    }
}
