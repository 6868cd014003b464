//! Every call reads all of a repository's snapshots or indexes, so the node keeps copies of those.
//! They are encrypted as in the store, and are named by their digest, which is checked on each read.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use holdfast_host::files::{self, Persistence};
use rustic_core::{FileType, Id};

use crate::sha256;

const MAX_FILE_BYTES: u64 = 64 << 20;

/// A cache only saves time, so its failures are ignored.
pub struct Cache(PathBuf);

impl Cache {
    pub fn new(root: &Path, location: &str) -> Self {
        Self(root.join(sha256(location.as_bytes()).to_hex().as_str()))
    }

    fn directory(&self, kind: FileType) -> Option<PathBuf> {
        matches!(kind, FileType::Snapshot | FileType::Index).then(|| self.0.join(kind.dirname()))
    }

    pub fn read(&self, kind: FileType, id: &Id) -> Option<Bytes> {
        let path = self.directory(kind)?.join(id.to_hex().as_str());
        files::read(&path, MAX_FILE_BYTES)
            .ok()?
            .filter(|bytes| sha256(bytes) == *id)
            .map(Bytes::from)
    }

    pub fn keep(&self, kind: FileType, id: &Id, bytes: &[u8]) {
        if let Some(directory) = self.directory(kind) {
            let _ = files::make_directory(&directory).and_then(|()| {
                files::replace(&directory.join(id.to_hex().as_str()), bytes, Persistence::Crash)
            });
        }
    }

    /// Removes the files that the store no longer has.
    pub fn keep_only(&self, kind: FileType, listed: &[(Id, u32)]) {
        let Some(directory) = self.directory(kind) else { return };
        let listed: HashSet<_> =
            listed.iter().map(|(id, _)| id.to_hex().as_str().to_owned()).collect();
        for name in files::list(&directory).ok().flatten().unwrap_or_default() {
            if !listed.contains(&name) {
                let _ = files::remove_file(&directory.join(name));
            }
        }
    }
}
