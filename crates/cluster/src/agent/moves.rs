//! The steps of moves and loans that the controller orders, and the copying that they start.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use holdfast_csi::{Kind, Plugin, status_of};
use holdfast_engine::Error;
use holdfast_model::parameters::Parameters;
use holdfast_model::{Arrival, Description, VolumeId};
use tokio::task::JoinHandle;
use tonic::{Code, Request, Response, Status};

use super::loans::Loans;
use super::{ControllerGate, blocking, reports, transfer};
use crate::link::Identity;
use crate::peer::{
    self, Empty, ExpectRequest, LendRequest, PrepareRequest, SealRequest, SettleRequest, Source,
    VolumeReference,
};
use crate::wire;

/// A copy that no stage has asked about for this long stops. Its progress is kept.
const UNWANTED_AFTER: Duration = Duration::from_secs(60);

/// A volume that is leaving or coming. A restart forgets it, and the next step orders it again.
struct Transit {
    ordered_at: Instant,
    /// The nodes that may read it, with the epoch of its seal.
    readers: HashMap<String, u64>,
    copying: Option<JoinHandle<Result<(), Status>>>,
}

#[derive(Clone)]
pub(super) struct Moves {
    pub plugin: Arc<Plugin>,
    pub identity: Identity,
    pub loans: Loans,
    transits: Arc<Mutex<HashMap<VolumeId, Transit>>>,
    started_at: Instant,
}

impl Moves {
    pub fn new(plugin: Arc<Plugin>, gate: &ControllerGate) -> Self {
        let (identity, loans) = (gate.identity.clone(), gate.loans.clone());
        Self { plugin, identity, loans, transits: Arc::default(), started_at: Instant::now() }
    }

    fn transits(&self) -> MutexGuard<'_, HashMap<VolumeId, Transit>> {
        self.transits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn order<T>(&self, id: VolumeId, change: impl FnOnce(&mut Transit) -> T) -> T {
        let mut transits = self.transits();
        let is_running =
            |transit: &Transit| transit.copying.as_ref().is_some_and(|task| !task.is_finished());
        transits.retain(|_, transit| {
            transit.ordered_at.elapsed() < UNWANTED_AFTER || is_running(transit)
        });
        let fresh =
            || Transit { ordered_at: Instant::now(), readers: HashMap::new(), copying: None };
        let transit = transits.entry(id).or_insert_with(fresh);
        transit.ordered_at = Instant::now();
        change(transit)
    }

    /// The time since a step of a move was last ordered for the volume, as far as is known.
    pub fn idle_for(&self, id: VolumeId) -> Duration {
        self.transits().get(&id).map_or(self.started_at, |transit| transit.ordered_at).elapsed()
    }

    pub fn is_wanted(&self, id: VolumeId) -> bool {
        self.idle_for(id) < UNWANTED_AFTER
    }

    pub fn may_read(&self, id: VolumeId, node: &str, epoch: u64) -> bool {
        self.transits().get(&id).is_some_and(|transit| transit.readers.get(node) == Some(&epoch))
    }

    /// Unless it runs already. If the last try has failed, this gives its error instead.
    async fn start_copy(
        &self,
        description: Description,
        arrival: Arrival,
        source: Source,
    ) -> Result<(), Status> {
        let ended = self.order(description.id(), |transit| {
            let ended = transit.copying.take_if(|task| task.is_finished());
            if ended.is_none() && transit.copying.is_none() {
                transit.copying = Some(tokio::spawn(transfer::receive(
                    self.clone(),
                    description,
                    arrival,
                    source,
                )));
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

fn failed(error: Error) -> Status {
    status_of(Kind::Read, &error)
}

#[tonic::async_trait]
impl peer::moves_server::Moves for Moves {
    async fn settle(
        &self,
        request: Request<SettleRequest>,
    ) -> Result<Response<peer::Holding>, Status> {
        let SettleRequest { volume_id, ownership, timeouts } = request.into_inner();
        let (id, ownership) = (wire::id_in(&volume_id)?, wire::ownership_in(&ownership)?);
        let settle = move |plugin: &Plugin| {
            plugin.engine.settle(id, ownership, &Parameters::parse(timeouts)?.timeouts())
        };
        match self.change(settle).await? {
            // A superseded copy that kubelet keeps mounted for the new workload would never go.
            Err(error @ Error::InUse(_)) => {
                Err(Status::resource_exhausted(format!("an old copy is in the way: {error}")))
            }
            Err(error @ Error::PoolUnavailable { .. }) => {
                Err(Status::resource_exhausted(error.to_string()))
            }
            settled => wire::holding(settled.map_err(failed)?).map(Response::new),
        }
    }

    async fn seal(
        &self,
        request: Request<SealRequest>,
    ) -> Result<Response<peer::Description>, Status> {
        let SealRequest { volume_id, ownership, reader } = request.into_inner();
        let (id, ownership) = (wire::id_in(&volume_id)?, wire::ownership_in(&ownership)?);
        let sealed =
            self.change(move |plugin| plugin.engine.seal(id, ownership)).await?.map_err(failed)?;
        self.order(id, |transit| transit.readers.insert(reader, ownership.epoch));
        wire::description(&sealed).map(Response::new)
    }

    async fn prepare(
        &self,
        request: Request<PrepareRequest>,
    ) -> Result<Response<peer::Arrival>, Status> {
        let PrepareRequest { description, ownership, is_empty, source } = request.into_inner();
        let (description, ownership) = (
            wire::description_in(description.unwrap_or_default())?,
            wire::ownership_in(&ownership)?,
        );
        self.order(description.id(), |_| {});
        let volume = description.clone();
        let prepared = self
            .change(move |plugin| plugin.engine.prepare_arrival(&volume, ownership, is_empty))
            .await?;
        let (pool, arrival) =
            prepared.map_err(|error| match reports::is_about_this_node(&error) {
                true => Status::resource_exhausted(error.to_string()),
                false => failed(error),
            })?;
        if let Some(source) = source.filter(|_| !arrival.is_complete()) {
            self.start_copy(description, arrival, source).await?;
        }
        Ok(Response::new(wire::arrival(pool, arrival)))
    }

    async fn lend(&self, request: Request<LendRequest>) -> Result<Response<Empty>, Status> {
        let LendRequest { source_id, reader } = request.into_inner();
        self.loans.lend(wire::id_in(&source_id)?, reader);
        Ok(Response::new(Empty {}))
    }

    async fn expect(&self, request: Request<ExpectRequest>) -> Result<Response<Empty>, Status> {
        let ExpectRequest { source_id, lender } = request.into_inner();
        self.loans.expect(wire::id_in(&source_id)?, lender);
        Ok(Response::new(Empty {}))
    }

    async fn forsake(&self, request: Request<VolumeReference>) -> Result<Response<Empty>, Status> {
        let id = wire::id_in(&request.get_ref().volume_id)?;
        self.change(move |plugin| plugin.engine.forsake(id)).await?.map_err(failed)?;
        Ok(Response::new(Empty {}))
    }
}
