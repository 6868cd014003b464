//! These functions convert the engine's types into the reports that the controller receives.

use std::time::SystemTime;

use holdfast_engine::{Engine, Error, Listing, PoolStatus, VolumeStatus};
use holdfast_model::parameters::{Key, Parameters, workload};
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
            | Error::PoolUnavailable { .. }
            | Error::Pool(_)
            | Error::Host(_)
            | Error::Unsuitable(_)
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
    NodeState { pools, changes, holds_data, moves_at_once: limits.moves_at_once.get() }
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
        ..volume(status, used_bytes(status))
    });
    Ok(InventoryResponse {
        volumes: volumes.collect(),
        has_more: listing.has_more,
        snapshots: request.snapshots,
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
        problems: status.problems.iter().map(ToString::to_string).collect(),
        ..VolumeReport::default()
    };
    let Some(record) = &status.record else { return observed };
    let workload_field = |key| record.workload.get(key).cloned().unwrap_or_default();
    let time = |time: SystemTime| {
        humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
    };
    let (quarantined_until, quarantine_reason) = match &record.state {
        State::Quarantined(quarantine) => (time(quarantine.until), quarantine.reason.clone()),
        _ => Default::default(),
    };
    let group = record.group.as_ref();
    VolumeReport {
        snapshot: record.is_snapshot,
        group_id: group.map(|group| group.id.to_string()).unwrap_or_default(),
        group_name: group.map(|group| group.name.clone()).unwrap_or_default(),
        source: record.source.map(|source| source.id().to_string()).unwrap_or_default(),
        parameters: record.parameters.in_force().into_iter().collect(),
        created_at: time(record.created_at),
        quarantined_until,
        quarantine_reason,
        name: record.name.clone(),
        size_bytes: record.size_bytes,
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
