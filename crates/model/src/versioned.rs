//! Each JSON document states its format, so that an older Holdfast leaves a newer one's alone.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Each kind of stored document has its own format numbers, and a later format only adds to the
/// earlier ones.
pub trait Versioned: Serialize + DeserializeOwned {
    /// This release reads formats up to this one.
    const NEWEST: u64 = 1;

    /// Returns the lowest format that can hold this value. A node that uses no new feature
    /// therefore writes nothing that the previous release cannot read.
    fn format(&self) -> u64 {
        1
    }
}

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

pub fn decode<T: Versioned>(bytes: &[u8]) -> Result<T, FormatError> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_slice(bytes)?;
    match fields.remove("format").and_then(|format| format.as_u64()) {
        Some(format) if format > T::NEWEST => Err(FormatError::Newer(format)),
        Some(1..) => Ok(serde_json::from_value(fields.into())?),
        _ => Err(FormatError::Damaged("it states no format".to_owned())),
    }
}

pub fn encode(document: &impl Versioned) -> Result<Vec<u8>, FormatError> {
    #[derive(Serialize)]
    struct Stamped<T> {
        format: u64,
        #[serde(flatten)]
        document: T,
    }
    let mut bytes = serde_json::to_vec_pretty(&Stamped { format: document.format(), document })?;
    bytes.push(b'\n');
    Ok(bytes)
}
