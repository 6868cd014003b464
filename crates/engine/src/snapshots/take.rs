//! This module gives snapshots their data.

use std::time::SystemTime;

use super::Progress;
use crate::store::Volume;
use crate::{Engine, Result};

impl Engine {
    /// Each member is a locked source, and a snapshot in its pool that is filling and has no
    /// storage yet. On success all of the data is on disk, and the caller marks the snapshots as
    /// ready with the instant that this returns. After a failure the caller removes them.
    pub(super) fn take_together(
        &self,
        members: Vec<(Volume, &mut Volume)>,
        progress: Progress,
    ) -> Result<SystemTime> {
        let mut taken_at = SystemTime::now();
        for (source, snapshot) in members {
            let source_id = source.id();
            if source.pool().can_share(source_id, None)? {
                snapshot.share_from(&source, None)?;
                taken_at = SystemTime::now();
                continue;
            }
            let export = self.export_from(source, snapshot.record.size_bytes)?;
            snapshot.pool().allocate_snapshot(source_id, snapshot.id())?;
            taken_at = export.taken_at;
            snapshot.receive(export, progress)?;
        }
        Ok(taken_at)
    }
}
