//! This module makes a repository, while other processes may be doing the same.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustic_core::repofile::MasterKey;
use rustic_core::{
    BytesList, ConfigOptions, Credentials, FileType, Id, KeyOptions, ReadBackend, RusticResult,
    WriteBackend,
};

use crate::backend::{path_of, rustic};
use crate::error::{Error, Result};
use crate::sha256;
use crate::store::Store;

/// This object has the key and the config of a repository while it is being made.
const INIT: &str = "holdfast-init";

/// Makes a repository, and returns its key unless another process has been first.
///
/// A key and a config of two different processes would leave a repository that nothing opens. Both
/// files are therefore first put into one object, from which every process then copies them.
pub fn create(store: &Store, credentials: &Credentials) -> Result<Option<MasterKey>> {
    let draft = Arc::new(Draft::default());
    let (key_options, config_options) = (KeyOptions::default(), ConfigOptions::default());
    let key = rustic(draft.clone())?.init(credentials, &key_options, &config_options)?.key();
    let own = draft.0.lock().values().cloned().collect::<Vec<_>>().join(&b'\n');
    store.write_once(INIT, own.clone().into())?;
    let chosen = store.read(INIT)?;
    // The object is removed only once there is a config, and may then be written by a late comer.
    let chosen = if store.read("config")?.is_none() { chosen } else { None };
    if let Some(chosen) = &chosen {
        let mut parts = chosen.splitn(2, |byte| *byte == b'\n').map(Bytes::copy_from_slice);
        let (key, config) =
            parts.next().zip(parts.next()).ok_or_else(|| Error::Damaged(INIT.into()))?;
        store.write(&path_of(FileType::Key, &sha256(&key)), key)?;
        store.write_once("config", config)?;
    }
    store.remove(INIT)?;
    Ok(chosen.is_some_and(|chosen| chosen == own).then_some(key))
}

/// A draft holds the files of a new repository in memory: the key, and then the config.
#[derive(Default)]
struct Draft(Mutex<BTreeMap<bool, Vec<u8>>>);

impl ReadBackend for Draft {
    fn location(&self) -> String {
        String::new()
    }

    fn list_with_size(&self, _: FileType) -> RusticResult<Vec<(Id, u32)>> {
        Ok(Vec::new())
    }

    fn read_full(&self, _: FileType, _: &Id) -> RusticResult<Bytes> {
        Ok(Bytes::new())
    }

    fn read_partial(&self, _: FileType, _: &Id, _: bool, _: u32, _: u32) -> RusticResult<Bytes> {
        Ok(Bytes::new())
    }

    fn warmup_path(&self, _: FileType, _: &Id) -> String {
        String::new()
    }
}

impl WriteBackend for Draft {
    fn write_bytes(&self, kind: FileType, _: &Id, _: bool, content: BytesList) -> RusticResult<()> {
        self.0.lock().insert(kind == FileType::Config, content.slice().concat());
        Ok(())
    }

    fn remove(&self, _: FileType, _: &Id, _: bool) -> RusticResult<()> {
        Ok(())
    }
}
