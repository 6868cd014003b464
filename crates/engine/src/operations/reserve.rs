//! Volumes made for claims that may yet vanish, or go to another node.

use std::time::Duration;

use holdfast_host::filesystem::Root;
use holdfast_pools::VolumeId;

use crate::volume::Volume;
use crate::{CreateRequest, Created, Engine, Error, Record, Result, State};

#[derive(Debug)]
pub struct NotReserved {
    /// The position of the request that failed.
    pub index: usize,
    pub cause: Error,
}

impl Engine {
    /// Makes all of these volumes as provisional ones, or else none that was not there before.
    /// The caller keeps other reservations of these names out until this one has ended.
    pub fn reserve(
        &self,
        requests: &[CreateRequest],
    ) -> std::result::Result<Vec<Record>, NotReserved> {
        let mut made = Vec::new();
        for (index, request) in requests.iter().enumerate() {
            match self.create_as(request, true) {
                Ok(created) => made.push(created),
                Err(cause) => {
                    made.iter().for_each(|created| self.take_back(created));
                    return Err(NotReserved { index, cause });
                }
            }
        }
        Ok(made.iter().map(|created| created.record().clone()).collect())
    }

    fn take_back(&self, created: &Created) {
        let Created::New(Record { id, .. }) = created else { return };
        let removed = self.hold_provisional(*id).and_then(|held| match held {
            Some(mut volume) => volume.destroy(),
            None => Ok(()),
        });
        if let Err(error) = removed {
            tracing::warn!(volume = %id, %error, "a volume of a failed reservation stays as an orphan");
        }
    }

    /// Records that the claim has taken the volume.
    pub fn confirm(&self, id: VolumeId) -> Result<()> {
        self.hold_ready(id)?.confirm()
    }

    /// Quarantines a volume that its claim never took. `false` if it is not such a one.
    pub fn quarantine_orphan(&self, id: VolumeId, keep_for: Option<Duration>) -> Result<bool> {
        let Some(mut volume) = self.hold_provisional(id)? else { return Ok(false) };
        let keep_for = keep_for.unwrap_or(volume.pool().spec().quarantine_for);
        volume.quarantine(keep_for, "its claim never took it").map(|_| true)
    }

    /// Does now what the first mount would have to wait for.
    pub fn format_ahead(&self, id: VolumeId) -> Result<()> {
        let mut volume = self.hold_ready(id)?;
        // A root with an owner stays blank until it is mounted, and would be formatted twice.
        if volume.record.parameters.root() == Root::AS_MADE {
            let was_blank = volume.is_blank();
            let formatted = volume.format_if_blank();
            if was_blank {
                volume.rest();
            }
            formatted?;
        }
        Ok(())
    }

    fn hold_provisional(&self, id: VolumeId) -> Result<Option<Volume<'_>>> {
        let volume = self.hold(id)?;
        Ok((volume.record.provisional && volume.record.state == State::Ready).then_some(volume))
    }
}

impl Volume<'_> {
    pub(crate) fn confirm(&mut self) -> Result<()> {
        if self.record.provisional {
            self.commit(|record| record.provisional = false)?;
        }
        Ok(())
    }
}
