//! This reconciler takes and deletes the snapshots that VolumeSnapshotContents ask for. The
//! cluster's own snapshot-controller creates and binds those objects.

use std::time::Duration;

use holdfast_control::AgentClient;
use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_csi::topology::pool_key;
use holdfast_csi::v1::{CreateSnapshotRequest, GetSnapshotRequest, Snapshot};
use holdfast_model::parameters::Parameters;
use holdfast_model::{NameKey, VolumeId};
use holdfast_peer::{CallError, Cause};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::{Value, json};
use uuid::Uuid;

use super::queue::Next;
use crate::api;
use crate::error::{Error, Result};
use crate::facts::{Node, Volume, named};
use crate::failover::liveness;
use crate::failover::tombstones::{TombstoneMap, of_unseen_snapshot};
use crate::reconcilers::context::Context;
use crate::reconcilers::snapshot_task::{BEING_CREATED, BOUND_PROTECTION, Task};
use crate::snapshot_api::{VolumeSnapshotClass, VolumeSnapshotContent};

/// This annotation goes with `BEING_CREATED`. It names the pool that was asked, which is the only
/// one that may be asked again.
const ASKED_POOL: &str = "holdfast.csi/asked-pool";
const WHILE_COPYING: Duration = Duration::from_secs(2);

pub async fn reconcile_content(cx: &Context, name: &str) -> Result<Next> {
    let Some(content) = cx.content_api().get_opt(name).await? else { return Ok(Next::Done) };
    match Task::of(&content) {
        Some(Task::Take) => take_snapshot(cx, content).await,
        Some(Task::Remove) => remove_snapshot(cx, &content).await.map(|()| Next::Done),
        Some(Task::Nothing) | None => Ok(Next::Done),
    }
}

async fn mark(cx: &Context, content: &VolumeSnapshotContent, pool: Option<Uuid>) -> Result<()> {
    let is_under_way = pool.is_some();
    if content.annotations().contains_key(BEING_CREATED) == is_under_way {
        return Ok(());
    }
    let changes = json!({"metadata": {"annotations": {BEING_CREATED: is_under_way.then_some("yes"), ASKED_POOL: pool}}});
    // A content that is being deleted must not get a snapshot after all.
    let changes = if is_under_way { api::if_unchanged(content, changes) } else { changes };
    api::patch(&cx.content_api(), content, changes).await.map(drop)
}

async fn set_status(cx: &Context, content: &VolumeSnapshotContent, status: Value) -> Result<()> {
    api::patch_status(&cx.content_api(), content, json!({"status": status})).await.map(drop)
}

async fn take_snapshot(cx: &Context, mut content: VolumeSnapshotContent) -> Result<Next> {
    if content.status.ready_to_use {
        return mark(cx, &content, None).await.map(|()| Next::Done);
    }
    let status = match ask_for_snapshot(cx, &mut content).await {
        Ok(Snapshot { snapshot_id, creation_time, size_bytes, .. }) => {
            let nanoseconds = creation_time.map(|time| {
                time.seconds.saturating_mul(1_000_000_000).saturating_add(time.nanos.into())
            });
            let status = json!({
                "snapshotHandle": snapshot_id, "readyToUse": true, "creationTime": nanoseconds,
                "restoreSize": size_bytes, "error": null,
            });
            set_status(cx, &content, status).await?;
            return mark(cx, &content, None).await.map(|()| Next::Done);
        }
        Err(Error::Agent(status)) if status.cause == Cause::TryAgain => {
            return Ok(Next::After(WHILE_COPYING));
        }
        Err(Error::Agent(status)) => status,
        Err(error) => return Err(error),
    };
    if content.status.error.message != status.message {
        cx.events.warning(&content, "SnapshotCreationFailed", &status.message);
        let error = json!({"message": &status.message, "time": format!("{:.0}", Timestamp::now())});
        set_status(cx, &content, json!({"readyToUse": false, "error": error})).await?;
    }
    if status.is_uncertain() && !is_overdue(&content) {
        return Err(status.into());
    }
    if status.is_uncertain() && content.spec.deletion_policy == "Delete" {
        let id = of_unseen_snapshot(NameKey::of_snapshot(&snapshot_name(&content)));
        TombstoneMap::new(&cx.client).record(&id, Tombstone::default()).await?;
    }
    mark(cx, &content, None).await?;
    Err(status.into())
}

/// Returns the agent and the pool that have the volume now.
async fn home_of(cx: &Context, handle: &str) -> Result<(AgentClient, Uuid)> {
    let missing = || Cause::NotFound.error("no PV has the snapshot's source volume");
    let mut volumes = cx.caches.volumes.select(|volume| volume.handle == handle);
    let (name, _) = volumes.pop().ok_or_else(missing)?;
    let record = Volume::of(&cx.volume_api().get(&name).await?).and_then(|volume| volume.record);
    let holder = cx.holder(record.as_ref()).await?;
    Ok((holder, record.ok_or_else(missing)?.ownership.pool))
}

async fn ask_for_snapshot(cx: &Context, content: &mut VolumeSnapshotContent) -> Result<Snapshot> {
    let spec = content.spec.clone();
    if let Some(snapshot_id) = spec.source.snapshot_handle {
        let id = VolumeId::parse(&snapshot_id).ok_or_else(|| {
            Cause::NotFound.error("snapshotHandle is not the id of a snapshot of Holdfast's")
        })?;
        let holder = cx.registry.holder(id).map_err(CallError::from)?;
        let request = GetSnapshotRequest { snapshot_id, ..Default::default() };
        let answer = holder.answer(holder.csi().get_snapshot(request)).await?;
        return Ok(answer.snapshot.unwrap_or_default());
    }
    let source_volume_id = spec.source.volume_handle.unwrap_or_default();
    let (holder, pool) =
        match content.annotations().get(ASKED_POOL).and_then(|pool| pool.parse().ok()) {
            Some(pool) => (cx.registry.holder_of_pool(pool).map_err(CallError::from)?, pool),
            None => home_of(cx, &source_volume_id).await?,
        };
    let class = match named(&spec.volume_snapshot_class_name) {
        Some(name) => api::find::<VolumeSnapshotClass>(&cx.client, name).await?,
        None => None,
    };
    mark(cx, content, Some(pool)).await?;
    content.annotations_mut().insert(BEING_CREATED.to_owned(), "yes".to_owned());
    let request = CreateSnapshotRequest {
        name: snapshot_name(content),
        source_volume_id,
        parameters: class.unwrap_or_default().parameters,
        ..Default::default()
    };
    Ok(holder.answer(holder.csi().create_snapshot(request)).await?.snapshot.unwrap_or_default())
}

async fn remove_snapshot(cx: &Context, content: &VolumeSnapshotContent) -> Result<()> {
    // A content that names an existing snapshot may be deleted before it has a status.
    let handles = [&content.status.snapshot_handle, &content.spec.source.snapshot_handle];
    let handle = handles.into_iter().flatten().next();
    let id = handle.and_then(|handle| VolumeId::parse(handle));
    if let Some(id) = id.filter(|_| content.spec.deletion_policy == "Delete") {
        let failed = |error: &Error| cx.events.warning(content, "SnapshotDeleteError", error);
        destroy_snapshot(cx, content, id).await.inspect_err(failed)?;
    }
    api::set_finalizer(&cx.content_api(), content, BOUND_PROTECTION, false).await
}

async fn destroy_snapshot(
    cx: &Context,
    content: &VolumeSnapshotContent,
    id: VolumeId,
) -> Result<()> {
    let away = match cx.registry.holder(id) {
        Ok(holder) => return Ok(holder.delete_snapshot(&id.to_string()).await?),
        Err(away) => CallError::from(away),
    };
    let (pool, nodes) = (id.first_pool(), api::all(&cx.client));
    let home = |node| liveness::home_of_pool(&cx.registry, node, pool);
    let homes = api::list(&nodes, ListParams::default().labels(&pool_key(pool)), home).await?;
    let is_given_up = !homes.is_empty() && homes.iter().all(|node| node.is_out_of_service);
    if homes.iter().any(Node::is_live) || !(is_given_up || is_overdue(content)) {
        return Err(away.into());
    }
    let message = "its node is lost; if that returns, the snapshot is deleted there";
    cx.events.warning(content, "SnapshotAbandoned", message);
    let tombstone = Tombstone { deleted_in: Some(pool) };
    Ok(TombstoneMap::new(&cx.client).record(&id.to_string(), tombstone).await?)
}

fn snapshot_name(content: &VolumeSnapshotContent) -> String {
    let uid = content.spec.volume_snapshot_ref.uid.clone().or(content.uid());
    format!("snapshot-{}", uid.unwrap_or_default())
}

/// Returns whether the content's deletion has waited for longer than a node may be silent by
/// default.
fn is_overdue(content: &VolumeSnapshotContent) -> bool {
    let deleted_at = content.metadata.deletion_timestamp.as_ref();
    let waited = deleted_at.map(|since| Timestamp::now().duration_since(since.0));
    waited.and_then(|waited| Duration::try_from(waited).ok())
        > Some(Parameters::default().lost_after())
}
