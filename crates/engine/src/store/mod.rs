//! These modules lock a volume, and read and write its record and its other documents.

mod catalog;
pub(crate) mod mount_failure;
mod mount_state;

use std::sync::Arc;

use holdfast_host::Lock;
use holdfast_model::{Change, Description, Passphrases, Record, State, VolumeId, stored};
use holdfast_pools::{Document, Pool, PoolError, Storage};

pub use self::catalog::Prefer;
pub(crate) use self::catalog::{NameLock, locate, named, read_record, refuse_if_sick, unavailable};
pub(crate) use self::mount_state::{MountEntry, MountState, Role};
use crate::{Error, Result, Settings};

/// This is the exclusive right to change a volume. It is enough for teardown, which needs no
/// record.
pub(crate) struct Locked {
    pub id: VolumeId,
    pub pool: Arc<dyn Pool>,
    pub lock: Lock,
}

/// This is a locked volume with its record.
pub(crate) struct Volume {
    pub locked: Locked,
    pub record: ReadOnly,
    pub settings: Arc<Settings>,
    /// The call has brought these along, to unlock an encrypted volume.
    pub passphrases: Option<Passphrases>,
}

/// This wraps a record so that only [`Volume::commit`] can change it.
pub(crate) struct ReadOnly(Record);

impl std::ops::Deref for ReadOnly {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.0
    }
}

impl Volume {
    pub fn new(locked: Locked, record: Record, settings: &Arc<Settings>) -> Self {
        Self { locked, record: ReadOnly(record), settings: Arc::clone(settings), passphrases: None }
    }

    /// The description omits a snapshot's group, so that an agent of an earlier release can read it.
    pub fn description(&self) -> Description {
        let record = Record { group: None, ..self.record.clone() };
        Description { pool_name: self.pool().spec().name.clone(), record }
    }

    pub fn into_record(self) -> Record {
        self.record.0
    }

    pub fn id(&self) -> VolumeId {
        self.locked.id
    }

    pub fn pool(&self) -> &dyn Pool {
        &*self.locked.pool
    }

    /// Runs `work` on another id of this pool that has the same key, and so the same lock.
    pub fn with_sibling<T>(&mut self, record: Record, work: impl FnOnce(&mut Self) -> T) -> T {
        self.locked.id = record.id;
        let own = std::mem::replace(&mut self.record.0, record);
        let outcome = work(self);
        (self.locked.id, self.record.0) = (own.id, own);
        outcome
    }

    /// Applies and stores the change. After a failure it may or may not be on disk, so the caller
    /// must assume neither.
    pub fn commit(&mut self, change: Change) -> Result<()> {
        let next = self.record.apply(change)?;
        self.write(&next)?;
        self.record.0 = next;
        Ok(())
    }

    /// Stores a record without checking the transition, so other modules use it only for the first
    /// record of a new id. The lock covers every id that has this volume's key.
    pub fn write(&self, record: &Record) -> Result<()> {
        let records = self.pool().records();
        let path = records.path(record.id, Document::Record);
        let bytes = stored::encode(record).map_err(|error| PoolError::unreadable(error, &path))?;
        Ok(records.write(record.id, Document::Record, &bytes)?)
    }

    /// Returns the storage, or fails if it is missing or too short.
    pub fn storage(&self) -> Result<Storage> {
        let missing = || Error::StorageMissing(self.pool().spec().name.clone());
        let storage = self.pool().storage(self.id())?.ok_or_else(missing)?;
        if storage.size_bytes < self.record.size_bytes {
            let (actual, expected) = (storage.size_bytes, self.record.size_bytes);
            return Err(Error::StorageShort { actual, expected });
        }
        Ok(storage)
    }
}

pub(crate) fn require_ready(record: &Record) -> Result<()> {
    match record.state {
        _ if record.is_snapshot => Err(Error::NotFound(record.id.to_string())),
        State::Ready => Ok(()),
        State::Filling { copied_bytes } => {
            Err(Error::Filling { copied_bytes, size_bytes: record.size_bytes })
        }
        State::Quarantined(_) => Err(Error::Quarantined(record.id)),
        State::Sealed | State::Incoming(_) => Err(Error::Moving),
        State::Standby(_) => Err(Error::Standby),
        State::Journal => Err(Error::Journal),
        State::Creating | State::Deleting | State::Superseded { .. } => {
            Err(Error::NotFound(record.id.to_string()))
        }
    }
}
