//! This module decides from a volume's context whether this node may mount it. The check runs
//! before anything is changed.

use std::collections::HashMap;

use holdfast_model::VolumeId;
use holdfast_model::text::excerpt;
use tonic::{Code, Status};

use crate::codes::{Failure, Result};
use crate::{Plugin, requests};

pub const MODE_KEY: &str = "holdfast.csi/failover-mode";
pub const FIRST_POOL_KEY: &str = "holdfast.csi/first-pool";
/// This key gives the name of the volume's owner record. A volume without it moves only when
/// an operator asks for that.
pub const LEDGER_KEY: &str = "holdfast.csi/ledger";

/// An `OwnershipClient` asks the controller for the ownership of a volume.
pub trait OwnershipClient: Send + Sync {
    /// Makes this node the volume's owner, and returns the epoch. The call blocks, and returns
    /// ABORTED while the change of owner is still in progress.
    fn admit(&self, id: VolumeId, record_name: &str) -> std::result::Result<u64, Status>;
}

impl Plugin {
    /// Returns the volume's id and, if the volume can move, the epoch that the controller
    /// confirmed.
    pub(crate) fn require_owner(
        &self,
        id: &str,
        context: &HashMap<String, String>,
    ) -> Result<(VolumeId, Option<u64>)> {
        let refuse = |why: String| Err(Failure::new(Code::FailedPrecondition, why));
        let first_pool = context.get(FIRST_POOL_KEY);
        if context.contains_key(MODE_KEY) && first_pool.is_none() {
            return refuse(format!(
                "the volume's context records no owner; add {FIRST_POOL_KEY}, with its pool's UUID"
            ));
        }
        let id = requests::id(id)?;
        let pool = id.first_pool();
        if let Some(other) = first_pool.filter(|named| named.parse() != Ok(pool)) {
            return refuse(format!(
                "the context names the pool {:?}, but the volume was made in {pool}; correct it",
                excerpt(other)
            ));
        }
        match (context.get(LEDGER_KEY), &self.controller_link) {
            (Some(record_name), Some(controller_link)) => Ok((id, Some(controller_link.admit(id, record_name).map_err(Failure::Request)?))),
            (Some(_), None) => refuse("only the controller knows this volume's owner; start the agent with --peer-address".into()),
            // The source of a move is sealed, so a moved volume's copy needs no confirmation.
            (None, _) if self.engine.pool_uuids().contains(&pool) || self.engine.status(id).is_ok() => Ok((id, None)),
            (None, _) => {
                self.engine.check_pools()?;
                let node = &self.node_id;
                refuse(format!("the volume was made in the pool {pool}, which {node} does not have, and has not moved here; run the workload on the node that has it"))
            }
        }
    }
}
