//! This service runs the steps of moves and remote clones that the controller orders, and starts
//! the copies.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_csi::Plugin;
use holdfast_engine::{Engine, Error};
use holdfast_model::parameters::Parameters;
use holdfast_model::{Group, VolumeId};
use tonic::{Code, Request, Response, Status};

use super::sessions::GRANT_LIFETIME;
use super::standby::Committers;
use super::transfer_client::TransferClient;
use super::{blocking, read_error, reports};
use crate::proto::{
    self, Empty, ExpectRequest, FindResponse, ImportRequest, LendRequest, PrepareRequest,
    SealRequest, SettleRequest, VolumeReference,
};
use crate::wire;

#[derive(Clone)]
pub(super) struct Moves {
    pub plugin: Arc<Plugin>,
    pub transfers: TransferClient,
    pub committers: Arc<Committers>,
}

impl Moves {
    /// Starts the copy unless it is already running. If the last attempt failed, this returns its
    /// error instead.
    async fn start_copy(
        &self,
        id: VolumeId,
        ahead_of: Option<u64>,
        copy: impl Future<Output = Result<(), Status>> + Send + 'static,
    ) -> Result<(), Status> {
        let ended = self.transfers.sessions.order(id, |session| {
            let ended = session.copying.take_if(|task| task.is_finished());
            if ended.is_none() && session.copying.is_none() {
                (session.copying, session.ahead_of) = (Some(tokio::spawn(copy)), ahead_of);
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

    /// Creates a copy. RESOURCE_EXHAUSTED says that another node might do better.
    pub async fn reserve<T: Send + 'static>(
        &self,
        create: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Status> {
        match self.change(|plugin| create(&plugin.engine)).await? {
            Err(error) if reports::is_node_specific(&error) => {
                Err(Status::resource_exhausted(error.to_string()))
            }
            created => created.map_err(read_error),
        }
    }

    pub async fn change<T: Send + 'static>(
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
        let SettleRequest { volume_id, ownership, timeouts, has_moved } = request.into_inner();
        let (id, ownership) = (wire::id_in(&volume_id)?, wire::ownership_in(&ownership)?);
        // A commit of an earlier epoch would fail in the end, and keeps the standby open until then.
        self.transfers.sessions.standbys.revoke_up_to(id, ownership.epoch.saturating_sub(1));
        let reconcile = move |plugin: &Plugin| {
            if has_moved {
                plugin.engine.retire(id, ownership)?;
            }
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
        self.committers.wake(id, ownership.epoch, &reader);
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
        let id = description.id();
        let is_ahead = self
            .transfers
            .sessions
            .order(id, |session| session.is_copying() && session.ahead_of == Some(ownership.epoch));
        // A copy that began before the seal goes on to its end.
        if is_ahead && !is_empty {
            let found = blocking(&self.plugin, move |plugin| {
                let found = plugin.engine.incoming(id, ownership);
                found.map_err(|error| Status::aborted(error.to_string()))
            });
            return found
                .await
                .map(|(pool, incoming)| Response::new(wire::incoming(pool, incoming)));
        }
        let volume = description.clone();
        let (pool, incoming) = self
            .reserve(move |engine| engine.prepare_incoming(&volume, ownership, is_empty))
            .await?;
        if let Some(source) = source.filter(|_| !incoming.is_complete()) {
            let (client, engine) = (self.transfers.clone(), self.plugin.engine.clone());
            self.start_copy(id, None, client.receive(engine, description, incoming, source))
                .await?;
        }
        Ok(Response::new(wire::incoming(pool, incoming)))
    }

    async fn offer(&self, request: Request<SealRequest>) -> Result<Response<proto::Lag>, Status> {
        let SealRequest { volume_id, ownership, reader } = request.into_inner();
        let (id, ownership) = (wire::id_in(&volume_id)?, wire::ownership_in(&ownership)?);
        let of_standby = self.committers.hurry(id, ownership.epoch, &reader);
        let sessions = &self.transfers.sessions;
        sessions.order(id, |session| session.readers.insert(reader, ownership.epoch));
        let of_follower = || self.plugin.engine.lag(id, ownership.epoch).map(wire::lag);
        Ok(Response::new(of_standby.transpose()?.or_else(of_follower).unwrap_or_default()))
    }

    async fn copy_ahead(
        &self,
        request: Request<PrepareRequest>,
    ) -> Result<Response<Empty>, Status> {
        let PrepareRequest { description, ownership, source, .. } = request.into_inner();
        let description = wire::description_in(description.unwrap_or_default())?;
        let (id, ownership) = (description.id(), wire::ownership_in(&ownership)?);
        let (moves, volume) = (self.clone(), description.clone());
        let copy = async move {
            let (_, incoming) =
                moves.reserve(move |engine| engine.prepare_ahead(&volume, ownership)).await?;
            if incoming.is_complete() {
                return Ok(());
            }
            let engine = moves.plugin.engine.clone();
            moves.transfers.follow(engine, description, incoming, source.unwrap_or_default()).await
        };
        self.start_copy(id, Some(ownership.epoch), copy).await?;
        Ok(Response::new(Empty {}))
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

    async fn import_snapshot(
        &self,
        request: Request<ImportRequest>,
    ) -> Result<Response<FindResponse>, Status> {
        let ImportRequest { snapshot_id, pool, group_id, group_name: name, members } =
            request.into_inner();
        let id = wire::id_in(&snapshot_id)?;
        let members: BTreeSet<_> =
            members.iter().map(|id| wire::id_in(id)).collect::<Result<_, _>>()?;
        let group = VolumeId::parse(&group_id).map(|id| Group {
            id,
            name,
            members: Vec::from_iter(members),
        });
        let is_here = move |plugin: &Plugin| {
            let found = plugin.engine.snapshot_status(id);
            Ok(found.is_ok_and(|status| status.is_live() && status.problems.is_empty()))
        };
        let exists = blocking(&self.plugin, is_here).await?;
        if !exists {
            let (moves, sources) = (self.clone(), self.transfers.clone());
            let import =
                move |engine: &Engine| engine.import_snapshot((id, group), &pool, &sources);
            self.start_copy(id, None, async move { moves.reserve(import).await }).await?;
        }
        Ok(Response::new(FindResponse { exists }))
    }

    async fn forsake(&self, request: Request<VolumeReference>) -> Result<Response<Empty>, Status> {
        let id = wire::id_in(&request.get_ref().volume_id)?;
        self.change(move |plugin| plugin.engine.discard(id)).await?.map_err(read_error)?;
        Ok(Response::new(Empty {}))
    }
}
