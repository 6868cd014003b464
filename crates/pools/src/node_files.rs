//! Node files hold the facts about a volume that do not travel with its pool.
//!
//! These files are in the node's state directory, so they can be written when the pool cannot.
//! They are not synced: each may be stale or garbage after a power cut.

use std::path::{Path, PathBuf};

use holdfast_host::files::{self, Persistence};
use holdfast_model::VolumeId;

use crate::Result;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFile {
    /// This file has the volume's mount state while its pool is full or read-only.
    MountState,
    /// This file says why the last mount of the volume's filesystem failed.
    MountFailure,
    /// This file says when the controller last confirmed that this node owns the volume.
    Lease,
    /// This file says where the volume's standby is, and how far behind.
    Protection,
    /// This file says when the volume was last backed up, and why the last attempt failed.
    Backup,
}

impl NodeFile {
    fn suffix(self) -> &'static str {
        match self {
            Self::MountState => ".mounts",
            Self::MountFailure => ".failure",
            Self::Lease => ".lease",
            Self::Protection => ".protection",
            Self::Backup => ".backup",
        }
    }
}

#[derive(Clone, Debug)]
pub struct NodeFiles {
    directory: PathBuf,
}

impl NodeFiles {
    pub(crate) fn under(state_directory: &Path) -> Self {
        Self { directory: state_directory.join("volumes") }
    }

    pub fn path(&self, id: VolumeId, file: NodeFile) -> PathBuf {
        self.directory.join(format!("{id}{}", file.suffix()))
    }

    /// Returns the volumes that have such a file.
    pub fn ids(&self, file: NodeFile) -> Result<Vec<VolumeId>> {
        let id = |name: &str| VolumeId::parse(name.strip_suffix(file.suffix())?);
        Ok(files::list_parsed(&self.directory, id)?)
    }

    pub fn read(&self, id: VolumeId, file: NodeFile) -> Result<Option<Vec<u8>>> {
        Ok(files::read(&self.path(id, file), MAX_BYTES)?)
    }

    pub fn write(&self, id: VolumeId, file: NodeFile, bytes: &[u8]) -> Result<()> {
        files::make_directory(&self.directory)?;
        Ok(files::replace(&self.path(id, file), bytes, Persistence::Crash)?)
    }

    pub fn remove(&self, id: VolumeId, file: NodeFile) -> Result<()> {
        Ok(files::remove_if_present(&self.path(id, file))?)
    }
}
