//! This service runs the steps of moves and remote clones that the controller orders, and starts
//! the copies.

use std::sync::Arc;

use holdfast_csi::Plugin;
use holdfast_engine::Error;
use holdfast_model::parameters::Parameters;
use holdfast_model::{Description, IncomingReplica};
use tonic::{Code, Request, Response, Status};

use super::sessions::GRANT_LIFETIME;
use super::transfer_client::TransferClient;
use super::{blocking, read_error, reports};
use crate::proto::{
    self, Empty, ExpectRequest, LendRequest, PrepareRequest, SealRequest, SettleRequest, Source,
    VolumeReference,
};
use crate::wire;

pub(super) struct Moves {
    pub plugin: Arc<Plugin>,
    pub transfers: TransferClient,
}

impl Moves {
    /// Starts the copy unless it is already running. If the last attempt failed, this returns its
    /// error instead.
    async fn start_copy(
        &self,
        description: Description,
        incoming: IncomingReplica,
        source: Source,
    ) -> Result<(), Status> {
        let ended = self.transfers.sessions.order(description.id(), |session| {
            let ended = session.copying.take_if(|task| task.is_finished());
            if ended.is_none() && session.copying.is_none() {
                let (client, engine) = (self.transfers.clone(), self.plugin.engine.clone());
                session.copying =
                    Some(tokio::spawn(client.receive(engine, description, incoming, source)));
            }
            ended
        });
        let Some(ended) = ended else { return Ok(()) };
        let outcome = ended.await.map_err(|error| Status::internal(error.to_string()))?;
        outcome.map_err(|status| match status.code() {
            Code::ResourceExhausted => status,
            _ => Status::aborted(format!("the copy was interrupted: {}", status.message())),
        })
    }

    async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Plugin) -> Result<T, Error> + Send + 'static,
    ) -> Result<Result<T, Error>, Status> {
        blocking(&self.plugin, |plugin| {
            let outcome = work(plugin);
            plugin.note_change();
            Ok(outcome)
        })
        .await
    }
}

#[tonic::async_trait]
impl proto::moves_server::Moves for Moves {
    async fn settle(
        &self,
        request: Request<SettleRequest>,
    ) -> Result<Response<proto::Holding>, Status> {
        let SettleRequest { volume_id, ownership, timeouts } = request.into_inner();
        let (id, ownership) = (wire::id_in(&volume_id)?, wire::ownership_in(&ownership)?);
        let reconcile = move |plugin: &Plugin| {
            plugin.engine.reconcile(id, ownership, &Parameters::parse(timeouts)?.timeouts())
        };
        match self.change(reconcile).await? {
            // Kubelet may keep a superseded copy mounted for the new workload, so waiting would
            // never remove it.
            Err(error @ Error::InUse(_)) => {
                Err(Status::resource_exhausted(format!("an old copy is in the way: {error}")))
            }
            Err(error @ Error::PoolUnavailable { .. }) => {
                Err(Status::resource_exhausted(error.to_string()))
            }
            reconciled => wire::replica_status(reconciled.map_err(read_error)?).map(Response::new),
        }
    }

    async fn seal(
        &self,
        request: Request<SealRequest>,
    ) -> Result<Response<proto::Description>, Status> {
        let SealRequest { volume_id, ownership, reader } = request.into_inner();
        let (id, ownership) = (wire::id_in(&volume_id)?, wire::ownership_in(&ownership)?);
        let sealed = self
            .change(move |plugin| plugin.engine.seal(id, ownership))
            .await?
            .map_err(read_error)?;
        let sessions = &self.transfers.sessions;
        sessions.order(id, |session| session.readers.insert(reader, ownership.epoch));
        wire::description(&sealed).map(Response::new)
    }

    async fn prepare(
        &self,
        request: Request<PrepareRequest>,
    ) -> Result<Response<proto::Arrival>, Status> {
        let PrepareRequest { description, ownership, is_empty, source } = request.into_inner();
        let description = wire::description_in(description.unwrap_or_default())?;
        let ownership = wire::ownership_in(&ownership)?;
        self.transfers.sessions.order(description.id(), |_| {});
        let volume = description.clone();
        let prepare =
            move |plugin: &Plugin| plugin.engine.prepare_incoming(&volume, ownership, is_empty);
        let (pool, incoming) = match self.change(prepare).await? {
            Err(error) if reports::is_node_specific(&error) => {
                return Err(Status::resource_exhausted(error.to_string()));
            }
            prepared => prepared.map_err(read_error)?,
        };
        if let Some(source) = source.filter(|_| !incoming.is_complete()) {
            self.start_copy(description, incoming, source).await?;
        }
        Ok(Response::new(wire::incoming(pool, incoming)))
    }

    async fn lend(&self, request: Request<LendRequest>) -> Result<Response<Empty>, Status> {
        let LendRequest { source_id, reader } = request.into_inner();
        let id = wire::id_in(&source_id)?;
        self.transfers.sessions.grants.insert((id, reader), (), GRANT_LIFETIME);
        Ok(Response::new(Empty {}))
    }

    async fn expect(&self, request: Request<ExpectRequest>) -> Result<Response<Empty>, Status> {
        let ExpectRequest { source_id, lender } = request.into_inner();
        let (id, sources) = (wire::id_in(&source_id)?, &self.transfers.sessions.remote_sources);
        match lender {
            Some(holder) => sources.insert(id, holder, GRANT_LIFETIME),
            None => sources.remove(&id),
        }
        Ok(Response::new(Empty {}))
    }

    async fn forsake(&self, request: Request<VolumeReference>) -> Result<Response<Empty>, Status> {
        let id = wire::id_in(&request.get_ref().volume_id)?;
        self.change(move |plugin| plugin.engine.discard(id)).await?.map_err(read_error)?;
        Ok(Response::new(Empty {}))
    }
}
