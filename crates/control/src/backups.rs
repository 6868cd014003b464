//! A backup belongs to no node, so any agent that has its repository in its settings serves it.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use holdfast_model::stored::manifest;
use holdfast_model::{Backup, VolumeId};
use holdfast_peer::proto::{BackupsRequest, Manifest};
use holdfast_peer::{CallResult, Cause};
use tonic::Response;

use crate::{AgentClient, AgentRegistry};

impl AgentClient {
    fn repository_of(&self, id: VolumeId) -> Option<&String> {
        self.state.backup_repositories.iter().find(|name| id.is_in_repository(name))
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
        let unknown = || Cause::NodeUnsuitable.error("its settings lack the backup's repository");
        Ok(self.backups(self.repository_of(id).ok_or_else(unknown)?, Some(id)).await?.pop())
    }
}

impl AgentRegistry {
    /// Returns an agent that has the backup's repository.
    pub fn agent_for_backup(&self, id: VolumeId) -> CallResult<AgentClient> {
        let found = self.agents().into_iter().find(|agent| agent.repository_of(id).is_some());
        found.ok_or_else(|| {
            Cause::NoAnswer.error(
                "no agent that can be reached has the backup's repository; check that backupRepositories \
                 has it, under the name that it had when the backup was listed",
            )
        })
    }

    /// Lists the backups in all repositories that the connected agents have.
    pub async fn backups(&self) -> CallResult<Vec<Backup>> {
        let (agents, mut all) = (self.agents(), Vec::new());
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
