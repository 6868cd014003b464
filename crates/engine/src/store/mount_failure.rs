//! This module remembers that a volume could not be mounted, so that its health reports it.

use holdfast_model::VolumeId;
use holdfast_model::versioned::{self, Versioned};
use holdfast_pools::{NodeFile, Pool, PoolError};
use serde::{Deserialize, Serialize};

use super::Locked;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Failure {
    message: String,
}

impl Versioned for Failure {}

/// Returns the last failure. A file that a power cut has damaged is ignored, since the next mount
/// finds the fault again.
pub(crate) fn last_failure(pool: &dyn Pool, id: VolumeId) -> Result<Option<String>> {
    let bytes = pool.records().node_files().read(id, NodeFile::MountFailure)?;
    let failure = bytes.and_then(|bytes| versioned::decode::<Failure>(&bytes).ok());
    Ok(failure.map(|failure| failure.message))
}

/// Stores a failure that a retry will not cure, and removes it after a success.
pub(crate) fn store_outcome<T>(volume: &Locked, outcome: &Result<T>) {
    let (files, file) = (volume.pool.records().node_files(), NodeFile::MountFailure);
    let stored = match outcome {
        Ok(_) => files.remove(volume.id, file),
        Err(
            error @ (Error::NeedsRepair { .. }
            | Error::CheckKilled(_)
            | Error::FilesystemMissing(_)
            | Error::HeaderMissing
            | Error::WrongPassphrase
            | Error::NoPassphrase
            | Error::CannotEncrypt(_)
            | Error::UnexpectedData),
        ) => versioned::encode(&Failure { message: error.to_string() })
            .map_err(|error| PoolError::unreadable(error, &files.path(volume.id, file)))
            .and_then(|bytes| files.write(volume.id, file, &bytes)),
        Err(_) => Ok(()),
    };
    if let Err(error) = stored {
        tracing::warn!(volume = %volume.id, %error, "the volume's health is out of date");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../../golden/format-1/failure.json");
        let failure: Failure = versioned::decode(sample).unwrap();
        assert_eq!(failure.message, "the filesystem needs repair by hand");
        assert_eq!(versioned::encode(&failure).unwrap(), sample);
    }
}
