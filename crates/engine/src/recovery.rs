//! This module finishes operations that a crash interrupted, and ends expired quarantines.

use std::sync::Arc;

use holdfast_host::mount_table::MountTable;
use holdfast_host::tracking;
use holdfast_model::{Provisioning, Record, State, VolumeId};
use holdfast_pools::Pool;
use holdfast_pools::devices::{self, DeviceSet};

use crate::backups::may_resume;
use crate::store::{Locked, Volume, read_record};
use crate::{Engine, Error, Result, VolumeStatus};

impl Engine {
    /// Sweeps the pool, which is safe at any time and beside any call. It disturbs no mounted
    /// volume, leaves alone what it cannot identify, and continues after failures, which it
    /// returns.
    pub fn recover(&self, pool_name: &str) -> Vec<(Option<VolumeId>, Error)> {
        let mut failures = Vec::new();
        let reviewed = self.review_pool(pool_name);
        let recovered = self.pool_named(&self.pools.open(), pool_name).and_then(|pool| {
            if pool.records().refuses_writes()? {
                return Ok(());
            }
            let thawed = self.thaw_abandoned_in(&pool);
            self.recover_pool(&pool, &mut failures).and(thawed)
        });
        failures.extend(reviewed.and(recovered).err().map(|error| (None, error)));
        failures
    }

    fn recover_pool(
        &self,
        pool: &Arc<dyn Pool>,
        failures: &mut Vec<(Option<VolumeId>, Error)>,
    ) -> Result<()> {
        pool.records().keep_spare();
        let unpinned = tracking::stop_pinned_of_removed_devices();
        failures.extend(unpinned.err().map(|error| (None, error.into())));
        failures.extend(self.tidy_protection().err().map(|error| (None, error)));
        let table = MountTable::read()?;
        for key in pool.records().keys()? {
            let ids = self.tidy(&**pool, key).and_then(|()| Ok(pool.records().ids(key)?));
            for id in ids.map_err(|error| failures.push((None, error))).unwrap_or_default() {
                match self.recover_volume(pool, id, &table) {
                    Ok(()) | Err(Error::NotFound(_)) => {}
                    Err(error) => failures.push((Some(id), error)),
                }
            }
        }
        Ok(())
    }

    fn recover_volume(&self, pool: &Arc<dyn Pool>, id: VolumeId, table: &MountTable) -> Result<()> {
        // The first check takes no lock, so that healthy volumes cost little.
        let Some(record) = read_record(&**pool, id)? else { return Ok(()) };
        if let State::Filling { .. } = record.state
            && pool.records().lock(id.key(), std::time::Duration::ZERO)?.is_none()
        {
            return Ok(());
        }
        // The lock of a standby is mostly held by a commit that is still running.
        let unless_busy = |outcome| if let Err(Error::Busy) = outcome { Ok(()) } else { outcome };
        match record.state {
            State::Standby(_) => {
                let finished = self.finish_commit(id);
                return unless_busy(
                    finished.and_then(|()| self.shrink_idle_journal(&**pool, &record)),
                );
            }
            State::Journal if !has_standby(&**pool, id)? => {
                let mut journal = self.load(self.lock_in(Arc::clone(pool), id)?)?;
                return if has_standby(&**pool, id)? { Ok(()) } else { journal.destroy() };
            }
            _ => {}
        }
        // A move tracks the volume's device, and keeps it for that.
        if self.followers.follow(id) {
            return Ok(());
        }
        if needs_attention(&record, table)? || has_holes(&**pool, &record)? {
            self.recover_locked(self.load(self.lock_in(Arc::clone(pool), id)?)?)?;
        }
        Ok(())
    }

    /// The unfinished leader of a group is never removed alone, since only it shows that the
    /// other members must go too.
    fn recover_locked(&self, mut volume: Volume) -> Result<()> {
        match volume.record.group.clone() {
            Some(group)
                if group.leader() == Some(volume.id()) && volume.record.state.is_unfinished() =>
            {
                self.finish_group_removal(&group, volume)
            }
            _ => volume.recover(),
        }
    }

    /// Does the part of [`Self::recover`] that a retry cannot do, for when no agent runs. An
    /// interrupted copy may hold its source, and a volume that is being renamed has neither name.
    pub fn recover_copies(&self) {
        let is_under_way = |record: &Record| {
            matches!(record.state, State::Filling { .. } | State::Superseded { .. })
                || (record.group.is_some() && record.state.is_unfinished())
        };
        let finish = |id: VolumeId| -> Result<()> {
            let pool = self.pool_of(id)?;
            let Some(lock) = pool.records().lock(id.key(), std::time::Duration::ZERO)? else {
                return Ok(());
            };
            let copy = self.load(Locked { id, pool, lock })?;
            if is_under_way(&copy.record) { self.recover_locked(copy) } else { Ok(()) }
        };
        let listing = self
            .list_any(None, usize::MAX, |status| status.record.as_ref().is_some_and(is_under_way));
        for VolumeStatus { id, .. } in listing.unwrap_or_default().volumes {
            match finish(id) {
                // A member goes with its leader.
                Ok(()) | Err(Error::NotFound(_)) => {}
                Err(error) => {
                    tracing::warn!(volume = %id, %error, "an interrupted copy stays for now");
                }
            }
        }
    }
}

fn has_standby(pool: &dyn Pool, journal: VolumeId) -> Result<bool> {
    Ok(read_record(pool, journal.permanent())?.is_some_and(|record| record.standby().is_some()))
}

/// Returns whether a thick volume has unallocated blocks. A sparse copy of the pool causes that,
/// and so can zeroing on an old kernel.
fn has_holes(pool: &dyn Pool, record: &Record) -> Result<bool> {
    let storage =
        pool.storage(record.id)?.filter(|_| record.state == State::Ready && !record.is_snapshot);
    Ok(storage.is_some_and(|storage| {
        storage.provisioning == Provisioning::Thick && storage.unallocated_bytes() > 0
    }))
}

fn needs_attention(record: &Record, table: &MountTable) -> Result<bool> {
    match record.state {
        State::Creating | State::Filling { .. } | State::Deleting | State::Superseded { .. } => {
            return Ok(true);
        }
        State::Quarantined(_) => return Ok(record.quarantine_is_over()),
        State::Standby(_) | State::Journal => return Ok(false),
        State::Ready | State::Sealed | State::Incoming(_) => {}
    }
    if record.growing_to_bytes.is_some()
        || record.changing_to.is_some()
        || devices::has_unattached(record.id)?
        || (record.parameters.is_encrypted() && devices::unfinished_mapping(record.id)?.is_some())
    {
        return Ok(true);
    }
    let device_set = DeviceSet::of(record.id)?;
    for device in device_set.devices() {
        // Limits vanish with their cgroup, which its owner may have recreated.
        if record.parameters.has_io_limits()
            || !table.iter().any(|mount| mount.shows(device))
            || device.size()? < record.usable_bytes()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Volume {
    fn recover(&mut self) -> Result<()> {
        self.remove_unfinished_mapping()?;
        match self.record.state {
            State::Filling { .. } if may_resume(self.pool(), &self.record) => Ok(()),
            State::Creating | State::Filling { .. } | State::Deleting => self.finish_removal(),
            State::Quarantined(_) if self.record.quarantine_is_over() => self.destroy(),
            State::Quarantined(_) | State::Standby(_) | State::Journal => Ok(()),
            State::Superseded { .. } => self.supersede(),
            State::Ready if !self.record.is_snapshot => {
                self.locked.release_if_abandoned(self.record.access)?;
                self.reconcile_growth()?;
                self.finish_change()?;
                if self.locked.top_device()?.is_some() {
                    self.activate_without_format()?;
                }
                if has_holes(self.pool(), &self.record)? {
                    self.pool().thicken(self.id())?;
                }
                Ok(())
            }
            State::Ready | State::Sealed | State::Incoming(_) => {
                self.locked.release_if_abandoned(self.record.access)
            }
        }
    }
}
