//! The node's pools and their room.

use holdfast_pools::{Capacity, PoolSpec};
use uuid::Uuid;

use super::sizing;
use crate::catalog::unavailable;
use crate::parameters::Parameters;
use crate::{Engine, Result, WantedAccess};

/// A create writes its record first, and the largest volume on offer must still fit after that.
const RECORD_BYTES: u64 = 128 << 10;

#[derive(Debug)]
pub struct PoolStatus {
    pub spec: PoolSpec,
    pub state: Result<(Uuid, Capacity)>,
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
        let spec = self.spec_named(name)?;
        self.pools.prepare(spec).map_err(|cause| unavailable(&(spec.clone(), cause.into())))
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
        let available = pool.capacity()?.available(parameters.provisioning());
        let available_bytes = sizing::round_down(available.saturating_sub(RECORD_BYTES));
        let smallest_bytes = sizing::smallest(access);
        let largest = available_bytes.min(sizing::largest(pool.size_limit()?));
        let largest_bytes = if largest < smallest_bytes { 0 } else { largest };
        Ok(Room { available_bytes, largest_bytes, smallest_bytes })
    }
}
