//! A plan is the controller's own record of a move. It is a ConfigMap in Holdfast's namespace, since
//! a claim's user can write anything to the claim. Which volumes have arrived is not part of it,
//! because their PVs say so.

use holdfast_model::VolumeId;
use holdfast_model::versioned::Versioned;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Phase, Request, Status};
use crate::documents::Document;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Plan {
    pub namespace: String,
    /// The move goes on for as long as this claim has this request.
    pub requested_by: String,
    pub request: Request,
    pub node: String,
    pub members: Vec<Member>,
    /// These Pods used the claims when the plan was made. Other plans count them as on the target.
    pub pods: Vec<String>,
    pub step: Step,
    pub started_at: Timestamp,
    /// The workload has been stopped in vain this often.
    pub setbacks: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Member {
    pub claim: String,
    pub persistent_volume: String,
    pub id: VolumeId,
    pub size_bytes: u64,
    pub from_node: String,
    pub from_pool: Uuid,
    pub to_pool: Uuid,
    pub to_pool_name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum Step {
    /// The volumes are copied while their workload runs.
    Copy,
    /// New Pods are held back, the old ones are evicted, and the volumes are handed over.
    Stop,
    /// The volumes that have not arrived are unsealed, and their replicas are discarded.
    Undo { then: Ending, why: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ending {
    Retry,
    Fail,
    Cancel,
    /// Some volumes have arrived, and the others cannot follow.
    Split,
}

impl Versioned for Plan {}

impl Document for Plan {
    const KIND: &str = "move";
}

impl Plan {
    /// Returns the members' claims as `NAMESPACE/NAME`.
    pub fn claim_keys(&self) -> impl Iterator<Item = String> {
        self.members.iter().map(|member| format!("{}/{}", self.namespace, member.claim))
    }

    pub fn involves(&self, node: &str) -> bool {
        self.node == node || self.members.iter().any(|member| member.from_node == node)
    }

    pub fn status(&self, phase: Phase, message: Option<String>) -> Status {
        let sizes = self.members.iter().map(|member| member.size_bytes);
        Status {
            phase,
            message,
            requested_by: self.requested_by.clone(),
            from: self.members.first().map(|member| member.from_node.clone()),
            to: Some(self.node.clone()),
            total_bytes: sizes.fold(0, u64::saturating_add),
            started_at: Some(self.started_at),
            ended_at: phase.has_ended().then(Timestamp::now),
            ..Status::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use holdfast_model::versioned::{decode, encode};

    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let sample = include_str!("../../golden/move-1.json");
        let plan: Plan = decode(sample.as_bytes()).unwrap();
        assert!(plan.involves("node1") && plan.involves("node2") && !plan.involves("node3"));
        assert_eq!(String::from_utf8(encode(&plan).unwrap()).unwrap(), sample);
    }
}
