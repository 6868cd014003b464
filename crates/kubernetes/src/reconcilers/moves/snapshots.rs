//! This reconciler moves a snapshot or a group snapshot to another node, under the same id. It notes
//! the target on the content, copies, swaps the two pools there, and deletes the other copy.

use std::time::Duration;

use holdfast_control::{AgentClient, placement};
use holdfast_csi::v1::{GetSnapshotRequest, GetVolumeGroupSnapshotRequest};
use holdfast_model::VolumeId;
use holdfast_model::text::size::rough;
use holdfast_peer::Cause;
use holdfast_peer::proto::VolumeReport;
use kube::ResourceExt;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::api;
use crate::error::{Error, Result};
use crate::moves::Request;
use crate::moves::snapshot::{MOVE_ERROR, MOVE_TO, OTHER_POOL, POOL, pool_in, pool_of};
use crate::reconcilers::context::Context;
use crate::reconcilers::queue::Next;
use crate::reconcilers::snapshot_task::Content;
use crate::snapshot_api::VolumeSnapshotContent;

const AT_ONCE: Next = Next::After(Duration::ZERO);
const WHILE_COPYING: Next = Next::After(Duration::from_millis(500));
/// A move is given up when one of its nodes has been away for this long.
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn move_snapshot<C: Content>(cx: &Context, content: &C) -> Result<Next> {
    let Some(id) = content.handle().and_then(VolumeId::parse) else { return Ok(Next::Done) };
    // Two contents may name one snapshot, and must not delete each other's copies.
    let Some(_lock) = cx.try_lock_claims(vec![id.to_string()]) else { return Ok(WHILE_COPYING) };
    let (outcome, is_wanted) =
        (step(cx, content, id).await, content.annotations().contains_key(MOVE_TO));
    let mut changes = json!({MOVE_TO: null});
    let why = match outcome {
        Err(Error::NotMoved(why)) => why,
        Err(Error::Agent(error)) if is_wanted && !error.is_uncertain() => error.message,
        Err(Error::Unroutable(error)) if cx.absences.read(&id.to_string()) > PATIENCE => {
            changes[OTHER_POOL] = Value::Null;
            format!(
                "{error}. `kubectl holdfast snapshots` shows any second copy when that node is back"
            )
        }
        Err(error) => {
            cx.events.warning(content, "SnapshotMoveDelayed", &error);
            return Err(error);
        }
        Ok(next) => {
            cx.absences.reset(&id.to_string());
            return Ok(next);
        }
    };
    cx.events.warning(content, "SnapshotMoveFailed", &why);
    changes[MOVE_ERROR] = why.into();
    annotate(cx, content, changes).await
}

async fn annotate(cx: &Context, content: &impl Content, changes: Value) -> Result<Next> {
    let changes = json!({"metadata": {"annotations": changes}});
    api::patch_if_unchanged(&api::all(&cx.client), content, changes).await.map(|()| AT_ONCE)
}

/// Returns the snapshot or the group's members, and fails unless the node has all of them.
async fn require_whole<C: Content>(agent: &AgentClient, id: VolumeId) -> Result<Vec<VolumeReport>> {
    let id = id.to_string();
    if C::IS_GROUP {
        let request =
            GetVolumeGroupSnapshotRequest { group_snapshot_id: id.clone(), ..Default::default() };
        agent.get_group(request).await?;
    } else {
        let request = GetSnapshotRequest { snapshot_id: id.clone(), ..Default::default() };
        agent.answer(agent.csi().get_snapshot(request)).await?;
    }
    let mut all = agent.snapshots().await?;
    all.retain(|one| *(if C::IS_GROUP { &one.group_id } else { &one.id }) == id);
    match all.iter().flat_map(|one| &one.problems).next() {
        None if !all.is_empty() => Ok(all),
        problem => Err(Cause::Refused
            .error(format!("on {}, {}", agent.node, problem.map_or("it is gone", |it| it)))
            .into()),
    }
}

async fn step<C: Content>(cx: &Context, content: &C, id: VolumeId) -> Result<Next> {
    let pool = pool_of(content, id);
    let holder = cx.registry.holder_of_pool(pool)?;
    let snapshots = require_whole::<C>(&holder, id).await?;
    let other = pool_in(content, OTHER_POOL);
    let Some(wanted) = content.annotations().get(MOVE_TO) else {
        if let Some(other) = other {
            let is_member = |handle: &str| snapshots.iter().any(|one| one.id == handle);
            point_at::<VolumeSnapshotContent>(cx, pool, is_member).await?;
            if C::IS_GROUP {
                point_at::<C>(cx, pool, |handle| handle == id.to_string()).await?;
            }
            delete_other_copy::<C>(cx, id, &holder, other).await?;
        }
        return annotate(cx, content, json!({OTHER_POOL: null})).await;
    };
    if !C::IS_GROUP && snapshots.iter().any(|one| !one.group_id.is_empty()) {
        return Err(Error::NotMoved("it is a member of a group snapshot; move the group".into()));
    }
    let Some(other) = other else {
        let wanted = wanted.trim().to_lowercase();
        if wanted == holder.node {
            return annotate(cx, content, json!({MOVE_TO: null})).await;
        }
        let target = choose(cx, &snapshots, &holder, &wanted)?;
        return annotate(cx, content, json!({OTHER_POOL: target, MOVE_ERROR: null})).await;
    };
    let target = cx.registry.holder_of_pool(other)?;
    // A leader that is left unfinished takes its group along, so it comes last.
    for snapshot in snapshots.iter().rev() {
        if !target.import_snapshot((snapshot, &snapshots), &holder).await? {
            return Ok(WHILE_COPYING);
        }
    }
    annotate(cx, content, json!({POOL: other, OTHER_POOL: pool, MOVE_TO: null})).await?;
    cx.events.normal(content, "SnapshotMoved", format!("it is now on {}", target.node));
    Ok(AT_ONCE)
}

/// Returns the first snapshot's pool on the node that has the most room there.
fn choose(
    cx: &Context,
    snapshots: &[VolumeReport],
    holder: &AgentClient,
    wanted: &str,
) -> Result<Uuid> {
    let (mut fitting, mut reasons) = (Vec::new(), Vec::new());
    for agent in cx.registry.agents() {
        if agent.node == holder.node || ![Request::ELSEWHERE, &agent.node].contains(&wanted) {
            continue;
        }
        let room_for = |snapshot: &VolumeReport| {
            let name = &snapshot.pool;
            let pool =
                agent.state.pools.iter().find(|pool| pool.name == *name && !pool.uuid.is_empty());
            let pool = pool.ok_or_else(|| format!("it has no pool named {name}"))?;
            let beside = snapshots.iter().filter(|one| one.pool == *name);
            let bytes = beside.map(|one| one.allocated_bytes).fold(0, u64::saturating_add);
            let misfit =
                || format!("it has room for {}, not {}", rough(pool.available_bytes), rough(bytes));
            pool.available_bytes
                .checked_sub(bytes)
                .zip(pool.uuid.parse::<Uuid>().ok())
                .ok_or_else(misfit)
        };
        let is_closed =
            |node: std::sync::Arc<crate::facts::Node>| !node.is_live() || node.is_being_drained;
        match snapshots.iter().map(room_for).collect::<Result<Vec<_>, _>>() {
            _ if agent.state.moves_at_once == 0 => {
                reasons.push((agent.node, "its agent is of an earlier release".into()))
            }
            _ if cx.caches.nodes.get(&agent.node).is_none_or(is_closed) => {
                reasons.push((agent.node, "it is cordoned or not ready".into()));
            }
            Ok(rooms) => fitting.extend(rooms.first().copied()),
            Err(why) => reasons.push((agent.node, why)),
        }
    }
    let none =
        || Error::NotMoved(format!("no node can take it: {}", placement::summarize(&reasons)));
    fitting.into_iter().max().map(|(_, pool)| pool).ok_or_else(none)
}

/// Tells every content that has one of these handles where the data is now.
async fn point_at<C: Content>(
    cx: &Context,
    pool: Uuid,
    has_moved: impl Fn(&str) -> bool,
) -> Result<()> {
    let is_behind = |content: C| {
        (content.handle().is_some_and(&has_moved) && pool_in(&content, POOL) != Some(pool))
            .then_some(content)
    };
    for content in api::list_all(&cx.client, is_behind).await? {
        api::patch(
            &api::all(&cx.client),
            &content,
            json!({"metadata": {"annotations": {POOL: pool}}}),
        )
        .await?;
    }
    Ok(())
}

async fn delete_other_copy<C: Content>(
    cx: &Context,
    id: VolumeId,
    holder: &AgentClient,
    pool: Uuid,
) -> Result<()> {
    let (other, id) = (cx.registry.holder_of_pool(pool)?, id.to_string());
    // A node that has come to have both pools may find either copy by the id.
    if other.node != holder.node && C::IS_GROUP {
        other.delete_group(&id, Vec::new()).await?;
    } else if other.node != holder.node {
        other.delete_snapshot(&id).await?;
    }
    Ok(())
}
