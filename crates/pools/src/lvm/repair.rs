//! Bringing back a thin pool that cannot be activated.

use holdfast_host::mapper::{self, Mapping};

use super::group::Group;
use super::names::{self, THIN_POOL};
use super::thin;
use crate::{PoolError, Result, Unsuitable, devices};

/// Removes the thin pool's devices, from the top down. Fails if one is in use.
fn remove_mappings(group: &Group) -> Result<()> {
    let pool = names::mapping(&group.metadata.name, THIN_POOL);
    for layer in ["", "-tpool", "_tmeta", "_tdata"] {
        let mapping = Mapping::named(&format!("{pool}{layer}"))?;
        mapping.as_ref().map(devices::remove_mapping).transpose()?;
    }
    Ok(())
}

/// LVM brings up the parts of a thin pool before it checks the metadata. If it is killed then, it
/// refuses every later activation for as long as those parts are there.
pub(super) fn clear_interrupted_activation(group: &Group) -> Result<()> {
    if thin::usage(&group.metadata)?.is_none() { remove_mappings(group) } else { Ok(()) }
}

/// Has LVM write new metadata from what can be read of the old. Holding the group keeps the agent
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
    remove_mappings(group)?;
    let path = group.path_of(THIN_POOL);
    group.change("lvconvert", &["--repair", "--yes", "--poolmetadataspare=n", &path])?;
    mapper::load("thin-pool")?;
    group.activate(THIN_POOL).map(drop)
}
