//! This module finds pools and volumes, and locks them.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_host::Lock;
use holdfast_model::text::{self, BadValue};
use holdfast_model::{NameKey, Record, State, VolumeId, stored};
use holdfast_pools::{Document, OpenPools, Pool, PoolError, PoolSpec, Sickness};

use super::{Locked, Volume, require_ready};
use crate::{Engine, Error, Result, cancellation};

/// Returns `None` only if the pool has neither a record nor storage for the volume.
pub(crate) fn read_record(pool: &dyn Pool, id: VolumeId) -> Result<Option<Record>> {
    let records = pool.records();
    let bad = |cause| Error::BadRecord { id, cause };
    let Some(bytes) = records.read(id, Document::Record).map_err(bad)? else {
        return if pool.storage(id)?.is_some() { Err(Error::RecordMissing(id)) } else { Ok(None) };
    };
    let unreadable = |error| PoolError::unreadable(error, &records.path(id, Document::Record));
    stored::decode(id, &bytes).map(Some).map_err(unreadable).map_err(bad)
}

pub(crate) fn unavailable((spec, cause): &(PoolSpec, Arc<PoolError>)) -> Error {
    Error::PoolUnavailable { pool: spec.name.clone(), cause: Arc::clone(cause) }
}

fn sick(pool: &dyn Pool, sickness: Sickness) -> Error {
    unavailable(&(pool.spec().clone(), Arc::new(sickness.into())))
}

/// Fails if the pool has a fault for which `matters` returns true.
pub(crate) fn refuse_if_sick(pool: &dyn Pool, matters: fn(&Sickness) -> bool) -> Result<()> {
    match pool.records().sickness()? {
        Some(sickness) if matters(sickness) => Err(sick(pool, sickness.clone())),
        _ => Ok(()),
    }
}

/// Returns the volumes under a key. One that has lost its record still has its storage, and its
/// name.
fn ids_under(pool: &dyn Pool, key: NameKey) -> Result<BTreeSet<VolumeId>> {
    Ok(pool.records().ids(key)?.into_iter().chain(pool.stored_ids(Some(key))?).collect())
}

/// Returns every record of this name under the key, in any state. An unreadable record is an error,
/// since it might have the name.
pub(crate) fn named(
    open: &OpenPools,
    key: NameKey,
    name: &str,
) -> Result<Vec<(Arc<dyn Pool>, Record)>> {
    let mut found = Vec::new();
    for pool in &open.available {
        for id in ids_under(&**pool, key)? {
            let record = read_record(&**pool, id)?.filter(|record| record.name == name);
            found.extend(record.map(|record| (Arc::clone(pool), record)));
        }
    }
    Ok(found)
}

/// Returns the pool that has the volume. `None` means that it is certainly not on this node.
pub(crate) fn locate(open: &OpenPools, id: VolumeId) -> Result<Option<Arc<dyn Pool>>> {
    let mut pools = open.available.clone();
    // The pool that created the volume comes first, so that another pool's failing disk is not
    // read.
    pools.sort_by_key(|pool| pool.uuid() != id.first_pool());
    for pool in &pools {
        if pool.records().ids(id.key())?.contains(&id) || pool.storage(id)?.is_some() {
            return Ok(Some(Arc::clone(pool)));
        }
    }
    // The volume may be in any pool that has failed. A hung pool is reported first, since callers
    // must avoid it.
    match open.failed.iter().find(|(_, cause)| cause.blocks_writes()).or(open.failed.first()) {
        Some(failed) if pools.iter().all(|pool| pool.uuid() != id.first_pool()) => {
            Err(unavailable(failed))
        }
        _ => Ok(None),
    }
}

/// This decides which volume a name means when a quarantined volume has the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefer {
    Ready,
    Quarantined,
    /// The name must mean only one volume. This is for operations that cannot be undone.
    Neither,
}

/// This holds a name's lock in every pool, so that no two pools take the same name at once.
pub(crate) struct NameLock(Vec<(Arc<dyn Pool>, Lock)>);

impl NameLock {
    /// Takes out the lock in one pool, in order to change a volume there. The other pools stay
    /// locked.
    pub fn take(&mut self, pool: &dyn Pool, id: VolumeId) -> Result<Locked> {
        refuse_if_sick(pool, Sickness::refuses_writes)?;
        let at = self.0.iter().position(|(locked, _)| locked.uuid() == pool.uuid());
        let (pool, lock) = self.0.swap_remove(at.ok_or(Error::Busy)?);
        Ok(Locked { id, pool, lock })
    }

    pub fn give_back(&mut self, locked: Locked) {
        self.0.push((locked.pool, locked.lock));
    }
}

fn unless_cancelled(lock: Option<Lock>) -> Result<Lock> {
    lock.filter(|_| !cancellation::is_cancelled()).ok_or(Error::Busy)
}

impl Engine {
    pub(crate) fn spec_named(&self, name: &str) -> Result<&PoolSpec> {
        let specs = self.pools.specs();
        specs.iter().find(|spec| spec.name == name).ok_or_else(|| {
            let names: Vec<_> = specs.iter().map(|spec| spec.name.as_str()).collect();
            let likely = text::nearest(name, names.iter().copied()).map(str::to_owned);
            let expected = format!("a pool of this node ({})", names.join(", "));
            Error::UnknownPool(BadValue::new(name, expected).suggesting(likely))
        })
    }

    pub(crate) fn pool_named(&self, open: &OpenPools, name: &str) -> Result<Arc<dyn Pool>> {
        let spec = self.spec_named(name)?;
        if let Some(pool) = open.available.iter().find(|pool| pool.spec() == spec) {
            return Ok(Arc::clone(pool));
        }
        Err(match open.failed.iter().find(|(failed, _)| failed == spec) {
            Some(failed) => unavailable(failed),
            None => unavailable(&(spec.clone(), Arc::new(PoolError::NotMade))),
        })
    }

    /// Returns the volume that has this id or name.
    pub fn resolve(&self, id_or_name: &str, prefer: Prefer) -> Result<VolumeId> {
        let by_name = self.resolve_name(id_or_name, prefer);
        let Some(id) = VolumeId::parse(id_or_name) else { return by_name };
        if locate(&self.pools.open(), id)?.is_none() {
            return by_name;
        }
        let named = match by_name {
            Ok(named) => Some(named),
            Err(Error::Ambiguous { mut ids, .. }) => ids.pop(),
            Err(_) => None,
        };
        named.map_or(Ok(id), |named| Err(Error::IdIsAlsoAName { id, named }))
    }

    /// Returns the volume of this name, even if the name looks like an id.
    pub fn resolve_name(&self, name: &str, prefer: Prefer) -> Result<VolumeId> {
        let open = self.pools.open();
        let (mut ready, mut deleted, mut unfinished) = (Vec::new(), Vec::new(), Vec::new());
        for pool in &open.available {
            for id in ids_under(&**pool, NameKey::of(name))? {
                match read_record(&**pool, id) {
                    Ok(Some(record)) if record.name == name => match record.state {
                        State::Ready | State::Sealed | State::Incoming(_) | State::Standby(_) => {
                            ready.push(id)
                        }
                        State::Journal => {}
                        State::Quarantined(_) => deleted.push(id),
                        State::Creating
                        | State::Filling { .. }
                        | State::Deleting
                        | State::Superseded { .. } => unfinished.push(id),
                    },
                    Ok(_) => {}
                    // The next call either reports what is wrong with the record, or does not need
                    // it.
                    Err(_) => ready.push(id),
                }
            }
        }
        let order = match prefer {
            Prefer::Ready => [ready, deleted, unfinished],
            Prefer::Quarantined => [deleted, ready, unfinished],
            Prefer::Neither => [[ready, deleted].concat(), unfinished, Vec::new()],
        };
        let name = text::excerpt(name);
        match order.into_iter().find(|ids| !ids.is_empty()) {
            Some(ids) => match ids[..] {
                [id] => Ok(id),
                _ => Err(Error::Ambiguous { name, ids }),
            },
            None => Err(open.failed.first().map_or(Error::NotFound(name), unavailable)),
        }
    }

    pub(crate) fn lock_key(&self, pool: &dyn Pool, key: NameKey) -> Result<Lock> {
        match pool.records().lock(key, self.settings.lock_timeout) {
            Err(PoolError::Sick(sickness)) => Err(sick(pool, sickness)),
            lock => unless_cancelled(lock?),
        }
    }

    /// Locks a name in every pool. An unhealthy pool does not delay this, and fails only a call
    /// that takes its lock.
    pub(crate) fn lock_name(&self, open: &OpenPools, key: NameKey) -> Result<NameLock> {
        let lock = |pool: &Arc<dyn Pool>| {
            let lock = pool.records().lock_to_read(key, self.settings.lock_timeout)?;
            Ok((Arc::clone(pool), unless_cancelled(lock)?))
        };
        open.available.iter().map(lock).collect::<Result<_>>().map(NameLock)
    }

    pub(crate) fn lock_in(&self, pool: Arc<dyn Pool>, id: VolumeId) -> Result<Locked> {
        Ok(Locked { id, lock: self.lock_key(&*pool, id.key())?, pool })
    }

    pub(crate) fn load(&self, locked: Locked) -> Result<Volume> {
        let record = read_record(&*locked.pool, locked.id)?;
        let record = record.ok_or_else(|| Error::NotFound(locked.id.to_string()))?;
        locked.pool.records().flush(locked.id.key())?;
        Ok(Volume::new(locked, record, &self.settings))
    }

    pub(crate) fn pool_of(&self, id: VolumeId) -> Result<Arc<dyn Pool>> {
        locate(&self.pools.open(), id)?.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    /// Locks a volume or a snapshot.
    pub(crate) fn lock_any(&self, id: VolumeId) -> Result<Volume> {
        self.load(self.lock_in(self.pool_of(id)?, id)?)
    }

    /// Locks a volume in any state.
    pub(crate) fn lock(&self, id: VolumeId) -> Result<Volume> {
        let volume = self.lock_any(id)?;
        if volume.record.is_snapshot { Err(Error::NotFound(id.to_string())) } else { Ok(volume) }
    }

    pub(crate) fn lock_if_present(&self, id: VolumeId) -> Result<Option<Volume>> {
        match self.lock(id) {
            Err(Error::NotFound(_)) => Ok(None),
            held => held.map(Some),
        }
    }

    /// Fails at once with the progress of another call's copy, instead of waiting for its lock.
    pub(crate) fn refuse_if_filling(&self, open: &OpenPools, key: NameKey) -> Result<()> {
        for pool in &open.available {
            for id in pool.records().ids(key)? {
                if let Ok(Some(Record { state, size_bytes, .. })) = read_record(&**pool, id)
                    && let State::Filling { copied_bytes } = state
                    && pool.records().lock_to_read(key, std::time::Duration::ZERO)?.is_none()
                {
                    return Err(Error::Filling { copied_bytes, size_bytes });
                }
            }
        }
        Ok(())
    }

    /// Does the same as [`Self::lock_ready`], and also fails if the pool refuses writes.
    pub(crate) fn lock_to_change(&self, id: VolumeId) -> Result<Volume> {
        let volume = self.lock_ready(id)?;
        refuse_if_sick(volume.pool(), Sickness::refuses_writes).map(|()| volume)
    }

    /// Locks a volume that is ready for use and has all of its storage.
    pub(crate) fn lock_ready(&self, id: VolumeId) -> Result<Volume> {
        let volume = self.lock(id)?;
        require_ready(&volume.record)?;
        volume.storage()?;
        Ok(volume)
    }
}
