//! Bringing a copy into line with the ownership, and sealing it as the source of a move.

use holdfast_model::parameters::Parameters;
use holdfast_model::{Change, Description, Holding, Ownership, Standing, State, VolumeId};

use crate::store::Volume;
use crate::{Engine, Error, Result};

impl Engine {
    /// `timeouts` are `lostAfter` and `fenceAfter`, which may have changed while the node was away.
    pub fn settle(
        &self,
        id: VolumeId,
        ownership: Ownership,
        timeouts: &Parameters,
    ) -> Result<Holding> {
        let Some(mut volume) = self.hold_if_here(id)? else { return Ok(Holding::Nothing) };
        let holding = volume.settle(ownership)?;
        let parameters = volume.record.parameters.overlaid_with(timeouts);
        if matches!(holding, Holding::Current(_))
            && parameters.difference(&volume.record.parameters).is_some()
        {
            volume.commit(Change::SetTimeouts(timeouts.clone()))?;
        }
        Ok(holding)
    }

    /// From now until the next epoch, nothing changes the volume. It must not be in use.
    pub fn seal(&self, id: VolumeId, ownership: Ownership) -> Result<Description> {
        let mut volume = self.hold(id)?;
        if !ownership.may_seal(volume.pool().uuid(), volume.record.epoch, &volume.record.state) {
            return Err(Error::OwnershipChanged);
        }
        if volume.record.state != State::Sealed {
            volume.prove_unused()?;
            volume.settle_growth()?;
            volume.finish_change()?;
            volume.storage()?;
            volume.commit(Change::Seal)?;
            tracing::info!(volume = %id, epoch = ownership.epoch, "sealed");
        }
        Ok(volume.description())
    }

    /// Gives up a copy that the orchestrator no longer has any use for.
    pub fn forsake(&self, id: VolumeId) -> Result<()> {
        let Some(mut volume) = self.hold_if_here(id)? else { return Ok(()) };
        match volume.record.state {
            State::Quarantined(_) => Ok(()),
            _ if volume.record.state.is_unfinished() => Ok(()),
            State::Incoming(arrival) if arrival.is_empty() || !arrival.is_complete() => {
                volume.destroy()
            }
            _ => volume.supersede(),
        }
    }

    fn hold_if_here(&self, id: VolumeId) -> Result<Option<Volume>> {
        match self.hold(id) {
            Err(Error::NotFound(_)) => Ok(None),
            held => held.map(Some),
        }
    }
}

impl Volume {
    pub(super) fn settle(&mut self, ownership: Ownership) -> Result<Holding> {
        let pool = self.pool().uuid();
        let gone = match (
            ownership.standing(pool, self.record.epoch, &self.record.state),
            &self.record.state,
        ) {
            (_, State::Creating | State::Filling { .. } | State::Deleting) => self.finish_removal(),
            (Standing::Superseded, _) | (_, State::Superseded { .. }) => self.supersede(),
            (Standing::Worthless, _) => self.destroy(),
            (Standing::Unknown, _) => Err(Error::OwnerOutOfDate),
            (Standing::Awaited(arrival), _) => return Ok(Holding::Incoming(pool, arrival)),
            (Standing::Sealed, _) => return Ok(Holding::Sealed(self.description())),
            (Standing::Current, State::Quarantined(_)) => Err(Error::Quarantined(self.id())),
            (Standing::Current, _) => {
                if self.record.apply(Change::Promote(ownership.epoch))? != *self.record {
                    self.commit(Change::Promote(ownership.epoch))?;
                    tracing::info!(volume = %self.id(), epoch = ownership.epoch, "is the owner");
                }
                return Ok(Holding::Current(self.description()));
            }
        };
        gone.map(|()| Holding::Nothing)
    }
}
