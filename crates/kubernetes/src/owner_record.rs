//! What a PV stores about its volume's owner and parameters.

use std::collections::BTreeMap;

use holdfast_csi::owner::LEDGER_KEY;
use holdfast_model::parameters::Parameters;
use holdfast_model::{Ownership, VolumeId};
use k8s_openapi::api::core::v1::PersistentVolume;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::api;
use crate::error::Result;

/// Among the attributes: those that the volume was made with, in JSON.
pub const PARAMETERS: &str = "holdfast.csi/parameters";
/// The rest are annotations. This one has the parameters as they are since a change.
pub const CHANGED_PARAMETERS: &str = "holdfast.csi/changed-parameters";
/// Without it, the volume is in the pool that made it.
pub const OWNER: &str = "holdfast.csi/owner";
/// The node that had the owner's pool when that was last seen. It is only for people.
pub const LAST_NODE: &str = "holdfast.csi/last-node";
pub const SILENT_SINCE: &str = "holdfast.csi/silent-since";
/// An operator has given up on the owner.
pub const ABANDONED: &str = "holdfast.csi/abandoned";
/// By node, in JSON: when it could not take the volume.
pub const REFUSED_BY: &str = "holdfast.csi/refused-by";
const REFUSAL_COUNTS_SECONDS: i64 = 600;

#[derive(Clone, Debug, PartialEq)]
pub struct OwnerRecord {
    pub id: VolumeId,
    pub ownership: Ownership,
    /// It follows its Pod.
    pub is_movable: bool,
    pub timeouts: Parameters,
    pub silent_since: Option<Timestamp>,
    pub is_abandoned: bool,
}

impl OwnerRecord {
    /// `None` if its handle, owner or parameters cannot be read, so that nothing is done on a guess.
    pub fn of(volume: &PersistentVolume) -> Option<Self> {
        let id = VolumeId::parse(&volume.spec.as_ref()?.csi.as_ref()?.volume_handle)?;
        let note = |key| volume.annotations().get(key);
        let is_movable = attribute(volume, LEDGER_KEY).is_some();
        Some(Self {
            id,
            ownership: note(OWNER)
                .filter(|_| is_movable)
                .map_or(Some(Ownership::first(id)), |text| text.parse().ok())?,
            is_movable,
            timeouts: parameters(volume)?.timeouts(),
            silent_since: note(SILENT_SINCE).and_then(|time| time.parse().ok()),
            is_abandoned: note(ABANDONED).is_some(),
        })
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

/// The nodes that have lately had no room for it.
pub fn refusals(volume: &PersistentVolume) -> BTreeMap<String, Timestamp> {
    let text = volume.annotations().get(REFUSED_BY);
    let mut all: BTreeMap<String, Timestamp> =
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    all.retain(|_, at| Timestamp::now().duration_since(*at).as_secs() < REFUSAL_COUNTS_SECONDS);
    all
}

/// Fails if the PV has changed since it was read.
pub async fn swap(
    client: &Client,
    volume: &PersistentVolume,
    next: Ownership,
    node: Option<&str>,
) -> Result<()> {
    let mut notes = json!({OWNER: next.to_string()});
    node.inspect(|node| notes[LAST_NODE] = json!(node));
    // What was known of the old owner says nothing of the new one.
    if next.since == next.epoch {
        [SILENT_SINCE, ABANDONED, REFUSED_BY].into_iter().for_each(|key| notes[key] = json!(null));
    }
    annotate(client, volume, notes).await
}

pub async fn annotate(
    client: &Client,
    volume: &PersistentVolume,
    notes: serde_json::Value,
) -> Result<()> {
    let changes = api::if_unchanged(volume, json!({"metadata": {"annotations": notes}}));
    api::patch(&Api::all(client.clone()), volume, changes).await.map(drop)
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
