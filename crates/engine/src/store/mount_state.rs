//! The terms on which a volume's mounts were made: what the mount table cannot tell.
//!
//! A note is written before its mount, so it proves nothing by itself.

use std::path::{Path, PathBuf};

use holdfast_model::VolumeId;
use holdfast_model::versioned::{self, FormatError, Versioned};
use holdfast_pools::{Document, Pool, PoolError};
use serde::{Deserialize, Serialize};

use super::Locked;
use crate::Result;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Notes {
    pub mounts: Vec<Note>,
    /// Given when the filesystem was mounted first. The kernel ignores those of later mounts.
    pub filesystem_options: Vec<String>,
    /// Where limits have been set for the device.
    pub io_cgroup: Option<PathBuf>,
    #[serde(default, rename = "fenced", skip_serializing_if = "std::ops::Not::not")]
    pub is_fenced: bool,
}

impl Versioned for Notes {}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Note {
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

impl Notes {
    pub fn read(volume: &Locked) -> Result<Self> {
        Self::read_in(&*volume.pool, volume.id)
    }

    /// Needs no lock, and may therefore miss what is just being written.
    pub fn read_in(pool: &dyn Pool, id: VolumeId) -> Result<Self> {
        let records = pool.records();
        match records.read(id, Document::MountNotes)?.map(|bytes| versioned::decode(&bytes)) {
            Some(Ok(notes)) => Ok(notes),
            // A power cut damages them, and ends the mounts too.
            None | Some(Err(FormatError::Damaged(_))) => Ok(Self::default()),
            Some(Err(newer)) => {
                Err(PoolError::unreadable(newer, &records.path(id, Document::MountNotes)).into())
            }
        }
    }

    /// `None` if they cannot be read: teardown goes on without them.
    pub fn read_for_teardown(volume: &Locked) -> Option<Self> {
        let warn = |error: &_| tracing::warn!(%error, "tearing down without the notes on mounts");
        Self::read(volume).inspect_err(warn).ok()
    }

    pub fn write(&self, volume: &Locked) -> Result<()> {
        let records = volume.pool.records();
        let bytes = versioned::encode(self).map_err(|error| {
            PoolError::unreadable(error, &records.path(volume.id, Document::MountNotes))
        })?;
        Ok(records.write(volume.id, Document::MountNotes, &bytes)?)
    }

    pub(crate) fn at(&self, path: &Path) -> Option<&Note> {
        self.mounts.iter().find(|note| note.path == path)
    }

    /// Tells whether there was a note.
    pub(crate) fn remove(&mut self, path: &Path) -> bool {
        self.mounts.extract_if(.., |note| note.path == path).count() > 0
    }

    pub(crate) fn add(&mut self, note: Note) {
        self.remove(&note.path);
        self.mounts.push(note);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../../golden/format-1/mounts.json");
        let notes: Notes = versioned::decode(sample).unwrap();
        let publish = Role::Publish { stage: "/stage".into(), exclusive: true };
        assert_eq!(notes.at(Path::new("/pod")).unwrap().role, publish);
        assert_eq!(versioned::encode(&notes).unwrap(), sample);
    }
}
