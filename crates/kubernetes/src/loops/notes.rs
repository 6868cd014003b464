//! What a volume's record and its PV say of each other, and of a delete that never happened.

use holdfast_control::AgentClient;
use holdfast_model::state_name::READY;
use holdfast_peer::proto::VolumeReport;
use serde_json::json;

use crate::error::Result;
use crate::facts::Volume;
use crate::failover::tombstones::TombstoneMap;
use crate::loops::context::Context;
use crate::loops::reclaim;
use crate::owner_record::{self, LAST_NODE};

/// Where a PV and the copy on its owner's node disagree.
#[derive(Default, PartialEq)]
struct Drift<'a> {
    /// The namespace and name that the record should have.
    claim: Option<(&'a str, &'a str)>,
    is_on_other_node: bool,
}

fn drift<'a>(agent: &AgentClient, copy: &VolumeReport, volume: &'a Volume) -> Drift<'a> {
    let owner = volume.record.as_ref().map(|record| record.ownership.pool);
    if copy.state != READY || agent.pools().all(|pool| Some(pool) != owner) {
        return Drift::default();
    }
    let claim = volume
        .claim
        .as_ref()
        .filter(|_| volume.phase == "Bound")
        .and_then(|key| key.split_once('/'));
    Drift {
        claim: claim.filter(|claim| *claim != (&copy.claim_namespace, &copy.claim_name)),
        is_on_other_node: volume.last_node.as_ref() != Some(&agent.node),
    }
}

pub async fn reconcile_notes(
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
    // The volume was kept after all, and the debt would send it to quarantine once its PV goes.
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
