//! Each message is a line of JSON. The bytes of a `Data` message follow its line.

use std::io::{self, BufRead, Write};

use holdfast_engine::{BackupFault, Error};
use holdfast_model::{BackupRequest, VolumeId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub repository: String,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    Create(BackupRequest),
    List,
    Delete(VolumeId),
    Read { member: VolumeId, offset: u64 },
    Prune,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The worker has the repository's key, which is what took most memory.
    Opened,
    Progress(u64, u64),
    Backup {
        manifest: String,
        is_new: bool,
    },
    /// The worker has deleted backups.
    Deleted,
    Data {
        offset: u64,
        length: usize,
        checksum: u32,
    },
    Zero(std::ops::Range<u64>),
    Commit(u64),
    Done,
    Failed(BackupFault, String),
}

impl From<Error> for Message {
    fn from(error: Error) -> Self {
        let fault = match error {
            Error::Backup { fault, .. } => fault,
            Error::NotFound(_) | Error::Quarantined(_) => BackupFault::NotFound,
            Error::Busy
            | Error::Moving
            | Error::Frozen
            | Error::OwnershipChanged
            | Error::Filling { .. } => BackupFault::Busy,
            _ => BackupFault::Refused,
        };
        Self::Failed(fault, error.to_string())
    }
}

pub fn write(output: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    output.write_all(&line)
}

pub fn read<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    input.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
