//! This module routes the calls of the GroupController service.

use holdfast_csi::v1::group_controller_server::GroupController;
use holdfast_csi::v1::*;
use holdfast_peer::respond;
use tonic::{Request, Response};

use super::Router;
use crate::common_holder;

#[tonic::async_trait]
impl GroupController for Router {
    async fn group_controller_get_capabilities(
        &self,
        _: Request<GroupControllerGetCapabilitiesRequest>,
    ) -> tonic::Result<Response<GroupControllerGetCapabilitiesResponse>> {
        Ok(Response::new(holdfast_csi::group_controller_capabilities()))
    }

    async fn create_volume_group_snapshot(
        &self,
        request: Request<CreateVolumeGroupSnapshotRequest>,
    ) -> tonic::Result<Response<CreateVolumeGroupSnapshotResponse>> {
        let mut volumes = Vec::new();
        for id in holdfast_csi::group_sources(request.get_ref())? {
            volumes.push((id.to_string(), self.holder(&id.to_string()).await?));
        }
        respond(common_holder(&volumes)?.create_group(request.into_inner()).await)
    }

    async fn delete_volume_group_snapshot(
        &self,
        request: Request<DeleteVolumeGroupSnapshotRequest>,
    ) -> tonic::Result<Response<DeleteVolumeGroupSnapshotResponse>> {
        let DeleteVolumeGroupSnapshotRequest { group_snapshot_id, snapshot_ids, .. } =
            request.into_inner();
        let holder = self.snapshot_holder(&group_snapshot_id).await?;
        holder.delete_group(&group_snapshot_id, snapshot_ids).await?;
        Ok(Response::new(DeleteVolumeGroupSnapshotResponse {}))
    }

    async fn get_volume_group_snapshot(
        &self,
        request: Request<GetVolumeGroupSnapshotRequest>,
    ) -> tonic::Result<Response<GetVolumeGroupSnapshotResponse>> {
        let holder = self.snapshot_holder(&request.get_ref().group_snapshot_id).await?;
        respond(holder.get_group(request.into_inner()).await)
    }
}
