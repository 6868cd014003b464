//! This module reconciles a copy with the ownership, and seals it as the source of a move.

use holdfast_model::parameters::Parameters;
use holdfast_model::state_name::SEALED;
use holdfast_model::{
    Change, Description, Ownership, Record, ReplicaRole, ReplicaStatus, State, VolumeId,
};

use crate::store::Volume;
use crate::{Engine, Error, Result};

impl Engine {
    /// Reconciles this node's copy with the ownership. `timeouts` holds `lostAfter` and
    /// `fenceAfter`, which may have changed while the node was away.
    pub fn reconcile(
        &self,
        id: VolumeId,
        ownership: Ownership,
        timeouts: &Parameters,
    ) -> Result<ReplicaStatus> {
        self.reconcile_temporary(id, ownership)?;
        self.finish_commit(id)?;
        let Some(mut volume) = self.lock_if_present(id)? else { return Ok(ReplicaStatus::Nothing) };
        let replica_status = volume.reconcile(ownership)?;
        let parameters = volume.record.parameters.overlaid_with(timeouts);
        if matches!(replica_status, ReplicaStatus::Current(_))
            && parameters.difference(&volume.record.parameters).is_some()
        {
            volume.commit(Change::SetTimeouts(timeouts.clone()))?;
        }
        Ok(replica_status)
    }

    /// Seals the volume, so that nothing changes it until the next epoch. It must not be in use.
    pub fn seal(&self, id: VolumeId, ownership: Ownership) -> Result<Description> {
        // A volume that is in use cannot be sealed, so the attempt must not disturb its commits.
        let shared = self.trackers.get(id).filter(|_| !self.is_mounted(id));
        let is_sealed = || self.status(id).is_ok_and(|it| it.state_name() == SEALED);
        let shared = shared.filter(|_| !is_sealed());
        let mut tracker = shared.as_ref().map(|shared| shared.seize()).transpose()?;
        self.interrupt_backups(id);
        let mut volume = self.lock(id)?;
        if !ownership.may_seal(volume.pool().uuid(), volume.record.epoch, &volume.record.state) {
            return Err(Error::OwnershipChanged);
        }
        if volume.record.state != State::Sealed {
            let mut seal = || {
                self.followers.around_seal(id, || {
                    volume.prove_unused()?;
                    volume.reconcile_growth()?;
                    volume.finish_change()?;
                    volume.storage()?;
                    volume.commit(Change::Seal)
                })
            };
            match &mut tracker {
                Some(tracker) => tracker.around_seal(ownership.epoch, seal),
                None => seal(),
            }?;
            tracing::info!(volume = %id, epoch = ownership.epoch, "sealed");
        }
        Ok(volume.description())
    }

    /// Quarantines the source of the move that has just made this ownership, or the standby that
    /// it has just replaced, for its pool's `keepMovedFor`. The caller knows that another copy has
    /// all of its data.
    pub fn retire(&self, id: VolumeId, moved: Ownership) -> Result<()> {
        let Some(mut volume) = self.lock_if_present(id)? else { return Ok(()) };
        let (pool, Record { epoch, state, .. }) = (volume.pool().uuid(), &*volume.record);
        let is_redundant = match state {
            State::Sealed => epoch.checked_add(1) == Some(moved.since),
            State::Standby(standby) => standby.is_whole() && *epoch >= moved.since,
            _ => false,
        };
        if is_redundant && moved.replica_role(pool, *epoch, state) == ReplicaRole::Superseded {
            volume.supersede_for(volume.pool().spec().keeps_moved_for())?;
        }
        Ok(())
    }

    /// Discards a copy that the orchestrator no longer needs.
    pub fn discard(&self, id: VolumeId) -> Result<()> {
        self.finish_commit(id)?;
        let Some(mut volume) = self.lock_if_present(id)? else { return Ok(()) };
        match volume.record.state {
            State::Quarantined(_) => Ok(()),
            _ if volume.record.state.is_unfinished() => Ok(()),
            State::Incoming(incoming) if incoming.is_empty() || !incoming.is_complete() => {
                volume.destroy()
            }
            State::Standby(ref standby) if standby.latest().is_none() => volume.destroy(),
            _ => volume.supersede(),
        }
    }
}

impl Volume {
    pub(crate) fn reconcile(&mut self, ownership: Ownership) -> Result<ReplicaStatus> {
        let pool = self.pool().uuid();
        let role = ownership.replica_role(pool, self.record.epoch, &self.record.state);
        let gone = match (role, &self.record.state) {
            (_, State::Creating | State::Filling { .. } | State::Deleting) => self.finish_removal(),
            // A commit has failed since the caller finished the last one.
            (_, State::Standby(standby)) if standby.pending.is_some() => Err(Error::Busy),
            (ReplicaRole::Superseded, _) | (_, State::Superseded { .. }) => self.supersede(),
            (ReplicaRole::Worthless, _) => self.destroy(),
            (ReplicaRole::Unknown, _) => Err(Error::OwnerOutOfDate),
            (ReplicaRole::Awaited(incoming), _) => {
                return Ok(ReplicaStatus::Incoming(pool, incoming));
            }
            // Its source still has all that it had, and a new standby can then be made here.
            (ReplicaRole::Standby, _) if self.pool().storage(self.id())?.is_none() => {
                self.destroy()
            }
            (ReplicaRole::Standby | ReplicaRole::BecomesStandby, _) => {
                self.storage()?;
                if role == ReplicaRole::BecomesStandby {
                    self.become_standby(ownership.epoch)?;
                } else if self.record.epoch != ownership.epoch {
                    self.commit(Change::RenewStandby(ownership.epoch))?;
                }
                let standby = self.record.standby().ok_or(Error::OwnershipChanged)?;
                return Ok(standby.status(pool, ownership.epoch));
            }
            (ReplicaRole::Sealed, _) => return Ok(ReplicaStatus::Sealed(self.description())),
            (ReplicaRole::Current, _) if self.id().is_temporary() => Err(Error::OwnershipChanged),
            (ReplicaRole::Current, State::Quarantined(_)) => Err(Error::Quarantined(self.id())),
            (ReplicaRole::Current, _) => {
                if self.record.apply(Change::Promote(ownership.epoch))? != *self.record {
                    self.commit(Change::Promote(ownership.epoch))?;
                    self.drop_journal();
                    tracing::info!(volume = %self.id(), epoch = ownership.epoch, "is the owner");
                }
                return Ok(ReplicaStatus::Current(self.description()));
            }
        };
        gone.map(|()| ReplicaStatus::Nothing)
    }
}
