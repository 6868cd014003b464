//! This module describes a volume group as LVM last reported it, so that reads need no command.

use std::collections::BTreeMap;

use holdfast_host::disk::Disk;
use holdfast_model::versioned::Versioned;
use serde::{Deserialize, Serialize};

use crate::{PoolError, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GroupMetadata {
    pub name: String,
    pub uuid: String,
    /// The kernel's names for disks are valid for one boot.
    pub boot_id: String,
    pub extent_bytes: u64,
    pub sector_bytes: u32,
    pub disks: Vec<PhysicalVolume>,
    /// These are Holdfast's own logical volumes, by name.
    pub volumes: BTreeMap<String, LogicalVolume>,
    pub thin_metadata_bytes: u64,
    /// This is the number of the last change that LVM has queued for the thin pool.
    #[serde(default)]
    pub thin_transaction: u64,
    /// Creating the thin pool was interrupted, and left a plain volume of its name.
    pub has_unfinished_thin_pool: bool,
}

impl Versioned for GroupMetadata {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PhysicalVolume {
    pub uuid: String,
    /// This is the kernel's name for the disk, or `None` while it is missing.
    pub device: Option<String>,
    pub extents: u64,
    pub free_extents: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LogicalVolume {
    pub size_bytes: u64,
    pub is_thin: bool,
    /// The volume is an LVM snapshot.
    #[serde(default)]
    pub has_origin: bool,
    /// These are indices into the group's disks.
    pub disks: Vec<usize>,
}

impl PhysicalVolume {
    pub fn is_missing(&self) -> Result<bool> {
        self.device.as_ref().map_or(Ok(true), |name| Ok(!Disk::is_present(name)?))
    }
}

impl GroupMetadata {
    pub fn bytes(&self, extents: u64) -> u64 {
        extents.saturating_mul(self.extent_bytes)
    }

    pub fn extents(&self, bytes: u64) -> u64 {
        bytes.div_ceil(self.extent_bytes.max(1))
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes(self.disks.iter().map(|disk| disk.extents).fold(0, u64::saturating_add))
    }

    pub fn free_extents(&self) -> Vec<u64> {
        self.disks.iter().map(|disk| disk.free_extents).collect()
    }

    pub fn free_bytes(&self) -> u64 {
        self.bytes(self.free_extents().into_iter().fold(0, u64::saturating_add))
    }

    /// Returns the free space, less a second copy of the thin pool's metadata, which a repair
    /// needs.
    pub fn spendable_bytes(&self) -> u64 {
        self.free_bytes().saturating_sub(self.thin_metadata_bytes)
    }

    pub fn size_of(&self, wanted: impl Fn(&str, &LogicalVolume) -> bool) -> u64 {
        let picked = self.volumes.iter().filter(|(name, volume)| wanted(name, volume));
        picked.map(|(_, volume)| volume.size_bytes).fold(0, u64::saturating_add)
    }

    /// Returns the indices of the disks that a logical volume lies on.
    pub fn disks_of(&self, name: &str) -> Vec<usize> {
        self.volumes.get(name).map(|volume| volume.disks.clone()).unwrap_or_default()
    }

    /// Returns the error for the first of these disks that is missing.
    fn missing_among(&self, disks: impl IntoIterator<Item = usize>) -> Result<Option<PoolError>> {
        for disk in disks.into_iter().filter_map(|index| self.disks.get(index)) {
            if disk.is_missing()? {
                let (group, disk) = (self.name.clone(), disk.uuid.clone());
                return Ok(Some(PoolError::DiskMissing { group, disk }));
            }
        }
        Ok(None)
    }

    /// Returns the error for the group's first missing disk.
    pub fn missing_disk(&self) -> Result<Option<PoolError>> {
        self.missing_among(0..self.disks.len())
    }

    pub fn require_all_disks(&self) -> Result<()> {
        self.missing_disk()?.map_or(Ok(()), Err)
    }

    pub fn require_disks_of(&self, name: &str) -> Result<()> {
        self.missing_among(self.disks_of(name))?.map_or(Ok(()), Err)
    }
}
