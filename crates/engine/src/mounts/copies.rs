//! This module unmounts the copies of a staging mount that other mount namespaces have kept.
//!
//! A container that mounts the host's `/` without propagation gets a copy of every mount that
//! exists when it starts, and no unmount on the host reaches that copy. No workload uses a volume
//! through its staging path, so the copy can be unmounted as propagation would have done.

use std::path::Path;

use holdfast_host::mount::{self, Unmounted};
use holdfast_host::mount_table::MountTable;
use holdfast_host::processes;
use holdfast_pools::devices::DeviceSet;

use crate::Result;

/// Unmounts the copies that nothing has open, and returns whether there were any. The stage itself
/// must be unmounted already.
pub(super) fn unmount_copies_of_stage(device_set: &DeviceSet, staging: &Path) -> Result<bool> {
    let table = MountTable::read()?;
    let mount_point = table.covering(staging).and_then(|beneath| {
        Some((beneath.device, beneath.root.join(staging.strip_prefix(&beneath.path).ok()?)))
    });
    let mut has_unmounted = false;
    for namespace in processes::namespaces()?.iter().filter(|namespace| !namespace.is_ours) {
        let Some(process) = namespace.member() else { continue };
        for copy in namespace.table.iter().filter(|mount| device_set.is_in(mount)) {
            if mount_point.is_none() || namespace.table.mount_point_of(copy) != mount_point {
                continue;
            }
            let (pid, path) = (process.pid, copy.path.to_str());
            match mount::unmount_copy_for(pid, &copy.path, copy.device) {
                Ok(Unmounted::Yes) => {
                    tracing::info!(pid, path, "unmounted a private copy of the stage");
                    has_unmounted = true;
                }
                Ok(Unmounted::Busy) => {}
                Err(error) => tracing::warn!(pid, %error, "a copy of the stage stays"),
            }
        }
    }
    Ok(has_unmounted)
}
