//! This reconciler takes and deletes the group snapshots that VolumeGroupSnapshotContents ask for.
//! The cluster's own snapshot-controller creates those objects, and the VolumeSnapshots of the
//! members once the status lists them.

use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_control::{AgentClient, common_holder};
use holdfast_csi::v1::{
    CreateVolumeGroupSnapshotRequest, GetVolumeGroupSnapshotRequest, Snapshot, VolumeGroupSnapshot,
};
use holdfast_model::{Group, VolumeId};
use holdfast_peer::Cause;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use uuid::Uuid;

use super::contents::{self, Attempt, Home, mark};
use super::context::Context;
use super::moves::move_snapshot;
use super::queue::Next;
use super::snapshot_task::{Content, Task};
use crate::api;
use crate::error::{Error, Result};
use crate::failover::tombstones::{TombstoneMap, of_unseen_group};
use crate::group_snapshot_api::{
    GroupHandles, VolumeGroupSnapshotClass, VolumeGroupSnapshotContent,
};

pub async fn reconcile_content(cx: &Context, name: &str) -> Result<Next> {
    let Some(content) = api::find(&cx.client, name).await? else { return Ok(Next::Done) };
    match Task::of(&content) {
        Some(Task::Take) => take_group(cx, content).await,
        Some(Task::Move) => move_snapshot(cx, &content).await,
        Some(Task::Remove) => remove_group(cx, &content).await.map(|()| Next::Done),
        Some(Task::Nothing) | None => Ok(Next::Done),
    }
}

/// Returns whether a VolumeGroupSnapshotContent has this group, by a fresh read.
pub async fn has_content(cx: &Context, group: &str) -> Result<bool> {
    let has_group =
        |content: VolumeGroupSnapshotContent| (content.handle() == Some(group)).then_some(());
    match api::list_all(&cx.client, has_group).await {
        // A cluster need not have the CRDs.
        Err(error) if error.has_status(404) => Ok(false),
        listed => Ok(!listed?.is_empty()),
    }
}

async fn take_group(cx: &Context, mut content: VolumeGroupSnapshotContent) -> Result<Next> {
    if content.status.ready_to_use {
        return mark(cx, &mut content, None).await.map(|()| Next::Done);
    }
    let name = contents::name_on_node("groupsnapshot", &content);
    let group = match content.spec.source.group_snapshot_handles.clone() {
        Some(handles) => look_up(cx, &content, handles).await,
        None => ask_for_group(cx, &mut content, &name).await,
    };
    let status = group.map(|group| status_of(&group));
    contents::store_outcome(cx, &mut content, status, &of_unseen_group(&name)).await
}

fn status_of(group: &VolumeGroupSnapshot) -> Value {
    let member = |snapshot: &Snapshot| {
        json!({
            "volumeHandle": snapshot.source_volume_id,
            "snapshotHandle": snapshot.snapshot_id,
            "creationTime": contents::nanoseconds_of(snapshot),
            "readyToUse": true,
            "restoreSize": snapshot.size_bytes,
        })
    };
    let taken_at = group.creation_time.and_then(|time| Timestamp::from_second(time.seconds).ok());
    json!({
        "volumeGroupSnapshotHandle": group.group_snapshot_id,
        "volumeSnapshotInfoList": group.snapshots.iter().map(member).collect::<Vec<_>>(),
        "creationTime": taken_at.map(|time| time.to_string()),
        "readyToUse": true,
        "error": null,
    })
}

async fn look_up(
    cx: &Context,
    content: &VolumeGroupSnapshotContent,
    handles: GroupHandles,
) -> Result<VolumeGroupSnapshot> {
    let id = VolumeId::parse(&handles.volume_group_snapshot_handle).ok_or_else(|| {
        Cause::NotFound.error("volumeGroupSnapshotHandle is not the id of a group of Holdfast's")
    })?;
    let request = GetVolumeGroupSnapshotRequest {
        group_snapshot_id: id.to_string(),
        snapshot_ids: handles.volume_snapshot_handles,
        ..Default::default()
    };
    let holder = contents::holder(cx, content, id).await?;
    Ok(holder.get_group(request).await?.group_snapshot.unwrap_or_default())
}

/// Returns the agent that has all of the volumes now, and one of their pools.
async fn common_home(cx: &Context, handles: &[String]) -> Result<(AgentClient, Uuid)> {
    Group::check_size(handles.len()).map_err(|error| Cause::Invalid.error(error))?;
    let (mut volumes, mut any_pool) = (Vec::new(), Uuid::nil());
    for handle in handles {
        let Home { holder, pool, label } = contents::home_of(cx, handle).await?;
        volumes.push((label, holder));
        any_pool = pool;
    }
    Ok((common_holder(&volumes)?, any_pool))
}

async fn ask_for_group(
    cx: &Context,
    content: &mut VolumeGroupSnapshotContent,
    name: &str,
) -> Result<VolumeGroupSnapshot> {
    let source_volume_ids = content.spec.source.volume_handles.clone();
    let attempt = match contents::asked_before(cx, content, name).await? {
        Some(asked) => asked,
        None => {
            let (holder, pool) = common_home(cx, &source_volume_ids).await?;
            let class = &content.spec.volume_group_snapshot_class_name;
            let VolumeGroupSnapshotClass { parameters, .. } =
                contents::class_named(cx, class).await?;
            Attempt { holder, pool, parameters }
        }
    };
    mark(cx, content, Some(&attempt)).await?;
    let Attempt { holder, parameters, .. } = attempt;
    let request = CreateVolumeGroupSnapshotRequest {
        name: name.to_owned(),
        source_volume_ids,
        parameters,
        ..Default::default()
    };
    Ok(holder.create_group(request).await?.group_snapshot.unwrap_or_default())
}

async fn remove_group(cx: &Context, content: &VolumeGroupSnapshotContent) -> Result<()> {
    let id = content.handle().and_then(VolumeId::parse);
    if let Some(id) = id.filter(|_| content.deletes_data()) {
        let failed = |error: &Error| cx.events.warning(content, "GroupSnapshotDeleteError", error);
        match destroy_group(cx, content, id).await.inspect_err(failed) {
            // The group is another namespace's backup, and stays. The event says so.
            Err(error) if error.cause() == Some(Cause::Denied) => {}
            outcome => outcome?,
        }
    } else if content.handle().is_none() && content.deletes_data() {
        // A create that failed may have left members, as it does when one of them is damaged.
        let unseen = of_unseen_group(&contents::name_on_node("groupsnapshot", content));
        TombstoneMap::new(&cx.client).record(&unseen, Tombstone::default()).await?;
    }
    contents::release(cx, content).await
}

async fn destroy_group(
    cx: &Context,
    content: &VolumeGroupSnapshotContent,
    id: VolumeId,
) -> Result<()> {
    // A person wrote the handles of an imported group. If they are not the group's members, the id
    // may be wrong too, so the node refuses. A tombstone would skip that check.
    let holder = if content.status.volume_group_snapshot_handle.is_some() {
        contents::holder_or_tombstone(cx, content, id).await?
    } else {
        Some(contents::holder(cx, content, id).await?)
    };
    let Some(holder) = holder else { return Ok(()) };
    let given = content.spec.source.group_snapshot_handles.clone().unwrap_or_default();
    Ok(holder.delete_group(&id.to_string(), given.volume_snapshot_handles).await?)
}
