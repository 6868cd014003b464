//! This module opens a repository, and lists its backups.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_model::Backup;
use holdfast_model::stored::manifest;
use pariter::IteratorExt;
use rustic_core::repofile::{MasterKey, SnapshotFile, SnapshotId};
use rustic_core::{Credentials, FileType, OpenStatus};

use crate::backend::{Backend, path_of, rustic};
use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::layout::{MANIFEST, TAG};
use crate::lock::Lock;
use crate::store::Store;
use crate::{RepositorySpec, Settings, init};

/// Work waits this long for a prune to end.
pub const LOCK_PATIENCE: Duration = Duration::from_mins(5);
pub const READS_AT_ONCE: usize = 8;
const MAX_PROCESSORS: usize = 4;

pub struct Repository {
    pub name: String,
    pub store: Arc<Store>,
    key: MasterKey,
    cache_directory: PathBuf,
}

/// A session is `rustic_core` at work on a repository, in one of its states.
pub struct Session<S = OpenStatus> {
    pub rustic: rustic_core::Repository<S>,
    pub backend: Arc<Backend>,
}

impl<S> Deref for Session<S> {
    type Target = rustic_core::Repository<S>;

    fn deref(&self) -> &Self::Target {
        &self.rustic
    }
}

/// This is a backup with the restic snapshot that holds it.
#[derive(Clone)]
pub struct Listed {
    pub backup: Backup,
    pub snapshot: SnapshotFile,
}

#[derive(Default)]
pub struct Listing {
    /// The oldest backup is first.
    pub backups: Vec<Listed>,
    /// These are the snapshots that restic has made of other things.
    pub foreign: Vec<SnapshotFile>,
    /// Each of these says why a snapshot cannot be read.
    pub problems: Vec<String>,
}

impl Repository {
    pub fn open(settings: &Settings, spec: &RepositorySpec, may_create: bool) -> Result<Self> {
        holdfast_host::limit_processors(MAX_PROCESSORS);
        let credentials = Credentials::Password(spec.password()?);
        let store = Arc::new(Store::open(spec, may_create)?);
        let location = store.location.to_string();
        let key = match store.read_promptly("config")? {
            Some(_) => None,
            None if !store.list("index")?.is_empty() && store.read("config")?.is_none() => {
                return Err(Error::ConfigMissing(location));
            }
            None if may_create => init::create(&store, &credentials)?,
            None => return Err(Error::NoRepository(location)),
        };
        let backend = Arc::new(Backend::new(Arc::clone(&store), None, None));
        let credentials = key.map_or(credentials, Credentials::Masterkey);
        let key = match rustic(backend.clone())?.open(&credentials) {
            Err(error) if error.is_incorrect_password() => {
                return Err(Error::WrongPassword(location));
            }
            opened => backend.explain(opened)?.key(),
        };
        let cache_directory = settings.cache_directory.clone();
        Ok(Self { name: spec.name.clone(), store, key, cache_directory })
    }

    pub fn lock(&self, is_exclusive: bool, patience: Duration) -> Result<Lock> {
        Lock::acquire(&self.store, &self.key, is_exclusive, patience)
    }

    /// Begins a session, which can write only with a lock.
    pub fn session(&self, lock: Option<&Lock>) -> Result<Session> {
        let cache = Cache::new(&self.cache_directory, &self.store.location.to_string());
        self.session_with(Some(cache), lock)
    }

    pub fn session_with(&self, cache: Option<Cache>, lock: Option<&Lock>) -> Result<Session> {
        let lease = lock.map(|lock| Arc::clone(&lock.lease));
        let backend = Arc::new(Backend::new(Arc::clone(&self.store), cache, lease));
        let opened = rustic(backend.clone())?.open(&Credentials::Masterkey(self.key.clone()));
        Ok(Session { rustic: backend.explain(opened)?, backend })
    }

    /// Lists the backups that can be read. One damaged snapshot must not keep the others from use.
    pub fn backups(&self, session: &Session) -> Result<Vec<Listed>> {
        let Listing { backups, problems, .. } = self.list(session)?;
        problems.iter().for_each(|problem| tracing::warn!(repository = self.name, "{problem}"));
        Ok(backups)
    }

    pub fn list(&self, session: &Session) -> Result<Listing> {
        let ids: Vec<SnapshotId> = session.backend.explain(session.list())?.collect();
        let read: Vec<_> = std::thread::scope(|scope| {
            let read = |id| (id, session.get_file::<SnapshotFile>(&id));
            let threads = |options: pariter::ParallelMapBuilder<_>| options.threads(READS_AT_ONCE);
            ids.into_iter().parallel_map_scoped_custom(scope, threads, read).collect()
        });
        session.backend.explain(Ok(()))?;
        let (mut listing, mut indexed) = (Listing::default(), None);
        for (id, snapshot) in read {
            let snapshot = snapshot.map(|snapshot| SnapshotFile { id, ..snapshot });
            let listed = match snapshot {
                Ok(snapshot) if !snapshot.tags.contains(TAG) => {
                    listing.foreign.push(snapshot);
                    continue;
                }
                Ok(snapshot) => self.describe(session, &mut indexed, snapshot),
                // It has been deleted since the list was made.
                Err(_) if self.store.read(&path_of(FileType::Snapshot, &id))?.is_none() => continue,
                Err(error) => Err(error.into()),
            };
            match listed {
                Ok(listed) => listing.backups.push(listed),
                Err(error @ Error::Store { .. }) => return Err(error),
                Err(error) => {
                    listing.problems.push(format!("the snapshot {id} is passed over: {error}"))
                }
            }
        }
        listing.backups.sort_by_key(|listed| (listed.backup.instant, listed.backup.id));
        Ok(listing)
    }

    /// Reads the manifest. `restic copy` and `restic tag` drop the description, but keep the file.
    fn describe(
        &self,
        session: &Session,
        indexed: &mut Option<rustic_core::Repository<rustic_core::IndexedFullStatus>>,
        snapshot: SnapshotFile,
    ) -> Result<Listed> {
        let mut bytes = snapshot.description.clone().unwrap_or_default().into_bytes();
        if bytes.is_empty() {
            let load = || {
                let key = Credentials::Masterkey(self.key.clone());
                rustic(session.backend.clone())?.open(&key)?.to_indexed()
            };
            let loaded = indexed.take().map_or_else(load, Ok);
            let indexed = indexed.insert(session.backend.explain(loaded)?);
            let file = indexed.node_from_snapshot_and_path(&snapshot, MANIFEST);
            session.backend.explain(file.and_then(|file| indexed.dump(&file, &mut bytes)))?;
        }
        Ok(Listed { backup: manifest::decode(&self.name, &bytes)?, snapshot })
    }
}
