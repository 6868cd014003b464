//! This module stores the small files that describe volumes, and has the locks that guard them.
//!
//! `records/KEY/ID.json` is a volume's record, and `ID.mounts` is its mount state.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use holdfast_host::Lock;
use holdfast_host::files::{self, Persistence};
use holdfast_model::{NameKey, VolumeId};

use crate::sickness::WRITE_MAX_AGE;
use crate::{NodeFile, NodeFiles, PoolError, Result, Sickness, devices, spare};

const MAX_DOCUMENT_BYTES: u64 = 1 << 20;

pub(crate) const RECORDS_DIRECTORY: &str = "records";
const FROZEN_DIRECTORY: &str = "frozen";
const LOCK_FILE: &str = "locks";

/// These locks cover a pool as a whole.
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

    pub fn acquire_within(self, directory: &Path, timeout: Duration) -> Result<Option<Lock>> {
        Ok(Lock::acquire(&directory.join(LOCK_FILE), self as i64, timeout)?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Document {
    Record,
    MountState,
}

impl Document {
    fn suffix(self) -> &'static str {
        match self {
            Self::Record => ".json",
            Self::MountState => ".mounts",
        }
    }
}

#[derive(Debug)]
pub struct Records {
    root: PathBuf,
    node_files: NodeFiles,
    /// A pool is opened anew for each call, so this lasts for one call.
    sickness: OnceLock<Option<Sickness>>,
}

impl Records {
    pub(crate) fn new(root: &Path, node_files: NodeFiles) -> Self {
        Self { root: root.to_owned(), node_files, sickness: OnceLock::new() }
    }

    pub fn node_files(&self) -> &NodeFiles {
        &self.node_files
    }

    /// Returns what is wrong with the filesystem that the records are on. It never hangs.
    pub fn sickness(&self) -> Result<Option<&Sickness>> {
        if let Some(known) = self.sickness.get() {
            return Ok(known.as_ref());
        }
        let found = Sickness::of(&self.root)?;
        Ok(self.sickness.get_or_init(|| found).as_ref())
    }

    pub fn is_read_only(&self) -> Result<bool> {
        Ok(matches!(self.sickness()?, Some(Sickness::ReadOnly(_))))
    }

    /// Returns whether the pool is read-only, frozen or hung.
    pub fn refuses_writes(&self) -> Result<bool> {
        Ok(self.sickness()?.is_some_and(Sickness::refuses_writes))
    }

    fn directory(&self, key: NameKey) -> PathBuf {
        self.root.join(RECORDS_DIRECTORY).join(key.to_string())
    }

    pub fn path(&self, id: VolumeId, document: Document) -> PathBuf {
        self.directory(id.key()).join(format!("{id}{}", document.suffix()))
    }

    /// Locks every volume, present or future, whose name has this key. It fails in a frozen or hung
    /// pool, since the holder would then wait in the kernel, and keep the lock meanwhile.
    pub fn lock(&self, key: NameKey, timeout: Duration) -> Result<Option<Lock>> {
        match Sickness::by_check(&self.root, WRITE_MAX_AGE).filter(Sickness::blocks_writes) {
            Some(sickness) => Err(sickness.into()),
            None => self.lock_to_read(key, timeout),
        }
    }

    /// Takes the same lock, even in a frozen pool. The holder checks [`Self::sickness`] before a
    /// write.
    pub fn lock_to_read(&self, key: NameKey, timeout: Duration) -> Result<Option<Lock>> {
        let (path, byte) = (self.root.join(LOCK_FILE), key.lock_byte());
        match Lock::acquire(&path, byte, timeout) {
            Err(error) if error.is_read_only() => {
                Ok(Lock::acquire_read_only(&path, byte, &self.directory(key), timeout)?)
            }
            outcome => Ok(outcome?),
        }
    }

    pub fn keys(&self) -> Result<Vec<NameKey>> {
        Ok(files::list_parsed(&self.root.join(RECORDS_DIRECTORY), NameKey::parse)?)
    }

    /// Returns the volumes that have a record under this key.
    pub fn ids(&self, key: NameKey) -> Result<Vec<VolumeId>> {
        let names = files::list(&self.directory(key))?.unwrap_or_default();
        let id = |name: &String| VolumeId::parse(name.strip_suffix(Document::Record.suffix())?);
        Ok(names.iter().filter_map(id).filter(|id| id.key() == key).collect())
    }

    pub fn read(&self, id: VolumeId, document: Document) -> Result<Option<Vec<u8>>> {
        if document == Document::MountState
            && let Some(newer) = self.node_files.read(id, NodeFile::MountState)?
        {
            return Ok(Some(newer));
        }
        Ok(files::read(&self.path(id, document), MAX_DOCUMENT_BYTES)?)
    }

    /// Leaves a trace of a new volume without waiting for the disk. From here on it may have an
    /// unattached device, which [`Self::tidy`] will find after a crash.
    pub fn announce(&self, id: VolumeId) -> Result<()> {
        files::make_directory(&self.directory(id.key()))?;
        Ok(files::make_marker(&files::partial(&self.path(id, Document::Record)))?)
    }

    /// Makes the directory for an announced volume's documents durable.
    pub fn make_key_directory(&self, key: NameKey) -> Result<()> {
        Ok(files::make_durable_directory(&self.directory(key))?)
    }

    pub fn write(&self, id: VolumeId, document: Document, bytes: &[u8]) -> Result<()> {
        let path = self.path(id, document);
        if document == Document::Record {
            return self.replace(&path, bytes, Persistence::PowerCut, true);
        }
        // No mount outlasts a power cut, so the mount state need not either.
        let write = |may_take_inode| self.replace(&path, bytes, Persistence::Crash, may_take_inode);
        match write(false) {
            Err(PoolError::Host(error)) if error.is_out_of_space() || error.is_read_only() => {
                if self.node_files.write(id, NodeFile::MountState, bytes).is_ok() {
                    return Ok(());
                }
                match write(true) {
                    // The state directory is read-only too. A rescue mount matters more than its
                    // state.
                    Err(PoolError::Host(error)) if error.is_read_only() => return Ok(()),
                    outcome => outcome?,
                }
            }
            outcome => outcome?,
        }
        self.node_files.remove(id, NodeFile::MountState)
    }

    fn replace(
        &self,
        path: &Path,
        bytes: &[u8],
        persistence: Persistence,
        may_take_inode: bool,
    ) -> Result<()> {
        loop {
            match files::replace(path, bytes, persistence) {
                Err(error)
                    if error.is_out_of_space() && spare::spend(&self.root, may_take_inode)? => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Makes sure that what is readable under this key is on disk. A writer that died may
    /// have left a record that a power cut would still take back.
    pub fn flush(&self, key: NameKey) -> Result<()> {
        match files::sync(&self.directory(key)) {
            // Nothing will be written to a read-only pool on the strength of this record.
            Err(_) if self.is_read_only()? => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    pub fn remove_mount_state(&self, id: VolumeId) -> Result<()> {
        match files::remove_file(&self.path(id, Document::MountState)) {
            // Mount state counts for nothing without its mount.
            Err(error) if error.is_read_only() => {}
            outcome => outcome?,
        }
        self.node_files.remove(id, NodeFile::MountState)
    }

    pub fn remove(&self, id: VolumeId) -> Result<()> {
        self.remove_mount_state(id)?;
        self.node_files.remove(id, NodeFile::MountFailure)?;
        self.node_files.remove(id, NodeFile::Protection)?;
        self.node_files.remove(id, NodeFile::Backup)?;
        files::remove_file(&self.path(id, Document::Record))?;
        self.flush(id.key())?;
        self.tidy(id.key())
    }

    /// Returns whether [`Self::tidy`] has anything to do.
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

    /// Returns the volumes whose filesystems a snapshot may have frozen.
    pub fn frozen(&self) -> Result<Vec<VolumeId>> {
        Ok(files::list_parsed(&self.root.join(FROZEN_DIRECTORY), VolumeId::parse)?)
    }

    /// Sets or clears a volume's freeze marker. It is not synced, since no freeze outlasts a power
    /// cut.
    pub fn mark_frozen(&self, id: VolumeId, is_frozen: bool) -> Result<()> {
        let directory = self.root.join(FROZEN_DIRECTORY);
        let marker = directory.join(id.to_string());
        if !is_frozen {
            return Ok(files::remove_file(&marker)?);
        }
        files::make_directory(&directory)?;
        Ok(files::make_marker(&marker)?)
    }

    /// Sets space aside, so that a volume can be deleted or mounted on a full filesystem.
    pub fn keep_spare(&self) {
        spare::keep(&self.root);
    }
}

fn owner_of_partial(name: &str) -> Option<VolumeId> {
    let name = name.strip_suffix(files::PARTIAL_SUFFIX)?;
    let id = |document: &Document| VolumeId::parse(name.strip_suffix(document.suffix())?);
    [Document::Record, Document::MountState].iter().find_map(id)
}
