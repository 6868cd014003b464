//! This reconciler takes and deletes the snapshots that VolumeSnapshotContents ask for. The
//! cluster's own snapshot-controller creates and binds those objects.

use holdfast_csi::v1::{CreateSnapshotRequest, GetSnapshotRequest, Snapshot};
use holdfast_model::{NameKey, VolumeId};
use holdfast_peer::Cause;
use serde_json::{Value, json};

use super::contents::{self, Attempt, Home, mark};
use super::context::Context;
use super::group_snapshots::has_content;
use super::moves::move_snapshot;
use super::queue::Next;
use super::snapshot_task::{Content, Task};
use crate::error::{Error, Result};
use crate::failover::tombstones::of_unseen_snapshot;
use crate::snapshot_api::{VolumeSnapshotClass, VolumeSnapshotContent};

pub async fn reconcile_content(cx: &Context, name: &str) -> Result<Next> {
    let Some(content) = cx.content_api().get_opt(name).await? else { return Ok(Next::Done) };
    match Task::of(&content) {
        Some(Task::Take) => take_snapshot(cx, content).await,
        Some(Task::Move) => move_snapshot(cx, &content).await,
        Some(Task::Remove) => remove_snapshot(cx, &content).await.map(|()| Next::Done),
        Some(Task::Nothing) | None => Ok(Next::Done),
    }
}

async fn take_snapshot(cx: &Context, mut content: VolumeSnapshotContent) -> Result<Next> {
    if content.status.ready_to_use {
        return mark(cx, &mut content, None).await.map(|()| Next::Done);
    }
    let name = contents::name_on_node("snapshot", &content);
    let outcome = match ask_for_snapshot(cx, &mut content, &name).await {
        Ok(snapshot) => status_of(cx, &snapshot).await,
        Err(error) => Err(error),
    };
    let unseen = of_unseen_snapshot(NameKey::of_snapshot(&name));
    contents::store_outcome(cx, &mut content, outcome, &unseen).await
}

async fn status_of(cx: &Context, snapshot: &Snapshot) -> Result<Value> {
    let group = &snapshot.group_snapshot_id;
    // The snapshot-controller never makes a snapshot ready whose status names a group that has no
    // content, so such a member is shown as a snapshot by itself.
    let is_tied = !group.is_empty() && has_content(cx, group).await?;
    Ok(json!({
        "snapshotHandle": snapshot.snapshot_id,
        "volumeGroupSnapshotHandle": is_tied.then_some(group),
        "readyToUse": true,
        "creationTime": contents::nanoseconds_of(snapshot),
        "restoreSize": snapshot.size_bytes,
        "error": null,
    }))
}

async fn ask_for_snapshot(
    cx: &Context,
    content: &mut VolumeSnapshotContent,
    name: &str,
) -> Result<Snapshot> {
    let spec = content.spec.clone();
    if let Some(snapshot_id) = spec.source.snapshot_handle {
        let id = VolumeId::parse(&snapshot_id).ok_or_else(|| {
            Cause::NotFound.error("snapshotHandle is not the id of a snapshot of Holdfast's")
        })?;
        let holder = contents::holder(cx, content, id).await?;
        let request = GetSnapshotRequest { snapshot_id, ..Default::default() };
        let answer = holder.answer(holder.csi().get_snapshot(request)).await?;
        return Ok(answer.snapshot.unwrap_or_default());
    }
    let source_volume_id = spec.source.volume_handle.unwrap_or_default();
    let attempt = match contents::asked_before(cx, content, name).await? {
        Some(asked) => asked,
        None => {
            let Home { holder, pool, .. } = contents::home_of(cx, &source_volume_id).await?;
            let class = &spec.volume_snapshot_class_name;
            let VolumeSnapshotClass { parameters, .. } = contents::class_named(cx, class).await?;
            Attempt { holder, pool, parameters }
        }
    };
    mark(cx, content, Some(&attempt)).await?;
    let Attempt { holder, parameters, .. } = attempt;
    let request = CreateSnapshotRequest {
        name: name.to_owned(),
        source_volume_id,
        parameters,
        ..Default::default()
    };
    Ok(holder.answer(holder.csi().create_snapshot(request)).await?.snapshot.unwrap_or_default())
}

async fn remove_snapshot(cx: &Context, content: &VolumeSnapshotContent) -> Result<()> {
    let id = content.handle().and_then(VolumeId::parse);
    if let Some(id) = id.filter(|_| content.deletes_data()) {
        let failed = |error: &Error| cx.events.warning(content, "SnapshotDeleteError", error);
        match destroy_snapshot(cx, content, id).await.inspect_err(failed) {
            // The snapshot is a member of a group or another namespace's backup, and stays. The event says so.
            Err(error) if matches!(error.cause(), Some(Cause::Invalid | Cause::Denied)) => {}
            outcome => outcome?,
        }
    }
    contents::release(cx, content).await
}

async fn destroy_snapshot(
    cx: &Context,
    content: &VolumeSnapshotContent,
    id: VolumeId,
) -> Result<()> {
    match contents::holder_or_tombstone(cx, content, id).await? {
        Some(holder) => Ok(holder.delete_snapshot(&id.to_string()).await?),
        None => Ok(()),
    }
}
