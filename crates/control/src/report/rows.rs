//! These rows join what the agents report with what the orchestrator knows.
//!
//! Programs rely on these types as JSON: fields may be added, never changed or removed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use holdfast_model::state_name::{JOURNAL, QUARANTINED};
use holdfast_model::text::{duration, time};
use serde::Serialize;

use super::{LastBackup, NodeReport};
use crate::migration::out_of_date;
use holdfast_peer::proto::{Pool, StandbyReport, VolumeReport};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRow {
    pub node: String,
    /// The name is unknown while the node's agent cannot be reached.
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
            named.problems.extend(non_empty(&pool.problem));
            if pool.uuid.is_empty() {
                return named;
            }
            let volumes = node
                .volumes
                .iter()
                .filter(|volume| volume.pool == pool.name && volume.state != JOURNAL)
                .count();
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
    /// This pool has the volume's current copy.
    #[serde(skip)]
    pub owner: Option<uuid::Uuid>,
    /// This is the epoch of the ownership, where the orchestrator stores one.
    #[serde(skip)]
    pub epoch: Option<u64>,
    pub namespace: Option<String>,
    pub claim: Option<String>,
    pub persistent_volume: Option<String>,
    /// This is the volume's phase in the orchestrator.
    pub phase: Option<String>,
    pub node: Option<String>,
    pub pool: Option<String>,
    pub state: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub failover_mode: Option<String>,
    pub size_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    /// This is known only for a mounted filesystem.
    pub used_bytes: Option<u64>,
    pub mounted: Option<bool>,
    /// This is when the volume last restarted empty, on an orchestrator that has no events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub emptied_at: Option<String>,
    /// The volume last restarted from a standby of this instant, on such an orchestrator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub promoted_from: Option<String>,
    /// These pools have the volume's standbys.
    #[serde(skip)]
    pub standby_pools: Vec<uuid::Uuid>,
    /// This is set if the volume has a standby, or should have one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby: Option<StandbyRow>,
    /// This is set if the volume has been backed up, or should have been.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<LastBackup>,
    /// These are the parameters in force, including the defaults.
    pub parameters: Option<BTreeMap<String, String>>,
    /// This is the node that last had the volume, if no reachable node has it now.
    pub last_node: Option<String>,
    /// This is the `NAMESPACE/NAME` of the volume's former claim, if it has none now.
    pub former_claim: Option<String>,
    pub quarantined_until: Option<String>,
    pub quarantine_reason: Option<String>,
    pub healthy: bool,
    pub problems: Vec<String>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StandbyRow {
    pub node: Option<String>,
    /// The standby has all that was written before this time.
    pub instant: Option<String>,
    /// Only the volume's own node knows the lag, since an idle volume needs no commits.
    pub lag_seconds: Option<u64>,
}

impl StandbyRow {
    fn of(node: &NodeReport, standby: &StandbyReport) -> Self {
        Self {
            node: Some(node.name.clone()),
            instant: standby.instant.map(time),
            lag_seconds: None,
        }
    }
}

impl fmt::Display for StandbyRow {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Some(node) = &self.node else { return formatter.write_str("none") };
        match (self.lag_seconds.map(Duration::from_secs), &self.instant) {
            (Some(lag), _) => write!(formatter, "{node}, {} behind", duration::rough(lag)),
            (None, Some(instant)) => write!(formatter, "{node}, as of {instant}"),
            (None, None) => write!(formatter, "{node}, no commit yet"),
        }
    }
}

fn time(unix_millis: u64) -> String {
    time::rfc3339(time::from_unix_millis(unix_millis))
}

fn non_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotRow {
    pub id: String,
    /// The namespace and the name are those of the VolumeSnapshot.
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// The source is the id of the snapshot's volume. `source_claim` is that volume's claim, if it
    /// still has one.
    pub source: Option<String>,
    pub source_claim: Option<String>,
    /// This is the id of the group snapshot that this is a member of.
    pub group_id: Option<String>,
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
            source: non_empty(&snapshot.source),
            group_id: non_empty(&snapshot.group_id),
            node: Some(node.name.clone()),
            pool: non_empty(&snapshot.pool),
            size_bytes: Some(snapshot.size_bytes),
            taken_bytes: Some(snapshot.taken_bytes),
            created_at: non_empty(&snapshot.created_at),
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
            pool: non_empty(&volume.pool),
            state: non_empty(&volume.state),
            kind: non_empty(&volume.r#type),
            failover_mode: non_empty(&volume.failover_mode),
            size_bytes: Some(volume.size_bytes).filter(|size| *size > 0).or(self.size_bytes),
            allocated_bytes: Some(volume.allocated_bytes),
            used_bytes: volume.used_bytes,
            mounted: Some(volume.mounted),
            parameters: Some(volume.parameters.clone().into_iter().collect()),
            last_node: None,
            standby: match (&volume.protection, &volume.standby) {
                (Some(protection), _) => Some(StandbyRow {
                    node: non_empty(&protection.node),
                    instant: protection.instant.map(time),
                    lag_seconds: protection.lag_seconds,
                }),
                (None, standby) => standby.as_ref().map(|standby| StandbyRow::of(node, standby)),
            },
            backup: volume.backup.as_ref().map(LastBackup::from),
            quarantined_until: non_empty(&volume.quarantined_until),
            quarantine_reason: non_empty(&volume.quarantine_reason),
            healthy: problems.is_empty(),
            problems,
            ..self
        }
    }
}

/// Returns the orchestrator's rows, sorted by claim, and then a row for each other volume or copy.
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
        let own_copies = copies.get(&row.id).map_or(&[][..], Vec::as_slice);
        let newer =
            row.epoch.and_then(|epoch| own_copies.iter().find(|(_, copy)| copy.is_ahead_of(epoch)));
        let mut row = match own_copies.iter().find(|(node, _)| is_owner(node)) {
            Some((node, volume)) => {
                known.insert((&node.name, &volume.id));
                row.with(node, volume)
            }
            None => row,
        };
        let pools = std::mem::take(&mut row.standby_pools);
        let is_listed = |node: &NodeReport| {
            node.pools.iter().any(|pool| pool.uuid.parse().is_ok_and(|uuid| pools.contains(&uuid)))
        };
        let mut standbys: Vec<_> = own_copies
            .iter()
            .filter_map(|(node, copy)| {
                Some((*node, *copy, copy.standby.as_ref().filter(|_| is_listed(node))?))
            })
            .collect();
        standbys.sort_by_key(|(.., standby)| std::cmp::Reverse(standby.instant));
        for (node, copy, standby) in standbys {
            known.insert((&node.name, &copy.id));
            row.standby.get_or_insert_with(|| StandbyRow::of(node, standby));
        }
        if let Some((node, _)) = newer {
            row.problems.insert(0, out_of_date(&node.name));
            row.healthy = false;
        }
        row
    };
    let mut rows: Vec<_> = rows.into_iter().map(&mut complete).collect();
    let others = reported().filter(|(node, volume)| {
        !known.contains(&(&node.name, &volume.id)) && volume.state != JOURNAL
    });
    rows.extend(others.map(|(node, volume)| VolumeRow::default().with(node, volume)));
    rows
}
