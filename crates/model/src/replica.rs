//! What one node tells another about its copy of a volume.

use uuid::Uuid;

use crate::{CreateRequest, IncomingReplica, Record, VolumeId};

/// What a node has of a volume, once it has been settled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaStatus<D = Description> {
    Nothing,
    Current(D),
    Sealed(D),
    Incoming(Uuid, IncomingReplica),
}

/// All that another node needs in order to make the volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub pool_name: String,
    pub record: Record,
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
}
