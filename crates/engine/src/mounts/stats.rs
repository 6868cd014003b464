//! This module measures a volume where it is mounted.

use std::path::Path;

use holdfast_host::files::{self, Usage};
use holdfast_host::mount_table::MountTable;
use holdfast_model::VolumeId;
use holdfast_pools::devices::DeviceSet;

use super::paths;
use crate::status::{LazyTable, Problem};
use crate::{Engine, Error, Protection, Result};

#[derive(Clone, Debug)]
pub struct Stats {
    pub size_bytes: u64,
    /// This is `None` for a block volume.
    pub usage: Option<Usage>,
    pub protection: Option<Protection>,
    pub problems: Vec<Problem>,
}

impl Engine {
    /// Measures the volume where it is staged or published.
    pub fn stats(&self, id: VolumeId, path: &Path) -> Result<Stats> {
        let device_set = DeviceSet::of(id)?;
        let mut table = LazyTable(table_with(&device_set, path)?);
        let (protection, problems) = match self.status_by(id, &mut table) {
            Ok(status) => (status.protection, status.problems),
            // The mount is still there, so the problem is reported as the volume's condition.
            Err(error @ Error::PoolUnavailable { .. }) => {
                (None, vec![Problem::Unusable(error.to_string())])
            }
            Err(error) => return Err(error),
        };
        let (mount, device) = paths::find_at(table.get()?, &device_set, path)?;
        let usage = (mount.device == device.number).then(|| files::usage(&mount.path));
        let usage = match usage.transpose() {
            // The volume's condition matters more than its usage.
            Err(_) if !problems.is_empty() => None,
            usage => usage?,
        };
        Ok(Stats { size_bytes: device.size()?, usage, protection, problems })
    }
}

/// Returns the mounts around `path`, if the volume's filesystem is mounted there. That one mount
/// shows all of its problems, whereas a filesystem on a raw volume may be mounted anywhere.
fn table_with(device_set: &DeviceSet, path: &Path) -> Result<Option<MountTable>> {
    let Ok(path) = paths::resolve(path) else { return Ok(None) };
    let table = MountTable::around(&[&path])?;
    let top = table.layers(&path).pop();
    let is_there = top.is_some_and(|top| device_set.is_in(top) && top.device_file().is_none());
    Ok(is_there.then_some(table))
}
