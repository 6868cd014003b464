//! From the engine's types to what the controller is told.

use std::time::SystemTime;

use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Engine, Error, Listing, PoolStatus, VolumeStatus};
use holdfast_model::parameters::{Key, Parameters, workload};
use holdfast_model::{State, VolumeId, WantedAccess};
use holdfast_pools::PoolError;
use tonic::Status;

use super::sessions::Sessions;
use crate::proto::*;

const PAGE: usize = 500;

/// Whether another node might do what this one cannot.
pub(super) fn is_about_this_node(error: &Error) -> bool {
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

pub(super) fn state(engine: &Engine, changes: u64) -> NodeState {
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
        Ok(locations) => pools.extend(locations.into_iter().map(|location| {
            unconfigured(
                location.to_string(),
                PoolError::Unconfigured(location.to_string()).to_string(),
            )
        })),
        // What the node remembers cannot be read, so it may have any pool.
        Err(error) => pools.push(unconfigured("unknown".to_owned(), error.to_string())),
    }
    let sees_all = pools.iter().all(|pool| !pool.uuid.is_empty());
    let holds_data = engine.holds_data().ok().filter(|holds| *holds || sees_all);
    NodeState { pools, changes, holds_data }
}

pub(super) fn room(engine: &Engine, request: &MeasureRequest) -> Room {
    let measure = || -> Result<Room, Error> {
        let parameters = Parameters::parse(&request.parameters)?;
        let room = engine.capacity_for(WantedAccess::Filesystem(None), &parameters)?;
        Ok(Room {
            pool_uuid: engine.pool_uuid(&parameters.pool_name())?.to_string(),
            available_bytes: room.available_bytes,
            largest_bytes: room.largest_bytes,
            obstacle: String::new(),
        })
    };
    measure().unwrap_or_else(|error| Room { obstacle: error.to_string(), ..Room::default() })
}

/// A pool that cannot be read is left out; the node's state names it.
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
            engine.list_snapshots(VolumeId::parse(&request.after), PAGE, |_| true)
        }
        None => engine.list(VolumeId::parse(&request.after), PAGE, |_| true),
    };
    let listing = listing.map_err(|error| status_of(Kind::Read, &error))?;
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
    let named = |key| record.workload.get(key).cloned().unwrap_or_default();
    let time = |time: SystemTime| {
        humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
    };
    let (quarantined_until, quarantine_reason) = match &record.state {
        State::Quarantined(kept) => (time(kept.until), kept.reason.clone()),
        _ => Default::default(),
    };
    VolumeReport {
        snapshot: record.is_snapshot,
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
        copied_bytes: if let State::Incoming(incoming) = record.state {
            incoming.copied_bytes
        } else {
            0
        },
        provisional: record.provisional,
        age_seconds: record.created_at.elapsed().unwrap_or_default().as_secs(),
        claim_namespace: named(workload::NAMESPACE),
        claim_name: named(workload::CLAIM),
        ..observed
    }
}
