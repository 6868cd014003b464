//! This module reads `vol_data.json`, in which kubelet records a volume's driver and handle.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use holdfast_host::files::{self, Kind};
use serde::Deserialize;
use sha2::{Digest, Sha256};

const FILE: &str = "vol_data.json";
const MAX_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Identity {
    #[serde(rename = "driverName")]
    pub driver: String,
    #[serde(rename = "volumeHandle")]
    pub handle: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Defect {
    #[error("is missing")]
    Missing,
    #[error("is empty")]
    Empty,
    #[error("is cut short")]
    Truncated,
    #[error("does not name a driver and a volume")]
    Garbage,
    #[error("names another volume than its directory does")]
    Misplaced,
    #[error("cannot be read ({0})")]
    Unreadable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeletRecord {
    pub path: PathBuf,
    pub contents: Result<Identity, Defect>,
    /// This is the modification time. Kubelet rewrites the file whenever it sets the volume up.
    pub written: Option<SystemTime>,
}

impl KubeletRecord {
    pub fn in_directory(directory: &Path) -> Self {
        let path = directory.join(FILE);
        let written = files::modified(&path).ok().flatten();
        let read = || match files::kind(&path)? {
            None => Ok(Err(Defect::Missing)),
            // Opening a pipe would hang.
            Some(Kind::EmptyFile | Kind::File) => files::read(&path, MAX_BYTES)
                .map(|bytes| bytes.map_or(Err(Defect::Missing), |bytes| parse(&bytes))),
            Some(_) => Ok(Err(Defect::Garbage)),
        };
        let contents = read().unwrap_or_else(|error| Err(Defect::Unreadable(error.to_string())));
        Self { path, contents, written }
    }
}

/// Syncs the record that kubelet writes, but never syncs, just before it asks for a mount at
/// `target`. A power cut could otherwise leave an empty record, and no mount to prove whose it is,
/// so that nobody could remove it.
pub fn sync_record(target: &Path) {
    let Some((parent, name)) = target.parent().zip(target.file_name()) else { return };
    let directory = match parent.ends_with("volumeDevices/staging") {
        true => parent.with_file_name(name).join("data"),
        false => parent.to_owned(),
    };
    let path = directory.join(FILE);
    if let Ok(Some(Kind::File)) = files::kind(&path)
        && let Err(error) = files::sync(&path)
    {
        tracing::warn!(%error, "kubelet's record may not outlast a power cut");
    }
}

fn parse(bytes: &[u8]) -> Result<Identity, Defect> {
    match serde_json::from_slice::<Identity>(bytes) {
        _ if bytes.is_empty() => Err(Defect::Empty),
        Ok(identity) if is_driver_name(&identity.driver) && !identity.handle.is_empty() => {
            Ok(identity)
        }
        Err(error) if error.is_eof() => Err(Defect::Truncated),
        _ => Err(Defect::Garbage),
    }
}

pub fn is_driver_name(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Returns the name of the global directory of the volume that has this handle.
pub fn handle_hash(handle: &str) -> String {
    Sha256::digest(handle).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_whole_record_is_read_and_no_part_of_one_is(driver in "[a-z][a-z.-]{0,20}", handle in ".{1,40}") {
            let record = serde_json::json!({"driverName": driver, "specVolID": "pv", "volumeHandle": handle});
            let bytes = record.to_string().into_bytes();
            prop_assert_eq!(parse(&bytes), Ok(Identity { driver, handle }));
            for length in 0..bytes.len() {
                let padded = [&bytes[..length], &[0; 8]].concat();
                prop_assert!(parse(&bytes[..length]).is_err() && parse(&padded).is_err());
            }
        }

        #[test]
        fn a_damaged_record_never_gives_a_path_for_a_driver(at in 0..45usize, noise: Vec<u8>) {
            let mut bytes = br#"{"driverName":"a.example","volumeHandle":"h"}"#.to_vec();
            bytes.splice(at..at, noise.into_iter().take(3).chain(*b"/"));
            prop_assert!(parse(&bytes).ok().is_none_or(|identity| !identity.driver.contains('/')));
        }
    }

    #[test]
    fn fuzzed_records_are_refused_or_name_a_driver_that_is_safe_in_a_path() {
        holdfast_test_support::fuzz(
            &[r#"{"driverName":"holdfast.csi","volumeHandle":"a","specVolID":"pv"}"#],
            |bytes| {
                parse(bytes)
                    .inspect(|identity| {
                        assert!(!identity.driver.contains('/') && !identity.driver.starts_with('.'))
                    })
                    .is_ok()
            },
        );
    }
}
