//! What the controller serves to agents, on top of an orchestrator's ledger of owners.

use holdfast_model::parameters::Parameters;
use holdfast_model::{Arrival, Description, Holding, Ownership, VolumeId};
use tonic::{Code, Request, Response, Status};
use uuid::Uuid;

use super::{Liveness, News, Origin, Outcome, World, refuse_if_out_of_date, step};
use crate::peer::{self, Admission, Claimant, Renewal, Source};
use crate::{Directory, link, wire};

/// Calling a move off, finishing one and granting the result take one each.
const MOST_STEPS: usize = 4;

/// Where an orchestrator keeps who owns which volume.
#[tonic::async_trait]
pub trait Ledger: Send + Sync + 'static {
    type Entry: Entry;

    /// As it is now, never from a cache.
    async fn read(&self, name: &str, id: VolumeId) -> Result<Self::Entry, Status>;
}

/// One volume in the ledger, as it was read.
#[tonic::async_trait]
pub trait Entry: Send + Sync {
    fn ownership(&self) -> Ownership;
    fn timeouts(&self) -> Parameters;
    /// What to make in place of the volume if it is lost.
    fn replacement(&self) -> Result<Description, Status>;

    /// Fails unless the entry is still as it was read.
    async fn swap(&self, next: Ownership) -> Result<(), Status>;
    /// Fails unless a workload on this node uses the volume.
    async fn authorize(&self, node: &str) -> Result<(), Status>;
    /// After `Live`, the owner's silence counts from no earlier than this call.
    async fn liveness(&self) -> Result<Liveness, Status>;
    async fn tell(&self, node: &str, news: News) -> Result<(), Status>;
}

struct Cluster<'a, E> {
    id: VolumeId,
    entry: E,
    directory: &'a Directory,
}

impl<E: Entry> Cluster<'_, E> {
    async fn refuse_if_out_of_date(&self) -> Result<(), Status> {
        refuse_if_out_of_date(self.directory, self.id, self.entry.ownership()).await
    }
}

impl<E: Entry> World for Cluster<'_, E> {
    type Description = Description;

    fn ownership(&self) -> Ownership {
        self.entry.ownership()
    }

    async fn swap(&self, next: Ownership) -> Result<(), Status> {
        self.refuse_if_out_of_date().await?;
        self.entry.swap(next).await?;
        tracing::info!(volume = %self.id, ownership = %next, "swapped the epoch");
        Ok(())
    }

    async fn authorize(&self, node: &str) -> Result<(), Status> {
        self.entry.authorize(node).await
    }

    async fn liveness(&self) -> Result<Liveness, Status> {
        self.entry.liveness().await
    }

    async fn tell(&self, node: &str, news: News) -> Result<(), Status> {
        if news == News::Emptied {
            tracing::warn!(volume = %self.id, node, "the owner is lost, so sealing and copying its volume are skipped");
        }
        self.entry.tell(node, news).await
    }

    fn owner(&self) -> Result<String, Status> {
        Ok(self.directory.holder_of_pool(self.ownership().pool)?.node)
    }

    async fn settle(&self, node: &str, ownership: Ownership) -> Result<Holding, Status> {
        self.directory.member(node)?.settle(self.id, ownership, &self.entry.timeouts()).await
    }

    async fn seal(&self, node: &str, reader: &str) -> Result<Description, Status> {
        let sealed = self.directory.member(node)?.seal(self.id, self.ownership(), reader).await;
        sealed.map_err(|status| {
            Status::aborted(format!("{node} cannot let go of the volume yet: {}", status.message()))
        })
    }

    async fn prepare(
        &self,
        node: &str,
        origin: Origin<Description>,
    ) -> Result<(Uuid, Arrival), Status> {
        let (description, is_empty, source) = match origin {
            Origin::Nothing => {
                self.refuse_if_out_of_date().await?;
                (self.entry.replacement()?, true, None)
            }
            Origin::Reserve(description) => (description, false, None),
            Origin::Copy(description, node) => {
                let address = self.directory.member(&node)?.address.to_string();
                (description, false, Some(Source { node, address }))
            }
        };
        self.directory.member(node)?.prepare(&description, self.ownership(), is_empty, source).await
    }
}

pub(crate) struct Owners<L> {
    pub ledger: L,
    pub directory: Directory,
}

impl<L: Ledger> Owners<L> {
    async fn read(&self, request: &Request<Claimant>) -> Result<Cluster<'_, L::Entry>, Status> {
        let Claimant { node, volume_id, ledger } = request.get_ref();
        link::require_node(request, node)?;
        let id = wire::id_in(volume_id)?;
        Ok(Cluster { id, entry: self.ledger.read(ledger, id).await?, directory: &self.directory })
    }
}

#[tonic::async_trait]
impl<L: Ledger> peer::owners_server::Owners for Owners<L> {
    async fn acquire(&self, request: Request<Claimant>) -> Result<Response<Admission>, Status> {
        let mut waiting_for = "the volume's owner keeps changing".to_owned();
        for _ in 0..MOST_STEPS {
            let world = self.read(&request).await?;
            let outcome = step(&world, &request.get_ref().node).await;
            // The recorded owner lacks the volume.
            if outcome.as_ref().is_err_and(|status| status.code() == Code::NotFound) {
                world.refuse_if_out_of_date().await?;
            }
            match outcome? {
                Outcome::Granted(epoch) => {
                    return Ok(Response::new(Admission {
                        epoch: Some(epoch),
                        waiting_for: String::new(),
                    }));
                }
                Outcome::Changed => {}
                Outcome::Waiting(why) => {
                    waiting_for = why;
                    break;
                }
            }
        }
        Ok(Response::new(Admission { epoch: None, waiting_for }))
    }

    async fn renew(&self, request: Request<Claimant>) -> Result<Response<Renewal>, Status> {
        let (Claimant { node, .. }, world) = (request.get_ref(), self.read(&request).await?);
        let member = self.directory.member(node)?;
        let is_owner = member.pools().any(|pool| pool == world.ownership().pool);
        if !is_owner && member.pools().count() < member.state.pools.len() {
            return Err(Status::unavailable("one of the node's pools cannot be read"));
        }
        if is_owner && world.liveness().await? != Liveness::Live {
            return Err(Status::unavailable("the orchestrator does not see the node as ready"));
        }
        Ok(Response::new(Renewal { is_owner }))
    }
}
