//! This module reconciles a node's copies of volumes that can move with their PVs.

use holdfast_control::{AgentClient, migration};
use holdfast_peer::proto::VolumeReport;

use crate::error::Result;
use crate::facts::Volume;
use crate::owner_record::{self, OwnerRecord};
use crate::reconcilers::context::Context;

/// `name` is the name of the copy's PV, and `cached` is its owner record in the cache.
pub async fn reconcile_copy(
    cx: &Context,
    agent: &AgentClient,
    copy: &VolumeReport,
    name: &str,
    cached: &OwnerRecord,
) -> Result<()> {
    if migration::is_reconciled(agent, copy, cached.ownership, &cached.timeouts) {
        return Ok(());
    }
    let Some(object) = cx.volume_api().get_opt(name).await? else { return Ok(()) };
    let Some(Volume { record: Some(record), claim, .. }) = Volume::of(&object) else {
        return Ok(());
    };
    let OwnerRecord { id, ownership, timeouts, .. } = record;
    if id != cached.id {
        return Ok(());
    }
    // The PV was read after the copy was, and its epoch never falls but by a restore.
    if copy.is_ahead_of(ownership.epoch) {
        let message = migration::out_of_date(&agent.node);
        match cx.read_claim(&claim.unwrap_or_default()).await? {
            Some(claim) => cx.events.warning(&claim, "VolumeOwnerOutOfDate", message),
            None => cx.events.warning(&object, "VolumeOwnerOutOfDate", message),
        }
        return Ok(());
    }
    let swap = async |next| {
        migration::refuse_if_out_of_date(&cx.registry, id, ownership).await?;
        Ok(owner_record::swap(&cx.client, &object, next, None).await?)
    };
    let stalled_after = cx.settings.orphan_grace_period;
    Ok(migration::reconcile_copy(agent, copy, (id, ownership, &timeouts), stalled_after, swap)
        .await?)
}
