//! This module takes, finds and deletes snapshots.

use holdfast_model::{NameKey, Record, Source, State, VolumeId, text};

use super::Progress;
use crate::store::{Volume, named, refuse_if_sick, unavailable};
use crate::{Created, Engine, Error, Listing, Result, VolumeStatus};

impl Engine {
    /// Takes a snapshot in the source's pool, with all that was written before the call. It is
    /// idempotent for each name.
    pub fn snapshot(&self, source: VolumeId, name: &str, progress: Progress) -> Result<Created> {
        text::check_volume_name(name)?;
        self.with_reclaim(|| {
            let open = self.pools.open();
            self.refuse_if_filling(&open, NameKey::of_snapshot(name))?;
            let mut name_lock = self.lock_name(&open, NameKey::of_snapshot(name))?;
            for id in self.snapshots_named(name)? {
                let mut earlier = self.load(name_lock.take(&*self.pool_of(id)?, id)?)?;
                earlier
                    .refuse_if_member(|group| Error::NameOfMember { name: name.into(), group })?;
                match (&earlier.record.state, earlier.record.source) {
                    (State::Ready, Some(of)) if of.id() == source => {
                        return earlier.storage().map(|_| Created::Already(earlier.into_record()));
                    }
                    (State::Ready, _) => return Err(Error::SnapshotExists(text::excerpt(name))),
                    _ => earlier.finish_removal()?,
                }
                name_lock.give_back(earlier.locked);
            }
            let origin = self.lock_source(Source::Volume(source))?;
            refuse_if_sick(origin.pool(), |_| true)?;
            let record = origin.record.snapshot(name, origin.pool().uuid());
            origin.pool().records().announce(record.id)?;
            let locked = name_lock.take(origin.pool(), record.id)?;
            let mut snapshot = Volume::new(locked, record, &self.settings);
            let take = || {
                snapshot.begin_filling(None)?;
                let taken_at = self.take_together(vec![(origin, &mut snapshot)], progress)?;
                snapshot.mark_ready(snapshot.record.size_bytes, taken_at)
            };
            let taken = { take }();
            snapshot.undo_create_after(taken).map(|()| Created::New(snapshot.into_record()))
        })
    }

    /// Returns the snapshots of this name, in any state.
    fn snapshots_named(&self, name: &str) -> Result<Vec<VolumeId>> {
        let found = named(&self.pools.open(), NameKey::of_snapshot(name), name)?;
        let records = found.into_iter().map(|(_, record)| record);
        Ok(records.filter(|record| record.is_snapshot).map(|record| record.id).collect())
    }

    /// Returns the snapshot that has this id or name.
    pub fn resolve_snapshot(&self, id_or_name: &str) -> Result<VolumeId> {
        let by_id = VolumeId::parse(id_or_name).filter(|id| self.snapshot_status(*id).is_ok());
        match (by_id, self.snapshots_named(id_or_name)?.pop()) {
            (Some(id), Some(named)) => Err(Error::IdIsAlsoAName { id, named }),
            (Some(id), None) | (None, Some(id)) => Ok(id),
            (None, None) => {
                let missing = Error::NoSnapshot(text::excerpt(id_or_name));
                Err(self.pools.open().failed.first().map_or(missing, unavailable))
            }
        }
    }

    pub fn snapshot_status(&self, id: VolumeId) -> Result<VolumeStatus> {
        match self.any_status(id) {
            Ok(status) if status.is_snapshot() => Ok(status),
            Ok(_) | Err(Error::NotFound(_)) => Err(Error::NoSnapshot(id.to_string())),
            Err(error) => Err(error),
        }
    }

    /// Lists snapshots as [`Self::list`] lists volumes.
    pub fn list_snapshots(
        &self,
        after: Option<VolumeId>,
        limit: usize,
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Listing> {
        self.list_any(after, limit, |status| {
            status.is_snapshot() && status.record.as_ref().is_some_and(&wanted)
        })
    }

    fn lock_if_snapshot(&self, id: VolumeId) -> Result<Option<Volume>> {
        match self.lock_any(id) {
            Err(Error::NotFound(_)) => Ok(None),
            held => Ok(Some(held?).filter(|held| held.record.is_snapshot)),
        }
    }

    pub(super) fn lock_snapshot(&self, id: VolumeId) -> Result<Volume> {
        let ready = self.lock_if_snapshot(id)?.filter(|one| self.is_ready_snapshot(&one.record));
        ready.ok_or_else(|| Error::NoSnapshot(id.to_string()))
    }

    /// Deletes the snapshot. Volumes that were made from it are not affected.
    pub fn delete_snapshot(&self, id: VolumeId) -> Result<()> {
        match self.lock_if_snapshot(id)? {
            Some(mut snapshot) => {
                snapshot.refuse_if_member(Error::MemberOfGroup)?;
                snapshot.pool().refuse_if_being_read(id)?;
                snapshot.destroy()
            }
            None => self.tidy_after(id),
        }
    }
}

impl Volume {
    /// Fails with the error that `refusal` makes of the group's name, if the snapshot has a group.
    fn refuse_if_member(&self, refusal: impl FnOnce(String) -> Error) -> Result<()> {
        self.record.group.as_ref().map_or(Ok(()), |group| Err(refusal(group.name.clone())))
    }
}
