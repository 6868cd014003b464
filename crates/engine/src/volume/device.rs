//! A volume's block device: bringing it up, tuning it and letting it go.

use std::path::{Path, PathBuf};

use holdfast_host::{BlockDevice, HostError, cgroup};
use holdfast_model::parameters::Parameters;
use holdfast_model::{Access, IoLimits};
use holdfast_pools::PoolError;
use holdfast_pools::devices::{self, Footprint};

use super::{Locked, Volume};
use crate::mounts::{Holders, Notes, filesystems};
use crate::{Error, Result, Settings};

impl Settings {
    /// The cgroup that will carry these parameters' limits, if they have any. `in_use` is the
    /// one that already does, which serves a command that was not told of one.
    pub(crate) fn cgroup_for(
        &self,
        parameters: &Parameters,
        in_use: Option<&PathBuf>,
    ) -> Result<Option<PathBuf>> {
        if !parameters.has_io_limits() {
            return Ok(None);
        }
        let cgroup = self.io_cgroup.as_ref().or(in_use).ok_or(Error::NoIoCgroup)?.clone();
        match cgroup::unfitness(&cgroup)? {
            Some(reason) => Err(Error::UnfitIoCgroup { cgroup, reason }),
            None => Ok(Some(cgroup)),
        }
    }
}

impl Volume {
    /// Gives the device, formatted if the volume is blank, and as its parameters want it.
    pub fn activate(&mut self) -> Result<BlockDevice> {
        if self.record.is_blank() && self.record.access != Access::Block {
            self.while_preparing_device(Self::format_if_blank)?;
        }
        self.activate_as_it_is()
    }

    /// Lets go of the device that making or formatting a logical volume needed. If udev still
    /// has it open, the next sweep does.
    pub fn rest(&self) {
        if !self.is_a_file()
            && let Err(error) = self.locked.release(Some(self.record.access))
        {
            tracing::info!(volume = %self.id(), %error, "stays active for now");
        }
    }

    /// A file is written beside its device, and a logical volume through it.
    pub fn is_a_file(&self) -> bool {
        self.pool().spec().location.directory().is_some()
    }

    pub fn activate_as_it_is(&self) -> Result<BlockDevice> {
        let device = self.pool().activate(self.id(), self.record.sector_bytes)?;
        self.tune(&device, self.record.intended_parameters())?;
        Ok(device)
    }

    /// Making a thick volume's device takes as long as formatting it, and both mostly wait.
    pub fn while_preparing_device<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (pool, id) = (self.locked.pool.clone(), self.id());
        if pool.device(id)?.is_some() {
            return work(self);
        }
        let provisioning = self.record.parameters.provisioning();
        std::thread::scope(|scope| {
            // Only a head start: activation does whatever is left, and reports what fails.
            let _ = std::thread::Builder::new()
                .spawn_scoped(scope, || pool.prepare_to_activate(id, provisioning));
            work(self)
        })
    }

    pub fn tune(&self, device: &BlockDevice, parameters: &Parameters) -> Result<()> {
        let mut notes = Notes::read(&self.locked)?;
        let cgroup = self.settings.cgroup_for(parameters, notes.io_cgroup.as_ref())?;
        if let Some(earlier) = &notes.io_cgroup
            && cgroup.as_ref() != Some(earlier)
        {
            self.locked.set_limits(earlier, device, IoLimits::default())?;
        }
        if let Some(cgroup) = cgroup {
            if notes.io_cgroup.as_ref() != Some(&cgroup) {
                notes.io_cgroup = Some(cgroup.clone());
                notes.write(&self.locked)?;
            }
            self.locked.set_limits(&cgroup, device, parameters.io_limits())?;
        }
        if let Some(bytes) = parameters.read_ahead() {
            for layer in self.locked.with_views(device)? {
                layer.set_read_ahead(bytes)?;
            }
        }
        Ok(())
    }
}

impl Locked {
    /// Whether the volume has a device that a filesystem, in any namespace, has claimed.
    pub fn is_claimed(&self) -> Result<bool> {
        self.pool.device(self.id)?.map_or(Ok(false), |device| Ok(device.is_claimed()?))
    }

    fn with_views(&self, device: &BlockDevice) -> Result<Vec<BlockDevice>> {
        let views = devices::views_of(self.id, device)?.into_iter().map(|view| view.device);
        Ok([device.clone()].into_iter().chain(views).collect())
    }

    fn set_limits(&self, cgroup: &Path, device: &BlockDevice, limits: IoLimits) -> Result<()> {
        for layer in self.with_views(device)? {
            cgroup::set_limits(cgroup, layer.number, limits)?;
        }
        Ok(())
    }

    /// A filesystem that the fence has frozen stays so.
    fn thaw_orphans(&self, device: &BlockDevice) -> Result<bool> {
        let is_fenced = Notes::read_for_teardown(self).is_some_and(|notes| notes.is_fenced);
        Ok(!is_fenced && filesystems::thaw_if_orphaned(device)?)
    }

    /// Removes the volume's devices, having proved that nothing uses them. `access` is `None`
    /// if the record cannot be read.
    pub fn release(&self, access: Option<Access>) -> Result<()> {
        let mut layers = Vec::new();
        if let Some(device) = self.pool.device(self.id)? {
            layers = self.with_views(&device)?;
            match refuse_if_used(&layers, access) {
                Err(Error::InUse(_)) if self.thaw_orphans(&device)? => {
                    refuse_if_used(&layers, access)?
                }
                outcome => outcome?,
            }
            if let Some(cgroup) = Notes::read_for_teardown(self).and_then(|notes| notes.io_cgroup) {
                self.set_limits(&cgroup, &device, IoLimits::default())?;
            }
        }
        name_holders(self.pool.deactivate(self.id), &layers)
    }
}

/// As [`Locked::release`], for a volume that no pool answers for.
pub(crate) fn release_unknown(footprint: &Footprint) -> Result<()> {
    let layers: Vec<_> = footprint.devices().cloned().collect();
    for device in &layers {
        // No note tells whether a fence or somebody else has left its filesystem frozen.
        if device.is_claimed()? && Holders::mounts_of(std::slice::from_ref(device))?.is_empty() {
            let was_read_only = device.is_read_only()?;
            let thawed = device
                .set_read_only(false)
                .map_err(Error::from)
                .and_then(|()| filesystems::thaw_if_orphaned(device));
            device.set_read_only(was_read_only)?;
            if let Err(error) = thawed {
                tracing::info!(device = device.name, %error, "releasing without a thaw");
            }
        }
    }
    refuse_if_used(&layers, None)?;
    name_holders(footprint.detach(), &layers)
}

pub(super) fn refuse_if_used(layers: &[BlockDevice], access: Option<Access>) -> Result<()> {
    for layer in layers {
        if layer.stays_claimed()? {
            return Err(Error::InUse(Holders::of(layers)?));
        }
    }
    // A bind of a device's file does not hold the device, so only the mount tables tell.
    let may_be_bound = access.is_none_or(|access| access == Access::Block);
    if may_be_bound && !Holders::mounts_of(layers)?.is_empty() {
        return Err(Error::InUse(Holders::of(layers)?));
    }
    Ok(())
}

fn name_holders(outcome: holdfast_pools::Result<()>, layers: &[BlockDevice]) -> Result<()> {
    match outcome {
        Err(PoolError::Host(HostError::DeviceBusy { .. })) => {
            Err(Error::InUse(Holders::of(layers)?))
        }
        outcome => Ok(outcome?),
    }
}
