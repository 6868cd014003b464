//! This module completes thin pool changes that LVM has queued and the kernel has not finished.
//!
//! LVM queues a change in the group's metadata, has the kernel make it, and then raises the
//! kernel's transaction number. A power cut or a kill can come between any two of these.

use super::group::Group;
use super::metadata::GroupMetadata;
use super::names::NUDGE;
use super::thin_device;
use crate::Result;

fn exists(metadata: &GroupMetadata) -> Result<bool> {
    let finished = thin_device::usage(metadata)?.and_then(|usage| usage.transaction);
    Ok(finished.is_some_and(|finished| finished.checked_add(1) == Some(metadata.thin_transaction)))
}

pub(super) fn remove_thin(group: &mut Group, name: &str) -> Result<()> {
    let mut removed = group.remove(name);
    let is_snapshot = group.metadata.volumes.get(name).is_some_and(|volume| volume.has_origin);
    // LVM would first create the snapshot again, which the kernel refuses for ever if it exists.
    // The second `--force` queues a delete in place of that.
    if removed.is_err() && is_snapshot && exists(&group.metadata)? {
        group.deactivate(name)?;
        removed = group.change("lvremove", &["--force", "--force", &group.path_of(name)]);
    }
    removed
}

/// Flushes the queue. A queued delete holds its blocks until LVM next creates or removes a thin
/// volume, and no command only flushes. The metadata must be fresh from LVM.
pub(super) fn clear(group: &mut Group) -> Result<()> {
    if !group.metadata.volumes.contains_key(NUDGE) {
        if !exists(&group.metadata)? {
            return Ok(());
        }
        group.create_thin(NUDGE, group.metadata.extent_bytes)?;
    }
    group.remove(NUDGE)
}
