//! This module expands volumes and modifies their parameters.

use holdfast_model::parameters::{ParameterError, Parameters};
use holdfast_model::{Change, Provisioning, Record, SizeRange, VolumeId, WantedAccess};

use crate::status::sizing::choose_in;
use crate::store::{MountState, Volume};
use crate::{Engine, Error, Result};

impl Engine {
    /// Grows the storage and its device. The filesystem follows at
    /// [`Self::grow_filesystem`] or at the next mount.
    pub fn expand(
        &self,
        id: VolumeId,
        size: SizeRange,
        access: Option<WantedAccess>,
    ) -> Result<Record> {
        self.with_reclaim(|| {
            let mut volume = self.lock_to_change(id)?;
            access.map(|wanted| volume.record.access.require(wanted)).transpose()?;
            volume.reconcile_growth()?;
            let size_bytes = volume.record.usable_bytes();
            if size.limit.is_some_and(|limit| limit < size_bytes) {
                return Err(Error::CannotShrink { size_bytes });
            }
            volume.grow_into(size)?;
            volume.resize_device()?;
            Ok(volume.into_record())
        })
    }

    /// Changes the volume's parameters. [`Error::Unfinished`] means that the change is recorded.
    /// After any other error the caller must not count on it.
    pub fn modify(&self, id: VolumeId, changes: &Parameters) -> Result<Record> {
        self.with_reclaim(|| {
            let mut volume = self.lock_to_change(id)?;
            let target = volume.record.intended_parameters().overlaid_with(changes);
            volume.check_change(&target)?;
            let schedule = |all: &Parameters| (all.backup_every(), all.backup_repository());
            if schedule(&target) != schedule(&volume.record.parameters) {
                // A schedule can be switched off after its repository has left the settings.
                let is_on = target.backup_every().is_some();
                self.check_backup_parameters(if is_on { &target } else { changes })?;
            }
            volume.commit(Change::BeginModify(target))?;
            volume.finish_change().map_err(|error| Error::Unfinished(Box::new(error)))?;
            Ok(volume.into_record())
        })
    }
}

impl Volume {
    pub(crate) fn confirm(&mut self) -> Result<()> {
        if self.record.provisional {
            self.commit(Change::Confirm)?;
        }
        Ok(())
    }

    fn grow_into(&mut self, size: SizeRange) -> Result<()> {
        if size.contains(self.record.usable_bytes()) {
            return Ok(());
        }
        let target = choose_in(size, self.pool(), self.record.access, &self.record.parameters)?;
        self.commit(Change::BeginGrowth(target))?;
        self.finish_growth(self.storage_limit(size))
    }

    /// Grows the storage alone, unless it has this size already.
    pub(crate) fn grow_to(&mut self, bytes: u64) -> Result<()> {
        self.reconcile_growth()?;
        let usable_bytes = bytes.saturating_sub(self.record.parameters.header_bytes());
        self.grow_into(SizeRange { required: Some(usable_bytes), limit: None })
    }

    /// Finishes the recorded growth or, if the pool cannot, undoes it.
    fn finish_growth(&mut self, limit_bytes: u64) -> Result<()> {
        let Some(target) = self.record.growing_to_bytes else { return Ok(()) };
        let Record { id, size_bytes, .. } = *self.record;
        let layout = self.record.parameters.layout();
        let grown = match self.pool().grow(id, target, limit_bytes.max(target), layout) {
            Ok(grown) => grown,
            Err(error) => {
                self.pool().undo_growth(id, size_bytes)?;
                self.commit(Change::EndGrowth(size_bytes))?;
                return Err(error.into());
            }
        };
        self.commit(Change::EndGrowth(grown.max(size_bytes)))?;
        tracing::info!(volume = %id, size_bytes = grown, "expanded");
        Ok(())
    }

    /// Finishes or undoes an interrupted growth, so that a device can be given the storage's size.
    pub(crate) fn reconcile_growth(&mut self) -> Result<()> {
        if self.record.growing_to_bytes.is_some() && self.pool().records().is_read_only()? {
            // A read-only rescue mount does not need the growth.
            return Ok(());
        }
        // The caller's limit is not recorded, so the pool may not exceed the recorded size.
        match self.finish_growth(0) {
            Err(error @ Error::NoSpace { .. }) => {
                tracing::warn!(volume = %self.id(), %error, "an unfinished growth was undone");
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(crate) fn resize_device(&self) -> Result<()> {
        if self.locked.top_device()?.is_some() {
            let device = self.open_stack()?.top;
            // LVM sets its own read-ahead when it reloads a device.
            if let Some(bytes) = self.record.parameters.read_ahead() {
                device.set_read_ahead(bytes)?;
            }
        }
        Ok(())
    }

    fn must_thicken(&self, target: &Parameters) -> Result<bool> {
        let storage = self.storage()?;
        Ok(target.provisioning() == Provisioning::Thick
            && (self.record.parameters.provisioning() == Provisioning::Thin
                || storage.provisioning == Provisioning::Thin
                || storage.unallocated_bytes() > 0))
    }

    /// Checks that the change is possible, without any side effect.
    fn check_change(&self, target: &Parameters) -> Result<()> {
        target.check(self.record.access.filesystem().is_some())?;
        if target.provisioning() == Provisioning::Thin
            && self.storage()?.provisioning == Provisioning::Thick
        {
            return Err(ParameterError::ThickToThin.into());
        }
        self.settings.cgroup_for(target, MountState::read(&self.locked)?.io_cgroup.as_ref())?;
        if self.must_thicken(target)? {
            self.pool().check_room_to_thicken(self.id())?;
        }
        Ok(())
    }

    pub(crate) fn finish_change(&mut self) -> Result<()> {
        let Some(target) = self.record.changing_to.clone() else { return Ok(()) };
        if self.must_thicken(&target)? {
            self.reconcile_growth()?;
            self.pool().thicken(self.id())?;
        }
        if let Some(stack) = self.locked.stack()? {
            self.tune(&stack, &target)?;
        }
        self.commit(Change::EndModify)?;
        tracing::info!(volume = %self.id(), parameters = ?self.record.parameters.to_text(), "modified");
        Ok(())
    }
}
