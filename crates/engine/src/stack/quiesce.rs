//! This module briefly freezes the filesystems of one or more volumes together.
//!
//! A helper process ends the freeze if this process dies or takes too long. In case the helper is
//! killed too, a mark stays in the pool for as long as the filesystem may be frozen.

use std::sync::Arc;
use std::time::Duration;

use holdfast_host::filesystem::{self, Halt};
use holdfast_host::mount::DetachedMount;
use holdfast_model::VolumeId;
use holdfast_pools::Pool;

use super::filesystems;
use crate::store::{Locked, MountState, Volume};
use crate::{Engine, Error, Result};

/// A snapshot keeps a filesystem frozen for at most this long.
const FREEZE_LIMIT: Duration = Duration::from_secs(10);

/// This holds the mounted filesystems of the volumes that are about to be frozen.
pub(crate) struct Quiesce<'a>(Vec<(&'a Locked, DetachedMount)>);

impl<'a> Quiesce<'a> {
    /// Writes out what is cached, so that little is left to write while the writers wait.
    pub fn prepare(volumes: &[&'a Volume]) -> Result<Self> {
        let mut mounted = Vec::new();
        for Volume { locked, record, .. } in volumes {
            if MountState::read(locked)?.is_fenced {
                return Err(Error::Busy);
            }
            locked.thaw_if_marked()?;
            let Some(device) = locked.top_device()? else { continue };
            match filesystems::mounted(&device, record.access.filesystem())? {
                Some(mount) => filesystem::sync(&mount).map(|()| mounted.push((locked, mount)))?,
                None => holdfast_host::files::sync(&device.path())?,
            }
        }
        Ok(Self(mounted))
    }

    /// Returns whether there is nothing to freeze. A raw volume and an unmounted one have nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, id: VolumeId) -> bool {
        self.0.iter().any(|(volume, _)| volume.id == id)
    }

    /// Freezes all the filesystems, runs `capture`, and thaws them. It fails if any freeze ended
    /// early.
    pub fn run(&self, capture: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = |is_frozen| {
            self.0.iter().try_for_each(|(one, _)| one.pool.records().mark_frozen(one.id, is_frozen))
        };
        let all: Vec<_> = self.0.iter().map(|(volume, mount)| (mount, &volume.lock)).collect();
        mark(true)?;
        let done = filesystem::while_frozen(&all, FREEZE_LIMIT, capture);
        // After a thaw that failed, the marks make the sweep try again.
        if !matches!(&done, Err(Error::Host(error)) if error.is_failed_thaw()) {
            mark(false)?;
        }
        done
    }
}

impl Locked {
    fn thaw_if_marked(&self) -> Result<()> {
        if !self.pool.records().frozen()?.contains(&self.id) {
            return Ok(());
        }
        if let Some(device) = self.top_device()?
            && !MountState::read(self)?.is_fenced
        {
            match filesystems::mounted_here(&device)? {
                Some(mount) => filesystem::halt(&mount, Halt::Thaw)?,
                None if device.is_claimed()? => drop(filesystem::thaw_unseen(&device)?),
                None => {}
            }
            tracing::warn!(volume = %self.id, "thawed after a snapshot that was cut short");
        }
        Ok(self.pool.records().mark_frozen(self.id, false)?)
    }
}

impl Engine {
    /// Thaws the filesystems that a dead process has left frozen. It is cheap when there are none.
    pub fn thaw_abandoned(&self, pool_name: &str) -> Result<()> {
        let pool = self.pool_named(&self.pools.open(), pool_name);
        pool.map_or(Ok(()), |pool| self.thaw_abandoned_in(&pool))
    }

    pub(crate) fn thaw_abandoned_in(&self, pool: &Arc<dyn Pool>) -> Result<()> {
        let thaw = |id: VolumeId| match pool.records().lock(id.key(), Duration::ZERO)? {
            Some(lock) => Locked { id, pool: Arc::clone(pool), lock }.thaw_if_marked(),
            None => Ok(()),
        };
        pool.records().frozen()?.into_iter().map(thaw).fold(Ok(()), Result::and)
    }
}
