//! This module keeps a commit from taking only some of a workload's protected volumes.
//!
//! The controller groups the volumes, but learns of a new workload only at its next pass. Separate
//! commits until then would leave standbys of different instants, which a database cannot recover from.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use holdfast_host::mount_table::MountTable;
use holdfast_model::VolumeId;
use holdfast_pools::NodeFile;
use parking_lot::Mutex;

use super::protection::standby_node;
use crate::store::{MountState, read_record};
use crate::{Engine, Error, Result, user_of};

/// These groups have passed the check, and nothing that could fail them has happened since.
#[derive(Debug, Default)]
pub(crate) struct CompleteGroups(Mutex<Arc<Mutex<HashSet<Vec<VolumeId>>>>>);

impl CompleteGroups {
    /// Makes every group be checked again, as it must be once a volume is published or its standby
    /// has another node. The set is replaced, so that a check that is under way cannot add to it.
    pub fn forget(&self) {
        *self.0.lock() = Arc::default();
    }
}

impl Engine {
    /// Fails if a workload uses one of these volumes, and another whose standby is on the same node.
    ///
    /// A commit calls this after its instant. A workload starts only once all of its volumes are
    /// published, so the check sees all of them if the commit has any of its writes.
    pub(super) fn require_complete_group(&self, members: Vec<VolumeId>) -> Result<()> {
        let (files, complete) =
            (self.pools.node_files(), Arc::clone(&self.complete_groups.0.lock()));
        if complete.lock().contains(&members) {
            return Ok(());
        }
        let mut users = BTreeMap::new();
        for id in &members {
            users.extend(self.users_of(*id)?);
        }
        let node = members.first().and_then(|id| standby_node(files, *id));
        for other in files.ids(NodeFile::Protection)? {
            if members.contains(&other) || standby_node(files, other) != node {
                continue;
            }
            // A volume in a pool that has failed must not stop the commits of all the others.
            for (user, path) in self.users_of(other).unwrap_or_default() {
                // An entry may have outlived its mount.
                if users.contains_key(&user)
                    && !MountTable::around(&[&path])?.layers(&path).is_empty()
                {
                    return Err(Error::CopyBroken(
                        "its workload has another protected volume, which the controller has yet to group with it",
                    ));
                }
            }
        }
        complete.lock().insert(members);
        Ok(())
    }

    /// Returns the workloads of a protected volume, each with the path at which it has the volume.
    fn users_of(&self, id: VolumeId) -> Result<BTreeMap<String, PathBuf>> {
        let pool = self.pool_of(id)?;
        if read_record(&*pool, id)?.is_none_or(|record| record.protected_every().is_none()) {
            return Ok(BTreeMap::new());
        }
        let paths = MountState::read_in(&*pool, id)?.mounts.into_iter().map(|entry| entry.path);
        Ok(paths.filter_map(|path| Some((user_of(&path)?, path))).collect())
    }
}
