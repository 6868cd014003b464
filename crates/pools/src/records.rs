//! The small files that describe volumes, and the locks that guard them.
//!
//! `records/KEY/ID.json` is a volume's record, and `ID.mounts` its notes on mounts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_host::files::{self, Lasting};
use holdfast_host::{Lock, image};

use crate::{NameKey, PoolError, Result, VolumeId, devices};

const MOST_DOCUMENT_BYTES: u64 = 1 << 20;
const SPARE_BYTES: u64 = 4 << 20;
const SPARE_STEP_BYTES: u64 = 32 << 10;

pub(crate) const RECORDS_DIRECTORY: &str = "records";
const FROZEN_DIRECTORY: &str = "frozen";
const LOCK_FILE: &str = "locks";

/// The locks on a pool as a whole.
#[derive(Clone, Copy)]
pub(crate) enum PoolLock {
    SetUp = 0,
    Space = 1,
    Wipe = 2,
}

impl PoolLock {
    pub fn acquire(self, directory: &Path) -> Result<Lock> {
        self.acquire_within(directory, Duration::from_secs(60))?.ok_or(PoolError::Busy)
    }

    pub fn acquire_within(self, directory: &Path, patience: Duration) -> Result<Option<Lock>> {
        Ok(Lock::acquire(&directory.join(LOCK_FILE), self as i64, patience)?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Document {
    Record,
    MountNotes,
}

impl Document {
    fn suffix(self) -> &'static str {
        match self {
            Self::Record => ".json",
            Self::MountNotes => ".mounts",
        }
    }
}

#[derive(Debug)]
pub struct Records {
    root: PathBuf,
}

impl Records {
    pub(crate) fn under(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    fn directory(&self, key: NameKey) -> PathBuf {
        self.root.join(RECORDS_DIRECTORY).join(key.to_string())
    }

    pub fn path(&self, id: VolumeId, document: Document) -> PathBuf {
        self.directory(id.key()).join(format!("{id}{}", document.suffix()))
    }

    /// Locks every volume, present or future, whose name has this key.
    pub fn lock(&self, key: NameKey, patience: Duration) -> Result<Option<Lock>> {
        Ok(Lock::acquire(&self.root.join(LOCK_FILE), key.lock_byte(), patience)?)
    }

    pub fn keys(&self) -> Result<Vec<NameKey>> {
        let names = files::list(&self.root.join(RECORDS_DIRECTORY))?.unwrap_or_default();
        Ok(names.iter().filter_map(|name| NameKey::parse(name)).collect())
    }

    /// The volumes that have a record under this key.
    pub fn ids(&self, key: NameKey) -> Result<Vec<VolumeId>> {
        let names = files::list(&self.directory(key))?.unwrap_or_default();
        let id = |name: &String| VolumeId::parse(name.strip_suffix(Document::Record.suffix())?);
        Ok(names.iter().filter_map(id).filter(|id| id.key() == key).collect())
    }

    pub fn read(&self, id: VolumeId, document: Document) -> Result<Option<Vec<u8>>> {
        Ok(files::read(&self.path(id, document), MOST_DOCUMENT_BYTES)?)
    }

    /// Leaves a trace of a new volume without waiting for the disk. From here on it may have an
    /// unattached device, which [`Self::tidy`] will find after a crash.
    pub fn announce(&self, id: VolumeId) -> Result<()> {
        files::make_directory(&self.directory(id.key()))?;
        Ok(files::make_empty_file(&files::partial(&self.path(id, Document::Record)))?)
    }

    /// Makes the place for an announced volume's documents last.
    pub fn make_room(&self, key: NameKey) -> Result<()> {
        Ok(files::make_durable_directory(&self.directory(key))?)
    }

    pub fn write(&self, id: VolumeId, document: Document, bytes: &[u8]) -> Result<()> {
        let lasting = match document {
            Document::Record => Lasting::PowerCut,
            // No mount outlasts a power cut either.
            Document::MountNotes => Lasting::Crash,
        };
        loop {
            match files::replace(&self.path(id, document), bytes, lasting) {
                Err(error) if error.is_out_of_space() && self.spend_some_spare()? => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    /// A little at a time, since whoever filled the disk may take what is left over.
    fn spend_some_spare(&self) -> Result<bool> {
        let length = image::inspect(&self.spare())?.map_or(0, |spare| spare.length);
        if length > 0 {
            image::set_length(&self.spare(), length.saturating_sub(SPARE_STEP_BYTES))?;
        }
        Ok(length > 0)
    }

    /// Makes sure that what is readable under this key is on disk. A writer that died may
    /// have left a record that a power cut would still take back.
    pub fn flush(&self, key: NameKey) -> Result<()> {
        Ok(files::sync(&self.directory(key))?)
    }

    pub fn remove_mount_notes(&self, id: VolumeId) -> Result<()> {
        Ok(files::remove_file(&self.path(id, Document::MountNotes))?)
    }

    pub fn remove(&self, id: VolumeId) -> Result<()> {
        self.remove_mount_notes(id)?;
        files::remove_file(&self.path(id, Document::Record))?;
        self.flush(id.key())?;
        self.tidy(id.key())
    }

    /// Whether [`Self::tidy`] has anything to do.
    pub fn is_untidy(&self, key: NameKey) -> Result<bool> {
        let names = files::list(&self.directory(key))?;
        Ok(names.is_some_and(|names| {
            names.is_empty() || names.iter().any(|name| owner_of_partial(name).is_some())
        }))
    }

    /// Removes half-written documents, and the key's directory if that leaves it empty.
    pub fn tidy(&self, key: NameKey) -> Result<()> {
        let directory = self.directory(key);
        for name in files::list(&directory)?.unwrap_or_default() {
            if let Some(id) = owner_of_partial(&name) {
                devices::remove_unattached(id)?;
                files::remove_file(&directory.join(name))?;
            }
        }
        files::remove_empty_directory(&directory)?;
        Ok(())
    }

    /// The volumes whose filesystems a snapshot may have frozen.
    pub fn frozen(&self) -> Result<Vec<VolumeId>> {
        let names = files::list(&self.root.join(FROZEN_DIRECTORY))?.unwrap_or_default();
        Ok(names.iter().filter_map(|name| VolumeId::parse(name)).collect())
    }

    /// It need not outlast a power cut, since no freeze does.
    pub fn mark_frozen(&self, id: VolumeId, is_frozen: bool) -> Result<()> {
        let directory = self.root.join(FROZEN_DIRECTORY);
        let mark = directory.join(id.to_string());
        if !is_frozen {
            return Ok(files::remove_file(&mark)?);
        }
        files::make_directory(&directory)?;
        Ok(files::make_empty_file(&mark)?)
    }

    fn spare(&self) -> PathBuf {
        self.root.join("spare")
    }

    /// Sets space aside, so that a volume can be deleted or mounted on a full filesystem.
    pub fn keep_spare(&self) {
        let spare = self.spare();
        let kept = image::inspect(&spare).and_then(|found| match found {
            Some(found) if found.length >= SPARE_BYTES => Ok(()),
            Some(_) => image::reserve(&spare, SPARE_BYTES),
            None => image::create(&spare).and_then(|()| image::reserve(&spare, SPARE_BYTES)),
        });
        if let Err(error) = kept {
            tracing::debug!(%error, "no space is set aside for records");
        }
    }
}

fn owner_of_partial(name: &str) -> Option<VolumeId> {
    let name = name.strip_suffix(files::PARTIAL_SUFFIX)?;
    let id = |document: &Document| VolumeId::parse(name.strip_suffix(document.suffix())?);
    [Document::Record, Document::MountNotes].iter().find_map(id)
}
