//! The controller serves ownership to agents, on top of an orchestrator's owner store.

use std::sync::Arc;
use std::time::Duration;

use holdfast_model::parameters::Parameters;
use holdfast_model::{Description, Ownership, VolumeId};
use holdfast_peer::link::{self, Attestor, Authority, Clients, Identity, LinkError};
use holdfast_peer::proto::owners_server::OwnersServer;
use holdfast_peer::proto::{self, Admission, Claimant, Renewal};
use holdfast_peer::{CallError, CallResult, Cause, wire};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Request, Response};
use uuid::Uuid;

use super::cluster::LiveCluster;
use super::{Cluster, MigrationEvent, Outcome, step};
use crate::AgentRegistry;
use crate::liveness::Liveness;

/// Aborting a move, finishing one and granting the result take one step each.
const MAX_STEPS: usize = 4;
const MAX_REQUEST_BYTES: usize = 32 << 10;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

/// This is the result of reading an owner record. The messages say what a user should do.
pub enum Lookup<E> {
    Found(E),
    /// The volume has a tombstone, so its writers are to be failed.
    Deleted(String),
    /// The record may come back, as after a restore, so the volume's writers only wait.
    Missing(String),
}

/// An orchestrator stores the owner of each volume that can move here.
#[tonic::async_trait]
pub trait OwnerStore: Send + Sync + 'static {
    type OwnerEntry: OwnerEntry;

    /// Reads the current owner record, never from a cache.
    async fn read(&self, name: &str, id: VolumeId) -> CallResult<Lookup<Self::OwnerEntry>>;
}

/// This is one volume's owner record, as it was read.
#[tonic::async_trait]
pub trait OwnerEntry: Send + Sync {
    fn ownership(&self) -> Ownership;
    fn timeouts(&self) -> Parameters;
    /// Describes the empty volume to create if this one is lost.
    fn replacement(&self) -> CallResult<Description>;

    /// Fails unless the entry is still as it was read.
    async fn swap(&self, next: Ownership) -> CallResult<()>;
    /// Fails unless a workload on this node uses the volume.
    async fn authorize(&self, node: &str) -> CallResult<()>;
    /// After `Live`, the owner's silence counts from no earlier than this call.
    async fn liveness(&self) -> CallResult<Liveness>;
    /// Returns whether the node that has this pool of a standby is lost.
    async fn is_lost(&self, pool: Uuid) -> CallResult<bool>;
    async fn emit(&self, node: &str, event: MigrationEvent) -> CallResult<()>;
}

/// Enrolls agents, and grants volumes to those that are enrolled. `others` are the orchestrator's
/// own services.
pub async fn serve_agents(
    listener: TcpListener,
    identity: Identity,
    authority: watch::Receiver<Option<Arc<Authority>>>,
    attestor: impl Attestor,
    store: impl OwnerStore,
    registry: AgentRegistry,
    others: Routes,
) -> Result<(), LinkError> {
    let owners = OwnersServer::new(Owners { store, registry });
    let server = link::server()
        .timeout(CALL_TIMEOUT)
        .add_routes(others)
        .add_service(link::enrollment_service(authority, attestor))
        .add_service(owners.max_decoding_message_size(MAX_REQUEST_BYTES));
    Ok(server.serve_with_incoming(link::accept(listener, identity, Clients::Anybody)).await?)
}

struct Owners<S> {
    store: S,
    registry: AgentRegistry,
}

impl<S: OwnerStore> Owners<S> {
    async fn read(
        &self,
        request: &Request<Claimant>,
    ) -> CallResult<LiveCluster<'_, S::OwnerEntry>> {
        let Claimant { node, volume_id, ledger: record_name } = request.get_ref();
        link::require_node(request, node)?;
        let id = wire::id_in(volume_id)?;
        match self.store.read(record_name, id).await? {
            Lookup::Found(entry) => {
                Ok(LiveCluster { id, entry, registry: &self.registry, pool_name: None })
            }
            Lookup::Deleted(why) => Err(Cause::NotFound.error(why)),
            Lookup::Missing(why) => Err(Cause::Refused.error(why)),
        }
    }
}

#[tonic::async_trait]
impl<S: OwnerStore> proto::owners_server::Owners for Owners<S> {
    async fn acquire(&self, request: Request<Claimant>) -> tonic::Result<Response<Admission>> {
        let answer = |epoch, waiting_for| Ok(Response::new(Admission { epoch, waiting_for }));
        for _ in 0..MAX_STEPS {
            let cluster = self.read(&request).await?;
            let outcome = step(&cluster, &request.get_ref().node).await;
            // If the recorded owner lacks the volume, the owner record may be out of date.
            if outcome.as_ref().is_err_and(|error| error.cause == Cause::NotFound) {
                cluster.refuse_if_out_of_date().await?;
            }
            match outcome? {
                Outcome::Granted(epoch) => return answer(Some(epoch), String::new()),
                Outcome::Changed => {}
                Outcome::Waiting(why) => return answer(None, why),
            }
        }
        answer(None, "the volume's owner keeps changing".to_owned())
    }

    async fn renew(&self, request: Request<Claimant>) -> tonic::Result<Response<Renewal>> {
        let (Claimant { node, .. }, cluster) = (request.get_ref(), self.read(&request).await?);
        // The agent takes NOT_FOUND to mean that the volume is deleted, so no other failure may
        // have that code.
        let unknown = |error: CallError| Cause::NoAnswer.error(error);
        let agent = self.registry.agent(node).map_err(CallError::from)?;
        let is_owner = agent.has_pool(cluster.ownership().pool);
        if !is_owner && agent.pools().count() < agent.state.pools.len() {
            return Err(Cause::NoAnswer.error("one of the node's pools cannot be read").into());
        }
        if is_owner && cluster.liveness().await.map_err(unknown)? != Liveness::Live {
            let why = "the orchestrator does not see the node as ready";
            return Err(Cause::NoAnswer.error(why).into());
        }
        Ok(Response::new(Renewal { is_owner }))
    }
}
