//! This module reclaims space for a call that has run out of it.

use holdfast_pools::PoolSpec;

use crate::{Engine, Error, Result};

impl Engine {
    /// Runs `attempt`. If space runs out, it ends expired quarantines, wipes deleted volumes for a
    /// while, and tries again. Nothing else does that work when no agent is running.
    pub(crate) fn with_reclaim<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error)
                if (matches!(error, Error::NoSpace { .. }) || error.is_full_filesystem())
                    && self.reclaim_space() =>
            {
                attempt()
            }
            outcome => outcome,
        }
    }

    fn reclaim_space(&self) -> bool {
        let has_ended_some = self.end_quarantines();
        let wipe = |spec: &&PoolSpec| {
            spec.needs_maintenance()
                && self.wipe_pool(&spec.name, self.settings.lock_timeout).unwrap_or(false)
        };
        self.pool_specs().iter().filter(wipe).count() > 0 || has_ended_some
    }

    fn end_quarantines(&self) -> bool {
        let end = |id| {
            let mut volume = self.lock(id).ok().filter(|v| v.record.quarantine_is_over())?;
            volume.destroy().ok()
        };
        let records = self.records().unwrap_or_default();
        let over = records.iter().filter(|record| record.quarantine_is_over());
        over.filter_map(|record| end(record.id)).count() > 0
    }
}
