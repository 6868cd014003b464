//! This module reserves volumes for claims that may still vanish, or go to another node.

use std::time::Duration;

use holdfast_model::{CreateRequest, Record, Root, State, VolumeId};

use super::create::Creation;
use crate::store::Volume;
use crate::{Created, Engine, Error, Filling, RemoteSources, Result};

#[derive(Debug)]
pub struct NotReserved {
    /// This is the position of the request that failed.
    pub index: usize,
    pub cause: Error,
}

#[derive(Default)]
pub struct Reserved {
    /// The records are in the order of the requests. The list may end early if `to_fill` is not
    /// empty.
    pub records: Vec<Record>,
    /// These volumes have yet to be copied from their sources.
    pub to_fill: Vec<Filling>,
}

impl Engine {
    /// Creates all of these volumes as provisional ones. After a failure it removes those that it
    /// created. The caller must keep out other reservations of these names until this one has
    /// ended.
    pub fn reserve(
        &self,
        requests: &[CreateRequest],
        remote_sources: Option<&dyn RemoteSources>,
    ) -> std::result::Result<Reserved, NotReserved> {
        let mut made = Vec::new();
        for (index, request) in requests.iter().enumerate() {
            // Only one copy at a time may hold a source. The caller asks again for the rest.
            let holds_source = |other: &Filling| other.record().source == request.source;
            if made.iter().any(|one| matches!(one, Creation::Filling(other) if holds_source(other)))
            {
                break;
            }
            match self.create_as(request, true, remote_sources) {
                Ok(creation) => made.push(creation),
                // One copy that is still running must not hold up another that begins again.
                Err(Error::Filling { .. })
                    if made.iter().any(|one| matches!(one, Creation::Filling(_))) =>
                {
                    break;
                }
                Err(cause) => {
                    made.into_iter().for_each(|creation| self.roll_back(creation));
                    return Err(NotReserved { index, cause });
                }
            }
        }
        let mut reserved = Reserved::default();
        for creation in made {
            match creation {
                Creation::Done(created) => reserved.records.push(created.record().clone()),
                Creation::Filling(filling) => {
                    reserved.records.push(filling.record().clone());
                    reserved.to_fill.push(filling);
                }
            }
        }
        Ok(reserved)
    }

    fn roll_back(&self, creation: Creation) {
        let (id, held) = match creation {
            Creation::Done(Created::Already(_)) => return,
            Creation::Filling(Filling { volume, .. })
                if crate::backups::may_resume(volume.pool(), &volume.record) =>
            {
                return;
            }
            Creation::Done(Created::New(Record { id, .. })) => (id, self.lock_provisional(id)),
            Creation::Filling(Filling { volume, .. }) => (volume.id(), Ok(Some(volume))),
        };
        let removed = held.and_then(|held| held.map_or(Ok(()), |mut volume| volume.destroy()));
        if let Err(error) = removed {
            tracing::warn!(volume = %id, %error, "a volume of a failed reservation stays as an orphan");
        }
    }

    /// Records that the claim has taken the volume.
    pub fn confirm(&self, id: VolumeId) -> Result<()> {
        self.lock_ready(id)?.confirm()
    }

    /// Quarantines a volume that its claim never took. Returns `false` if it is not such a volume.
    pub fn quarantine_orphan(&self, id: VolumeId, keep_for: Option<Duration>) -> Result<bool> {
        let Some(mut volume) = self.lock_provisional(id)? else { return Ok(false) };
        let keep_for = keep_for.unwrap_or(volume.pool().spec().quarantine_for);
        volume.quarantine(keep_for, "its claim never took it").map(|_| true)
    }

    /// Formats the volume ahead of time, so that the first mount does not have to wait.
    pub fn preformat(&self, id: VolumeId) -> Result<()> {
        let mut volume = self.lock_ready(id)?;
        // A root with an owner stays blank until it is mounted, and would be formatted twice.
        // A passphrase comes only with a mount.
        if volume.record.parameters.root() == Root::AS_MADE && !volume.is_encrypted() {
            let was_blank = volume.record.is_blank();
            let formatted = volume.format_if_blank();
            if was_blank {
                volume.try_release();
            }
            formatted?;
        }
        Ok(())
    }

    fn lock_provisional(&self, id: VolumeId) -> Result<Option<Volume>> {
        let volume = self.lock(id)?;
        Ok((volume.record.provisional && volume.record.state == State::Ready).then_some(volume))
    }
}
