//! What the agents report, joined with what the orchestrator knows.
//!
//! Programs rely on these types as JSON: fields may be added, never changed or removed.

use std::collections::{BTreeMap, HashMap, HashSet};

use holdfast_model::state_name::QUARANTINED;
use serde::Serialize;

use super::NodeReport;
use crate::migration::out_of_date;
use holdfast_peer::proto::{Pool, VolumeReport};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRow {
    pub node: String,
    /// Unknown while the node's agent cannot be reached.
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub size_bytes: Option<u64>,
    pub reserve_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub volumes: Option<usize>,
    pub healthy: bool,
    pub problems: Vec<String>,
}

impl PoolRow {
    pub fn all_of(node: &NodeReport) -> Vec<Self> {
        let blank = || Self {
            node: node.name.clone(),
            problems: node.problem.iter().cloned().collect(),
            ..Self::default()
        };
        let row = |pool: &Pool| {
            let mut named = Self { name: Some(pool.name.clone()), ..blank() };
            named.problems.extend(Some(pool.problem.clone()).filter(|problem| !problem.is_empty()));
            if pool.uuid.is_empty() {
                return named;
            }
            let volumes = node.volumes.iter().filter(|volume| volume.pool == pool.name).count();
            Self {
                uuid: Some(pool.uuid.clone()),
                size_bytes: Some(pool.size_bytes),
                reserve_bytes: Some(pool.reserve_bytes),
                available_bytes: Some(pool.available_bytes),
                volumes: node.problem.is_none().then_some(volumes),
                healthy: named.problems.is_empty(),
                ..named
            }
        };
        if node.pools.is_empty() { vec![blank()] } else { node.pools.iter().map(row).collect() }
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeRow {
    pub id: String,
    /// The pool that has its current copy.
    #[serde(skip)]
    pub owner: Option<uuid::Uuid>,
    /// The epoch of that ownership, if the volume follows its workload.
    #[serde(skip)]
    pub epoch: Option<u64>,
    pub namespace: Option<String>,
    pub claim: Option<String>,
    pub persistent_volume: Option<String>,
    /// The orchestrator's.
    pub phase: Option<String>,
    pub node: Option<String>,
    pub pool: Option<String>,
    pub state: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub failover_mode: Option<String>,
    pub size_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    /// Of a mounted filesystem.
    pub used_bytes: Option<u64>,
    pub mounted: Option<bool>,
    /// When it last restarted empty, where no event tells that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub emptied_at: Option<String>,
    /// Those in force, with the defaults.
    pub parameters: Option<BTreeMap<String, String>>,
    /// The node that last had it, while none that can be reached does.
    pub last_node: Option<String>,
    /// `NAMESPACE/NAME` of the claim that it had, if it has none now.
    pub former_claim: Option<String>,
    pub quarantined_until: Option<String>,
    pub quarantine_reason: Option<String>,
    pub healthy: bool,
    pub problems: Vec<String>,
}

fn known(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotRow {
    pub id: String,
    /// Of its VolumeSnapshot, as is the name.
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// The id of its volume, and that volume's claim if it still has one.
    pub source: Option<String>,
    pub source_claim: Option<String>,
    pub node: Option<String>,
    pub pool: Option<String>,
    pub size_bytes: Option<u64>,
    pub taken_bytes: Option<u64>,
    pub created_at: Option<String>,
    pub healthy: bool,
    pub problems: Vec<String>,
}

impl SnapshotRow {
    pub fn all_of(node: &NodeReport) -> impl Iterator<Item = Self> {
        node.snapshots.iter().flatten().map(|snapshot| Self {
            id: snapshot.id.clone(),
            source: known(&snapshot.source),
            node: Some(node.name.clone()),
            pool: known(&snapshot.pool),
            size_bytes: Some(snapshot.size_bytes),
            taken_bytes: Some(snapshot.taken_bytes),
            created_at: known(&snapshot.created_at),
            healthy: snapshot.problems.is_empty(),
            problems: snapshot.problems.clone(),
            ..Self::default()
        })
    }
}

impl VolumeRow {
    fn with(self, node: &NodeReport, volume: &VolumeReport) -> Self {
        let mut problems = volume.problems.clone();
        if self.phase.is_some() && volume.state == QUARANTINED {
            problems
                .push("it is in quarantine; bring it back with `holdfast volume undelete`".into());
        }
        Self {
            id: volume.id.clone(),
            node: Some(node.name.clone()),
            pool: known(&volume.pool),
            state: known(&volume.state),
            kind: known(&volume.r#type),
            failover_mode: known(&volume.failover_mode),
            size_bytes: Some(volume.size_bytes).filter(|size| *size > 0).or(self.size_bytes),
            allocated_bytes: Some(volume.allocated_bytes),
            used_bytes: volume.used_bytes,
            mounted: Some(volume.mounted),
            parameters: Some(volume.parameters.clone().into_iter().collect()),
            last_node: None,
            quarantined_until: known(&volume.quarantined_until),
            quarantine_reason: known(&volume.quarantine_reason),
            healthy: problems.is_empty(),
            problems,
            ..self
        }
    }
}

/// The rows that the orchestrator knows, by claim, and then a row for each other volume or copy.
pub fn join(mut rows: Vec<VolumeRow>, nodes: &[NodeReport]) -> Vec<VolumeRow> {
    let reported =
        || nodes.iter().flat_map(|node| node.volumes.iter().map(move |volume| (node, volume)));
    let mut copies: HashMap<_, Vec<_>> = HashMap::new();
    reported().for_each(|found| copies.entry(&found.1.id).or_default().push(found));
    rows.sort_by(|one, other| (&one.namespace, &one.claim).cmp(&(&other.namespace, &other.claim)));
    let mut known = HashSet::new();
    let mut complete = |row: VolumeRow| {
        let is_owner =
            |node: &NodeReport| node.pools.iter().any(|pool| pool.uuid.parse().ok() == row.owner);
        let its = copies.get(&row.id).map_or(&[][..], Vec::as_slice);
        let newer =
            row.epoch.and_then(|epoch| its.iter().find(|(_, copy)| copy.is_ahead_of(epoch)));
        let mut row = match its.iter().find(|(node, _)| is_owner(node)) {
            Some((node, volume)) => {
                known.insert((&node.name, &volume.id));
                row.with(node, volume)
            }
            None => row,
        };
        if let Some((node, _)) = newer {
            row.problems.insert(0, out_of_date(&node.name));
            row.healthy = false;
        }
        row
    };
    let mut rows: Vec<_> = rows.into_iter().map(&mut complete).collect();
    let others = reported().filter(|(node, volume)| !known.contains(&(&node.name, &volume.id)));
    rows.extend(others.map(|(node, volume)| VolumeRow::default().with(node, volume)));
    rows
}
