//! JSON documents that state their format, so that an older Holdfast leaves a newer one's alone.

use std::path::Path;

use holdfast_host::files::{self, Lasting};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{PoolError, Result};

const FORMAT: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("is damaged ({0}); restore it from a backup")]
    Damaged(String),
    #[error("has format {0}, and this Holdfast reads format {FORMAT}; upgrade Holdfast")]
    Newer(u64),
}

impl From<serde_json::Error> for FormatError {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> std::result::Result<T, FormatError> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_slice(bytes)?;
    match fields.remove("format").and_then(|format| format.as_u64()) {
        Some(FORMAT) => Ok(serde_json::from_value(fields.into())?),
        Some(format) if format > FORMAT => Err(FormatError::Newer(format)),
        _ => Err(FormatError::Damaged("it states no format".to_owned())),
    }
}

pub fn encode(document: &impl Serialize) -> std::result::Result<Vec<u8>, FormatError> {
    #[derive(Serialize)]
    struct Stamped<T> {
        format: u64,
        #[serde(flatten)]
        document: T,
    }
    let mut bytes = serde_json::to_vec_pretty(&Stamped { format: FORMAT, document })?;
    bytes.push(b'\n');
    Ok(bytes)
}

impl FormatError {
    pub fn at(self, path: &Path) -> PoolError {
        PoolError::Unreadable { path: path.to_owned(), problem: self.to_string() }
    }
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = files::read(path, 64 << 10)?;
    bytes.map(|bytes| decode(&bytes)).transpose().map_err(|error| error.at(path))
}

pub(crate) fn write(path: &Path, document: &impl Serialize) -> Result<()> {
    let bytes = encode(document).map_err(|error| error.at(path))?;
    Ok(files::replace(path, &bytes, Lasting::PowerCut)?)
}
