//! This module reads passphrases from files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use holdfast_model::parameters::Parameters;
use holdfast_model::{BadPassphrase, MAX_PASSPHRASE_BYTES, Passphrase, Passphrases};

use crate::{Error, Result};

/// This leaves room for a byte order mark and line endings.
const MAX_FILE_BYTES: usize = MAX_PASSPHRASE_BYTES + 16;

/// Reads a passphrase. The file may be a pipe, such as `/dev/stdin`.
pub fn read(path: &Path) -> Result<Passphrase> {
    let failed = |problem: String| Error::PassphraseFile { path: path.to_owned(), problem };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64).read_to_end(&mut bytes))
        .map_err(|error| failed(format!("{error}; check the path")))?;
    let parsed = match bytes.len() {
        MAX_FILE_BYTES => Err(BadPassphrase::TooLong),
        _ => Passphrase::parse(&bytes),
    };
    parsed.map_err(|problem| failed(problem.to_string()))
}

/// Reads the passphrase for a volume with these parameters. It refuses one for a volume that is not
/// encrypted, since the user believes that it is.
pub fn read_for(parameters: &Parameters, path: Option<&Path>) -> Result<Option<Passphrases>> {
    if path.is_some() && !parameters.is_encrypted() {
        return Err(holdfast_engine::Error::NotEncrypted.into());
    }
    Ok(path.map(read).transpose()?.map(|passphrase| Passphrases::new(passphrase, None)))
}
