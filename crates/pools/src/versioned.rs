//! JSON documents that state their format, so that an older Holdfast leaves a newer one's alone.

use std::path::Path;

use holdfast_host::files::{self, Lasting};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{PoolError, Result};

/// The format of every document that has had only one.
const FIRST: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("is damaged ({0}); restore it from a backup")]
    Damaged(String),
    #[error("has format {0}, which is newer than this Holdfast; upgrade Holdfast")]
    Newer(u64),
}

impl From<serde_json::Error> for FormatError {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> std::result::Result<T, FormatError> {
    decode_up_to(FIRST, bytes)
}

/// For a document whose later formats only add to the earlier ones.
pub fn decode_up_to<T: DeserializeOwned>(
    newest: u64,
    bytes: &[u8],
) -> std::result::Result<T, FormatError> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_slice(bytes)?;
    match fields.remove("format").and_then(|format| format.as_u64()) {
        Some(format) if format > newest => Err(FormatError::Newer(format)),
        Some(FIRST..) => Ok(serde_json::from_value(fields.into())?),
        _ => Err(FormatError::Damaged("it states no format".to_owned())),
    }
}

pub fn encode(document: &impl Serialize) -> std::result::Result<Vec<u8>, FormatError> {
    encode_as(FIRST, document)
}

pub fn encode_as(
    format: u64,
    document: &impl Serialize,
) -> std::result::Result<Vec<u8>, FormatError> {
    #[derive(Serialize)]
    struct Stamped<T> {
        format: u64,
        #[serde(flatten)]
        document: T,
    }
    let mut bytes = serde_json::to_vec_pretty(&Stamped { format, document })?;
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
