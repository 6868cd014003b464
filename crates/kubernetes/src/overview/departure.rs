//! This module lists what a node still holds while it is drained, and abandons a claim whose node
//! is lost.

use std::collections::{HashMap, HashSet};

use holdfast_control::report::NodeReport;
use holdfast_csi::topology::pool_of_key;
use holdfast_model::state_name::{INCOMING, JOURNAL, QUARANTINED, STANDBY};
use holdfast_peer::proto::VolumeReport;
use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use super::Overview;
use crate::api;
use crate::error::{Error, Result};
use crate::facts::{Volume, bound_volume};
use crate::moves::Status;
use crate::owner_record::{self, ABANDONED};
use crate::pods::{claims_of, has_ended, is_running, is_tied_to_its_node};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Prospect {
    /// The volume is being moved, or a Pod on another node is about to ask for it.
    Moving,
    /// A Pod on this node still uses the volume, or it is still mounted there.
    InUse,
    /// This is an availability volume that no Pod on another node wants.
    Unwanted,
    /// This is a durability volume.
    Stays,
    /// This is a volume with no claim, or a snapshot. It is listed only before a wipe.
    Unclaimed,
    /// Part of what the node holds is not known. This is listed only before a wipe.
    #[default]
    Unknown,
    /// This is a deleted volume or an old copy. It is listed only before a wipe, and does not
    /// prevent one.
    Quarantined,
    /// This is the standby of a volume whose own node has it. It is listed only before a wipe, and
    /// does not prevent one.
    Standby,
}

impl Prospect {
    pub fn is_safe(self, to_wipe: bool) -> bool {
        matches!(self, Self::Quarantined | Self::Standby) || (self == Self::Stays && !to_wipe)
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Remaining {
    /// The claim is given as `NAMESPACE/NAME`, and is empty if the volume has none.
    pub claim: String,
    pub prospect: Prospect,
    pub size_bytes: u64,
    pub copied_bytes: u64,
    /// If the prospect is unknown, this holds the reason instead of an id.
    pub id: String,
    pub snapshot: bool,
    /// Waiting may change the prospect.
    #[serde(skip)]
    pub is_changing: bool,
}

impl Remaining {
    fn unclaimed(id: &str, prospect: Prospect) -> Self {
        Self { id: id.to_owned(), prospect, ..Self::default() }
    }
}

/// A user is a Pod that has claims and a node, and has not ended.
struct User {
    claims: Vec<String>,
    node: String,
    is_running: bool,
    /// A drain leaves a DaemonSet's Pods, and static ones.
    outlasts_a_drain: bool,
}

/// Returns what the node has besides the bound volumes that it owns. `elsewhere` has the ids of
/// those that another node owns.
fn others_on(
    (node, report): (&NodeReport, &[NodeReport]),
    owned: &[Remaining],
    elsewhere: &HashSet<String>,
    to_wipe: bool,
) -> Vec<Remaining> {
    let has_current_copy = |standby: &VolumeReport| {
        let is_current = |copy: &VolumeReport| {
            copy.id == standby.id && copy.protection.is_some() && copy.epoch >= standby.epoch
        };
        elsewhere.contains(&standby.id)
            && report.iter().flat_map(|other| &other.volumes).any(is_current)
    };
    let row = |copy: &VolumeReport| {
        let prospect = match &*copy.state {
            _ if owned.iter().any(|volume| volume.id == copy.id) => return None,
            _ if copy.mounted => Prospect::InUse,
            _ if !to_wipe || copy.provisional => return None,
            QUARANTINED => Prospect::Quarantined,
            JOURNAL => return None,
            STANDBY if has_current_copy(copy) => Prospect::Standby,
            // A copy that is ready may be newer than the PV says, and otherwise is soon in quarantine.
            INCOMING if elsewhere.contains(&copy.id) => return None,
            _ => Prospect::Unclaimed,
        };
        Some(Remaining {
            size_bytes: copy.size_bytes,
            snapshot: copy.snapshot,
            ..Remaining::unclaimed(&copy.id, prospect)
        })
    };
    let mut rows: Vec<_> =
        node.volumes.iter().chain(node.snapshots.iter().flatten()).filter_map(row).collect();
    let unlisted = (node.problem.is_none() && node.snapshots.is_none())
        .then_some("its snapshots cannot be listed; upgrade Holdfast");
    let failed =
        node.pools.iter().filter(|pool| pool.uuid.is_empty()).map(|pool| pool.problem.as_str());
    let doubts = node.problem.as_deref().into_iter().chain(failed).chain(unlisted);
    rows.extend(doubts.filter(|_| to_wipe).map(|why| Remaining::unclaimed(why, Prospect::Unknown)));
    rows
}

/// A claim is stranded if its volume's owner is not live.
pub struct Stranded {
    volume: PersistentVolume,
    pub is_movable: bool,
    pub has_standby: bool,
}

impl Overview {
    /// Returns the bound volumes that this node owns, and any other that is mounted there. With
    /// `to_wipe`, it also returns everything else that the node holds.
    pub async fn remaining_on(&self, name: &str, to_wipe: bool) -> Result<Vec<Remaining>> {
        let node = self.require_node(Some(name)).await?.unwrap_or_default();
        let is_cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
        let mut pools: Vec<_> = node.labels().keys().filter_map(|key| pool_of_key(key)).collect();
        let report = self.report().await?;
        let absent = NodeReport {
            problem: (!pools.is_empty()).then(|| "it has pools, and runs no agent".to_owned()),
            snapshots: Some(Vec::new()),
            ..NodeReport::default()
        };
        let here = report.iter().find(|node| node.name == name).unwrap_or(&absent);
        pools.extend(here.pools.iter().filter_map(|pool| pool.uuid.parse::<Uuid>().ok()));
        let may_hide_mounts =
            here.problem.is_some() || here.pools.iter().any(|pool| pool.uuid.is_empty());
        let mut elsewhere = HashSet::new();
        let is_here = |object: PersistentVolume| {
            let Volume { record, claim, phase, handle: id, .. } = Volume::of(&object)?;
            let record = record.filter(|_| phase == "Bound")?;
            if !pools.contains(&record.ownership.pool) {
                elsewhere.insert(id);
                return None;
            }
            let size_bytes = crate::quantity::storage(object.spec?.capacity.as_ref()).unwrap_or(0);
            let copies = report.iter().flat_map(|node| &node.volumes).filter(|copy| copy.id == id);
            let copied_bytes = copies.map(|copy| copy.copied_bytes).max().unwrap_or(0);
            let prospect = if record.is_movable { Prospect::Unwanted } else { Prospect::Stays };
            Some(Remaining {
                claim: claim?,
                size_bytes,
                copied_bytes,
                ..Remaining::unclaimed(&id, prospect)
            })
        };
        let mut remaining = api::list_all(&self.0, is_here).await?;
        let mut users: HashMap<String, Vec<_>> = HashMap::new();
        for volume in &mut remaining {
            let Some((namespace, claim)) = volume.claim.split_once('/') else { continue };
            if !users.contains_key(namespace) {
                users.insert(namespace.to_owned(), self.users_in(namespace).await?);
            }
            let in_namespace = users.get(namespace).into_iter().flatten();
            let its = in_namespace.filter(|user| user.claims.iter().any(|own| own == claim));
            let (local, remote): (Vec<_>, Vec<_>) = its.partition(|user| user.node == name);
            let is_mounted = here.volumes.iter().any(|copy| copy.id == volume.id && copy.mounted);
            if local.iter().any(|user| user.is_running) {
                // Nothing ends such a Pod but a drain, which begins with a cordon.
                let will_end = is_cordoned && local.iter().all(|user| !user.outlasts_a_drain);
                (volume.prospect, volume.is_changing) = (Prospect::InUse, will_end);
            } else if (volume.prospect == Prospect::Unwanted
                && !(local.is_empty() && remote.is_empty()))
                || self.is_being_moved(namespace, claim).await?
            {
                (volume.prospect, volume.is_changing) = (Prospect::Moving, true);
            } else if is_mounted || (may_hide_mounts && !local.is_empty()) {
                (volume.prospect, volume.is_changing) = (Prospect::InUse, !local.is_empty());
            }
        }
        remaining.extend(others_on((here, &report), &remaining, &elsewhere, to_wipe));
        Ok(remaining)
    }

    async fn is_being_moved(&self, namespace: &str, claim: &str) -> Result<bool> {
        let claim = Api::namespaced(self.0.clone(), namespace).get_opt(claim).await?;
        Ok(claim.as_ref().and_then(Status::of).is_some_and(|status| !status.phase.has_ended()))
    }

    async fn users_in(&self, namespace: &str) -> Result<Vec<User>> {
        let user = |pod: Pod| {
            let (claims, is_running) = (claims_of(&pod).collect(), is_running(&pod));
            let outlasts_a_drain = is_tied_to_its_node(&pod);
            let has_ended = has_ended(&pod);
            let node = pod.spec?.node_name?;
            (!has_ended).then_some(User { claims, node, is_running, outlasts_a_drain })
        };
        api::list(&Api::namespaced(self.0.clone(), namespace), ListParams::default(), user).await
    }

    pub async fn stranded(&self, namespace: Option<&str>, name: &str) -> Result<Stranded> {
        let claim = self.claim(namespace, name).await?;
        let refuse = |why| Error::NotStranded { name: claim.name_any(), why };
        let name = bound_volume(&claim).ok_or_else(|| refuse("it has no volume"))?;
        let volume = Api::<PersistentVolume>::all(self.0.clone()).get(name).await?;
        let record = Volume::of(&volume).and_then(|ours| ours.record);
        let record = record.ok_or_else(|| refuse("its volume is not Holdfast's"))?;
        if record.silent_since.is_none() {
            let why = "its node is not silent; to be rid of the volume, delete the claim";
            return Err(refuse(why));
        }
        let has_standby = record.ownership.standbys().next().is_some();
        Ok(Stranded { volume, is_movable: record.is_movable, has_standby })
    }

    /// Fails if the PV has changed since it was found stranded, as when its node is back.
    pub async fn abandon(&self, Stranded { volume, .. }: &Stranded) -> Result<()> {
        owner_record::annotate(&self.0, volume, json!({ABANDONED: Timestamp::now()})).await
    }
}
