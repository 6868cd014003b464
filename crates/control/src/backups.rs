//! A backup belongs to no node, so any agent that has its repository in its settings serves it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::TryStreamExt;
use holdfast_model::stored::manifest;
use holdfast_model::{Backup, VolumeId};
use holdfast_peer::proto::{BackupsRequest, Manifest};
use holdfast_peer::{CallResult, Cause};
use tonic::Response;

use crate::{AgentClient, AgentRegistry};

impl AgentClient {
    pub(crate) fn repository_of(&self, id: VolumeId) -> CallResult<&String> {
        let found = self.state.backup_repositories.iter().find(|name| id.is_in_repository(name));
        found
            .ok_or_else(|| Cause::NodeUnsuitable.error("its settings lack the backup's repository"))
    }

    async fn backups(&self, repository: &str, only: Option<VolumeId>) -> CallResult<Vec<Backup>> {
        let only = only.map(|id| id.to_string()).unwrap_or_default();
        let request = BackupsRequest { repository: repository.to_owned(), only };
        let list = async {
            self.stub()
                .list_backups(request)
                .await?
                .into_inner()
                .try_collect()
                .await
                .map(Response::new)
        };
        let manifests: Vec<Manifest> = self.answer(list).await?;
        let decode = |one: &Manifest| {
            manifest::decode(repository, &one.manifest)
                .map_err(|error| Cause::Refused.error(format!("a backup's manifest {error}")))
        };
        manifests.iter().map(decode).collect()
    }

    /// Returns the backup that has this id, or a volume with this id.
    pub async fn find_backup(&self, id: VolumeId) -> CallResult<Option<Backup>> {
        Ok(self.backups(self.repository_of(id)?, Some(id)).await?.pop())
    }
}

impl AgentRegistry {
    /// Returns the agents from another one on each time, so that a retry gets past a node that cannot
    /// reach the store.
    fn agents_in_turn(&self) -> Vec<AgentClient> {
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let mut agents = self.agents();
        let first = TURN.fetch_add(1, Ordering::Relaxed).checked_rem(agents.len());
        agents.rotate_left(first.unwrap_or(0));
        agents
    }

    /// Returns an agent that has the backup's repository.
    pub fn agent_for_backup(&self, id: VolumeId) -> CallResult<AgentClient> {
        let found = self.agents_in_turn().into_iter().find(|agent| agent.repository_of(id).is_ok());
        found.ok_or_else(|| {
            Cause::NoAnswer.error(
                "no agent that can be reached has the backup's repository; check that backupRepositories \
                 has it, under the name that it had when the backup was listed",
            )
        })
    }

    /// Returns an agent for the backup of this name, if such a backup can be found.
    pub async fn agent_for_backup_named(&self, name: &str) -> Option<AgentClient> {
        let backup = self.backups().await.ok()?.into_iter().find(|backup| backup.name == name)?;
        self.agent_for_backup(backup.id).ok()
    }

    /// Lists the backups in all repositories that the connected agents have.
    pub async fn backups(&self) -> CallResult<Vec<Backup>> {
        let (agents, mut all) = (self.agents_in_turn(), Vec::new());
        let repositories: BTreeMap<_, _> = agents
            .iter()
            .flat_map(|agent| agent.state.backup_repositories.iter().map(move |name| (name, agent)))
            .collect();
        for (name, agent) in repositories {
            all.extend(agent.backups(name, None).await?);
        }
        Ok(all)
    }
}
