//! This module implements the GroupController service.

use std::collections::BTreeSet;

use holdfast_engine::{Caller, Error, GroupSnapshot};
use holdfast_model::text::excerpt;
use holdfast_model::{Group, NameKey, VolumeId};
use tonic::Status;

use crate::codes::{Failure, Kind, Result};
use crate::snapshots::{refuse_parameters, snapshot};
use crate::v1::group_controller_service_capability::{Rpc, Type, rpc};
use crate::v1::*;
use crate::{Plugin, requests};

pub fn group_controller_capabilities() -> GroupControllerGetCapabilitiesResponse {
    let rpc = Rpc { r#type: rpc::Type::CreateDeleteGetVolumeGroupSnapshot.into() };
    let capability = GroupControllerServiceCapability { r#type: Some(Type::Rpc(rpc)) };
    GroupControllerGetCapabilitiesResponse { capabilities: vec![capability] }
}

/// Returns the request's volumes, after every check that does not depend on the node.
pub fn group_sources(
    request: &CreateVolumeGroupSnapshotRequest,
) -> std::result::Result<Vec<VolumeId>, Status> {
    parse_sources(request).map_err(|failure| failure.into_status(Kind::Create))
}

fn parse_sources(request: &CreateVolumeGroupSnapshotRequest) -> Result<Vec<VolumeId>> {
    requests::required("name", &request.name)?;
    refuse_parameters(&request.parameters)?;
    Group::check_size(request.source_volume_ids.len())?;
    let sources = request.source_volume_ids.iter().map(|id| requests::id(id));
    Ok(Group::sort_sources(sources.collect::<Result<_>>()?)?)
}

fn group_snapshot(taken: &GroupSnapshot) -> VolumeGroupSnapshot {
    VolumeGroupSnapshot {
        group_snapshot_id: taken.group.id.to_string(),
        snapshots: taken.members.iter().map(snapshot).collect(),
        creation_time: Some(taken.taken_at.into()),
        ready_to_use: true,
    }
}

impl Plugin {
    /// Finds the group, and checks that its members are those that the caller expects, if it names
    /// any.
    fn find_group(&self, id: &str, snapshot_ids: &[String]) -> Result<Option<Group>> {
        let Some(id) = VolumeId::parse(requests::required("group_snapshot_id", id)?) else {
            return Ok(None);
        };
        let Some(group) = self.engine.find_group(id)? else { return Ok(None) };
        let members: Vec<_> = group.members.iter().map(VolumeId::to_string).collect();
        let expected: BTreeSet<_> = snapshot_ids.iter().collect();
        if !expected.is_empty() && expected != members.iter().collect() {
            return Err(Failure::invalid(format!(
                "the list of snapshots is not the group's; its members are {}",
                members.join(", ")
            )));
        }
        Ok(Some(group))
    }

    pub(crate) fn group_controller_get_capabilities(
        &self,
        _: &GroupControllerGetCapabilitiesRequest,
        _: Caller,
    ) -> Result<GroupControllerGetCapabilitiesResponse> {
        Ok(group_controller_capabilities())
    }

    pub(crate) fn create_volume_group_snapshot(
        &self,
        request: &CreateVolumeGroupSnapshotRequest,
        _: Caller,
    ) -> Result<CreateVolumeGroupSnapshotResponse> {
        let sources = parse_sources(request)?;
        let take = || self.engine.snapshot_group(&request.name, &sources, &|_, _| {});
        let taken = self.late_failures.report_or(NameKey::of_group(&request.name), take)?;
        Ok(CreateVolumeGroupSnapshotResponse { group_snapshot: Some(group_snapshot(&taken)) })
    }

    pub(crate) fn delete_volume_group_snapshot(
        &self,
        request: &DeleteVolumeGroupSnapshotRequest,
        _: Caller,
    ) -> Result<DeleteVolumeGroupSnapshotResponse> {
        if let Some(group) = self.find_group(&request.group_snapshot_id, &request.snapshot_ids)? {
            self.engine.delete_group(&group)?;
        }
        Ok(DeleteVolumeGroupSnapshotResponse {})
    }

    pub(crate) fn get_volume_group_snapshot(
        &self,
        request: &GetVolumeGroupSnapshotRequest,
        _: Caller,
    ) -> Result<GetVolumeGroupSnapshotResponse> {
        let id = &request.group_snapshot_id;
        let group = self.find_group(id, &request.snapshot_ids)?;
        let taken =
            self.engine.group_snapshot(&group.ok_or_else(|| Error::NoGroup(excerpt(id)))?)?;
        Ok(GetVolumeGroupSnapshotResponse { group_snapshot: Some(group_snapshot(&taken)) })
    }
}
