//! Volumes made for claims that may yet vanish, or go to another node.

use std::time::Duration;

use holdfast_model::{CreateRequest, Record, Root, State, VolumeId};

use super::create::Begun;
use crate::store::Volume;
use crate::{Created, Engine, Error, Filling, RemoteSources, Result};

#[derive(Debug)]
pub struct NotReserved {
    /// The position of the request that failed.
    pub index: usize,
    pub cause: Error,
}

#[derive(Default)]
pub struct Reserved {
    /// In the order of the requests. While there are some to fill, it may end early.
    pub records: Vec<Record>,
    /// Those of them that are yet to be copied from their sources.
    pub to_fill: Vec<Filling>,
}

impl Engine {
    /// Makes all of these volumes as provisional ones, or else none that was not there before.
    /// The caller keeps other reservations of these names out until this one has ended.
    pub fn reserve(
        &self,
        requests: &[CreateRequest],
        remote_sources: Option<&dyn RemoteSources>,
    ) -> std::result::Result<Reserved, NotReserved> {
        let mut made = Vec::new();
        for (index, request) in requests.iter().enumerate() {
            // One copy at a time may hold a source. The caller asks again for the rest.
            let has_its_source = |begun: &Begun| matches!(begun, Begun::Filling(other) if other.record().source == request.source);
            if made.iter().any(has_its_source) {
                break;
            }
            match self.create_as(request, true, remote_sources) {
                Ok(begun) => made.push(begun),
                Err(cause) => {
                    made.into_iter().for_each(|begun| self.take_back(begun));
                    return Err(NotReserved { index, cause });
                }
            }
        }
        let mut reserved = Reserved::default();
        for begun in made {
            match begun {
                Begun::Done(created) => reserved.records.push(created.record().clone()),
                Begun::Filling(filling) => {
                    reserved.records.push(filling.record().clone());
                    reserved.to_fill.push(filling);
                }
            }
        }
        Ok(reserved)
    }

    fn take_back(&self, begun: Begun) {
        let (id, held) = match begun {
            Begun::Done(Created::Already(_)) => return,
            Begun::Done(Created::New(Record { id, .. })) => (id, self.hold_provisional(id)),
            Begun::Filling(Filling { volume, .. }) => (volume.id(), Ok(Some(volume))),
        };
        let removed = held.and_then(|held| held.map_or(Ok(()), |mut volume| volume.destroy()));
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
    pub fn preformat(&self, id: VolumeId) -> Result<()> {
        let mut volume = self.hold_ready(id)?;
        // A root with an owner stays blank until it is mounted, and would be formatted twice.
        if volume.record.parameters.root() == Root::AS_MADE {
            let was_blank = volume.record.is_blank();
            let formatted = volume.format_if_blank();
            if was_blank {
                volume.rest();
            }
            formatted?;
        }
        Ok(())
    }

    fn hold_provisional(&self, id: VolumeId) -> Result<Option<Volume>> {
        let volume = self.hold(id)?;
        Ok((volume.record.provisional && volume.record.state == State::Ready).then_some(volume))
    }
}
