//! The identity file makes a directory a pool.

use std::path::Path;

use holdfast_host::files;
use holdfast_model::versioned::Versioned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{PoolError, Result, documents};

pub(crate) const IDENTITY_FILE: &str = "pool.json";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Identity {
    uuid: Uuid,
}

impl Versioned for Identity {}

pub(crate) fn read(directory: &Path) -> Result<Option<Uuid>> {
    let identity: Option<Identity> = documents::read(&directory.join(IDENTITY_FILE))?;
    Ok(identity.map(|identity| identity.uuid))
}

/// Creates the subdirectories `parts`, which must be empty, and then a new identity.
pub(crate) fn create(directory: &Path, parts: &[&str]) -> Result<Uuid> {
    let path = directory.join(IDENTITY_FILE);
    for name in parts {
        let part = directory.join(name);
        if files::list(&part)?.is_some_and(|names| !names.is_empty()) {
            let problem = format!(
                "is missing although {part:?} has files; \
                 restore it from a backup, or choose another directory"
            );
            return Err(PoolError::Unreadable { path, problem });
        }
        files::make_durable_directory(&part)?;
    }
    let uuid = Uuid::new_v4();
    documents::write(&path, &Identity { uuid })?;
    Ok(uuid)
}
