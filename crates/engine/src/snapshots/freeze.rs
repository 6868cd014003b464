//! Holding a filesystem still for an instant.
//!
//! The freeze ends by itself if this process dies or takes too long. In case the helper that sees
//! to this is killed too, a mark in the pool stands for as long as the filesystem may be frozen.

use std::sync::Arc;
use std::time::Duration;

use holdfast_host::HostError;
use holdfast_host::filesystem::{self, Halt};
use holdfast_host::mount::DetachedMount;
use holdfast_model::VolumeId;
use holdfast_pools::{Pool, Stillness};

use crate::mounts::{Notes, filesystems};
use crate::volume::{Locked, Volume};
use crate::{Engine, Error, Result};

/// The longest that a snapshot keeps a filesystem frozen.
const FREEZE_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Freezer<'a> {
    volume: &'a Locked,
    mount: Option<DetachedMount>,
}

impl<'a> Freezer<'a> {
    /// Writes out what is cached, so that little is left to write while the writers wait.
    pub fn prepare(Volume { locked: volume, record, .. }: &'a Volume) -> Result<Self> {
        if Notes::read(volume)?.is_fenced {
            return Err(Error::Busy);
        }
        volume.thaw_if_marked()?;
        let device = volume.pool.device(volume.id)?;
        let mut mount = device.as_ref().map(filesystems::mounted_here).transpose()?.flatten();
        // It may be mounted only in other namespaces.
        if let (None, Some(device), Some(kind)) = (&mount, &device, record.access.filesystem())
            && device.is_claimed()?
        {
            mount = Some(DetachedMount::of_device(device, kind, &[])?);
        }
        match (&mount, device) {
            (Some(mount), _) => filesystem::sync(mount)?,
            (None, Some(device)) => holdfast_host::files::sync(&device.path())?,
            (None, None) => {}
        }
        Ok(Self { volume, mount })
    }
}

impl Stillness for Freezer<'_> {
    fn during(&self, work: &dyn Fn() -> holdfast_host::Result<()>) -> holdfast_pools::Result<()> {
        let Some(mount) = &self.mount else { return Ok(work()?) };
        let Locked { id, pool, lock } = self.volume;
        pool.records().mark_frozen(*id, true)?;
        let done = filesystem::while_frozen(mount, lock, FREEZE_LIMIT, work);
        // After a thaw that failed, the mark has the sweep try again.
        if !done.as_ref().is_err_and(HostError::is_failed_thaw) {
            pool.records().mark_frozen(*id, false)?;
        }
        Ok(done?)
    }
}

impl Locked {
    fn thaw_if_marked(&self) -> Result<()> {
        if !self.pool.records().frozen()?.contains(&self.id) {
            return Ok(());
        }
        if let Some(device) = self.pool.device(self.id)?
            && !Notes::read(self)?.is_fenced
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
    /// Thaws what a process that died has left frozen. It is cheap when there is nothing.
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
