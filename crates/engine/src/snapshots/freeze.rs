//! Holding a filesystem still for an instant. A mark in the pool stands for as long as it may be
//! frozen, so that it is thawed after a crash.

use std::time::Duration;

use holdfast_host::filesystem::{self, Halt};
use holdfast_host::mount::DetachedMount;
use holdfast_pools::Stillness;

use crate::mounts::Notes;
use crate::volume::{Locked, Volume};
use crate::{Engine, Error, Result};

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
        let mut mount = device.as_ref().map(Locked::filesystem_on).transpose()?.flatten();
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
        let (records, id) = (self.volume.pool.records(), self.volume.id);
        records.mark_frozen(id, true)?;
        let frozen = filesystem::freeze(mount);
        let done = frozen.as_ref().map_or(Ok(()), |_| work());
        // Whoever else has frozen it means to thaw it.
        if !matches!(frozen, Ok(false)) {
            filesystem::halt(mount, Halt::Thaw).or_else(|_| filesystem::halt(mount, Halt::Thaw))?;
        }
        records.mark_frozen(id, false)?;
        Ok(frozen.and(done)?)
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
            match Self::filesystem_on(&device)? {
                Some(mount) => filesystem::halt(&mount, Halt::Thaw)?,
                None if device.is_claimed()? => filesystem::thaw_unseen(&device)?,
                None => {}
            }
            tracing::warn!(volume = %self.id, "thawed after a snapshot that was cut short");
        }
        Ok(self.pool.records().mark_frozen(self.id, false)?)
    }
}

impl Engine {
    /// Thaws what a process that died has left frozen. It is cheap when there is nothing.
    pub fn thaw_abandoned(&self) -> Result<()> {
        let mut outcome = Ok(());
        for pool in &self.pools.open().available {
            let thaw = |id: holdfast_pools::VolumeId| match pool
                .records()
                .lock(id.key(), Duration::ZERO)?
            {
                Some(lock) => Locked { id, pool: pool.clone(), lock }.thaw_if_marked(),
                None => Ok(()),
            };
            let marked = pool.records().frozen().map_err(Error::from);
            outcome = outcome
                .and(marked.and_then(|ids| ids.into_iter().map(thaw).fold(Ok(()), Result::and)));
        }
        outcome
    }
}
