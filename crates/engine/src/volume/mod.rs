//! One volume, and the steps that operations are made of.

mod contents;
mod device;
pub(crate) mod ownership;
mod record;
pub mod state_name;
pub(crate) mod stored;
mod unused;

use std::sync::Arc;

use holdfast_host::Lock;
use holdfast_pools::{Document, Pool, Storage, VolumeId};

pub(crate) use self::contents::tolerate_no_growth;
pub(crate) use self::device::release_unknown;
pub use self::record::{Access, Contents, Quarantine, Record, State, WantedAccess};
use crate::{Error, Result, Settings};

/// The sole right to change a volume. It is enough for teardown, which needs no record.
pub(crate) struct Locked {
    pub id: VolumeId,
    pub pool: Arc<dyn Pool>,
    pub lock: Lock,
}

/// A locked volume with its record, which is known to be on disk.
pub(crate) struct Volume<'a> {
    pub locked: Locked,
    pub record: Record,
    pub settings: &'a Settings,
}

impl Volume<'_> {
    pub fn id(&self) -> VolumeId {
        self.locked.id
    }

    pub fn pool(&self) -> &dyn Pool {
        &*self.locked.pool
    }

    /// After a failure the change may or may not be on disk: do nothing that needs to know.
    pub fn commit(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut next = self.record.clone();
        change(&mut next);
        self.write(&next)?;
        self.record = next;
        Ok(())
    }

    /// The lock covers every id that has this volume's key.
    pub fn write(&self, record: &Record) -> Result<()> {
        let records = self.pool().records();
        let bytes = stored::encode(record)
            .map_err(|error| error.at(&records.path(record.id, Document::Record)))?;
        Ok(records.write(record.id, Document::Record, &bytes)?)
    }

    /// The storage, provided that all of it is there.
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
