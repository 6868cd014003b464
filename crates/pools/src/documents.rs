//! This module reads and writes the small versioned files of a pool or a node.

use std::path::Path;

use holdfast_host::files::{self, Persistence};
use holdfast_model::versioned::{Versioned, decode, encode};

use crate::{PoolError, Result};

pub(crate) fn read<T: Versioned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = files::read(path, 64 << 10)? else { return Ok(None) };
    decode(&bytes).map(Some).map_err(|error| PoolError::unreadable(error, path))
}

pub(crate) fn write(path: &Path, document: &impl Versioned) -> Result<()> {
    let bytes = encode(document).map_err(|error| PoolError::unreadable(error, path))?;
    Ok(files::replace(path, &bytes, Persistence::PowerCut)?)
}
