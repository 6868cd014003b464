//! This module has the services that an agent offers on the peer link.

mod controller_link;
mod fencing;
mod limits;
mod moves;
mod preformat;
mod reports;
mod sessions;
mod standby;
mod transfer_client;
mod transfer_server;
mod workloads;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use holdfast_csi::v1::controller_server::ControllerServer;
use holdfast_csi::v1::group_controller_server::GroupControllerServer;
use holdfast_csi::{Kind, MAX_REQUEST_BYTES, Plugin, status_of};
use holdfast_engine::{Error, NotReserved, Prefer, Reserved};
use holdfast_model::{Record, State, VolumeId};
use tokio::net::TcpListener;
use tokio::sync::{RwLock, watch};
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};

pub use self::controller_link::ControllerLink;
pub use self::limits::Limits;
use self::limits::Throttle;
use self::moves::Moves;
use self::preformat::PreformatQueue;
use self::sessions::Sessions;
use self::standby::{Committers, Standbys};
use self::transfer_server::TransferService;
use crate::diagnosis::Examiner;
use crate::link::{self, Clients, LinkError};
use crate::proto::agent_server::{Agent, AgentServer};
use crate::proto::moves_server::MovesServer;
use crate::proto::standbys_server::StandbysServer;
use crate::proto::transfer_server::TransferServer;
use crate::proto::*;
use crate::wire::id_in;

/// Polling finds the changes that no call makes: those of the command line, and of other users of
/// the disk.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The interval merges a burst of changes into one report.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(200);
const MAX_BATCH_VOLUMES: usize = 256;

pub async fn serve(
    plugin: Arc<Plugin>,
    listener: TcpListener,
    controller_link: ControllerLink,
    examiner: Option<Arc<dyn Examiner>>,
) -> Result<(), LinkError> {
    let csi = ControllerServer::new(holdfast_csi::Service(Arc::clone(&plugin)))
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let groups = GroupControllerServer::new(holdfast_csi::Service(Arc::clone(&plugin)))
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let (reserving, sessions) = (Arc::default(), Arc::clone(&controller_link.transfers.sessions));
    let (transfers, engine) = (controller_link.transfers.clone(), Arc::clone(&plugin.engine));
    let sending = Throttle::new(transfers.limits);
    let committers =
        Committers::new(Arc::clone(&engine), transfers.clone(), sending.clone()).into();
    let receiving = transfers.throttle.clone();
    let moves = Moves { plugin: Arc::clone(&plugin), transfers, committers };
    let preformat = PreformatQueue::start(Arc::clone(&plugin.engine), Arc::clone(&reserving));
    let agent = AgentServer::new(Service {
        plugin: Arc::clone(&plugin),
        reserving,
        preformat,
        examiner,
        sessions: Arc::clone(&sessions),
        last_failure: Arc::default(),
        limits: controller_link.transfers.limits,
    })
    .max_decoding_message_size(MAX_REQUEST_BYTES);
    let transfer = TransferService { engine, sessions, sending, receiving };
    let connections = link::accept(listener, controller_link.identity.clone(), Clients::Certified);
    let server = link::server_for_copies()
        .add_service(InterceptedService::new(csi, link::require_controller))
        .add_service(InterceptedService::new(groups, link::require_controller))
        .add_service(InterceptedService::new(agent, link::require_controller))
        .add_service(StandbysServer::with_interceptor(
            Standbys(moves.clone()),
            link::require_controller,
        ))
        .add_service(MovesServer::with_interceptor(moves, link::require_controller))
        .add_service(TransferServer::new(transfer))
        .serve_with_incoming(connections);
    tokio::select! {
        ended = server => Ok(ended?),
        never = fencing::run_guards(plugin, controller_link) => match never {},
    }
}

struct Service {
    plugin: Arc<Plugin>,
    /// A reservation of several volumes takes this lock exclusively, since it may roll them back.
    reserving: Arc<RwLock<()>>,
    preformat: PreformatQueue,
    examiner: Option<Arc<dyn Examiner>>,
    sessions: Arc<Sessions>,
    last_failure: LastFailure,
    limits: Limits,
}

/// Runs `work` on a thread that continues if the caller gives up.
pub async fn blocking<S: Send + Sync + 'static, T: Send + 'static>(
    shared: &Arc<S>,
    work: impl FnOnce(&S) -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let shared = Arc::clone(shared);
    let done = tokio::task::spawn_blocking(move || work(&shared)).await;
    done.map_err(|error| Status::internal(error.to_string()))?
}

fn read_error(error: Error) -> Status {
    status_of(Kind::Read, &error)
}

/// This holds the volume's name and the error of the last failed background copy, until a call
/// reports it.
type LastFailure = Arc<watch::Sender<Option<(String, String)>>>;

fn reserve(
    plugin: &Arc<Plugin>,
    failure: &LastFailure,
    request: &ReserveRequest,
) -> Result<ReserveResponse, Status> {
    let is_requested =
        |(name, _): &(String, String)| request.volumes.iter().any(|volume| volume.name == *name);
    let earlier = failure.borrow().clone().filter(is_requested);
    if let Some((_, why)) = earlier {
        failure.send_replace(None);
        return Err(Status::internal(format!("the copy failed, and begins anew: {why}")));
    }
    let wanted = request.volumes.iter().map(holdfast_csi::create_request);
    let wanted = wanted.collect::<Result<Vec<_>, _>>()?;
    match plugin.engine.reserve(&wanted, plugin.remote_sources.as_deref()) {
        Ok(Reserved { records, to_fill }) if to_fill.is_empty() => Ok(ReserveResponse {
            volumes: records.iter().map(holdfast_csi::created_volume).collect(),
        }),
        Ok(Reserved { to_fill, .. }) => {
            for filling in to_fill {
                let (plugin, failure, name) =
                    (Arc::clone(plugin), Arc::clone(failure), filling.record().name.clone());
                tokio::task::spawn_blocking(move || {
                    if let Err(error) = plugin.engine.fill(filling, &|_, _| {}) {
                        tracing::warn!(name, %error, "a copy failed");
                        failure.send_replace(Some((name, error.to_string())));
                    }
                    plugin.note_change();
                });
            }
            Err(Status::aborted("its data is being copied"))
        }
        Err(NotReserved { cause: filling @ Error::Filling { .. }, .. }) => {
            Err(status_of(Kind::Create, &filling))
        }
        Err(NotReserved { index, cause }) => {
            let name = request.volumes.get(index).map(|volume| volume.name.as_str());
            tracing::warn!(name, error = %cause, "not reserved");
            Err(if reports::is_node_specific(&cause) {
                Status::resource_exhausted(cause.to_string())
            } else {
                status_of(Kind::Create, &cause)
            })
        }
    }
}

#[tonic::async_trait]
impl Agent for Service {
    type WatchStream = Pin<Box<dyn Stream<Item = Result<NodeState, Status>> + Send>>;

    async fn watch(&self, _: Request<Empty>) -> Result<Response<Self::WatchStream>, Status> {
        let start = (Arc::clone(&self.plugin), self.plugin.changes.subscribe(), None);
        let limits = self.limits;
        let states = stream::unfold(start, move |(plugin, mut changes, last)| async move {
            loop {
                if last.is_some() {
                    tokio::time::sleep(MIN_REPORT_INTERVAL).await;
                    let _ = tokio::time::timeout(POLL_INTERVAL, changes.changed()).await;
                }
                let count = *changes.borrow_and_update();
                let state = blocking(&plugin, move |plugin| {
                    Ok(reports::state(&plugin.engine, count, limits))
                });
                let state = state.await.ok()?;
                if last.as_ref() != Some(&state) {
                    return Some((Ok(state.clone()), (plugin, changes, Some(state))));
                }
            }
        });
        Ok(Response::new(Box::pin(states)))
    }

    async fn measure(&self, request: Request<MeasureRequest>) -> Result<Response<Room>, Status> {
        let measure =
            move |plugin: &Plugin| Ok(reports::capacity(&plugin.engine, request.get_ref()));
        blocking(&self.plugin, measure).await.map(Response::new)
    }

    async fn reserve(
        &self,
        request: Request<ReserveRequest>,
    ) -> Result<Response<ReserveResponse>, Status> {
        let lock = Arc::clone(&self.reserving);
        let guard: Box<dyn Send> = match request.get_ref().volumes.len() {
            0 | 1 => Box::new(lock.read_owned().await),
            ..=MAX_BATCH_VOLUMES => Box::new(lock.write_owned().await),
            _ => {
                return Err(Status::invalid_argument(format!(
                    "at most {MAX_BATCH_VOLUMES} volumes can be made together; use fewer claims"
                )));
            }
        };
        let (shared, failure) = (Arc::clone(&self.plugin), Arc::clone(&self.last_failure));
        let work = move |plugin: &Plugin| {
            let _guard = guard;
            let outcome = reserve(&shared, &failure, request.get_ref());
            plugin.note_change();
            outcome
        };
        blocking(&self.plugin, work).await.map(Response::new)
    }

    async fn confirm(&self, request: Request<VolumeReference>) -> Result<Response<Empty>, Status> {
        self.preformat.confirm(id_in(&request.get_ref().volume_id)?);
        Ok(Response::new(Empty {}))
    }

    async fn quarantine_orphan(
        &self,
        request: Request<QuarantineRequest>,
    ) -> Result<Response<Empty>, Status> {
        let id = id_in(&request.get_ref().volume_id)?;
        let keep_for = request.get_ref().keep_seconds.map(Duration::from_secs);
        let work = move |plugin: &Plugin| match plugin.engine.quarantine_orphan(id, keep_for) {
            Ok(true) => Ok(Response::new(Empty {})),
            Ok(false) => Err(Status::failed_precondition("a claim has taken the volume")),
            Err(error) => Err(status_of(Kind::Delete, &error)),
        };
        blocking(&self.plugin, work).await
    }

    async fn assign(&self, request: Request<AssignRequest>) -> Result<Response<Empty>, Status> {
        let AssignRequest { volume_id, claim_namespace, claim_name } = request.into_inner();
        let (id, claim) = (id_in(&volume_id)?, (claim_namespace, claim_name));
        let work = move |plugin: &Plugin| plugin.engine.assign(id, &claim).map_err(read_error);
        blocking(&self.plugin, work).await.map(|()| Response::new(Empty {}))
    }

    async fn find(&self, request: Request<FindRequest>) -> Result<Response<FindResponse>, Status> {
        let work = move |Plugin { engine, .. }: &Plugin| {
            let name = &request.get_ref().name;
            let by_id = VolumeId::parse(name).filter(|id| engine.status(*id).is_ok());
            let id = by_id.map_or_else(|| engine.resolve_name(name, Prefer::Ready), Ok);
            let is_filling = |record: Record| matches!(record.state, State::Filling { .. });
            match id.and_then(|id| engine.status(id)) {
                Ok(status) => Ok(status.is_live() || status.record.is_some_and(is_filling)),
                Err(Error::NotFound(_) | Error::PoolUnavailable { .. }) => Ok(false),
                // Several volumes with this name may be in quarantine. If one is live, the create
                // call will report the conflict.
                Err(Error::Ambiguous { ids, .. }) => {
                    Ok(ids.iter().any(|id| engine.record(*id).is_ok()))
                }
                Err(error) => Err(read_error(error)),
            }
        };
        blocking(&self.plugin, work).await.map(|exists| Response::new(FindResponse { exists }))
    }

    async fn examine(&self, _: Request<Empty>) -> Result<Response<Findings>, Status> {
        let Some(examiner) = &self.examiner else {
            return Err(Status::unimplemented("this agent has no doctor"));
        };
        Ok(Response::new(Findings { findings: examiner.examine().await? }))
    }

    type ListBackupsStream = Pin<Box<dyn Stream<Item = Result<Manifest, Status>> + Send>>;

    async fn list_backups(
        &self,
        request: Request<BackupsRequest>,
    ) -> Result<Response<Self::ListBackupsStream>, Status> {
        let list = move |plugin: &Plugin| reports::backups(&plugin.engine, request.get_ref());
        let manifests = blocking(&self.plugin, list).await?;
        Ok(Response::new(Box::pin(stream::iter(manifests.into_iter().map(Ok)))))
    }

    async fn inventory(
        &self,
        request: Request<InventoryRequest>,
    ) -> Result<Response<InventoryResponse>, Status> {
        let sessions = Arc::clone(&self.sessions);
        let list =
            move |plugin: &Plugin| reports::inventory(&plugin.engine, &sessions, request.get_ref());
        blocking(&self.plugin, list).await.map(Response::new)
    }
}
