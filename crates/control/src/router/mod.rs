//! CSI's controller calls for the whole cluster, each sent to the node that it concerns.

mod create;
mod gather;

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use holdfast_csi::MAX_REQUEST_BYTES;
use holdfast_csi::v1::controller_server::{Controller, ControllerServer};
use holdfast_csi::v1::identity_server::{Identity, IdentityServer};
use holdfast_csi::v1::*;
use holdfast_model::VolumeId;
use holdfast_peer::link::LinkError;
use holdfast_peer::{CallResult, Cause, respond};
use tokio::net::UnixListener;
use tokio::sync::Mutex;
use tonic::{Request, Response};

use crate::{AgentClient, AgentRegistry, Unroutable};

#[derive(Clone)]
pub struct Router {
    registry: AgentRegistry,
    /// By name. Two calls for one name must not choose two nodes, so they take turns.
    creating: Arc<parking_lot::Mutex<HashMap<String, Turn>>>,
    makes_provisional: bool,
}

/// It holds the node that may have made the volume without saying so.
type Turn = Arc<Mutex<Option<String>>>;

impl Router {
    pub fn new(registry: AgentRegistry) -> Self {
        Self { registry, creating: Arc::default(), makes_provisional: false }
    }

    /// New volumes are then provisional until their first mount.
    #[must_use]
    pub fn making_provisional(self) -> Self {
        Self { makes_provisional: true, ..self }
    }

    fn turn_for(&self, name: &str) -> Turn {
        let mut turns = self.creating.lock();
        turns.retain(|_, turn| {
            Arc::strong_count(turn) > 1 || turn.try_lock().is_ok_and(|node| node.is_some())
        });
        Arc::clone(turns.entry(name.to_owned()).or_default())
    }

    /// `controller` is this router, or what an orchestrator has put around it.
    pub async fn serve(
        self,
        controller: impl Controller,
        listener: UnixListener,
    ) -> Result<(), LinkError> {
        let routes = tonic::service::Routes::new(IdentityServer::new(self)).add_service(
            ControllerServer::new(controller).max_decoding_message_size(MAX_REQUEST_BYTES),
        );
        holdfast_csi::serve_grpc(routes, listener, std::future::pending()).await;
        Ok(())
    }

    /// A snapshot never leaves its pool.
    async fn snapshot_holder(&self, snapshot_id: &str) -> CallResult<AgentClient> {
        match VolumeId::parse(snapshot_id) {
            Some(id) => Ok(self.registry.holder(id)?),
            None => self.holder(snapshot_id).await,
        }
    }

    async fn holder(&self, volume_id: &str) -> CallResult<AgentClient> {
        let mut agents = self.registry.agents();
        let Some(id) = VolumeId::parse(volume_id) else {
            // No node has it, and all give the same answer to that.
            return agents.pop().ok_or_else(|| Cause::NoAnswer.error("no agent can be reached"));
        };
        let first = self.registry.holder(id);
        match &first {
            Ok(agent) if agent.has_volume_named(volume_id).await? => return Ok(agent.clone()),
            Err(Unroutable::Twice { .. }) => return Ok(first?),
            _ => {}
        }
        // An availability volume may have moved.
        let found =
            try_join_all(agents.iter().map(|agent| agent.has_volume_named(volume_id))).await?;
        match agents.into_iter().zip(found).find(|(_, has_it)| *has_it) {
            Some((holder, _)) => Ok(holder),
            None => Ok(first?),
        }
    }
}

#[tonic::async_trait]
impl Identity for Router {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> tonic::Result<Response<GetPluginInfoResponse>> {
        Ok(Response::new(holdfast_csi::plugin_info()))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> tonic::Result<Response<GetPluginCapabilitiesResponse>> {
        Ok(Response::new(holdfast_csi::plugin_capabilities()))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> tonic::Result<Response<ProbeResponse>> {
        // A call says which agent is away. Nomad would stop placing every volume instead.
        Ok(Response::new(ProbeResponse { ready: Some(true) }))
    }
}

/// The `Controller` service, given the calls that go to one node, with the way to find that, and
/// then the others.
macro_rules! controller {
    ({ $($method:ident($request:ty) -> $response:ty, $find:ident($field:ident);)* } $($others:tt)*) => {
        #[tonic::async_trait]
        impl Controller for Router {
            $(async fn $method(&self, request: Request<$request>) -> tonic::Result<Response<$response>> {
                let request = request.into_inner();
                let holder = self.$find(&request.$field).await?;
                respond(holder.answer(holder.csi().$method(request)).await)
            })*
            $($others)*
        }
    };
}

controller! {
    {
        delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse, holder(volume_id);
        validate_volume_capabilities(ValidateVolumeCapabilitiesRequest)
            -> ValidateVolumeCapabilitiesResponse, holder(volume_id);
        controller_expand_volume(ControllerExpandVolumeRequest)
            -> ControllerExpandVolumeResponse, holder(volume_id);
        controller_get_volume(ControllerGetVolumeRequest)
            -> ControllerGetVolumeResponse, holder(volume_id);
        controller_modify_volume(ControllerModifyVolumeRequest)
            -> ControllerModifyVolumeResponse, holder(volume_id);
        create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse, holder(source_volume_id);
        delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse, snapshot_holder(snapshot_id);
        get_snapshot(GetSnapshotRequest) -> GetSnapshotResponse, snapshot_holder(snapshot_id);
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> tonic::Result<Response<ListSnapshotsResponse>> {
        respond(gather::snapshots(&self.registry, request.get_ref()).await)
    }

    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> tonic::Result<Response<ControllerGetCapabilitiesResponse>> {
        Ok(Response::new(holdfast_csi::controller_capabilities()))
    }

    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> tonic::Result<Response<CreateVolumeResponse>> {
        let (_, volume) = self.create(request.into_inner(), None).await?;
        Ok(Response::new(CreateVolumeResponse { volume: Some(volume) }))
    }

    async fn list_volumes(
        &self,
        request: Request<ListVolumesRequest>,
    ) -> tonic::Result<Response<ListVolumesResponse>> {
        respond(gather::list(&self.registry, request.get_ref()).await)
    }

    async fn get_capacity(
        &self,
        request: Request<GetCapacityRequest>,
    ) -> tonic::Result<Response<GetCapacityResponse>> {
        respond(gather::capacity(&self.registry, request.get_ref()).await)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_creates_of_one_name_take_turns_and_an_uncertain_node_is_remembered() {
        let router = Router::new(AgentRegistry::new(Default::default()));
        let mut held = router.turn_for("a").try_lock_owned().unwrap();
        assert!(
            router.turn_for("a").try_lock().is_err() && router.turn_for("b").try_lock().is_ok()
        );
        *held = Some("n1".into());
        drop(held);
        assert_eq!(router.turn_for("a").try_lock().unwrap().as_deref(), Some("n1"));
        assert_eq!(router.creating.lock().len(), 1);
    }
}
