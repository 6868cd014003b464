//! Reading and writing the small versioned files of a pool or a node.

use std::path::Path;

use holdfast_host::files::{self, Lasting};
use holdfast_model::versioned::{Versioned, decode, encode};

use crate::{PoolError, Result};

pub(crate) fn read<T: Versioned>(path: &Path) -> Result<Option<T>> {
    let bytes = files::read(path, 64 << 10)?;
    bytes
        .map(|bytes| decode(&bytes))
        .transpose()
        .map_err(|error| PoolError::unreadable(error, path))
}

pub(crate) fn write(path: &Path, document: &impl Versioned) -> Result<()> {
    let bytes = encode(document).map_err(|error| PoolError::unreadable(error, path))?;
    Ok(files::replace(path, &bytes, Lasting::PowerCut)?)
}
