//! The reconcilers of snapshots and of group snapshots share these steps.

use std::collections::HashMap;
use std::time::Duration;

use holdfast_control::AgentClient;
use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_csi::topology::pool_key;
use holdfast_csi::v1::Snapshot;
use holdfast_model::VolumeId;
use holdfast_model::parameters::Parameters;
use holdfast_peer::{CallError, Cause};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::{Value, json};
use uuid::Uuid;

use super::context::Context;
use super::queue::Next;
use super::snapshot_task::Content;
use crate::api::{self, Object};
use crate::error::{Error, Result};
use crate::facts::{Node, Volume, named};
use crate::failover::liveness;
use crate::failover::tombstones::TombstoneMap;
use crate::moves::snapshot::{OTHER_POOL, pool_in, pool_of};

/// This annotation goes with `BEING_CREATED`. It names the pool that was asked, which is the only
/// one that may be asked again.
const ASKED_POOL: &str = "holdfast.csi/asked-pool";
/// This goes with it too, if the class had parameters. A retry must ask for the same, or a change of
/// the class could turn a backup into a snapshot on the node.
const ASKED_WITH: &str = "holdfast.csi/asked-with";
const WHILE_COPYING: Duration = Duration::from_secs(2);

/// This is where a source volume is now.
pub struct Home {
    pub holder: AgentClient,
    pub pool: Uuid,
    /// This names the volume in a message, by its claim if it has one.
    pub label: String,
}

pub async fn home_of(cx: &Context, handle: &str) -> Result<Home> {
    let missing = || Cause::NotFound.error("no PV has the snapshot's source volume");
    let mut volumes = cx.caches.volumes.select(|volume| volume.handle == handle);
    let (name, _) = volumes.pop().ok_or_else(missing)?;
    let volume = Volume::of(&cx.volume_api().get(&name).await?);
    let (record, claim) = volume.map(|volume| (volume.record, volume.claim)).unwrap_or_default();
    let holder = cx.holder(record.as_ref()).await?;
    let label = claim.map_or(name, |claim| format!("the claim {claim}"));
    Ok(Home { holder, pool: record.ok_or_else(missing)?.ownership.pool, label })
}

/// This is how a snapshot or a group is asked for.
pub struct Attempt {
    pub holder: AgentClient,
    pub pool: Uuid,
    pub parameters: HashMap<String, String>,
}

/// Returns the attempt whose outcome is not known, if there is one. `name` is its name on the node.
pub async fn asked_before(
    cx: &Context,
    content: &impl Content,
    name: &str,
) -> Result<Option<Attempt>> {
    let annotation = |key| content.annotations().get(key);
    let Some(pool) = annotation(ASKED_POOL).and_then(|pool| pool.parse().ok()) else {
        return Ok(None);
    };
    let parameters = annotation(ASKED_WITH).map(|json| serde_json::from_str(json)).transpose()?;
    let holder = match cx.registry.holder_of_pool(pool) {
        Ok(holder) => holder,
        // If the node has saved the backup before it went away, any other can answer for it.
        Err(away) if parameters.is_some() => {
            cx.registry.agent_for_backup_named(name).await.ok_or_else(|| CallError::from(away))?
        }
        Err(away) => return Err(CallError::from(away).into()),
    };
    Ok(Some(Attempt { holder, pool, parameters: parameters.unwrap_or_default() }))
}

/// Returns the class that a content names. One that is missing may have asked for a backup.
pub async fn class_named<K: Default + Object>(cx: &Context, name: &Option<String>) -> Result<K> {
    let Some(name) = named(name) else { return Ok(K::default()) };
    let missing = || Cause::NotFound.error(format!("the class {name} does not exist; create it"));
    Ok(api::find(&cx.client, name).await?.ok_or_else(missing)?)
}

/// Records that the attempt is about to be made, or with `None` that the outcome is known.
pub async fn mark<C: Content>(
    cx: &Context,
    content: &mut C,
    attempt: Option<&Attempt>,
) -> Result<()> {
    let is_under_way = attempt.is_some();
    if content.annotations().contains_key(C::BEING_CREATED) == is_under_way {
        return Ok(());
    }
    let parameters = attempt.map(|attempt| &attempt.parameters).filter(|all| !all.is_empty());
    let annotations = json!({
        C::BEING_CREATED: is_under_way.then_some("yes"),
        ASKED_POOL: attempt.map(|attempt| attempt.pool),
        ASKED_WITH: parameters.map(|all| json!(all).to_string()),
    });
    let changes = json!({"metadata": {"annotations": annotations}});
    // A content that is being deleted must not get a snapshot after all.
    let changes = if is_under_way { api::if_unchanged(content, changes) } else { changes };
    *content = api::patch(&api::all(&cx.client), content, changes).await?;
    Ok(())
}

async fn set_status(cx: &Context, content: &impl Content, status: Value) -> Result<()> {
    api::patch_status(&api::all(&cx.client), content, json!({"status": status})).await.map(drop)
}

/// Stores the status of a snapshot that is ready, or the reason that it is not. `unseen` is the key
/// of the tombstone for a snapshot that a lost node may have taken.
pub async fn store_outcome<C: Content>(
    cx: &Context,
    content: &mut C,
    outcome: Result<Value>,
    unseen: &str,
) -> Result<Next> {
    let failure = match outcome {
        Ok(status) => {
            set_status(cx, content, status).await?;
            return mark(cx, content, None).await.map(|()| Next::Done);
        }
        Err(Error::Agent(failure)) if failure.cause == Cause::TryAgain => {
            if content.annotations().contains_key(ASKED_WITH) {
                cx.events.normal(content, "BackingUp", failure.message);
            }
            return Ok(Next::After(WHILE_COPYING));
        }
        Err(Error::Agent(failure)) => failure,
        Err(error) => return Err(error),
    };
    if content.error_message() != failure.message {
        cx.events.warning(content, C::CREATION_FAILED, &failure.message);
        let error =
            json!({"message": &failure.message, "time": format!("{:.0}", Timestamp::now())});
        set_status(cx, content, json!({"readyToUse": false, "error": error})).await?;
    }
    if failure.is_uncertain() && !is_overdue(content) {
        return Err(failure.into());
    }
    if failure.is_uncertain() && content.deletes_data() {
        TombstoneMap::new(&cx.client).record(unseen, Tombstone::default()).await?;
    }
    mark(cx, content, None).await?;
    Err(failure.into())
}

pub fn nanoseconds_of(snapshot: &Snapshot) -> Option<i64> {
    let time = snapshot.creation_time?;
    Some(time.seconds.saturating_mul(1_000_000_000).saturating_add(time.nanos.into()))
}

/// Returns the agent that has the snapshot or the group.
pub async fn holder(
    cx: &Context,
    content: &impl Content,
    id: VolumeId,
) -> Result<AgentClient, CallError> {
    if !id.is_backup() {
        return Ok(cx.registry.holder_of_pool(pool_of(content, id))?);
    }
    let agent = cx.registry.agent_for_backup(id)?;
    if content.is_imported()
        && let Some(backup) = agent.find_backup(id).await?
    {
        // A backup that was made outside Kubernetes has no namespace, and an administrator may import it.
        let namespace = content.bound_to().namespace.as_deref();
        let mut volumes = backup.members().filter(|(member, _)| [backup.id, *member].contains(&id));
        if volumes.any(|(_, volume)| volume.namespace().is_some_and(|own| Some(own) != namespace)) {
            return Err(
                Cause::Denied.error("the backup belongs to another namespace, and is left alone")
            );
        }
    }
    Ok(agent)
}

/// Returns the agent that must delete the snapshot or the group. If its node is lost, this records
/// a tombstone instead, and returns `None`.
pub async fn holder_or_tombstone(
    cx: &Context,
    content: &impl Content,
    id: VolumeId,
) -> Result<Option<AgentClient>> {
    if id.is_backup() {
        return Ok(Some(holder(cx, content, id).await?));
    }
    let (pool, nodes) = (pool_of(content, id), api::all(&cx.client));
    let tombstone = Tombstone { deleted_in: Some(pool) };
    // A move has left a second copy, which the sweep of its node deletes.
    if pool_in(content, OTHER_POOL).is_some() {
        TombstoneMap::new(&cx.client).record(&id.to_string(), tombstone).await?;
    }
    let away = match holder(cx, content, id).await {
        Ok(holder) => return Ok(Some(holder)),
        Err(away) => away,
    };
    let home = |node| liveness::home_of_pool(&cx.registry, node, pool);
    let homes = api::list(&nodes, ListParams::default().labels(&pool_key(pool)), home).await?;
    let is_given_up = !homes.is_empty() && homes.iter().all(|node| node.is_out_of_service);
    if homes.iter().any(Node::is_live) || !(is_given_up || is_overdue(content)) {
        return Err(away.into());
    }
    let message = "its node is lost; if that returns, the snapshot is deleted there";
    cx.events.warning(content, "SnapshotAbandoned", message);
    TombstoneMap::new(&cx.client).record(&id.to_string(), tombstone).await?;
    Ok(None)
}

pub async fn release<C: Content>(cx: &Context, content: &C) -> Result<()> {
    api::set_finalizer(&api::all(&cx.client), content, C::BOUND_PROTECTION, false).await
}

/// Returns the name that the snapshot or the group has on its node.
pub fn name_on_node(prefix: &str, content: &impl Content) -> String {
    let uid = content.bound_to().uid.clone().or(content.uid());
    format!("{prefix}-{}", uid.unwrap_or_default())
}

/// Returns whether the content's deletion has waited for longer than a node may be silent by
/// default.
fn is_overdue(content: &impl Content) -> bool {
    let deleted_at = content.meta().deletion_timestamp.as_ref();
    let waited = deleted_at.map(|since| Timestamp::now().duration_since(since.0));
    waited.and_then(|waited| Duration::try_from(waited).ok())
        > Some(Parameters::default().lost_after())
}
