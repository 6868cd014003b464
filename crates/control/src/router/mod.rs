//! The router serves CSI's controller calls for the whole cluster, and sends each to the node that
//! it concerns.

mod create;
mod gather;
mod groups;

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use holdfast_csi::MAX_REQUEST_BYTES;
use holdfast_csi::v1::controller_server::{Controller, ControllerServer};
use holdfast_csi::v1::group_controller_server::{GroupController, GroupControllerServer};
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
    /// Each volume name has a lock, since two calls for one name must not choose two nodes.
    creating: Arc<parking_lot::Mutex<HashMap<String, CreateLock>>>,
    makes_provisional: bool,
}

/// The lock holds the node that may have created the volume without answering.
type CreateLock = Arc<Mutex<Option<String>>>;

impl Router {
    pub fn new(registry: AgentRegistry) -> Self {
        Self { registry, creating: Arc::default(), makes_provisional: false }
    }

    /// Makes new volumes provisional until their first mount.
    #[must_use]
    pub fn making_provisional(self) -> Self {
        Self { makes_provisional: true, ..self }
    }

    fn create_lock(&self, name: &str) -> CreateLock {
        let mut locks = self.creating.lock();
        locks.retain(|_, lock| {
            Arc::strong_count(lock) > 1 || lock.try_lock().is_ok_and(|node| node.is_some())
        });
        Arc::clone(locks.entry(name.to_owned()).or_default())
    }

    /// Serves CSI on the socket. `controller` is this router, or an orchestrator's wrapper around
    /// it.
    pub async fn serve(
        self,
        controller: impl Controller + GroupController,
        listener: UnixListener,
    ) -> Result<(), LinkError> {
        let controller = Arc::new(controller);
        let groups = GroupControllerServer::from_arc(Arc::clone(&controller));
        let routes = tonic::service::Routes::new(IdentityServer::new(self))
            .add_service(
                ControllerServer::from_arc(controller).max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(groups.max_decoding_message_size(MAX_REQUEST_BYTES));
        holdfast_csi::serve_grpc(routes, listener, std::future::pending()).await;
        Ok(())
    }

    /// A snapshot never leaves its pool.
    async fn snapshot_holder(&self, snapshot_id: &str) -> CallResult<AgentClient> {
        match VolumeId::parse(snapshot_id) {
            Some(id) if id.is_backup() => self.registry.agent_for_backup(id),
            Some(id) => Ok(self.registry.holder(id)?),
            None => self.holder(snapshot_id).await,
        }
    }

    /// Returns the agent that has the volume, by asking the agents.
    pub async fn holder(&self, volume_id: &str) -> CallResult<AgentClient> {
        let mut agents = self.registry.agents();
        let Some(id) = VolumeId::parse(volume_id) else {
            // No node has a volume with an invalid id, so any of them gives the right answer.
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
        // The probe succeeds even if an agent is down, or Nomad would stop placing all volumes. A
        // call that needs that agent reports it.
        Ok(Response::new(ProbeResponse { ready: Some(true) }))
    }
}

/// Implements the `Controller` service. The first block lists the calls that go to one node, each
/// with the method that finds the node. The other calls follow in full.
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
        let mut held = router.create_lock("a").try_lock_owned().unwrap();
        assert!(
            router.create_lock("a").try_lock().is_err()
                && router.create_lock("b").try_lock().is_ok()
        );
        *held = Some("n1".into());
        drop(held);
        assert_eq!(router.create_lock("a").try_lock().unwrap().as_deref(), Some("n1"));
        assert_eq!(router.creating.lock().len(), 1);
    }
}
