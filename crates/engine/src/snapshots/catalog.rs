//! Taking, finding and deleting snapshots.

use std::time::SystemTime;

use holdfast_model::{NameKey, Record, Source, State, VolumeId, text};

use super::Progress;
use crate::store::{Volume, ids_under, read_record, refuse_if_sick, unavailable};
use crate::{Created, Engine, Error, Listing, Result, VolumeStatus};

impl Engine {
    /// In the source's pool, once for each name. It has all that was written before the call.
    pub fn snapshot(&self, source: VolumeId, name: &str, progress: Progress) -> Result<Created> {
        text::check_volume_name(name)?;
        self.with_reclaim(|| {
            let open = self.pools.open();
            self.refuse_if_filling(&open, NameKey::of_snapshot(name))?;
            let mut name_lock = self.lock_name(&open, NameKey::of_snapshot(name))?;
            for id in self.snapshots_named(name)? {
                let mut earlier = self.load(name_lock.take(&*self.pool_of(id)?, id)?)?;
                match (&earlier.record.state, earlier.record.source) {
                    (State::Ready, Some(of)) if of.id() == source => {
                        return earlier.storage().map(|_| Created::Already(earlier.into_record()));
                    }
                    (State::Ready, _) => return Err(Error::SnapshotExists(text::excerpt(name))),
                    _ => earlier.finish_removal()?,
                }
                name_lock.give_back(earlier.locked);
            }
            let origin = self.hold_source(Source::Volume(source))?;
            refuse_if_sick(origin.pool(), |_| true)?;
            let record = origin.record.snapshot(name, origin.pool().uuid());
            origin.pool().records().announce(record.id)?;
            let locked = name_lock.take(origin.pool(), record.id)?;
            let mut snapshot = Volume::new(locked, record, &self.settings);
            let take = || {
                snapshot.begin_filling(None)?;
                if origin.pool().can_share(source, None)? {
                    snapshot.share_from(&origin, None)?;
                    let size_bytes = snapshot.record.size_bytes;
                    return snapshot.become_ready(size_bytes, SystemTime::now()).map(|()| None);
                }
                let export = self.export_from(origin, snapshot.record.size_bytes)?;
                snapshot.pool().allocate_snapshot(source, snapshot.id())?;
                Ok(Some(export))
            };
            let taken = { take }();
            match snapshot.undo_create_after(taken)? {
                Some(export) => self.fill(snapshot.wait_for(export), progress).map(Created::New),
                None => Ok(Created::New(snapshot.into_record())),
            }
        })
    }

    /// Locked, and not on disk yet. Nothing else may have the name.
    pub(super) fn new_snapshot(&self, source: &Volume, name: &str) -> Result<Volume> {
        let record = source.record.snapshot(name, source.pool().uuid());
        let locked = self.lock_in(source.locked.pool.clone(), record.id)?;
        source.pool().records().announce(record.id)?;
        Ok(Volume::new(locked, record, &self.settings))
    }

    /// In any state. A record that cannot be read might be one.
    fn snapshots_named(&self, name: &str) -> Result<Vec<VolumeId>> {
        let mut found = Vec::new();
        for pool in &self.pools.open().available {
            for id in ids_under(&**pool, NameKey::of_snapshot(name))? {
                found.extend(
                    read_record(&**pool, id)?
                        .filter(|record| record.is_snapshot && record.name == name)
                        .map(|_| id),
                );
            }
        }
        Ok(found)
    }

    /// The snapshot that a person means by an id or a name.
    pub fn resolve_snapshot(&self, id_or_name: &str) -> Result<VolumeId> {
        let by_id = VolumeId::parse(id_or_name).filter(|id| self.snapshot_status(*id).is_ok());
        match (by_id, self.snapshots_named(id_or_name)?.pop()) {
            (Some(id), Some(named)) => Err(Error::IdIsAlsoAName { id, named }),
            (by_id, by_name) => by_id.or(by_name).ok_or_else(|| {
                self.pools
                    .open()
                    .failed
                    .first()
                    .map_or(Error::NoSnapshot(text::excerpt(id_or_name)), unavailable)
            }),
        }
    }

    pub fn snapshot_status(&self, id: VolumeId) -> Result<VolumeStatus> {
        match self.any_status(id) {
            Ok(status) if status.is_snapshot() => Ok(status),
            Ok(_) | Err(Error::NotFound(_)) => Err(Error::NoSnapshot(id.to_string())),
            Err(error) => Err(error),
        }
    }

    /// As [`Self::list`].
    pub fn list_snapshots(
        &self,
        after: Option<VolumeId>,
        most: usize,
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Listing> {
        self.list_any(after, most, |status| {
            status.is_snapshot() && status.record.as_ref().is_some_and(&wanted)
        })
    }

    fn hold_if_snapshot(&self, id: VolumeId) -> Result<Option<Volume>> {
        match self.hold_any(id) {
            Err(Error::NotFound(_)) => Ok(None),
            held => Ok(Some(held?).filter(|held| held.record.is_snapshot)),
        }
    }

    pub(super) fn hold_snapshot(&self, id: VolumeId) -> Result<Volume> {
        let ready =
            self.hold_if_snapshot(id)?.filter(|snapshot| snapshot.record.state == State::Ready);
        ready.ok_or_else(|| Error::NoSnapshot(id.to_string()))
    }

    /// What was made from it stays whole.
    pub fn delete_snapshot(&self, id: VolumeId) -> Result<()> {
        match self.hold_if_snapshot(id)? {
            Some(mut snapshot) => {
                snapshot.pool().refuse_if_being_read(id)?;
                snapshot.destroy()
            }
            None => self.tidy_after(id),
        }
    }
}
