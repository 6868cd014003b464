//! A PV stores its volume's owner and parameters in attributes and annotations.

use std::collections::BTreeMap;

use holdfast_csi::owner::LEDGER_KEY;
use holdfast_model::parameters::{Key, Parameters};
use holdfast_model::{Ownership, VolumeId};
use k8s_openapi::api::core::v1::PersistentVolume;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::api;
use crate::error::Result;

/// This volume attribute has the parameters that the volume was made with, in JSON. The other keys
/// here are annotations.
pub const PARAMETERS: &str = "holdfast.csi/parameters";
/// This has the current parameters, once they have been changed.
pub const CHANGED_PARAMETERS: &str = "holdfast.csi/changed-parameters";
/// This has the ownership. If it is absent, the volume is in the pool that made it.
pub const OWNER: &str = "holdfast.csi/owner";
/// This names the node on which the owner's pool was last seen. It is only informative.
pub const LAST_NODE: &str = "holdfast.csi/last-node";
pub const SILENT_SINCE: &str = "holdfast.csi/silent-since";
/// This says that an operator has given up on the owner.
pub const ABANDONED: &str = "holdfast.csi/abandoned";
/// This has the ownership that an operator wants to end by promoting the standby.
pub const PROMOTE: &str = "holdfast.csi/promote";
/// This has a pool that an operator wants the volume's standby to leave.
pub const STANDBY_LEAVES: &str = "holdfast.csi/standby-leaves";
/// This has the time at which each node could not take the volume, in JSON.
pub const REFUSED_BY: &str = "holdfast.csi/refused-by";
const REFUSAL_COUNTS_SECONDS: i64 = 600;

#[derive(Clone, Debug, PartialEq)]
pub struct OwnerRecord {
    pub id: VolumeId,
    pub ownership: Ownership,
    /// The volume follows its Pod to another node.
    pub is_movable: bool,
    pub moves_on_drain: bool,
    pub timeouts: Parameters,
    pub silent_since: Option<Timestamp>,
    pub is_abandoned: bool,
    /// The volume has a standby, or asks for one.
    pub is_protected: bool,
    pub promotion: Option<Ownership>,
    pub standby_leaves: Option<Uuid>,
}

impl OwnerRecord {
    /// Returns whether a promotion has been asked for, and has not swapped the ownership yet.
    pub fn is_being_promoted(&self) -> bool {
        self.promotion.is_some_and(|old| old.since == self.ownership.since)
    }

    /// Returns `None` if the PV's handle, owner or parameters cannot be read, so that nothing is
    /// done on a guess.
    pub fn of(volume: &PersistentVolume) -> Option<Self> {
        let id = VolumeId::parse(&volume.spec.as_ref()?.csi.as_ref()?.volume_handle)?;
        let annotation = |key| volume.annotations().get(key);
        let is_movable = attribute(volume, LEDGER_KEY).is_some();
        let ownership: Ownership = match annotation(OWNER) {
            Some(text) => text.parse().ok()?,
            None => Ownership::first(id),
        };
        let parameters = parameters(volume)?;
        Some(Self {
            id,
            ownership,
            is_movable,
            moves_on_drain: parameters.moves_on_drain(),
            timeouts: parameters.timeouts(),
            silent_since: annotation(SILENT_SINCE).and_then(|time| time.parse().ok()),
            is_abandoned: annotation(ABANDONED).is_some(),
            is_protected: parameters.standby_every().is_some() || ownership.standbys().count() > 0,
            promotion: annotation(PROMOTE).and_then(|text| text.parse().ok()),
            standby_leaves: annotation(STANDBY_LEAVES).and_then(|pool| pool.parse().ok()),
        })
    }

    /// Returns whether a copy may have an epoch to catch up with. A durability volume has none
    /// until a move of it has been tried, or it has had a standby.
    pub fn has_epochs(&self) -> bool {
        self.is_movable || self.ownership.epoch > 1
    }
}

pub fn attribute<'a>(volume: &'a PersistentVolume, key: &str) -> Option<&'a String> {
    volume.spec.as_ref()?.csi.as_ref()?.volume_attributes.as_ref()?.get(key)
}

pub fn parameters(volume: &PersistentVolume) -> Option<Parameters> {
    let text = volume.annotations().get(CHANGED_PARAMETERS).or(attribute(volume, PARAMETERS));
    let pairs: BTreeMap<String, String> =
        text.map_or(Some(BTreeMap::new()), |text| serde_json::from_str(text).ok())?;
    Parameters::parse(pairs).ok()
}

/// Returns the nodes that have lately had no capacity for the volume.
pub fn refusals(volume: &PersistentVolume) -> BTreeMap<String, Timestamp> {
    let text = volume.annotations().get(REFUSED_BY);
    let mut all: BTreeMap<String, Timestamp> =
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    all.retain(|_, at| Timestamp::now().duration_since(*at).as_secs() < REFUSAL_COUNTS_SECONDS);
    all
}

/// Stores the next ownership, and fails if the PV has changed since it was read. `place` has the
/// names of the owner's node and pool.
pub async fn swap(
    client: &Client,
    volume: &PersistentVolume,
    next: Ownership,
    place: Option<(&str, &str)>,
) -> Result<()> {
    let mut changes = json!({OWNER: next.to_string()});
    if let Some((node, pool)) = place {
        changes[LAST_NODE] = json!(node);
        // The replacement of a lost volume is made in the pool that the parameters name.
        if let Some(before) = parameters(volume).filter(|before| before.pool_name() != pool) {
            let mut after = before.to_text();
            after.insert(Key::Pool.to_string(), pool.to_owned());
            changes[CHANGED_PARAMETERS] = json!(serde_json::to_string(&after)?);
        }
    }
    // What was known of the old owner says nothing of the new one.
    if next.since == next.epoch {
        [SILENT_SINCE, ABANDONED, REFUSED_BY]
            .into_iter()
            .for_each(|key| changes[key] = json!(null));
    }
    let leaves = volume.annotations().get(STANDBY_LEAVES).and_then(|pool| pool.parse().ok());
    if leaves.is_some_and(|pool| !next.has_standby_in(pool)) {
        changes[STANDBY_LEAVES] = json!(null);
    }
    annotate(client, volume, changes).await
}

/// Sets or removes annotations, and fails if the PV has changed since it was read.
pub async fn annotate(client: &Client, volume: &PersistentVolume, changes: Value) -> Result<()> {
    let changes = json!({"metadata": {"annotations": changes}});
    api::patch_if_unchanged(&api::all(client), volume, changes).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moved_volumes_pv_opens_whole() {
        let text = include_str!("../golden/persistent-volume-1-moved.json");
        let record = OwnerRecord::of(&serde_json::from_str(text).unwrap()).unwrap();
        assert_eq!((record.ownership.since, record.ownership.epoch), (2, 3));
        assert!(record.is_movable && record.is_abandoned && record.silent_since.is_some());
        assert_eq!(record.timeouts.lost_after().as_secs(), 90);
        assert_eq!(
            OwnerRecord::of(&serde_json::from_str(&text.replace("since=2", "since=two")).unwrap()),
            None
        );
    }
}
