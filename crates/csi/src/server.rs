//! This module serves gRPC on a Unix socket, and does the work that all calls share.

use std::sync::Arc;
use std::time::Instant;

use holdfast_engine::{Caller, on_behalf_of};
use holdfast_model::text::excerpt;
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::server::{Connected, UdsConnectInfo};
use tonic::{Code, Request, Response, Status};

use crate::codes::{self, Kind};
use crate::v1::controller_server::{Controller, ControllerServer};
use crate::v1::group_controller_server::{GroupController, GroupControllerServer};
use crate::v1::identity_server::{Identity, IdentityServer};
use crate::v1::node_server::{Node, NodeServer};
use crate::v1::*;
use crate::{Plugin, connections};

pub const MAX_REQUEST_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot describe the CSI services: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
}

/// Serves until `stop` completes and the open connections have ended.
pub async fn serve(
    plugin: Arc<Plugin>,
    listener: UnixListener,
    stop: impl Future<Output = ()>,
) -> Result<(), ServeError> {
    let service = Service(plugin);
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
    };
    let routes = Routes::default()
        .add_service(
            IdentityServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(
            ControllerServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(
            GroupControllerServer::new(service.clone())
                .max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(NodeServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    serve_grpc(routes, listener, stop).await;
    Ok(())
}

/// Serves any gRPC services on a Unix socket, as [`serve`] does.
pub async fn serve_grpc(routes: Routes, listener: UnixListener, stop: impl Future<Output = ()>) {
    let (incoming, routes) = (connections::accepted(listener), routes.prepare().into_axum_router());
    connections::serve(incoming, routes, Connected::connect_info, stop).await;
}

#[derive(Clone)]
pub struct Service(pub Arc<Plugin>);

fn caller_of<T>(request: &Request<T>) -> Caller {
    let credentials = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
    // A process outside our PID namespace shows as 0.
    let pid = credentials.and_then(|peer| u32::try_from(peer.pid()?).ok()).filter(|pid| *pid > 0);
    pid.map_or(Caller::Unknown, Caller::Process)
}

impl Service {
    /// Runs a call on a blocking thread, which continues if the caller gives up. The request is
    /// never logged, since it may hold secrets.
    async fn call<Q: Send + 'static, A: Send + 'static>(
        &self,
        method: &'static str,
        kind: Kind,
        volume: Option<String>,
        request: Request<Q>,
        handle: fn(&Plugin, &Q, Caller) -> codes::Result<A>,
    ) -> Result<Response<A>, Status> {
        let (plugin, started) = (Arc::clone(&self.0), Instant::now());
        // The guard cancels the token when this future is dropped, which means that the caller gave
        // up.
        let cancellation = CancellationToken::new();
        let _guard = cancellation.clone().drop_guard();
        let work = tokio::task::spawn_blocking(move || {
            let _span = tracing::info_span!("call", method, volume).entered();
            let run = || handle(&plugin, request.get_ref(), caller_of(&request));
            let outcome = on_behalf_of(cancellation, run).map_err(|error| error.into_status(kind));
            if matches!(kind, Kind::Create | Kind::Delete | Kind::Expand | Kind::Modify) {
                plugin.note_change();
            }
            let elapsed = started.elapsed();
            let code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
            plugin.metrics.observe(method, code, elapsed);
            let seconds = elapsed.as_secs_f64();
            match &outcome {
                Ok(_) if kind == Kind::Read => tracing::debug!(seconds, "call succeeded"),
                Ok(_) => tracing::info!(seconds, "call succeeded"),
                Err(status) => {
                    tracing::warn!(seconds, code = ?status.code(), error = status.message(), "call failed");
                }
            }
            outcome
        });
        work.await.map_err(|error| Status::internal(error.to_string()))?.map(Response::new)
    }
}

/// Each line is `method(request) -> response, kind of call[, field that names the volume];`.
macro_rules! route {
    ($service:ident { $($method:ident($request:ident) -> $response:ty, $kind:ident $(, $field:ident)?;)* }) => {
        #[tonic::async_trait]
        impl $service for Service {
            $(async fn $method(&self, request: Request<$request>) -> Result<Response<$response>, Status> {
                let method = stringify!($request).trim_end_matches("Request");
                let volume = None$(.or(Some(excerpt(&request.get_ref().$field))))?;
                self.call(method, Kind::$kind, volume, request, Plugin::$method).await
            })*
        }
    };
}

route!(Identity {
    get_plugin_info(GetPluginInfoRequest) -> GetPluginInfoResponse, Read;
    get_plugin_capabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse, Read;
    probe(ProbeRequest) -> ProbeResponse, Read;
});

route!(Controller {
    create_volume(CreateVolumeRequest) -> CreateVolumeResponse, Create, name;
    delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse, Delete, volume_id;
    validate_volume_capabilities(ValidateVolumeCapabilitiesRequest)
        -> ValidateVolumeCapabilitiesResponse, Read, volume_id;
    list_volumes(ListVolumesRequest) -> ListVolumesResponse, Read;
    get_capacity(GetCapacityRequest) -> GetCapacityResponse, Read;
    controller_get_capabilities(ControllerGetCapabilitiesRequest)
        -> ControllerGetCapabilitiesResponse, Read;
    controller_expand_volume(ControllerExpandVolumeRequest)
        -> ControllerExpandVolumeResponse, Expand, volume_id;
    controller_get_volume(ControllerGetVolumeRequest)
        -> ControllerGetVolumeResponse, Read, volume_id;
    controller_modify_volume(ControllerModifyVolumeRequest)
        -> ControllerModifyVolumeResponse, Modify, volume_id;
    create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse, Create, source_volume_id;
    delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse, Delete, snapshot_id;
    list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse, Read;
    get_snapshot(GetSnapshotRequest) -> GetSnapshotResponse, Read, snapshot_id;
});

route!(GroupController {
    group_controller_get_capabilities(GroupControllerGetCapabilitiesRequest)
        -> GroupControllerGetCapabilitiesResponse, Read;
    create_volume_group_snapshot(CreateVolumeGroupSnapshotRequest)
        -> CreateVolumeGroupSnapshotResponse, Create, name;
    delete_volume_group_snapshot(DeleteVolumeGroupSnapshotRequest)
        -> DeleteVolumeGroupSnapshotResponse, Delete, group_snapshot_id;
    get_volume_group_snapshot(GetVolumeGroupSnapshotRequest)
        -> GetVolumeGroupSnapshotResponse, Read, group_snapshot_id;
});

route!(Node {
    node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse, Mount, volume_id;
    node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse, Unmount, volume_id;
    node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse, Mount, volume_id;
    node_unpublish_volume(NodeUnpublishVolumeRequest)
        -> NodeUnpublishVolumeResponse, Unmount, volume_id;
    node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse, Read, volume_id;
    node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse, Expand, volume_id;
    node_get_capabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse, Read;
    node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse, Read;
});
