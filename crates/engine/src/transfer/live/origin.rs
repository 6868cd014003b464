//! A copy in rounds locks its source again for each round, and checks that it is still the same.

use std::sync::Arc;
use std::time::Duration;

use holdfast_model::{Record, VolumeId};
use holdfast_pools::Pool;

use crate::store::{Locked, Volume, read_record};
use crate::{Error, Result, Settings};

/// A long copy should not fail because another call had the volume for a while.
pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(120);

/// This describes the source as it was when the copy began.
#[derive(Clone)]
pub(super) struct Origin {
    pub id: VolumeId,
    pub pool: Arc<dyn Pool>,
    pub size_bytes: u64,
    pub epoch: u64,
    settings: Arc<Settings>,
}

impl Origin {
    pub fn of(volume: &Volume) -> Self {
        Self {
            id: volume.id(),
            pool: Arc::clone(&volume.locked.pool),
            size_bytes: volume.record.size_bytes,
            epoch: volume.record.epoch,
            settings: Arc::clone(&volume.settings),
        }
    }

    pub fn lock(&self, timeout: Duration) -> Result<Volume> {
        let (id, pool) = (self.id, Arc::clone(&self.pool));
        let lock = pool.records().lock(id.key(), timeout)?.ok_or(Error::Busy)?;
        let record = read_record(&*pool, id)?.ok_or_else(|| Error::NotFound(id.to_string()))?;
        Ok(Volume::new(Locked { id, pool, lock }, record, &self.settings))
    }

    /// Locks the source, and fails if it has another epoch or another size.
    pub fn lock_unchanged(&self) -> Result<Volume> {
        let volume = self.lock(LOCK_TIMEOUT)?;
        if volume.record.epoch != self.epoch {
            return Err(Error::OwnershipChanged);
        }
        require_size(&volume.record, self.size_bytes).map(|()| volume)
    }
}

/// Fails if a source has begun to grow since it had this size.
pub(crate) fn require_size(record: &Record, size_bytes: u64) -> Result<()> {
    if record.size_bytes != size_bytes || record.growing_to_bytes.is_some() {
        return Err(Error::CopyBroken("the volume grew meanwhile"));
    }
    Ok(())
}
