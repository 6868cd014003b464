//! This module maintains the node's pools and reports their capacity.

use std::sync::Arc;
use std::time::Duration;

use holdfast_host::disk::Disk;
use holdfast_model::WantedAccess;
use holdfast_model::parameters::Parameters;
use holdfast_pools::{Capacity, Location, Pool, PoolError, PoolSpec, Pools, Verdict};
use uuid::Uuid;

use super::sizing;
use crate::store::{refuse_if_sick, unavailable};
use crate::{Engine, Error, Result, VolumeStatus};

#[derive(Debug)]
pub struct PoolStatus {
    pub spec: PoolSpec,
    pub state: Result<(Uuid, Capacity)>,
}

impl PoolStatus {
    pub fn problems(&self) -> Vec<String> {
        self.state
            .as_ref()
            .map_or_else(|error| vec![error.to_string()], |(_, capacity)| capacity.problems.clone())
    }
}

/// This is the capacity for volumes of one class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassCapacity {
    pub available_bytes: u64,
    /// This is zero if not even the smallest volume fits.
    pub largest_bytes: u64,
    pub smallest_bytes: u64,
}

/// Returns the pool's capacity. An unhealthy pool has none available.
fn capacity_of(pool: &dyn Pool) -> Result<Capacity> {
    let mut capacity = pool.capacity()?;
    if let Some(sickness) = pool.records().sickness()? {
        (capacity.available_thick_bytes, capacity.available_thin_bytes) = (0, 0);
        capacity.problems.push(sickness.to_string());
    }
    Ok(capacity)
}

impl Engine {
    pub fn pool_names(&self) -> impl Iterator<Item = &str> {
        self.pools.specs().iter().map(|spec| spec.name.as_str())
    }

    /// Creates the pool if it has never existed.
    pub fn prepare_pool(&self, name: &str) -> Result<()> {
        self.on_pool(name, Pools::prepare)
    }

    /// Makes the existing pools readable, which volume groups are not after a boot. If that fails,
    /// the pool reports why when it is needed. This also thaws what a command left frozen.
    pub fn assemble_pools(&self) {
        self.pools.specs().iter().for_each(|spec| drop(self.pools.assemble(spec)));
        for pool in &self.pools.open().available {
            if let Err(error) = self.thaw_abandoned_in(pool) {
                tracing::warn!(%error, "a filesystem may still be frozen");
            }
        }
    }

    /// Rescans a volume group, and adds the disks that its selector finds.
    pub fn review_pool(&self, name: &str) -> Result<()> {
        self.on_pool(name, Pools::review)
    }

    fn on_pool(
        &self,
        name: &str,
        work: fn(&Pools, &PoolSpec) -> holdfast_pools::Result<()>,
    ) -> Result<()> {
        let spec = self.spec_named(name)?;
        work(&self.pools, spec).map_err(|cause| unavailable(&(spec.clone(), cause.into())))
    }

    /// Returns the verdict of the pools' selectors on each disk.
    pub fn plan_disks(&self) -> Result<Vec<(Disk, Verdict)>> {
        Ok(self.pools.plan()?)
    }

    pub fn pool_specs(&self) -> &[PoolSpec] {
        self.pools.specs()
    }

    /// Returns `None` for a pool that is missing or refuses writes, since its status reports that
    /// already.
    fn pool_to_maintain(&self, name: &str) -> Result<Option<Arc<dyn Pool>>> {
        match self.pool_named(&self.pools.open(), name) {
            Ok(pool) if !pool.records().refuses_writes()? => Ok(Some(pool)),
            _ => Ok(None),
        }
    }

    /// Returns whether [`Self::maintain_pool`] and [`Self::wipe_pool`] can work on the pool now.
    pub fn is_maintained(&self, name: &str) -> bool {
        self.pool_to_maintain(name).is_ok_and(|pool| pool.is_some())
    }

    /// Extends a thin pool ahead of its writers. It is cheap when nothing is due.
    pub fn maintain_pool(&self, name: &str) -> Result<()> {
        self.pool_to_maintain(name)?.map_or(Ok(()), |pool| Ok(pool.maintain()?))
    }

    /// Zeroes the space of deleted volumes for about `span`, and returns whether some is now free.
    pub fn wipe_pool(&self, name: &str, span: Duration) -> Result<bool> {
        self.pool_to_maintain(name)?.map_or(Ok(false), |pool| Ok(pool.wipe(span)?))
    }

    /// Rebuilds the metadata of the pool's thin pool.
    pub fn repair_pool(&self, name: &str) -> Result<()> {
        let pool = self.pool_named(&self.pools.open(), name)?;
        refuse_if_sick(&*pool, |_| true)?;
        Ok(pool.repair()?)
    }

    /// Lets a new pool be made where this one has vanished.
    pub fn forget_pool(&self, name: &str) -> Result<()> {
        Ok(self.pools.forget(self.spec_named(name)?)?)
    }

    pub fn pool_uuid(&self, name: &str) -> Result<Uuid> {
        Ok(self.pool_named(&self.pools.open(), name)?.uuid())
    }

    /// Returns the UUIDs of the pools that are available now.
    pub fn pool_uuids(&self) -> Vec<Uuid> {
        self.pools.open().available.iter().map(|pool| pool.uuid()).collect()
    }

    pub fn has_ever_had_pools(&self) -> bool {
        let open = self.pools.open();
        !open.available.is_empty() || !open.failed.is_empty()
    }

    /// Fails if any pool is unavailable.
    pub fn check_pools(&self) -> Result<()> {
        self.pool_failures().into_iter().next().map_or(Ok(()), Err)
    }

    /// Returns the error of each pool that cannot be opened.
    pub fn pool_failures(&self) -> Vec<Error> {
        let open = self.pools.open();
        self.pool_names().filter_map(|name| self.pool_named(&open, name).err()).collect()
    }

    /// Returns the pools with volumes that the node remembers, but that its settings do not name.
    pub fn unconfigured_pools(&self) -> Result<Vec<Location>> {
        Ok(self.pools.unconfigured()?)
    }

    pub fn forget_unconfigured_pool(&self, location: &Location) -> Result<()> {
        Ok(self.pools.forget_unconfigured(location)?)
    }

    /// Returns how much of its pool's capacity this volume or snapshot takes.
    pub fn space_taken_by(&self, status: &VolumeStatus) -> u64 {
        let written = status.allocated_bytes.unwrap_or(0);
        let (Some(record), Ok(spec)) = (&status.record, self.spec_named(&status.pool_name)) else {
            return written;
        };
        let unwritten = record.size_bytes.saturating_sub(written);
        written.saturating_add(spec.reserved_for(unwritten, record))
    }

    /// Fails if any pool is unconfigured, unavailable or unhealthy.
    pub(crate) fn check_pool_health(&self) -> Result<()> {
        if let Some(location) = self.unconfigured_pools()?.pop() {
            return Err(PoolError::Unconfigured(location.to_string()).into());
        }
        let open = self.pools.open();
        self.pool_names()
            .try_for_each(|name| refuse_if_sick(&*self.pool_named(&open, name)?, |_| true))
    }

    pub fn pool_statuses(&self) -> Vec<PoolStatus> {
        let open = self.pools.open();
        let status = |spec: &PoolSpec| {
            let pool = self.pool_named(&open, &spec.name);
            let state = pool.and_then(|pool| Ok((pool.uuid(), capacity_of(&*pool)?)));
            PoolStatus { spec: spec.clone(), state }
        };
        self.pools.specs().iter().map(status).collect()
    }

    /// Returns the capacity for such volumes. It fails as creating one would, for any reason but
    /// its size.
    pub fn capacity_for(
        &self,
        access: WantedAccess,
        parameters: &Parameters,
    ) -> Result<ClassCapacity> {
        let access = access.resolve(parameters);
        self.check_new_volume(access, parameters)?;
        self.check_backup_parameters(parameters)?;
        let pool = self.pool_named(&self.pools.open(), &parameters.pool_name())?;
        pool.size_steps(parameters.layout())?;
        refuse_if_sick(&*pool, |_| true)?;
        let (available, largest) = pool.capacity_for(parameters.layout())?;
        let usable = |bytes: u64| bytes.saturating_sub(parameters.header_bytes());
        let available_bytes = sizing::round_down(usable(available));
        let smallest_bytes = sizing::smallest(access);
        let largest =
            sizing::round_down(usable(largest)).min(sizing::largest(usable(pool.size_limit()?)));
        let largest_bytes = if largest < smallest_bytes { 0 } else { largest };
        Ok(ClassCapacity { available_bytes, largest_bytes, smallest_bytes })
    }
}
