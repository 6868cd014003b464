//! A volume group as LVM last reported it. Reads are answered from this, and run no command.

use std::collections::BTreeMap;

use holdfast_host::disk::Disk;
use holdfast_model::versioned::Versioned;
use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GroupMetadata {
    pub name: String,
    pub uuid: String,
    /// The kernel's names for disks hold for one boot.
    pub boot_id: String,
    pub extent_bytes: u64,
    pub sector_bytes: u32,
    pub disks: Vec<Physical>,
    /// Holdfast's own, by name.
    pub volumes: BTreeMap<String, Logical>,
    pub thin_metadata_bytes: u64,
    /// The number of the last change that LVM has noted for the thin pool.
    #[serde(default)]
    pub thin_transaction: u64,
    /// Making the thin pool was cut short, and left a plain volume of its name.
    pub has_unfinished_thin_pool: bool,
}

impl Versioned for GroupMetadata {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Physical {
    pub uuid: String,
    /// The kernel's name. `None` while it is missing.
    pub device: Option<String>,
    pub extents: u64,
    pub free_extents: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Logical {
    pub size_bytes: u64,
    pub is_thin: bool,
    /// It is one of LVM's snapshots.
    #[serde(default)]
    pub has_origin: bool,
    /// Positions among the group's disks.
    pub disks: Vec<usize>,
}

impl Physical {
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

    /// What is free beyond the room for a second copy of the thin pool's metadata, which a repair
    /// needs.
    pub fn spendable_bytes(&self) -> u64 {
        self.free_bytes().saturating_sub(self.thin_metadata_bytes)
    }

    pub fn size_of(&self, wanted: impl Fn(&str, &Logical) -> bool) -> u64 {
        let picked = self.volumes.iter().filter(|(name, volume)| wanted(name, volume));
        picked.map(|(_, volume)| volume.size_bytes).fold(0, u64::saturating_add)
    }

    /// The first of these disks that is missing.
    pub fn missing_among(
        &self,
        disks: impl IntoIterator<Item = usize>,
    ) -> Result<Option<&Physical>> {
        for disk in disks.into_iter().filter_map(|index| self.disks.get(index)) {
            if disk.is_missing()? {
                return Ok(Some(disk));
            }
        }
        Ok(None)
    }

    pub fn missing_disk(&self) -> Result<Option<&Physical>> {
        self.missing_among(0..self.disks.len())
    }
}
