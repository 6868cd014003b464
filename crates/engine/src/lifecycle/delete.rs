//! This module deletes and quarantines volumes.

use std::time::{Duration, SystemTime};

use holdfast_model::{Change, NameKey, Quarantine, State, VolumeId};
use holdfast_pools::{Pool, Sickness};

use crate::store::{Volume, refuse_if_sick};
use crate::{Engine, Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Deletion {
    /// The volume is quarantined for its `undeleteWindow`, if it has one.
    AsConfigured,
    /// The volume is quarantined for the longer of its pool's `quarantineFor` and its
    /// `undeleteWindow`.
    Quarantine { reason: String },
    /// The volume is destroyed at once, even if it is in quarantine.
    Purge,
    /// The volume is destroyed at once, but only if it is in quarantine.
    EndQuarantine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deleted {
    Destroyed,
    Quarantined { until: SystemTime },
    AlreadyGone,
}

impl Engine {
    pub fn delete(&self, id: VolumeId, how: &Deletion) -> Result<Deleted> {
        if how != &Deletion::Purge {
            self.finish_commit(id)?;
        }
        // A backup or a commit may have the volume's device open.
        self.interrupt_backups(id);
        let shared = self.trackers.get(id).filter(|_| !self.is_mounted(id));
        let _no_commit = shared.as_ref().map(|shared| shared.seize()).transpose()?;
        let mut volume = match self.lock(id) {
            Err(Error::NotFound(_)) => return self.tidy_after(id).map(|()| Deleted::AlreadyGone),
            held => held?,
        };
        refuse_if_sick(volume.pool(), Sickness::refuses_writes)?;
        let window = volume.record.intended_parameters().undelete_window();
        let (keep_for, reason) = match (&volume.record.state, how) {
            (State::Quarantined(_), Deletion::EndQuarantine) => (Duration::ZERO, ""),
            (State::Deleting, _) => return volume.finish_removal().map(|()| Deleted::Destroyed),
            (_, Deletion::EndQuarantine) => return Err(Error::NotQuarantined),
            (State::Creating | State::Filling { .. }, _) => {
                return volume.finish_removal().map(|()| Deleted::Destroyed);
            }
            (State::Superseded { .. }, _) => {
                return volume.supersede().map(|()| Deleted::AlreadyGone);
            }
            (State::Incoming(incoming), _) if !incoming.is_complete() => {
                return volume.destroy().map(|()| Deleted::Destroyed);
            }
            (State::Standby(standby), _) if standby.latest().is_none() => {
                return volume.destroy().map(|()| Deleted::Destroyed);
            }
            (State::Journal, _) => return Err(Error::Journal),
            (_, Deletion::Purge) => (Duration::ZERO, ""),
            (State::Quarantined(kept), _) => return Ok(Deleted::Quarantined { until: kept.until }),
            (_, Deletion::AsConfigured) => (window, "deleted"),
            (_, Deletion::Quarantine { reason }) => {
                (window.max(volume.pool().spec().quarantine_for), reason.as_str())
            }
        };
        if keep_for.is_zero() && !matches!(how, Deletion::Quarantine { .. }) {
            return volume.destroy().map(|()| Deleted::Destroyed);
        }
        if matches!(volume.record.state, State::Incoming(_) | State::Standby(_)) {
            // The copy could still become current at its epoch, so an undelete must not restore it
            // under this id.
            let until = SystemTime::now().checked_add(keep_for);
            volume.supersede_for(keep_for)?;
            return Ok(Deleted::Quarantined { until: until.unwrap_or_else(SystemTime::now) });
        }
        volume.quarantine(keep_for, reason).map(|until| Deleted::Quarantined { until })
    }

    pub(crate) fn tidy(&self, pool: &dyn Pool, key: NameKey) -> Result<()> {
        if pool.records().is_untidy(key)? && !pool.records().refuses_writes()? {
            let _lock = self.lock_key(pool, key)?;
            pool.records().tidy(key)?;
        }
        Ok(())
    }

    /// Removes the directory that an interrupted delete may have left after removing the record.
    pub(crate) fn tidy_after(&self, id: VolumeId) -> Result<()> {
        self.pools.open().available.iter().try_for_each(|pool| self.tidy(&**pool, id.key()))
    }
}

impl Volume {
    pub(crate) fn prove_unused(&self) -> Result<()> {
        self.remove_unfinished_mapping()?;
        self.locked.release_if_idle(self.record.access)?;
        self.pool().refuse_foreign_devices(self.id())?;
        Ok(self.pool().records().remove_mount_state(self.id())?)
    }

    pub(crate) fn quarantine(&mut self, keep_for: Duration, reason: &str) -> Result<SystemTime> {
        self.prove_unused()?;
        let quarantine = Quarantine::starting_now(keep_for, reason);
        let until = quarantine.until;
        self.commit(Change::Quarantine(quarantine))?;
        tracing::info!(volume = %self.id(), name = self.record.name, reason, "quarantined");
        Ok(until)
    }

    pub(crate) fn destroy(&mut self) -> Result<()> {
        self.prove_unused()?;
        let has_journal = self.record.standby().is_some();
        if self.record.state != State::Deleting {
            match self.commit(Change::Delete) {
                // A delete must work on a full disk, to free space. A retry copes with missing
                // storage.
                Err(Error::Host(error)) if error.is_out_of_space() => {}
                outcome => outcome?,
            }
        }
        self.pool().free(self.id(), self.record.was_never_written())?;
        self.pool().records().remove(self.id())?;
        tracing::info!(volume = %self.id(), name = self.record.name, "destroyed");
        if has_journal {
            self.drop_journal();
        }
        Ok(())
    }

    /// Finishes an interrupted delete, or undoes an interrupted create.
    pub(crate) fn finish_removal(&mut self) -> Result<()> {
        let is_untouched = || -> Result<bool> {
            Ok(self.record.was_never_written() && !self.pool().holds_data(self.id())?)
        };
        if self.record.state == State::Creating && !is_untouched()? {
            return Err(Error::UnexpectedData);
        }
        self.destroy()
    }
}
