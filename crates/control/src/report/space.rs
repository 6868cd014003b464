//! These rows show what takes up the space of a pool.
//!
//! Programs rely on this as JSON: fields may be added, never changed or removed.

use holdfast_model::state_name::QUARANTINED;
use serde::Serialize;

use super::{NodeReport, PoolRow};
use holdfast_peer::proto::{Pool, VolumeReport};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SpaceRow {
    pub node: String,
    pub pool: Option<String>,
    pub size_bytes: Option<u64>,
    pub volume_bytes: Option<u64>,
    pub snapshot_bytes: Option<u64>,
    pub quarantine_bytes: Option<u64>,
    pub reserve_bytes: Option<u64>,
    /// This space is used by other files and other pools, or has yet to be zeroed.
    pub other_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub problems: Vec<String>,
}

impl SpaceRow {
    pub fn all_of(node: &NodeReport) -> Vec<Self> {
        let row = |PoolRow { node: name, name: pool, problems, .. }| {
            let is_same = |one: &&Pool| Some(&one.name) == pool.as_ref() && !one.uuid.is_empty();
            let known = node.pools.iter().find(is_same).filter(|_| node.problem.is_none());
            let figures = known.map(|pool| Self::of(node, pool)).unwrap_or_default();
            Self { node: name, pool, problems, ..figures }
        };
        PoolRow::all_of(node).into_iter().map(row).collect()
    }

    fn of(node: &NodeReport, pool: &Pool) -> Self {
        let all = || node.volumes.iter().chain(node.snapshots.iter().flatten());
        let sum = |bytes: &dyn Fn(&VolumeReport) -> u64| {
            all().filter(|one| one.pool == pool.name).map(bytes).fold(0, u64::saturating_add)
        };
        let taken_by = |counts: fn(&VolumeReport) -> bool| {
            sum(&|one| if counts(one) { one.taken_bytes.max(one.allocated_bytes) } else { 0 })
        };
        let rest = |parts: &[u64]| parts.iter().copied().fold(pool.size_bytes, u64::saturating_sub);
        let unexplained = rest(&[taken_by(|_| true), pool.reserve_bytes, pool.available_bytes]);
        // When nothing is available, other users of the disk may have taken part of the reserve
        // too.
        let measured = rest(&[pool.free_bytes, sum(&|one| one.allocated_bytes)]);
        let other = if pool.available_bytes == 0 { unexplained.max(measured) } else { unexplained };
        Self {
            size_bytes: Some(pool.size_bytes),
            volume_bytes: Some(taken_by(|one| !one.snapshot && one.state != QUARANTINED)),
            snapshot_bytes: node.snapshots.as_ref().map(|_| taken_by(|one| one.snapshot)),
            quarantine_bytes: Some(taken_by(|one| one.state == QUARANTINED)),
            reserve_bytes: Some(pool.reserve_bytes),
            other_bytes: Some(other),
            available_bytes: Some(pool.available_bytes),
            ..Self::default()
        }
    }
}
