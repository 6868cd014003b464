//! This module copies a snapshot from another node, under its own id. A snapshot never changes, so
//! either copy will do for as long as there are two.

use holdfast_model::{Access, Group, Record, Source, State, VolumeId};

use super::RemoteSources;
use crate::store::{Volume, locate, refuse_if_sick};
use crate::{Engine, Error, Result};

impl Engine {
    /// Copies the snapshot into the pool, unless this node has it. A description omits the group,
    /// so the caller gives that.
    pub fn import_snapshot(
        &self,
        (id, group): (VolumeId, Option<Group>),
        pool_name: &str,
        sources: &dyn RemoteSources,
    ) -> Result<()> {
        if group.as_ref().is_some_and(|group| !group.members.contains(&id)) {
            return Err(Error::NoSnapshot(id.to_string()));
        }
        self.with_reclaim(|| {
            let open = self.pools.open();
            let pool = self.pool_named(&open, pool_name)?;
            let mut name_lock = self.lock_name(&open, id.key())?;
            if let Some(holder) = locate(&open, id)? {
                let mut earlier = self.load(name_lock.take(&*holder, id)?)?;
                if !earlier.record.state.is_unfinished() {
                    return earlier.storage().map(drop);
                }
                earlier.finish_removal()?;
                name_lock.give_back(earlier.locked);
            }
            refuse_if_sick(&*pool, |_| true)?;
            let export = sources.open(Source::Snapshot(id))?.filter(|export| {
                export.description.id() == id && export.description.record.is_snapshot
            });
            let export = export.ok_or_else(|| Error::NoSnapshot(id.to_string()))?;
            let record = Record {
                state: State::Creating,
                group: group.clone(),
                ..export.description.record
            };
            let Record { size_bytes, sector_bytes, access, created_at, .. } = record;
            pool.sector_bytes(access != Access::Block, Some(sector_bytes))?;
            pool.records().tidy(id.key())?;
            pool.records().announce(id)?;
            let mut snapshot = Volume::new(name_lock.take(&*pool, id)?, record, &self.settings);
            drop(name_lock);
            let copy = || {
                snapshot.begin_filling(None)?;
                pool.allocate_foreign_snapshot(id, size_bytes)?;
                snapshot.receive(export.stream, size_bytes, false, &|_, _| {})?;
                snapshot.mark_ready(size_bytes, created_at)
            };
            let copied = { copy }();
            snapshot.undo_create_after(copied)
        })
    }
}
