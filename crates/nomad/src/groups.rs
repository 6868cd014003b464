//! This module serves CSI's GroupController service with Nomad's owner records and tombstones.

use holdfast_control::common_holder;
use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_csi::v1::group_controller_server::GroupController;
use holdfast_csi::v1::*;
use holdfast_model::VolumeId;
use holdfast_peer::{CallError, respond};
use tonic::{Request, Response};

use crate::retry::retry_while_busy;
use crate::service::Service;

#[tonic::async_trait]
impl GroupController for Service {
    async fn group_controller_get_capabilities(
        &self,
        request: Request<GroupControllerGetCapabilitiesRequest>,
    ) -> tonic::Result<Response<GroupControllerGetCapabilitiesResponse>> {
        self.router.group_controller_get_capabilities(request).await
    }

    async fn create_volume_group_snapshot(
        &self,
        request: Request<CreateVolumeGroupSnapshotRequest>,
    ) -> tonic::Result<Response<CreateVolumeGroupSnapshotResponse>> {
        let (request, mut volumes) = (request.into_inner(), Vec::new());
        for id in holdfast_csi::group_sources(&request)? {
            let holder = match self.cluster.entry(id).await.map_err(CallError::from)? {
                Some(entry) => self.cluster.owner_of(&entry)?,
                None => self.router.holder(&id.to_string()).await?,
            };
            volumes.push((id.to_string(), holder));
        }
        let holder = common_holder(&volumes)?;
        respond(retry_while_busy(|| holder.create_group(request.clone())).await)
    }

    async fn delete_volume_group_snapshot(
        &self,
        request: Request<DeleteVolumeGroupSnapshotRequest>,
    ) -> tonic::Result<Response<DeleteVolumeGroupSnapshotResponse>> {
        match VolumeId::parse(&request.get_ref().group_snapshot_id) {
            Some(id)
                if !id.is_backup() && self.cluster.silence(id.first_pool()).await?.is_some() =>
            {
                tracing::warn!(group = %id, "its node is away, so it is deleted when that returns");
                // The tombstone names the pool, so that it cannot discard a volume with the same id
                // there.
                let tombstone = Tombstone { deleted_in: Some(id.first_pool()) };
                self.cluster.record(&id.to_string(), tombstone).await?;
                Ok(Response::new(DeleteVolumeGroupSnapshotResponse {}))
            }
            _ => {
                let request = || Request::new(request.get_ref().clone());
                Ok(retry_while_busy(|| self.router.delete_volume_group_snapshot(request())).await?)
            }
        }
    }

    async fn get_volume_group_snapshot(
        &self,
        request: Request<GetVolumeGroupSnapshotRequest>,
    ) -> tonic::Result<Response<GetVolumeGroupSnapshotResponse>> {
        self.router.get_volume_group_snapshot(request).await
    }
}
