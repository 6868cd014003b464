//! These are restic's own locks, which `rustic_core` lacks. A prune has the repository to itself,
//! whichever of the two programs runs it, and all other work shares it.
//!
//! A process writes its lock first, and then looks for others. Of two that conflict, at least one
//! therefore sees the other. Ages are measured by the store's clock, so nodes need not agree on the
//! time, and a holder stops writing long before anybody takes its lock for stale.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use aes256ctr_poly1305aes::Aes256CtrPoly1305Aes as Cipher;
use aes256ctr_poly1305aes::aead::Aead;
use holdfast_host::{processes, uptime};
use parking_lot::Mutex;
use rustic_core::Id;
use rustic_core::repofile::MasterKey;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::sha256;
use crate::store::{Object, Store};

const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const LAPSES_AFTER: Duration = Duration::from_mins(4);
/// This leaves time for a request that began just before its lock lapsed.
const STALE_AFTER: Duration = Duration::from_mins(15);
const RESTIC_STALE_AFTER: Duration = Duration::from_mins(30);
const NONCE_BYTES: usize = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct LockFile {
    time: String,
    exclusive: bool,
    hostname: String,
    pid: u32,
    /// Only Holdfast writes this. It says where the process id is valid.
    holdfast: Option<String>,
}

/// A lease is the right to write to a repository.
pub struct Lease {
    store: Arc<Store>,
    cipher: Cipher,
    is_exclusive: bool,
    /// These are the names of this process's lock files, the newest last. The one before the newest
    /// stays, so that a list which is under way cannot miss both.
    files: Mutex<Vec<String>>,
    /// The newest was written at this uptime, unless the lease has lapsed.
    written_at: Mutex<Option<Duration>>,
}

/// A lock keeps its lease fresh until it is dropped.
pub struct Lock {
    pub lease: Arc<Lease>,
    refresher: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Lock {
    pub fn acquire(
        store: &Arc<Store>,
        key: &MasterKey,
        is_exclusive: bool,
        patience: Duration,
    ) -> Result<Self> {
        let key = [&key.encrypt[..], &key.mac.k, &key.mac.r].concat();
        let cipher = Cipher::new(key.as_slice().into());
        let (store, files, written_at) = (Arc::clone(store), Mutex::default(), Mutex::default());
        let lease = Arc::new(Lease { store, cipher, is_exclusive, files, written_at });
        let (mut lock, began) = (Self { lease, refresher: None }, Instant::now());
        loop {
            lock.lease.write()?;
            let Some(other) = lock.lease.conflict()? else { break };
            if began.elapsed() >= patience {
                let work = if other.exclusive { "a prune" } else { "other work" };
                let LockFile { hostname, pid, .. } = other;
                return Err(Error::Locked(format!("{work} on {hostname:?} (process {pid})")));
            }
            // A prune that waits keeps new work out, or it might never have its turn.
            if other.exclusive {
                lock.lease.remove_all_but(0)?;
            }
            let jitter = Duration::from_millis(rand::random_range(50..500));
            let pause = began.elapsed().div_f32(8.0).min(Duration::from_secs(5));
            std::thread::sleep(pause.saturating_add(jitter));
        }
        let (lease, (stop, stopped)) = (Arc::clone(&lock.lease), mpsc::channel());
        let refresher = std::thread::spawn(move || {
            while stopped.recv_timeout(REFRESH_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if let Err(error) = lease.confirm().and_then(|()| lease.write()) {
                    tracing::warn!(%error, "the lock on the repository was not refreshed");
                }
            }
        });
        lock.refresher = Some((stop, refresher));
        Ok(lock)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some((stop, refresher)) = self.refresher.take() {
            drop(stop);
            let _reported_its_own_panic = refresher.join();
        }
        *self.lease.written_at.lock() = None;
        if let Err(error) = self.lease.remove_all_but(0) {
            tracing::info!(%error, "a lock stays until it is stale");
        }
    }
}

impl Lease {
    pub fn require(&self) -> Result<()> {
        let mut written_at = self.written_at.lock();
        written_at.take_if(|at| uptime().saturating_sub(*at) >= LAPSES_AFTER);
        written_at.map(drop).ok_or(Error::LockLost)
    }

    /// Does the same as [`Self::require`], and also notices that somebody has removed the lock.
    pub fn confirm(&self) -> Result<()> {
        let newest = self.files.lock().last().cloned().ok_or(Error::LockLost)?;
        if self.store.read(&format!("locks/{newest}"))?.is_none() {
            *self.written_at.lock() = None;
        }
        self.require()
    }

    fn write(&self) -> Result<()> {
        let (began, is_first) = (uptime(), self.files.lock().is_empty());
        let file = LockFile {
            time: jiff::Timestamp::now().to_string(),
            exclusive: self.is_exclusive,
            hostname: holdfast_host::host_name(),
            pid: std::process::id(),
            holdfast: Some(processes::id_space().unwrap_or_default()),
        };
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let json = serde_json::to_vec(&file).map_err(|_| Error::LockLost)?;
        let sealed = self.cipher.encrypt(&nonce.into(), &json[..]).map_err(|_| Error::LockLost)?;
        let bytes = [&nonce[..], &sealed].concat();
        let name = sha256(&bytes).to_hex().as_str().to_owned();
        self.store.write(&format!("locks/{name}"), bytes)?;
        self.files.lock().push(name);
        // A lease that has lapsed is never renewed, since a prune may have run meanwhile.
        if !is_first {
            self.require()?;
        }
        *self.written_at.lock() = Some(began);
        self.remove_all_but(2)
    }

    fn remove_all_but(&self, newest: usize) -> Result<()> {
        let mut files = self.files.lock();
        while files.len() > newest {
            self.store.remove(&format!("locks/{}", files.remove(0)))?;
        }
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Option<LockFile> {
        let (nonce, sealed) = bytes.split_first_chunk::<NONCE_BYTES>()?;
        match self.cipher.decrypt(nonce.into(), sealed).ok()?.as_slice() {
            [2, compressed @ ..] => {
                serde_json::from_slice(&zstd::decode_all(compressed).ok()?).ok()
            }
            json => serde_json::from_slice(json).ok(),
        }
    }

    /// Returns a live lock that excludes this one, and removes the stale ones.
    fn conflict(&self) -> Result<Option<LockFile>> {
        'list: loop {
            let (listed, own) = (self.store.list("locks")?, self.files.lock().clone());
            let (own, others): (Vec<_>, Vec<_>) =
                listed.iter().partition(|it| own.contains(&it.name));
            let now = own.iter().map(|object| object.modified).max().ok_or(Error::LockLost)?;
            let mut conflict: Option<LockFile> = None;
            for Object { name, modified, .. } in
                others.iter().filter(|it| it.name.parse::<Id>().is_ok())
            {
                let path = format!("locks/{name}");
                // Its holder may have replaced it with one that the list does not have.
                let Some(bytes) = self.store.read(&path)? else { continue 'list };
                let unreadable = LockFile { exclusive: true, ..LockFile::default() };
                let other = self.decode(&bytes).unwrap_or(unreadable);
                if other.is_stale(now.duration_since(*modified).unwrap_or_default()) {
                    self.store.remove(&path)?;
                } else if other.exclusive || (self.is_exclusive && conflict.is_none()) {
                    conflict = Some(other);
                }
            }
            return Ok(conflict);
        }
    }
}

impl LockFile {
    fn is_stale(&self, age: Duration) -> bool {
        match &self.holdfast {
            None => age >= RESTIC_STALE_AFTER,
            space if *space == processes::id_space() && processes::has_ended(self.pid) => true,
            Some(_) => age >= STALE_AFTER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RepositorySpec;

    #[test]
    fn only_shared_locks_go_together_and_a_lock_that_is_old_or_removed_gives_no_right() {
        let directory = tempfile::tempdir().unwrap();
        let location = Some(directory.path().display().to_string());
        let spec = RepositorySpec { location, ..Default::default() };
        let (store, key) = (Arc::new(Store::open(&spec, false).unwrap()), MasterKey::new());
        let lock = |is_exclusive| Lock::acquire(&store, &key, is_exclusive, Duration::ZERO);
        let shared = [lock(false).unwrap(), lock(false).unwrap()];
        assert!(matches!(lock(true), Err(Error::Locked(_))));
        drop(shared);
        let exclusive = lock(true).unwrap();
        assert!(lock(true).is_err() && lock(false).is_err() && exclusive.lease.confirm().is_ok());

        let name = store.list("locks").unwrap().remove(0).name;
        let file = std::fs::File::open(directory.path().join("locks").join(name)).unwrap();
        file.set_modified(std::time::SystemTime::now() - STALE_AFTER * 2).unwrap();
        drop(lock(false).unwrap());
        assert!(exclusive.lease.confirm().is_err() && exclusive.lease.write().is_err());
        assert!(exclusive.lease.require().is_err());
        drop(exclusive);
        assert!(store.list("locks").unwrap().is_empty());
    }
}
