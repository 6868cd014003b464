//! This reconciler promotes the standby of a PV whose annotation asks for that, and then deletes the
//! Pods that are tied to the lost node.

use std::time::Duration;

use holdfast_control::liveness::Liveness;
use holdfast_control::migration::{self, Promotion};
use holdfast_csi::topology::pool_key;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use serde_json::json;

use super::context::Context;
use super::lost::{is_tied_to, remove_pod};
use super::queue::Next;
use crate::error::Result;
use crate::facts::Volume;
use crate::owner_record::{self, OwnerRecord, PROMOTE};
use crate::pods;

const WHILE_WAITING: Next = Next::After(Duration::from_secs(2));
const NOT_PROMOTED: &str = "VolumeStandbyNotPromoted";

pub async fn promote(cx: &Context, name: &str) -> Result<Next> {
    let Some(object) = cx.volume_api().get_opt(name).await? else { return Ok(Next::Done) };
    let Some(Volume { record: Some(record), claim, .. }) = Volume::of(&object) else {
        return Ok(Next::Done);
    };
    let Some(old) = record.promotion else { return Ok(Next::Done) };
    let claim = cx.read_claim(&claim.unwrap_or_default()).await?;
    let warn =
        |why: &str| claim.iter().for_each(|claim| cx.events.warning(claim, NOT_PROMOTED, why));
    if record.ownership.since != old.since {
        let holder = cx.holder(Some(&record)).await?;
        if let Some(claim) = claim.as_ref().filter(|_| record.ownership.pool != old.pool) {
            let users = pods::users(&cx.client, claim, None).await?;
            // Only the Pods show that another claim must follow this one, so they stay until it has.
            let keys: Vec<_> = users.iter().flat_map(pods::claim_keys).collect();
            let is_pending = |other: &Volume| {
                other.claim.as_ref().is_some_and(|key| keys.contains(key))
                    && other.record.as_ref().is_some_and(OwnerRecord::is_being_promoted)
            };
            if !cx.caches.volumes.select(is_pending).is_empty() {
                return Ok(Next::After(Duration::from_millis(300)));
            }
            let is_stuck = |pod: &&Pod| match pods::node_of(pod) {
                Some(node) => node != holder.node,
                None => is_tied_to(cx, pod, &pool_key(old.pool)),
            };
            for pod in users.iter().filter(|pod| !pods::has_ended(pod)).filter(is_stuck) {
                remove_pod(cx, pod).await?;
            }
        }
        return end(cx, &object).await;
    }
    if cx.liveness(&object, &record).await? == Liveness::Live
        && !has_promoted_member(cx, &record, claim.as_ref()).await?
    {
        warn("the volume's node is back, so its standby is not promoted");
        return end(cx, &object).await;
    }
    match migration::promote(&cx.registry, record.id, cx.owners.entry(object.clone(), record))
        .await?
    {
        Promotion::Done => Ok(Next::After(Duration::ZERO)),
        Promotion::Waiting(why) => {
            warn(&why);
            Ok(WHILE_WAITING)
        }
        Promotion::NoStandby => {
            warn("the volume has no standby with a commit on a node that is there");
            end(cx, &object).await
        }
    }
}

/// Returns whether a volume that shares the standby's instant or its Pod has been promoted. The
/// others must then follow even if their node is back, or a Pod's volumes would show two instants.
async fn has_promoted_member(
    cx: &Context,
    record: &OwnerRecord,
    claim: Option<&PersistentVolumeClaim>,
) -> Result<bool> {
    let neighbours = match claim {
        Some(claim) => pods::neighbours(&cx.client, claim).await?,
        None => Vec::new(),
    };
    for agent in
        record.ownership.standbys().filter_map(|pool| cx.registry.holder_of_pool(pool).ok())
    {
        let standby = agent.copy_of(record.id).await.ok().and_then(|copy| copy.standby);
        let members = standby.unwrap_or_default().members;
        let is_promoted = |volume: &Volume| {
            let Some(other) = &volume.record else { return false };
            let shares_a_pod = volume.claim.as_ref().is_some_and(|key| neighbours.contains(key));
            (members.contains(&volume.handle) || (shares_a_pod && !other.is_movable))
                && agent.has_pool(other.ownership.pool)
        };
        if !cx.caches.volumes.select(is_promoted).is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn end(cx: &Context, object: &PersistentVolume) -> Result<Next> {
    owner_record::annotate(&cx.client, object, json!({PROMOTE: null})).await.map(|()| Next::Done)
}
