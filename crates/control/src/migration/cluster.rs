//! This is the [`Cluster`] of real agents, for one read of a volume's owner record.

use holdfast_model::{Description, IncomingReplica, Ownership, ReplicaStatus, VolumeId};
use holdfast_peer::proto::Lag;
use holdfast_peer::{CallError, CallResult, Cause};
use uuid::Uuid;

use super::{Cluster, MigrationEvent, Origin, OwnerEntry, refuse_if_out_of_date};
use crate::liveness::Liveness;
use crate::{AgentClient, AgentRegistry, placement};

pub(super) struct LiveCluster<'a, E> {
    pub id: VolumeId,
    pub entry: E,
    pub registry: &'a AgentRegistry,
    /// The replica goes to this pool, or else to the one with the name of the source's.
    pub pool_name: Option<&'a str>,
}

/// Says so if a node lacks room for the volume only because of its quarantine.
async fn explained(mut error: CallError, agent: &AgentClient, volume: &Description) -> CallError {
    if error.cause == Cause::NodeUnsuitable {
        let blame = placement::blame_quarantine(agent, &volume.pool_name, volume.record.size_bytes);
        error.message.extend(blame.await);
    }
    error
}

impl<E: OwnerEntry> LiveCluster<'_, E> {
    fn in_target_pool(&self, volume: Description) -> Description {
        Description { pool_name: self.pool_name.map_or(volume.pool_name, str::to_owned), ..volume }
    }

    pub async fn refuse_if_out_of_date(&self) -> CallResult<()> {
        refuse_if_out_of_date(self.registry, self.id, self.entry.ownership()).await
    }
}

impl<E: OwnerEntry> Cluster for LiveCluster<'_, E> {
    type Description = Description;

    fn ownership(&self) -> Ownership {
        self.entry.ownership()
    }

    async fn swap(&self, next: Ownership) -> CallResult<()> {
        self.refuse_if_out_of_date().await?;
        self.entry.swap(next).await?;
        tracing::info!(volume = %self.id, ownership = %next, "swapped the epoch");
        Ok(())
    }

    async fn authorize(&self, node: &str) -> CallResult<()> {
        self.entry.authorize(node).await
    }

    async fn liveness(&self) -> CallResult<Liveness> {
        self.entry.liveness().await
    }

    async fn emit(&self, node: &str, event: MigrationEvent) -> CallResult<()> {
        if event == MigrationEvent::Emptied {
            tracing::warn!(volume = %self.id, node, "the owner is lost, so sealing and copying its volume are skipped");
        }
        self.entry.emit(node, event).await
    }

    fn owner(&self) -> CallResult<String> {
        Ok(self.registry.holder_of_pool(self.ownership().pool)?.node)
    }

    async fn reconcile(&self, node: &str, ownership: Ownership) -> CallResult<ReplicaStatus> {
        self.registry.agent(node)?.reconcile(self.id, ownership, &self.entry.timeouts()).await
    }

    async fn hold(&self, pool: Uuid) -> CallResult<(String, ReplicaStatus)> {
        let agent = self.registry.holder_of_pool(pool)?;
        let held = agent.hold_standby(self.id, self.ownership()).await?;
        Ok((agent.node, held))
    }

    async fn is_lost(&self, pool: Uuid) -> CallResult<bool> {
        self.entry.is_lost(pool).await
    }

    fn is_target(&self, node: &str, pool: Uuid) -> bool {
        let is_named =
            |name| self.registry.agent(node).is_ok_and(|it| it.pool_name(pool) == Some(name));
        self.pool_name.is_none_or(is_named)
    }

    async fn retire(&self, node: &str, moved: Ownership) -> CallResult<()> {
        self.registry
            .agent(node)?
            .settle(self.id, moved, &self.entry.timeouts(), true)
            .await
            .map(drop)
    }

    async fn offer(&self, node: &str, reader: &str) -> CallResult<Lag> {
        self.registry.agent(node)?.offer(self.id, self.ownership(), reader).await
    }

    async fn follow(&self, node: &str, volume: Description, owner: &str) -> CallResult<bool> {
        if volume.record.is_blank() {
            return Ok(false);
        }
        let (agent, volume) = (self.registry.agent(node)?, self.in_target_pool(volume));
        let source = self.registry.agent(owner)?.as_source();
        match agent.copy_ahead(&volume, self.ownership(), source).await {
            Ok(()) => Ok(true),
            Err(error) => Err(explained(error, &agent, &volume).await),
        }
    }

    async fn seal(&self, node: &str, reader: &str) -> CallResult<Description> {
        let sealed = self.registry.agent(node)?.seal(self.id, self.ownership(), reader).await;
        sealed.map_err(|error| {
            Cause::TryAgain.error(format!("{node} cannot let go of the volume yet: {error}"))
        })
    }

    async fn prepare(
        &self,
        node: &str,
        origin: Origin<Description>,
    ) -> CallResult<(Uuid, IncomingReplica)> {
        let (description, is_empty, source) = match origin {
            Origin::Nothing => {
                self.refuse_if_out_of_date().await?;
                (self.entry.replacement()?, true, None)
            }
            Origin::Reserve(description) => (description, false, None),
            Origin::Copy(description, node) => {
                (description, false, Some(self.registry.agent(&node)?.as_source()))
            }
        };
        let (agent, volume) = (self.registry.agent(node)?, self.in_target_pool(description));
        match agent.prepare(&volume, self.ownership(), is_empty, source).await {
            Err(error) => Err(explained(error, &agent, &volume).await),
            prepared => prepared,
        }
    }
}
