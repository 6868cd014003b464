//! The bytes of a move. Neither end holds the volume's lock while they flow.

use holdfast_model::{Arrival, Change, Description, State, VolumeId};

use crate::pieces::{Piece, Pieces, Sink};
use crate::store::Volume;
use crate::{Engine, Error, Result};

impl Engine {
    /// Gives `send` the pieces from `offset` on, until it says to stop.
    pub fn send_copy(
        &self,
        id: VolumeId,
        epoch: u64,
        offset: u64,
        mut send: impl FnMut(Piece) -> bool,
    ) -> Result<()> {
        let sealed = || {
            let volume = self.hold(id)?;
            (volume.record.state == State::Sealed && volume.record.epoch == epoch)
                .then_some(volume)
                .ok_or(Error::OwnershipChanged)
        };
        let volume = sealed()?;
        let (size_bytes, unused) = (volume.record.size_bytes, volume.unused_ranges()?);
        let mut pieces =
            Pieces::open(&volume.pool().begin_writing(id)?.path, offset..size_bytes, &unused)?;
        drop(volume);
        while let Some(piece) = pieces.next()? {
            if !send(piece) {
                return Ok(());
            }
        }
        sealed()?;
        send(Piece::mark(size_bytes));
        Ok(())
    }

    /// Writes what `next` gives, which begins at `arrival.copied_bytes`. It counts as copied only
    /// when it has been synced and read back. One call at a time may do this for a volume.
    pub fn receive_copy(
        &self,
        source: &Description,
        mut arrival: Arrival,
        mut next: impl FnMut() -> Option<Piece>,
    ) -> Result<()> {
        let id = source.id();
        let mut volume = self.hold_arrival(id, arrival)?;
        if (volume.record.epoch.checked_sub(1), arrival.total_bytes, &State::Sealed)
            != (Some(source.record.epoch), source.record.size_bytes, &source.record.state)
        {
            return Err(Error::OwnershipChanged);
        }
        // The source may have changed between reserving and sealing.
        volume.commit(Change::SourceSealed(
            source.record.contents,
            source.record.parameters.clone(),
        ))?;
        let sink = Sink::open(&volume.pool().begin_writing(id)?)?;
        drop(volume);
        sink.write(
            arrival.copied_bytes..arrival.total_bytes,
            || Ok(next()),
            |copied_bytes| {
                let mut volume = self.hold_arrival(id, arrival)?;
                arrival.copied_bytes = copied_bytes;
                volume.commit(Change::Copied(copied_bytes))
            },
        )
    }

    fn hold_arrival(&self, id: VolumeId, arrival: Arrival) -> Result<Volume> {
        let volume = self.hold(id)?;
        (volume.record.state == State::Incoming(arrival) && !arrival.is_complete())
            .then_some(volume)
            .ok_or(Error::OwnershipChanged)
    }
}
