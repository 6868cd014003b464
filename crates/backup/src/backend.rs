//! A backend is the view that `rustic_core` has of a store, for one piece of work.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::thread::JoinHandle;

use bytes::Bytes;
use object_store::PutPayload;
use parking_lot::Mutex;
use rustic_core::{
    BytesList, ErrorKind, FileType, Id, ReadBackend, RepositoryBackends, RepositoryOptions,
    RusticError, RusticResult, WriteBackend,
};

use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::lock::Lease;
use crate::store::Store;

const UPLOADS_AT_ONCE: usize = 3;

pub struct Backend {
    store: Arc<Store>,
    cache: Option<Cache>,
    /// Nothing is written or removed without a lock that is still good.
    lease: Option<Arc<Lease>>,
    pub view: Mutex<View>,
    uploads: Mutex<VecDeque<JoinHandle<Result<()>>>>,
    /// `rustic_core` passes over some errors and rewords others, so the first one is kept here.
    failure: Mutex<Option<Error>>,
    has_failed_to_write: Mutex<bool>,
}

#[derive(Default)]
pub struct View {
    /// These packs are left out of lists.
    pub hidden_packs: HashSet<Id>,
    /// If this is set, the repository seems to have these packs, and no index.
    pub only_packs: Option<Vec<(Id, u32)>>,
    /// Otherwise a snapshot is dropped, because `rustic_core` saves one whatever it has skipped.
    pub saves_snapshots: bool,
}

pub fn rustic(backend: Arc<dyn WriteBackend>) -> RusticResult<rustic_core::Repository<()>> {
    let options = RepositoryOptions::default().no_cache(true);
    rustic_core::Repository::new(&options, &RepositoryBackends::new(backend, None))
}

pub fn path_of(kind: FileType, id: &Id) -> String {
    let hex = id.to_hex();
    match kind {
        FileType::Config => kind.dirname().to_owned(),
        FileType::Pack => format!("data/{}/{}", &hex[..2], hex.as_str()),
        _ => format!("{}/{}", kind.dirname(), hex.as_str()),
    }
}

impl Backend {
    pub fn new(store: Arc<Store>, cache: Option<Cache>, lease: Option<Arc<Lease>>) -> Self {
        let (view, uploads, failure, has_failed_to_write) = Default::default();
        Self { store, cache, lease, view, uploads, failure, has_failed_to_write }
    }

    /// Returns the store's own error if there was one, and otherwise the outcome.
    pub fn explain<T>(&self, outcome: RusticResult<T>) -> Result<T> {
        let mut failure = self.failure.lock();
        match &*failure {
            // It stays for the other threads, which would otherwise take their errors for damage.
            Some(Error::Store { location, cause }) => {
                Err(Error::Store { location: location.clone(), cause: cause.clone() })
            }
            _ => failure.take().map_or_else(|| Ok(outcome?), Err),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.lock().is_some()
    }

    fn noting<T>(&self, outcome: Result<T>) -> RusticResult<T> {
        outcome.map_err(|error| {
            let text = error.to_string();
            self.failure.lock().get_or_insert(error);
            RusticError::new(ErrorKind::Backend, text)
        })
    }

    fn found(&self, path: &str, outcome: Result<Option<Bytes>>) -> RusticResult<Bytes> {
        let missing = || RusticError::new(ErrorKind::Backend, format!("{path} is missing"));
        self.noting(outcome)?.ok_or_else(missing)
    }

    /// Waits until no more than `left` packs are being uploaded.
    fn finish_uploads(&self, left: usize) -> Result<()> {
        let mut uploads = self.uploads.lock();
        while uploads.len() > left
            && let Some(upload) = uploads.pop_front()
        {
            let outcome = upload.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            outcome.inspect_err(|_| *self.has_failed_to_write.lock() = true)?;
        }
        // An index must never name a pack that did not arrive.
        if *self.has_failed_to_write.lock() {
            return Err(Error::Incomplete);
        }
        self.lease.as_ref().ok_or(Error::LockLost)?.require()
    }

    fn write(&self, kind: FileType, id: &Id, content: BytesList) -> Result<()> {
        let (path, store) = (path_of(kind, id), Arc::clone(&self.store));
        let payload: PutPayload = content.into_vec().into_iter().collect();
        match kind {
            // The settings for a backup are changed only in memory.
            FileType::Config | FileType::Key => Ok(()),
            FileType::Snapshot if !self.view.lock().saves_snapshots => self.finish_uploads(0),
            FileType::Pack => {
                self.finish_uploads(UPLOADS_AT_ONCE.saturating_sub(1))?;
                store.throttle(payload.content_length());
                let upload = std::thread::spawn(move || store.write(&path, payload));
                self.uploads.lock().push_back(upload);
                Ok(())
            }
            FileType::Index | FileType::Snapshot => {
                self.finish_uploads(0)?;
                store.write(&path, payload)
            }
        }
    }
}

/// No upload may outlive the lock.
impl Drop for Backend {
    fn drop(&mut self) {
        self.uploads.get_mut().drain(..).for_each(|upload| drop(upload.join()));
    }
}

impl ReadBackend for Backend {
    fn location(&self) -> String {
        self.store.location.to_string()
    }

    fn list_with_size(&self, kind: FileType) -> RusticResult<Vec<(Id, u32)>> {
        match (kind, &self.view.lock().only_packs) {
            (FileType::Config, _) => return Ok(vec![(Id::default(), 0)]),
            (FileType::Index, Some(_)) => return Ok(Vec::new()),
            (FileType::Pack, Some(packs)) => return Ok(packs.clone()),
            _ => {}
        }
        let objects = self.noting(self.store.list(kind.dirname()))?;
        let view = self.view.lock();
        let files: Vec<_> = objects
            .iter()
            .filter_map(|object| Some((object.name.parse().ok()?, object.bytes.try_into().ok()?)))
            .filter(|(id, _)| !view.hidden_packs.contains(id))
            .collect();
        self.cache.iter().for_each(|cache| cache.keep_only(kind, &files));
        Ok(files)
    }

    fn read_full(&self, kind: FileType, id: &Id) -> RusticResult<Bytes> {
        if let Some(bytes) = self.cache.as_ref().and_then(|cache| cache.read(kind, id)) {
            return Ok(bytes);
        }
        let path = path_of(kind, id);
        let bytes = self.found(&path, self.store.read(&path))?;
        self.store.throttle(bytes.len());
        self.cache.iter().for_each(|cache| cache.keep(kind, id, &bytes));
        Ok(bytes)
    }

    fn read_partial(
        &self,
        kind: FileType,
        id: &Id,
        _cacheable: bool,
        offset: u32,
        length: u32,
    ) -> RusticResult<Bytes> {
        let (path, start) = (path_of(kind, id), u64::from(offset));
        let range = start..start.saturating_add(length.into());
        let bytes = self.found(&path, self.store.read_range(&path, range))?;
        self.store.throttle(bytes.len());
        if u32::try_from(bytes.len()) != Ok(length) {
            return Err(RusticError::new(ErrorKind::Backend, format!("{path} is too short")));
        }
        Ok(bytes)
    }

    fn warmup_path(&self, kind: FileType, id: &Id) -> String {
        path_of(kind, id)
    }
}

impl WriteBackend for Backend {
    fn write_bytes(
        &self,
        kind: FileType,
        id: &Id,
        _: bool,
        content: BytesList,
    ) -> RusticResult<()> {
        self.noting(self.write(kind, id, content))
    }

    fn remove(&self, kind: FileType, id: &Id, _: bool) -> RusticResult<()> {
        self.noting(self.finish_uploads(0).and_then(|()| self.store.remove(&path_of(kind, id))))
    }
}
