//! One node's part in moving an availability volume, and in giving it up.
//!
//! The caller brings the [`Ownership`](crate::Ownership) from the orchestrator. Every step bears
//! repeating, and none relies on that ownership being the latest.

mod arrival;
mod copy;
mod fence;
mod lease;
mod settle;

use holdfast_pools::VolumeId;
use uuid::Uuid;

pub use self::lease::Lease;
use crate::volume::stored;
use crate::{Arrival, CreateRequest, Error, Record, Result};

/// What a node has of a volume, once it has been settled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holding<D = Description> {
    Nothing,
    Current(D),
    Sealed(D),
    Incoming(Uuid, Arrival),
}

/// All that another node needs in order to make the volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub pool_name: String,
    pub(crate) record: Record,
}

impl Description {
    /// Of an empty volume in place of one that is lost.
    pub fn of_empty(id: VolumeId, request: &CreateRequest) -> Self {
        let record = request.new_record(id, request.size.required.unwrap_or(0), 0);
        Self { pool_name: request.parameters.pool_name(), record }
    }

    pub fn id(&self) -> VolumeId {
        self.record.id
    }

    pub fn epoch(&self) -> u64 {
        self.record.epoch
    }

    /// In the record's own format, so that an older node refuses what it does not understand.
    pub fn encode(&self) -> Result<Vec<u8>> {
        stored::encode(&self.record).map_err(|error| unreadable(self.id(), error))
    }

    pub fn decode(id: VolumeId, pool_name: String, bytes: &[u8]) -> Result<Self> {
        Ok(Self {
            pool_name,
            record: stored::decode(id, bytes).map_err(|error| unreadable(id, error))?,
        })
    }
}

fn unreadable(id: VolumeId, error: holdfast_pools::versioned::FormatError) -> Error {
    Error::BadRecord { id, cause: error.at("the other node's record".as_ref()) }
}
