//! This module allocates a new volume's storage.

use holdfast_model::{Change, Record, SizeRange, State};

use crate::Result;
use crate::store::Volume;

#[derive(Clone, Debug)]
pub enum Created {
    New(Record),
    Already(Record),
}

impl Created {
    pub fn record(&self) -> &Record {
        let (Self::New(record) | Self::Already(record)) = self;
        record
    }
}

impl Volume {
    pub(crate) fn allocate(&mut self, size: SizeRange, state: State) -> Result<()> {
        let Record { id, size_bytes, .. } = *self.record;
        self.pool().records().make_key_directory(id.key())?;
        self.write(&self.record)?;
        let layout = self.record.parameters.layout();
        let size_bytes = self.pool().allocate(id, size_bytes, self.storage_limit(size), layout)?;
        self.commit(Change::Allocated(size_bytes, state))?;
        tracing::info!(volume = %id, name = self.record.name, size_bytes, "created");
        Ok(())
    }

    pub(crate) fn finish_create(&mut self, size: SizeRange, state: State) -> Result<()> {
        let made = self.allocate(size, state).map(|()| self.try_release());
        self.undo_create_after(made)
    }

    /// Removes the volume that this call created, if `outcome` is an error. Its lock has been held
    /// from the start, so nobody has used it.
    pub(crate) fn undo_create_after<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| !self.outlasts(error))
            && let Err(error) = self.destroy()
        {
            tracing::warn!(volume = %self.id(), %error, "a volume that failed is not yet removed");
        }
        outcome
    }
}
