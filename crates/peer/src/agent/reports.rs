//! These functions convert the engine's types into the reports that the controller receives.

use holdfast_engine::{Assignment, BackupFault, Engine, Error, Listing, PoolStatus, VolumeStatus};
use holdfast_model::parameters::{Key, Parameters, workload};
use holdfast_model::stored::manifest;
use holdfast_model::text::time::{rfc3339, to_unix_millis};
use holdfast_model::{State, VolumeId, WantedAccess};
use holdfast_pools::PoolError;
use tonic::Status;

use super::sessions::Sessions;
use super::{Limits, read_error};
use crate::proto::*;

const PAGE_SIZE: usize = 500;

/// Returns whether another node might succeed where this one failed.
pub(super) fn is_node_specific(error: &Error) -> bool {
    matches!(
        error,
        Error::NoSpace { .. }
            | Error::TooLarge { .. }
            | Error::UnknownPool(_)
            | Error::UnknownRepository(_)
            | Error::PoolUnavailable { .. }
            | Error::Pool(_)
            | Error::Host(_)
            | Error::Unsuitable(_)
            | Error::CannotEncrypt(_)
            | Error::NoIoCgroup
            | Error::UnfitIoCgroup { .. }
    )
}

pub(super) fn state(engine: &Engine, changes: u64, limits: Limits) -> NodeState {
    let pool = |PoolStatus { spec, state }| match state {
        Ok((uuid, capacity)) => Pool {
            name: spec.name,
            uuid: uuid.to_string(),
            problem: capacity.problems.join("; "),
            size_bytes: capacity.total_bytes,
            reserve_bytes: capacity.reserve_bytes,
            available_bytes: capacity.available_thick_bytes,
            unconfigured: false,
            free_bytes: capacity.free_bytes,
        },
        Err(error) => Pool { name: spec.name, problem: error.to_string(), ..Pool::default() },
    };
    let unconfigured =
        |name, problem| Pool { name, problem, unconfigured: true, ..Pool::default() };
    let mut pools: Vec<_> = engine.pool_statuses().into_iter().map(pool).collect();
    match engine.unconfigured_pools() {
        Ok(locations) => {
            for location in locations.iter().map(ToString::to_string) {
                let problem = PoolError::Unconfigured(location.clone()).to_string();
                pools.push(unconfigured(location, problem));
            }
        }
        // The node's list of its earlier pools cannot be read, so it may have any pool.
        Err(error) => pools.push(unconfigured("unknown".to_owned(), error.to_string())),
    }
    let sees_all = pools.iter().all(|pool| !pool.uuid.is_empty());
    let holds_data = engine.holds_data().ok().filter(|holds| *holds || sees_all);
    let moves_at_once = limits.moves_at_once.get();
    NodeState {
        pools,
        changes,
        holds_data,
        moves_at_once,
        knows_standbys: true,
        backup_repositories: engine.repository_names(),
    }
}

pub(super) fn capacity(engine: &Engine, request: &MeasureRequest) -> Room {
    let measure = || -> Result<Room, Error> {
        let parameters = Parameters::parse(&request.parameters)?;
        let capacity = engine.capacity_for(WantedAccess::Filesystem(None), &parameters)?;
        Ok(Room {
            pool_uuid: engine.pool_uuid(&parameters.pool_name())?.to_string(),
            available_bytes: capacity.available_bytes,
            largest_bytes: capacity.largest_bytes,
            obstacle: String::new(),
        })
    };
    measure().unwrap_or_else(|error| Room { obstacle: error.to_string(), ..Room::default() })
}

/// Lists a page of volumes or snapshots. It omits a pool that cannot be read, which the node's
/// state reports.
pub(super) fn inventory(
    engine: &Engine,
    sessions: &Sessions,
    request: &InventoryRequest,
) -> Result<InventoryResponse, Status> {
    let listing = match VolumeId::parse(&request.only) {
        Some(id) => {
            engine.status(id).map(|only| Listing { volumes: vec![only], ..Listing::default() })
        }
        None if request.snapshots => {
            engine.list_snapshots(VolumeId::parse(&request.after), PAGE_SIZE, |_| true)
        }
        None => engine.list(VolumeId::parse(&request.after), PAGE_SIZE, |_| true),
    };
    let listing = listing.map_err(read_error)?;
    let used_bytes = |status: &VolumeStatus| {
        let mount = status.mounts.first().filter(|_| request.with_usage)?;
        Some(engine.stats(status.id, &mount.path).ok()?.usage?.used_bytes)
    };
    let volumes = listing.volumes.iter().map(|status| VolumeReport {
        idle_seconds: sessions.idle_for(status.id).as_secs(),
        taken_bytes: engine.space_taken_by(status),
        protection: protection(status, sessions),
        standby: standby(status, sessions),
        ..volume(status, used_bytes(status))
    });
    Ok(InventoryResponse {
        volumes: volumes.collect(),
        has_more: listing.has_more,
        snapshots: request.snapshots,
    })
}

/// A repository that has yet to be made has no backups.
pub(super) fn backups(engine: &Engine, request: &BackupsRequest) -> Result<Vec<Manifest>, Status> {
    let all = match engine.backups(&request.repository) {
        Err(Error::Backup { fault: BackupFault::NoRepository, .. }) if request.only.is_empty() => {
            Vec::new()
        }
        listed => listed.map_err(read_error)?,
    };
    let only = VolumeId::parse(&request.only);
    let wanted = all.iter().filter(|backup| only.is_none_or(|id| backup.has_id(id)));
    let encoded =
        wanted.map(|backup| manifest::encode(backup).map(|manifest| Manifest { manifest }));
    encoded.collect::<Result<_, _>>().map_err(|error| Status::internal(error.to_string()))
}

fn protection(status: &VolumeStatus, sessions: &Sessions) -> Option<ProtectionReport> {
    let (protection, record) = (status.protection.as_ref()?, status.record.as_ref()?);
    let Assignment { node, group, instant, .. } = protection.assignment.clone();
    Some(ProtectionReport {
        every_seconds: protection.every.as_secs(),
        node: node.unwrap_or_default(),
        group: group.map(|id| id.to_string()).unwrap_or_default(),
        instant: instant.map(to_unix_millis),
        lag_seconds: protection.lag.map(|lag| lag.as_secs()),
        is_healthy: protection.problem().is_none(),
        is_moving: record.state == State::Sealed || sessions.is_being_read(record.id, record.epoch),
    })
}

fn standby(status: &VolumeStatus, sessions: &Sessions) -> Option<StandbyReport> {
    let record = status.record.as_ref()?;
    let commit = record.standby()?.latest();
    Some(StandbyReport {
        instant: commit.map(|commit| to_unix_millis(commit.instant)),
        members: commit
            .iter()
            .flat_map(|commit| &commit.members)
            .map(VolumeId::to_string)
            .collect(),
        source: sessions.standbys.source_of(record.id, record.epoch).unwrap_or_default(),
    })
}

fn volume(status: &VolumeStatus, used_bytes: Option<u64>) -> VolumeReport {
    let observed = VolumeReport {
        id: status.id.to_string(),
        pool: status.pool_name.clone(),
        state: status.state_name().to_owned(),
        allocated_bytes: status.allocated_bytes.unwrap_or(0),
        used_bytes,
        mounted: !status.mounts.is_empty(),
        backup: status.backup.as_ref().map(crate::wire::backup_report),
        problems: status.problems.iter().map(ToString::to_string).collect(),
        ..VolumeReport::default()
    };
    let Some(record) = &status.record else { return observed };
    let workload_field = |key| record.workload.get(key).cloned().unwrap_or_default();
    let (quarantined_until, quarantine_reason) = match &record.state {
        State::Quarantined(quarantine) => (rfc3339(quarantine.until), quarantine.reason.clone()),
        _ => Default::default(),
    };
    let group = record.group.as_ref();
    VolumeReport {
        snapshot: record.is_snapshot,
        group_id: group.map(|group| group.id.to_string()).unwrap_or_default(),
        group_name: group.map(|group| group.name.clone()).unwrap_or_default(),
        source: record.source.map(|source| source.id().to_string()).unwrap_or_default(),
        parameters: record.parameters.in_force().into_iter().collect(),
        created_at: rfc3339(record.created_at),
        quarantined_until,
        quarantine_reason,
        name: record.name.clone(),
        size_bytes: record.usable_bytes(),
        r#type: record.access.name().to_owned(),
        failover_mode: record.parameters.text(Key::FailoverMode).unwrap_or_default(),
        epoch: record.epoch,
        timeouts: record.parameters.timeouts().to_text().into_iter().collect(),
        copied_bytes: match record.state {
            State::Incoming(incoming) => incoming.copied_bytes,
            _ => 0,
        },
        provisional: record.provisional,
        age_seconds: record.created_at.elapsed().unwrap_or_default().as_secs(),
        claim_namespace: workload_field(workload::NAMESPACE),
        claim_name: workload_field(workload::CLAIM),
        ..observed
    }
}
