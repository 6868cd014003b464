//! This module implements the GroupController service.

use std::collections::BTreeSet;

use holdfast_engine::{Caller, Error, GroupSnapshot};
use holdfast_model::text::excerpt;
use holdfast_model::{Backup, BackupKind, Group, NameKey, VolumeId};
use tonic::Status;

use crate::codes::{Failure, Kind, Result};
use crate::snapshots::snapshot;
use crate::v1::group_controller_service_capability::{Rpc, Type, rpc};
use crate::v1::*;
use crate::{Plugin, backups, requests};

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
    backups::repository_in(&request.parameters)?;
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

enum Found {
    Group(Group),
    Backup(Backup),
}

impl Plugin {
    /// Finds the group, and checks that its members are those that the caller expects, if it names
    /// any.
    fn find_group(&self, id: &str, snapshot_ids: &[String]) -> Result<Option<Found>> {
        let found = match VolumeId::parse(requests::required("group_snapshot_id", id)?) {
            Some(id) if id.is_backup() => {
                self.engine.find_backup(id)?.filter(|backup| backup.id == id).map(Found::Backup)
            }
            Some(id) => self.engine.find_group(id)?.map(Found::Group),
            None => None,
        };
        let members: Vec<_> = match &found {
            Some(Found::Group(group)) => group.members.iter().map(VolumeId::to_string).collect(),
            Some(Found::Backup(backup)) => backup.members().map(|(id, _)| id.to_string()).collect(),
            None => return Ok(None),
        };
        let expected: BTreeSet<_> = snapshot_ids.iter().collect();
        if !expected.is_empty() && expected != members.iter().collect() {
            return Err(Failure::invalid(format!(
                "the list of snapshots is not the group's; its members are {}",
                members.join(", ")
            )));
        }
        Ok(found)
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
        if let Some(repository) = backups::repository_in(&request.parameters)? {
            let backup = self.back_up((repository, &request.name), BackupKind::Group, sources)?;
            return Ok(CreateVolumeGroupSnapshotResponse {
                group_snapshot: Some(backups::group_snapshot(&backup)),
            });
        }
        let take = || self.engine.snapshot_group(&request.name, &sources, &|_, _| {});
        let taken = self.late_failures.report_or(NameKey::of_group(&request.name), take)?;
        Ok(CreateVolumeGroupSnapshotResponse { group_snapshot: Some(group_snapshot(&taken)) })
    }

    pub(crate) fn delete_volume_group_snapshot(
        &self,
        request: &DeleteVolumeGroupSnapshotRequest,
        _: Caller,
    ) -> Result<DeleteVolumeGroupSnapshotResponse> {
        match self.find_group(&request.group_snapshot_id, &request.snapshot_ids)? {
            Some(Found::Group(group)) => self.engine.delete_group(&group)?,
            Some(Found::Backup(backup)) => self.engine.delete_backup(&backup)?,
            None => {}
        }
        Ok(DeleteVolumeGroupSnapshotResponse {})
    }

    pub(crate) fn get_volume_group_snapshot(
        &self,
        request: &GetVolumeGroupSnapshotRequest,
        _: Caller,
    ) -> Result<GetVolumeGroupSnapshotResponse> {
        let id = &request.group_snapshot_id;
        let found = match self.find_group(id, &request.snapshot_ids)? {
            Some(Found::Group(group)) => group_snapshot(&self.engine.group_snapshot(&group)?),
            Some(Found::Backup(backup)) => backups::group_snapshot(&backup),
            None => return Err(Error::NoGroup(excerpt(id)).into()),
        };
        Ok(GetVolumeGroupSnapshotResponse { group_snapshot: Some(found) })
    }
}
