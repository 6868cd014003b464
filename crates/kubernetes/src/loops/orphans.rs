//! A node's volumes, held against the PVs.
//!
//! One with no PV that is still provisional was never handed to a claim or mounted, and goes into
//! quarantine after a grace period. Any other may hold data, and is kept.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use holdfast_cluster::Member;
use holdfast_cluster::peer::VolumeReport;
use holdfast_model::VolumeId;
use holdfast_model::state_name::INCOMING;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use tokio::sync::OnceCell;

use super::Loops;
use super::queue::Next;
use crate::error::Result;
use crate::facts::{Volume, named};
use crate::failover::debts;
use crate::names::SELECTED_NODE;
use crate::order::volume_name;
use crate::{api, events};

const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct State {
    /// By node, the volumes that are kept without a PV.
    kept: RefCell<HashMap<String, HashSet<String>>>,
}

impl Loops<'_> {
    pub(super) async fn sweep(&self, node: &str) -> Result<Next> {
        let Ok(member) = self.directory.member(node) else {
            self.note_kept(node, Vec::new());
            return Ok(Next::Done);
        };
        let grace = self.controller.settings.orphan_grace_period;
        let mut volumes = member.inventory(false).await?;
        volumes.retain(VolumeReport::is_a_copy);
        let ids: HashSet<_> = volumes.iter().map(|volume| &volume.id).collect();
        let objects = self.caches.volumes.select(|object| ids.contains(&object.handle));
        let objects: HashMap<_, _> =
            objects.iter().map(|(name, object)| (&object.handle, (name, object))).collect();
        let debts = debts::read(self.client).await?;
        let fresh_handles = OnceCell::new();
        // A volume in the pool that carried out the delete has been brought back on purpose.
        let is_owed = |debt: &String| member.pools().all(|pool| !debt.ends_with(&pool.to_string()));
        let (mut kept, mut outcome) = (Vec::new(), Ok(()));
        for volume in &volumes {
            // Volumes that were made by hand are their maker's business.
            let is_overdue = volume.age_seconds > grace.as_secs() && !volume.claim_name.is_empty();
            let swept = match objects.get(&volume.id) {
                Some(_) if volume.provisional => {
                    member.confirm(&volume.id).await.map_err(Into::into)
                }
                Some((name, object)) => {
                    let settled = match object.tenure.as_ref().filter(|tenure| tenure.is_movable) {
                        Some(tenure) => self.settle_copy(&member, volume, name, tenure).await,
                        None => Ok(()),
                    };
                    let has_debt = debts.contains_key(&volume.id);
                    settled
                        .and(self.reconcile_notes(&member, volume, (name, object), has_debt).await)
                }
                None if debts.get(&volume.id).is_some_and(is_owed)
                    || (volume.state == INCOMING && volume.idle_seconds > grace.as_secs()) =>
                {
                    // The cache may not have a PV that was just adopted or restored.
                    let handles = fresh_handles.get_or_try_init(|| self.read_handles()).await?;
                    if handles.contains(&volume.id) {
                        continue;
                    }
                    let message = format!(
                        "the copy of {} goes into quarantine, since the volume was deleted",
                        volume.id
                    );
                    self.events.normal(&events::node(node), "OrphanQuarantined", message);
                    member.forsake(&volume.id).await.map_err(Into::into)
                }
                None if is_overdue && volume.provisional => {
                    self.quarantine_if_unwanted(&member, volume).await
                }
                None => {
                    kept.extend(is_overdue.then_some(volume));
                    Ok(())
                }
            };
            outcome = outcome.and(swept);
        }
        self.note_kept(node, kept);
        outcome = outcome.and(self.delete_abandoned_snapshots(&member).await);
        outcome.map(|()| Next::After(grace.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)))
    }

    async fn read_handles(&self) -> Result<HashSet<String>> {
        let handle = |object| Some(Volume::of(&object)?.handle);
        Ok(api::list(&self.volume_api(), Default::default(), handle).await?.into_iter().collect())
    }

    async fn delete_abandoned_snapshots(&self, member: &Member) -> Result<()> {
        let listed = member
            .answer(member.csi().list_snapshots(holdfast_csi::v1::ListSnapshotsRequest::default()))
            .await?;
        if !listed.entries.is_empty() {
            let debts = debts::read(self.client).await?;
            let ids =
                listed.entries.into_iter().filter_map(|entry| Some(entry.snapshot?.snapshot_id));
            let is_owed = |id: &String| {
                debts.contains_key(id)
                    || VolumeId::parse(id)
                        .is_some_and(|id| debts.contains_key(&debts::of_unseen_snapshot(id.key())))
            };
            for id in ids.filter(is_owed) {
                member.delete_snapshot(&id).await?;
            }
        }
        Ok(())
    }

    /// A read that fails ends this with an error: it does not say that anything is gone.
    async fn quarantine_if_unwanted(&self, member: &Member, volume: &VolumeReport) -> Result<()> {
        let key = format!("{}/{}", volume.claim_namespace, volume.claim_name);
        let Some(_turn) = self.take_turn(vec![key.clone()]) else { return Ok(()) };
        let claim = self.read_claim(&key).await?.filter(|claim| volume_name(claim) == volume.name);
        let object = self.volume_api().get_opt(&volume.name).await?;
        if object.as_ref().and_then(Volume::of).is_some_and(|object| object.handle == volume.id) {
            return Ok(());
        }
        // It may wait for the copy of another of its Pod's volumes, and copying it again takes long.
        let is_awaited = |claim: &PersistentVolumeClaim| {
            claim.annotations().get(SELECTED_NODE) == Some(&member.node)
                && claim.spec.as_ref().is_some_and(|spec| named(&spec.volume_name).is_none())
        };
        if object.is_none() && claim.as_ref().is_some_and(is_awaited) {
            return Ok(());
        }
        // A claim that still waits may need this very room, for a new volume.
        let still_waits = object.is_none()
            && claim
                .and_then(|claim| claim.spec)
                .is_some_and(|spec| named(&spec.volume_name).is_none());
        member
            .quarantine_orphan(
                &volume.id,
                still_waits.then_some(self.controller.settings.orphan_grace_period),
            )
            .await?;
        let message = format!("{} is in quarantine: the claim {key} never took it", volume.id);
        self.events.normal(&events::node(&member.node), "OrphanQuarantined", message);
        self.queues.provision.add(&key);
        Ok(())
    }

    fn note_kept(&self, node: &str, volumes: Vec<&VolumeReport>) {
        let mut kept = self.orphans.kept.borrow_mut();
        let known = kept.remove(node).unwrap_or_default();
        for volume in volumes.iter().filter(|volume| !known.contains(&volume.id)) {
            let VolumeReport { id, claim_namespace, claim_name, .. } = volume;
            let message = format!(
                "{id}, made for the claim {claim_namespace}/{claim_name}, has no PV and is kept; \
                 run `kubectl holdfast adopt`, or delete it on the node with `holdfast volume delete`"
            );
            self.events.warning(&events::node(node), "VolumeWithoutPV", message);
        }
        if !volumes.is_empty() {
            kept.insert(node.to_owned(), volumes.iter().map(|volume| volume.id.clone()).collect());
        }
        let count = kept.values().map(HashSet::len).sum();
        self.controller.gauges.volumes_without_pv.store(count, Ordering::Relaxed);
    }
}
