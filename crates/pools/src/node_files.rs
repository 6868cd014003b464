//! What a node knows of its volumes that does not travel with their pool.
//!
//! These files are in the node's state directory, so they can be written when the pool cannot.
//! They are not synced: each may be stale or garbage after a power cut.

use std::path::{Path, PathBuf};

use holdfast_host::files::{self, Lasting};
use holdfast_model::VolumeId;

use crate::Result;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFile {
    /// The notes on a volume's mounts, while its pool has no room for them or is read-only.
    MountState,
    /// Why the volume's filesystem could not be mounted the last time.
    MountFailure,
    /// When the controller last confirmed that this node owns the volume.
    Lease,
}

impl NodeFile {
    fn suffix(self) -> &'static str {
        match self {
            Self::MountState => ".mounts",
            Self::MountFailure => ".failure",
            Self::Lease => ".lease",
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

    /// The volumes that have such a file.
    pub fn ids(&self, file: NodeFile) -> Result<Vec<VolumeId>> {
        let names = files::list(&self.directory)?.unwrap_or_default();
        Ok(names
            .iter()
            .filter_map(|name| VolumeId::parse(name.strip_suffix(file.suffix())?))
            .collect())
    }

    pub fn read(&self, id: VolumeId, file: NodeFile) -> Result<Option<Vec<u8>>> {
        Ok(files::read(&self.path(id, file), MAX_BYTES)?)
    }

    pub fn write(&self, id: VolumeId, file: NodeFile, bytes: &[u8]) -> Result<()> {
        files::make_directory(&self.directory)?;
        Ok(files::replace(&self.path(id, file), bytes, Lasting::Crash)?)
    }

    pub fn remove(&self, id: VolumeId, file: NodeFile) -> Result<()> {
        Ok(files::remove_if_present(&self.path(id, file))?)
    }
}
