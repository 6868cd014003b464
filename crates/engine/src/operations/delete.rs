//! Deleting volumes, and keeping them in quarantine.

use std::time::{Duration, SystemTime};

use holdfast_pools::{Sickness, VolumeId};

use crate::catalog::refuse_if_sick;
use crate::volume::Volume;
use crate::{Contents, Engine, Error, Quarantine, Record, Result, State};

const NEVER_WRITTEN: Contents = Contents::Blank { format_begun: false };

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Deletion {
    /// Keeps the volume for its `undeleteWindow`, if it has one.
    AsConfigured,
    /// Keeps it for its pool's `quarantineFor`, or its `undeleteWindow` if that is longer.
    Quarantine { reason: String },
    /// Destroys it at once, also if it is in quarantine.
    Purge,
    /// Destroys it at once, but only if it is in quarantine.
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
        let mut volume = match self.hold(id) {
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
            (State::Incoming(arrival), _) if !arrival.is_complete() => {
                return volume.destroy().map(|()| Deleted::Destroyed);
            }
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
        if matches!(volume.record.state, State::Incoming(_)) {
            // It has an epoch at which it may yet be made current, so it must not come back as it is.
            let until = SystemTime::now().checked_add(keep_for);
            volume.supersede_for(keep_for)?;
            return Ok(Deleted::Quarantined { until: until.unwrap_or_else(SystemTime::now) });
        }
        volume.quarantine(keep_for, reason).map(|until| Deleted::Quarantined { until })
    }

    /// An earlier try may have ended between the record and its directory.
    pub(crate) fn tidy_after(&self, id: VolumeId) -> Result<()> {
        self.pools.open().available.iter().try_for_each(|pool| self.tidy(&**pool, id.key()))
    }
}

impl Record {
    pub(crate) fn quarantine_is_over(&self) -> bool {
        matches!(&self.state, State::Quarantined(kept) if kept.until <= SystemTime::now())
    }
}

impl Volume<'_> {
    pub(crate) fn prove_unused(&self) -> Result<()> {
        self.locked.release_if_idle(self.record.access)?;
        self.pool().refuse_foreign_devices(self.id())?;
        Ok(self.pool().records().remove_mount_notes(self.id())?)
    }

    pub(super) fn quarantine(&mut self, keep_for: Duration, reason: &str) -> Result<SystemTime> {
        self.prove_unused()?;
        let since = SystemTime::now();
        let until = since.checked_add(keep_for).unwrap_or(since);
        let quarantine = Quarantine { since, until, reason: reason.to_owned() };
        self.commit(|record| {
            // Only a new epoch ends a seal, so a sealed volume stays in the controller's care.
            record.is_tracked = record.state == State::Sealed;
            record.state = State::Quarantined(quarantine);
            // Whoever brings it back means to keep it.
            record.provisional = false;
        })?;
        tracing::info!(volume = %self.id(), name = self.record.name, reason, "quarantined");
        Ok(until)
    }

    pub(crate) fn destroy(&mut self) -> Result<()> {
        self.prove_unused()?;
        if self.record.state != State::Deleting {
            match self.commit(|record| record.state = State::Deleting) {
                // Deleting is how a full disk gets room. A retry copes with missing storage.
                Err(Error::Host(error)) if error.is_out_of_space() => {}
                outcome => outcome?,
            }
        }
        self.pool().free(self.id(), self.record.contents == NEVER_WRITTEN)?;
        self.pool().records().remove(self.id())?;
        tracing::info!(volume = %self.id(), name = self.record.name, "destroyed");
        Ok(())
    }

    /// Finishes a delete, or undoes a create, that was cut short.
    pub(crate) fn finish_removal(&mut self) -> Result<()> {
        let is_untouched = || -> Result<bool> {
            Ok(self.record.contents == NEVER_WRITTEN && !self.pool().holds_data(self.id())?)
        };
        if self.record.state == State::Creating && !is_untouched()? {
            return Err(Error::UnexpectedData);
        }
        self.destroy()
    }
}
