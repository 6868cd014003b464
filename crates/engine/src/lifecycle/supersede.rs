//! This module gives a copy a new id, when it enters quarantine, leaves it under a new name, or
//! gives up a temporary id.

use std::time::Duration;

use holdfast_model::{Change, Quarantine, Record, State, VolumeId};
use holdfast_pools::Document;

use crate::Result;
use crate::store::Volume;

impl Volume {
    /// Quarantines the copy under a new id, so that the volume can return to this pool under the
    /// old one.
    pub(crate) fn supersede(&mut self) -> Result<()> {
        self.supersede_for(self.pool().spec().quarantine_for)
    }

    pub(crate) fn supersede_for(&mut self, keep_for: Duration) -> Result<()> {
        let (id, pool) = (self.id(), self.locked.pool.clone());
        let kept_as = match self.record.state {
            State::Superseded { kept_as } => kept_as,
            _ => {
                self.prove_unused()?;
                let kept_as = VolumeId::new(id.key(), pool.uuid());
                let Record { name, workload, .. } = self.record.clone();
                self.commit(Change::Supersede(kept_as, name, workload))?;
                self.drop_journal();
                kept_as
            }
        };
        if pool.records().read(kept_as, Document::Record)?.is_none() && pool.storage(id)?.is_some()
        {
            let reason = format!("a superseded copy of {}", id.permanent());
            let record = if kept_as == id.permanent() {
                let is_tracked = self.record.parameters.is_availability();
                Record { id: kept_as, state: State::Ready, is_tracked, ..self.record.clone() }
            } else if kept_as.key() == id.key() {
                let quarantine = Quarantine::starting_now(keep_for, reason);
                self.record.copy_as(kept_as, State::Quarantined(quarantine))
            } else {
                // Only an undelete changes the name.
                self.record.copy_as(kept_as, State::Ready)
            };
            pool.records().make_key_directory(kept_as.key())?;
            self.write(&record)?;
        }
        pool.rename(id, kept_as)?;
        pool.records().remove(id)?;
        tracing::info!(volume = %id, %kept_as, "a copy has a new id");
        Ok(())
    }
}
