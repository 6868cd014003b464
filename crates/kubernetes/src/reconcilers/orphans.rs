//! This reconciler compares a node's volumes with the PVs.
//!
//! A provisional volume with no PV was never handed to a claim or mounted, and goes into quarantine
//! after a grace period. Any other volume with no PV may hold data, and is kept.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use holdfast_control::AgentClient;
use holdfast_control::tombstones::{self, Tombstone, Tombstones};
use holdfast_model::VolumeId;
use holdfast_model::state_name::{INCOMING, READY};
use holdfast_peer::proto::VolumeReport;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::queue::Next;
use crate::error::Result;
use crate::events;
use crate::facts::{Volume, bound_volume};
use crate::failover::tombstones::{TombstoneMap, of_unseen_group, of_unseen_snapshot};
use crate::moves::Plan;
use crate::names::SELECTED_NODE;
use crate::provision_request::volume_name;
use crate::reconcilers::context::Context;
use crate::reconcilers::copies::reconcile_copy;
use crate::reconcilers::drift::correct_drift;

const MAX_PAUSE: Duration = Duration::from_secs(300);
const MIN_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct OrphanSweeper {
    /// These volumes, by node, are kept without a PV.
    kept: RefCell<HashMap<String, HashSet<String>>>,
}

impl OrphanSweeper {
    pub async fn sweep(&self, cx: &Context, node: &str) -> Result<Next> {
        let Ok(agent) = cx.registry.agent(node) else {
            self.report_kept(cx, node, Vec::new());
            return Ok(Next::Done);
        };
        let grace = cx.settings.orphan_grace_period;
        let mut volumes = agent.inventory(false).await?;
        volumes.retain(VolumeReport::is_a_copy);
        // The plan of a move looks after its copies, and its PV is absent for a moment.
        if volumes.iter().any(|copy| copy.state != READY || copy.epoch > 1) {
            tokio::join!(cx.caches.plans.filled(), cx.caches.successors.filled());
        }
        volumes.retain(|copy| !is_being_moved(cx, &handle_of(copy)));
        let ids: HashSet<_> = volumes.iter().map(handle_of).collect();
        let objects = cx.caches.volumes.select(|object| ids.contains(&object.handle));
        let objects: HashMap<_, _> =
            objects.iter().map(|(name, object)| (&object.handle, (name, object))).collect();
        let store = TombstoneMap::new(&cx.client);
        let tombstones = store.read().await?;
        let (mut kept, mut outcome) = (Vec::new(), Ok(()));
        for volume in &volumes {
            // A volume that was made by hand has no claim, and is left alone.
            let is_overdue = volume.age_seconds > grace.as_secs() && !volume.claim_name.is_empty();
            // Nothing will ever finish a move whose PV has gone.
            let is_stalled = volume.state == INCOMING && volume.idle_seconds > grace.as_secs();
            let tombstone =
                is_stalled.then(Tombstone::default).or(tombstones.get(&volume.id).copied());
            let object = objects.get(&handle_of(volume));
            if let Some(tombstone) = tombstone.filter(|_| object.is_none()) {
                match store.discard_copy(&agent, &volume.id, tombstone).await {
                    Ok(false) => {}
                    Ok(true) => {
                        let message = format!(
                            "the copy of {} goes into quarantine, since the volume was deleted",
                            volume.id
                        );
                        cx.events.normal(&events::node(node), "OrphanQuarantined", message);
                        continue;
                    }
                    Err(error) => {
                        outcome = outcome.and(Err(error.into()));
                        continue;
                    }
                }
            }
            let swept = match object {
                Some(_) if volume.provisional => {
                    agent.confirm(&volume.id).await.map_err(Into::into)
                }
                Some((name, object)) => {
                    let has_moved = volume.state != READY || volume.epoch > 1;
                    let record =
                        object.record.as_ref().filter(|record| has_moved || record.has_epochs());
                    let reconciled = match record {
                        Some(record) => reconcile_copy(cx, &agent, volume, name, record).await,
                        None => Ok(()),
                    };
                    let has_tombstone = tombstones.contains_key(&volume.id);
                    let drift = correct_drift(cx, &agent, volume, (name, object), has_tombstone);
                    reconciled.and(drift.await)
                }
                None if is_overdue && volume.provisional && volume.standby.is_none() => {
                    quarantine_if_unwanted(cx, &agent, volume).await
                }
                None => {
                    kept.extend(is_overdue.then_some(volume));
                    Ok(())
                }
            };
            outcome = outcome.and(swept);
        }
        self.report_kept(cx, node, kept);
        let has_tombstone = |id: VolumeId| {
            tombstones.contains_key(&id.to_string())
                || tombstones.contains_key(&of_unseen_snapshot(id.key()))
        };
        let group_has_tombstone = |id: &str, name: &str| {
            tombstones.contains_key(id) || tombstones.contains_key(&of_unseen_group(name))
        };
        let mut deleted = tombstones::delete_snapshots(&agent, has_tombstone).await;
        if !tombstones.is_empty() {
            deleted = deleted.and(tombstones::delete_groups(&agent, group_has_tombstone).await);
        }
        deleted?;
        outcome.map(|()| Next::After(grace.clamp(MIN_PAUSE, MAX_PAUSE)))
    }

    fn report_kept(&self, cx: &Context, node: &str, volumes: Vec<&VolumeReport>) {
        let mut kept = self.kept.borrow_mut();
        let known = kept.remove(node).unwrap_or_default();
        for volume in volumes.iter().filter(|volume| !known.contains(&volume.id)) {
            let VolumeReport { id, claim_namespace, claim_name, .. } = volume;
            let (what, remedy) = match volume.standby {
                Some(_) => ("the standby of ", "if the volume is gone for good,"),
                None => ("", "run `kubectl holdfast adopt`, or"),
            };
            let message = format!(
                "{what}{id}, made for the claim {claim_namespace}/{claim_name}, has no PV and is kept; \
                 {remedy} delete it on the node with `holdfast volume delete`"
            );
            cx.events.warning(&events::node(node), "VolumeWithoutPV", message);
        }
        if !volumes.is_empty() {
            kept.insert(node.to_owned(), volumes.iter().map(|volume| volume.id.clone()).collect());
        }
        let count = kept.values().flatten().collect::<HashSet<_>>().len();
        cx.gauges.volumes_without_pv.store(count, Ordering::Relaxed);
    }
}

/// Returns the id by which the copy's PV knows it.
fn handle_of(copy: &VolumeReport) -> String {
    VolumeId::parse(&copy.id).map_or_else(|| copy.id.clone(), |id| id.permanent().to_string())
}

fn is_being_moved(cx: &Context, handle: &str) -> bool {
    let has_it = |plan: &Plan| plan.members.iter().any(|member| member.id.to_string() == handle);
    !cx.caches.plans.select(has_it).is_empty()
        || !cx.caches.successors.select(|successor| successor.handle() == handle).is_empty()
}

/// A failed read ends this with an error, since it does not prove that anything is gone.
async fn quarantine_if_unwanted(
    cx: &Context,
    agent: &AgentClient,
    volume: &VolumeReport,
) -> Result<()> {
    let key = format!("{}/{}", volume.claim_namespace, volume.claim_name);
    let Some(_lock) = cx.try_lock_claims(vec![key.clone()]) else { return Ok(()) };
    let claim = cx.read_claim(&key).await?.filter(|claim| volume_name(claim) == volume.name);
    let object = cx.volume_api().get_opt(&volume.name).await?;
    if object.as_ref().and_then(Volume::of).is_some_and(|object| object.handle == volume.id) {
        return Ok(());
    }
    let is_unbound =
        |claim: &PersistentVolumeClaim| claim.spec.is_some() && bound_volume(claim).is_none();
    // The claim may wait for another of its Pod's volumes to be copied, and copying this one again
    // would take long.
    let is_awaited = |claim: &PersistentVolumeClaim| {
        claim.annotations().get(SELECTED_NODE) == Some(&agent.node) && is_unbound(claim)
    };
    if object.is_none() && claim.as_ref().is_some_and(is_awaited) {
        return Ok(());
    }
    // A claim that still waits may need this space for a new volume.
    let still_waits = object.is_none() && claim.as_ref().is_some_and(is_unbound);
    let keep_for = still_waits.then_some(cx.settings.orphan_grace_period);
    agent.quarantine_orphan(&volume.id, keep_for).await?;
    let message = format!("{} is in quarantine: the claim {key} never took it", volume.id);
    cx.events.normal(&events::node(&agent.node), "OrphanQuarantined", message);
    cx.queues.provision.add(&key);
    Ok(())
}
