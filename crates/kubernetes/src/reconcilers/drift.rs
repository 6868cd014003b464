//! This module corrects the claim in a volume's record and the last node on its PV, and clears the
//! tombstone of a delete that never happened.

use holdfast_control::AgentClient;
use holdfast_model::state_name::READY;
use holdfast_peer::proto::VolumeReport;
use serde_json::json;

use crate::error::Result;
use crate::facts::Volume;
use crate::failover::tombstones::TombstoneMap;
use crate::owner_record::{self, LAST_NODE};
use crate::reconcilers::context::Context;
use crate::reconcilers::reclaim;

/// Drift is a disagreement between a PV and the copy on its owner's node.
#[derive(Default, PartialEq)]
struct Drift<'a> {
    /// The record should have this claim's namespace and name.
    claim: Option<(&'a str, &'a str)>,
    is_on_other_node: bool,
}

fn drift<'a>(agent: &AgentClient, copy: &VolumeReport, volume: &'a Volume) -> Drift<'a> {
    let owner = volume.record.as_ref().map(|record| record.ownership.pool);
    if copy.state != READY || agent.pools().all(|pool| Some(pool) != owner) {
        return Drift::default();
    }
    let key = volume.claim.as_ref().filter(|_| volume.phase == "Bound");
    let claim = key.and_then(|key| key.split_once('/'));
    Drift {
        claim: claim.filter(|claim| *claim != (&copy.claim_namespace, &copy.claim_name)),
        is_on_other_node: volume.last_node.as_ref() != Some(&agent.node),
    }
}

pub async fn correct_drift(
    cx: &Context,
    agent: &AgentClient,
    copy: &VolumeReport,
    (name, cached): (&str, &Volume),
    has_tombstone: bool,
) -> Result<()> {
    if !has_tombstone && drift(agent, copy, cached) == Drift::default() {
        return Ok(());
    }
    let Some(object) = cx.volume_api().get_opt(name).await? else { return Ok(()) };
    let Some(volume) = Volume::of(&object).filter(|volume| volume.handle == copy.id) else {
        return Ok(());
    };
    // The volume was kept after all, and the tombstone would send it to quarantine once its PV
    // goes.
    if has_tombstone
        && !volume.is_being_deleted
        && reclaim::step(&volume) != Some(reclaim::Step::Destroy)
    {
        TombstoneMap::new(&cx.client).clear(&copy.id).await?;
    }
    let Drift { claim, is_on_other_node } = drift(agent, copy, &volume);
    if let Some((namespace, claim)) = claim {
        agent.assign(&copy.id, namespace, claim).await?;
    }
    if is_on_other_node {
        owner_record::annotate(&cx.client, &object, json!({LAST_NODE: agent.node})).await?;
    }
    Ok(())
}
