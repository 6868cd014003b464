//! This module sets the I/O limits and the read-ahead of a volume's devices.

use std::path::{Path, PathBuf};

use holdfast_host::cgroup;
use holdfast_model::IoLimits;
use holdfast_model::parameters::Parameters;

use super::Stack;
use crate::store::{MountState, Volume};
use crate::{Error, Result, Settings};

impl Settings {
    /// Returns the cgroup for these parameters' limits, if they have any. `in_use` is the cgroup
    /// that has the limits now, and is the fallback for a command that has none configured.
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
    pub fn tune(&self, stack: &Stack, parameters: &Parameters) -> Result<()> {
        // Only copies use the device of a volume that is locked. Unlocking it tunes it.
        if self.is_encrypted() && !stack.is_unlocked() {
            return Ok(());
        }
        let mut state = MountState::read(&self.locked)?;
        let cgroup = self.settings.cgroup_for(parameters, state.io_cgroup.as_ref())?;
        if let Some(earlier) = &state.io_cgroup
            && cgroup.as_ref() != Some(earlier)
        {
            stack.set_limits(earlier, IoLimits::default())?;
        }
        if let Some(cgroup) = cgroup {
            if state.io_cgroup.as_ref() != Some(&cgroup) {
                state.io_cgroup = Some(cgroup.clone());
                state.write(&self.locked)?;
            }
            stack.set_limits(&cgroup, parameters.io_limits())?;
        }
        if let Some(bytes) = parameters.read_ahead() {
            for layer in stack.layers()? {
                layer.set_read_ahead(bytes)?;
            }
        }
        Ok(())
    }
}

impl Stack {
    pub(super) fn set_limits(&self, cgroup: &Path, limits: IoLimits) -> Result<()> {
        for layer in self.layers()? {
            cgroup::set_limits(cgroup, layer.number, limits)?;
        }
        Ok(())
    }
}
