//! A volume can move to another pool of its own node. Devices and lookups go by the id, so the
//! replica has a temporary id until it is current and the old copy is in quarantine.

use std::sync::Arc;

use holdfast_model::{Change, Ownership, Record, ReplicaRole, State, VolumeId};
use holdfast_pools::{OpenPools, Pool};

use crate::store::{Volume, read_record, unavailable};
use crate::{Engine, Error, Result};

/// Returns the available pool that has a replica under the volume's temporary id.
pub(super) fn pool_of_temporary(open: &OpenPools, id: VolumeId) -> Option<Arc<dyn Pool>> {
    // A pool that cannot be read must not hold up the volumes of the others.
    let has_it = |pool: &&Arc<dyn Pool>| {
        pool.records().ids(id.key()).is_ok_and(|ids| ids.contains(&id.temporary()))
    };
    open.available.iter().find(has_it).cloned()
}

impl Engine {
    /// Locks the copy that a move to this node writes.
    pub(super) fn lock_replica(&self, id: VolumeId) -> Result<Volume> {
        match pool_of_temporary(&self.pools.open(), id) {
            Some(pool) => self.load(self.lock_in(pool, id.temporary())?),
            None => self.lock(id),
        }
    }

    /// Removes a replica with the temporary id that is out of date, or gives a current one the
    /// volume's id.
    pub(crate) fn reconcile_temporary(&self, id: VolumeId, ownership: Ownership) -> Result<()> {
        let open = self.pools.open();
        let Some(pool) = pool_of_temporary(&open, id) else { return Ok(()) };
        let mut name_lock = self.lock_name(&open, id.key())?;
        let mut replica = match self.load(name_lock.take(&*pool, id.temporary())?) {
            Err(Error::NotFound(_)) => return Ok(()),
            replica => replica?,
        };
        let Record { epoch, state, name, workload, .. } = replica.record.clone();
        if matches!(state, State::Incoming(_))
            && ownership.replica_role(pool.uuid(), epoch, &state) == ReplicaRole::Current
        {
            // The old copy may be in a pool that has failed, and must not come back beside this one.
            if let Some(failed) = open.failed.first() {
                return Err(unavailable(failed));
            }
            for other in open.available.iter().filter(|other| other.uuid() != pool.uuid()) {
                if read_record(&**other, id)?.is_some() {
                    self.load(name_lock.take(&**other, id)?)?.reconcile(ownership)?;
                }
            }
            replica.commit(Change::Supersede(id, name, workload))?;
        }
        replica.reconcile(ownership).map(drop)
    }
}
