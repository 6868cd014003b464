//! The node's pools and their room.

use std::time::Duration;

use holdfast_host::disk::Disk;
use holdfast_pools::{Capacity, PoolSpec, Pools, Verdict};
use uuid::Uuid;

use super::sizing;
use crate::catalog::unavailable;
use crate::parameters::Parameters;
use crate::{Engine, Result, WantedAccess};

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

/// The room for volumes of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub available_bytes: u64,
    /// Zero if not even the smallest fits.
    pub largest_bytes: u64,
    pub smallest_bytes: u64,
}

impl Engine {
    pub fn pool_names(&self) -> impl Iterator<Item = &str> {
        self.pools.specs().iter().map(|spec| spec.name.as_str())
    }

    /// Makes the pool if it has never existed.
    pub fn prepare_pool(&self, name: &str) -> Result<()> {
        self.on_pool(name, Pools::prepare)
    }

    /// Makes the pools that exist readable, which volume groups are not after a boot. A pool
    /// for which that fails says why when it is needed. It also thaws what a command left frozen.
    pub fn assemble_pools(&self) {
        self.pools.specs().iter().for_each(|spec| drop(self.pools.assemble(spec)));
        if let Err(error) = self.thaw_abandoned() {
            tracing::warn!(%error, "a filesystem may still be frozen");
        }
    }

    /// Looks at a volume group afresh, and gives it the disks that its selector finds.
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

    /// What the pools' selectors make of each disk.
    pub fn plan_disks(&self) -> Result<Vec<(Disk, Verdict)>> {
        Ok(self.pools.plan()?)
    }

    /// Whether [`Self::tend_pools`] and [`Self::wipe_pools`] can have anything to do.
    pub fn has_volume_groups(&self) -> bool {
        self.pools.specs().iter().any(|spec| spec.location.directory().is_none())
    }

    /// Extends thin pools ahead of their writers. It is cheap when nothing is due.
    pub fn tend_pools(&self) -> Result<()> {
        let outcomes: Vec<_> = self.pools.open().available.iter().map(|pool| pool.tend()).collect();
        Ok(outcomes.into_iter().collect::<holdfast_pools::Result<()>>()?)
    }

    /// Zeroes the space of deleted volumes for about `span` in each pool, and tells whether
    /// some is now free.
    pub fn wipe_pools(&self, span: Duration) -> Result<bool> {
        let outcomes: Vec<_> =
            self.pools.open().available.iter().map(|pool| pool.wipe(span)).collect();
        outcomes.into_iter().try_fold(false, |so_far, freed| Ok(freed? || so_far))
    }

    /// Lets a new pool be made where this one has vanished.
    pub fn forget_pool(&self, name: &str) -> Result<()> {
        Ok(self.pools.forget(self.spec_named(name)?)?)
    }

    pub fn pool_uuid(&self, name: &str) -> Result<Uuid> {
        Ok(self.pool_named(&self.pools.open(), name)?.uuid())
    }

    /// The pools that are there now.
    pub fn pool_uuids(&self) -> Vec<Uuid> {
        self.pools.open().available.iter().map(|pool| pool.uuid()).collect()
    }

    pub fn has_ever_had_pools(&self) -> bool {
        let open = self.pools.open();
        !open.available.is_empty() || !open.failed.is_empty()
    }

    /// Fails if any pool is not there.
    pub fn check_pools(&self) -> Result<()> {
        let open = self.pools.open();
        self.pool_names().try_for_each(|name| self.pool_named(&open, name).map(drop))
    }

    pub fn pool_statuses(&self) -> Vec<PoolStatus> {
        let open = self.pools.open();
        let status = |spec: &PoolSpec| {
            let pool = self.pool_named(&open, &spec.name);
            let state = pool.and_then(|pool| Ok((pool.uuid(), pool.capacity()?)));
            PoolStatus { spec: spec.clone(), state }
        };
        self.pools.specs().iter().map(status).collect()
    }

    /// Fails as creating such a volume would, for any reason but its size.
    pub fn room(&self, access: WantedAccess, parameters: &Parameters) -> Result<Room> {
        let access = access.settle(parameters);
        self.check_new_volume(access, parameters)?;
        let pool = self.pool_named(&self.pools.open(), &parameters.pool_name())?;
        pool.size_steps(parameters.shape())?;
        let (available, largest) = pool.room(parameters.shape())?;
        let available_bytes = sizing::round_down(available);
        let smallest_bytes = sizing::smallest(access);
        let largest = sizing::round_down(largest).min(sizing::largest(pool.size_limit()?));
        let largest_bytes = if largest < smallest_bytes { 0 } else { largest };
        Ok(Room { available_bytes, largest_bytes, smallest_bytes })
    }
}
