//! A node remembers its file pools in its state directory. That is how it tells an unmounted disk
//! from a directory that never held a pool.

use std::path::{Path, PathBuf};

use holdfast_host::files;
use holdfast_model::NameKey;
use holdfast_model::versioned::Versioned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Result, documents};

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct KnownPool {
    pub directory: PathBuf,
    pub uuid: Uuid,
    pub place: Place,
    /// If this device number is unchanged, so is the place. A change proves nothing, since disks
    /// are renumbered.
    pub device_hint: Option<u64>,
}

impl Versioned for KnownPool {}

/// A place identifies the mount that a directory lies in.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Place {
    pub mount_point: PathBuf,
    /// In a container the mount point stays, and only this shows that the host's disk has gone.
    pub mount_root: PathBuf,
    pub filesystem: String,
}

#[derive(Debug)]
pub(crate) struct KnownPools {
    directory: PathBuf,
}

impl KnownPools {
    pub fn under(state_directory: &Path) -> Self {
        Self { directory: state_directory.join("pools") }
    }

    fn path(&self, pool_directory: &Path) -> PathBuf {
        self.directory.join(format!("{}.json", NameKey::of(&pool_directory.to_string_lossy())))
    }

    pub fn load(&self, pool_directory: &Path) -> Result<Option<KnownPool>> {
        documents::read(&self.path(pool_directory))
    }

    pub fn load_all(&self) -> Result<Vec<KnownPool>> {
        let names = files::list(&self.directory)?.unwrap_or_default();
        let files = names.iter().filter(|name| name.ends_with(".json"));
        files.filter_map(|name| documents::read(&self.directory.join(name)).transpose()).collect()
    }

    pub fn store(&self, pool: &KnownPool) -> Result<()> {
        files::make_durable_directory(&self.directory)?;
        documents::write(&self.path(&pool.directory), pool)
    }

    pub fn forget(&self, pool_directory: &Path) -> Result<()> {
        Ok(files::remove_file(&self.path(pool_directory))?)
    }
}
