//! This module repairs a thin pool that cannot be activated.

use holdfast_host::mapper;

use super::group::Group;
use super::names::{self, THIN_POOL};
use super::thin_device;
use crate::{PoolError, Result, Unsuitable};

/// Has LVM write new metadata from what can be read of the old. The group's lock keeps the agent
/// from activating the pool meanwhile.
pub(super) fn thin_pool(group: &mut Group) -> Result<()> {
    group.refresh()?;
    if !group.metadata.volumes.contains_key(THIN_POOL) {
        return Err(Unsuitable::NoThinPool.into());
    }
    for (name, _) in group.metadata.volumes.iter().filter(|(_, volume)| volume.is_thin) {
        if let Some(id) = group.mapping(name)?.and(names::id_of(name)) {
            return Err(PoolError::ThinPoolInUse(id));
        }
    }
    thin_device::remove_mappings(&group.metadata)?;
    let path = group.path_of(THIN_POOL);
    group.change("lvconvert", &["--repair", "--yes", "--poolmetadataspare=n", &path])?;
    mapper::load("thin-pool")?;
    group.activate(THIN_POOL).map(drop)
}
