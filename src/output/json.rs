//! This module defines the output of `-o json`. Programs rely on it, so fields may be added, but
//! never changed or removed.

use std::collections::BTreeMap;
use std::time::SystemTime;

use holdfast_control::report::{LastBackup, StandbyRow};
use holdfast_engine::{PoolStatus, VolumeStatus};
use holdfast_host::disk::Disk;
use holdfast_model::parameters::Key;
use holdfast_model::text::duration;
use holdfast_model::{Record, State, VolumeId};
use holdfast_pools::Verdict;
use serde::Serialize;

use super::time;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    pub id: String,
    pub name: Option<String>,
    pub pool: String,
    pub pool_uuid: String,
    pub state: &'static str,
    #[serde(rename = "type")]
    pub kind: Option<&'static str>,
    pub provisioning: Option<String>,
    pub size_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub filesystem_growth_pending: bool,
    pub created_at: Option<String>,
    /// This is the id of the snapshot or volume that it was made from.
    pub source: Option<String>,
    pub epoch: Option<u64>,
    pub provisional: bool,
    pub quarantined_until: Option<String>,
    pub quarantine_reason: Option<String>,
    pub parameters: BTreeMap<String, String>,
    pub pending_parameters: Option<BTreeMap<String, String>>,
    pub workload: BTreeMap<String, String>,
    pub device: Option<String>,
    /// This is `false` if the host caches the volume's data a second time.
    pub direct_io: Option<bool>,
    /// Only `volume show` has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed_blocks: Option<ChangedBlocks>,
    /// This is set for a standby, and for a volume that should have one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby: Option<StandbyRow>,
    /// This is set if the volume has been backed up, or should have been.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<LastBackup>,
    pub mounts: Vec<Mount>,
    pub healthy: bool,
    pub problems: Vec<String>,
}

/// This says how a copy of the volume in use finds what has changed.
#[derive(Serialize)]
pub struct ChangedBlocks {
    pub method: &'static str,
    pub reason: Option<String>,
}

impl ChangedBlocks {
    pub fn new(why_untracked: Option<String>) -> Self {
        let method = if why_untracked.is_some() { "hashes" } else { "tracking" };
        Self { method, reason: why_untracked }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub path: String,
    pub read_only: bool,
}

impl From<&VolumeStatus> for Volume {
    fn from(status: &VolumeStatus) -> Self {
        let record = status.record.as_ref();
        let quarantine = record.and_then(|record| match &record.state {
            State::Quarantined(quarantine) => Some(quarantine),
            _ => None,
        });
        let mount = |mount: &holdfast_engine::MountStatus| Mount {
            path: mount.path.to_string_lossy().into_owned(),
            read_only: mount.read_only,
        };
        Self {
            id: status.id.to_string(),
            name: record.map(|record| record.name.clone()),
            pool: status.pool_name.clone(),
            pool_uuid: status.pool_uuid.to_string(),
            state: status.state_name(),
            kind: record.map(|record| record.access.name()),
            provisioning: record.and_then(|record| record.parameters.text(Key::Provisioning)),
            size_bytes: record.map(|record| record.usable_bytes()),
            allocated_bytes: status.allocated_bytes,
            filesystem_growth_pending: record.is_some_and(|record| record.filesystem_lags()),
            created_at: record.map(|record| time(record.created_at)),
            source: record.and_then(|record| Some(record.source?.id().to_string())),
            epoch: record.map(|record| record.epoch),
            provisional: record.is_some_and(|record| record.provisional),
            quarantined_until: quarantine.map(|quarantine| time(quarantine.until)),
            quarantine_reason: quarantine.map(|quarantine| quarantine.reason.clone()),
            parameters: record.map(|record| record.parameters.to_text()).unwrap_or_default(),
            pending_parameters: record.and_then(|r| Some(r.changing_to.as_ref()?.to_text())),
            workload: record.map(|record| record.workload.clone()).unwrap_or_default(),
            device: status.device.as_ref().map(|path| path.to_string_lossy().into_owned()),
            direct_io: status.has_direct_io,
            changed_blocks: None,
            standby: match (&status.protection, record.and_then(Record::standby)) {
                (Some(protection), _) => Some(StandbyRow {
                    node: protection.assignment.node.clone(),
                    instant: protection.assignment.instant.map(time),
                    lag_seconds: protection.lag.map(|lag| lag.as_secs()),
                }),
                (None, standby) => standby.map(|standby| StandbyRow {
                    instant: standby.latest().map(|commit| time(commit.instant)),
                    ..StandbyRow::default()
                }),
            },
            backup: status
                .backup
                .as_ref()
                .map(|backup| (&holdfast_peer::wire::backup_report(backup)).into()),
            mounts: status.mounts.iter().map(mount).collect(),
            healthy: status.problems.is_empty(),
            problems: status.problems.iter().map(ToString::to_string).collect(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Deleted {
    id: String,
    state: &'static str,
    quarantined_until: Option<String>,
}

impl Deleted {
    pub fn new(id: VolumeId, kept_until: Option<SystemTime>) -> Self {
        let state = if kept_until.is_some() { "quarantined" } else { "deleted" };
        Self { id: id.to_string(), state, quarantined_until: kept_until.map(time) }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    pub name: String,
    pub location: String,
    pub uuid: Option<String>,
    pub size_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub reserve_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub available_thin_bytes: Option<u64>,
    pub wiping_bytes: Option<u64>,
    pub quarantine_for: String,
    pub keep_moved_for: String,
    pub healthy: bool,
    pub problems: Vec<String>,
}

impl From<&PoolStatus> for Pool {
    fn from(status: &PoolStatus) -> Self {
        let state = status.state.as_ref().ok();
        let capacity = state.map(|(_, capacity)| capacity);
        Self {
            name: status.spec.name.clone(),
            location: status.spec.location.to_string(),
            uuid: state.map(|(uuid, _)| uuid.to_string()),
            size_bytes: capacity.map(|pool| pool.total_bytes),
            free_bytes: capacity.map(|pool| pool.free_bytes),
            reserve_bytes: capacity.map(|pool| pool.reserve_bytes),
            available_bytes: capacity.map(|pool| pool.available_thick_bytes),
            available_thin_bytes: capacity.map(|pool| pool.available_thin_bytes),
            wiping_bytes: capacity.map(|pool| pool.wiping_bytes),
            quarantine_for: duration::exact(status.spec.quarantine_for),
            keep_moved_for: duration::exact(status.spec.keeps_moved_for()),
            healthy: status.problems().is_empty(),
            problems: status.problems(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedDisk {
    pub path: String,
    pub size_bytes: u64,
    pub model: String,
    pub rotational: bool,
    /// The action is `take`, `keep` or `pass over`.
    pub action: &'static str,
    pub pool: Option<String>,
    pub reason: Option<String>,
}

impl From<&(Disk, Verdict)> for PlannedDisk {
    fn from((disk, verdict): &(Disk, Verdict)) -> Self {
        let (action, pool, reason) = match verdict {
            Verdict::Take(pool) => ("take", Some(pool.clone()), None),
            Verdict::Member(pool) => ("keep", Some(pool.clone()), None),
            Verdict::PassOver(why) => ("pass over", None, Some(why.to_string())),
        };
        Self {
            path: disk.path().to_string_lossy().into_owned(),
            size_bytes: disk.size_bytes,
            model: disk.model.clone(),
            rotational: disk.is_rotational,
            action,
            pool,
            reason,
        }
    }
}
