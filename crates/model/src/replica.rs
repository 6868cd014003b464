//! These types describe one node's copy of a volume to other processes.

use std::time::SystemTime;

use uuid::Uuid;

use crate::{CreateRequest, IncomingReplica, Record, VolumeId};

/// This is what a node has of a volume after it has reconciled its copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaStatus<D = Description> {
    Nothing,
    Current(D),
    Sealed(D),
    Incoming(Uuid, IncomingReplica),
    /// The standby in this pool shows this instant, if it has had a commit.
    Standby(Uuid, Option<SystemTime>),
}

/// A description has all that another node needs in order to create the volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub pool_name: String,
    pub record: Record,
}

impl Description {
    /// Describes an empty volume that replaces a lost one.
    pub fn of_empty(id: VolumeId, request: &CreateRequest) -> Self {
        let usable_bytes = request.size.required.unwrap_or(0);
        let size_bytes = usable_bytes.saturating_add(request.parameters.header_bytes());
        let record = request.new_record(id, size_bytes, 0);
        Self { pool_name: request.parameters.pool_name(), record }
    }

    pub fn id(&self) -> VolumeId {
        self.record.id
    }

    pub fn epoch(&self) -> u64 {
        self.record.epoch
    }
}
