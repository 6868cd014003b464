//! This module chooses the node for a volume that a CSI caller asks for.

use std::cmp::Reverse;

use futures_util::future::{join_all, try_join_all};
use holdfast_csi::v1::{CreateVolumeRequest, TopologyRequirement, Volume};
use holdfast_model::Source;
use holdfast_peer::proto::Room;
use holdfast_peer::{CallError, CallResult, Cause};
use tonic::Code;

use super::Router;
use crate::{AgentClient, Unroutable, placement};

impl Router {
    /// Creates the volume, and returns it with its agent. `source_agent` is the agent that has the
    /// request's source, if the caller knows it.
    pub async fn create(
        &self,
        request: CreateVolumeRequest,
        source_agent: Option<AgentClient>,
    ) -> CallResult<(AgentClient, Volume)> {
        let router = self.clone();
        // A separate task keeps the name's lock if the caller gives up.
        let created =
            tokio::spawn(async move { router.create_exclusively(request, source_agent).await });
        created.await.map_err(|error| Cause::Other(Code::Internal).error(error))?
    }

    async fn create_exclusively(
        &self,
        request: CreateVolumeRequest,
        source_agent: Option<AgentClient>,
    ) -> CallResult<(AgentClient, Volume)> {
        let source = holdfast_csi::create_request(&request)?.source;
        let source_agent = match source.filter(|source| !source.id().is_backup()) {
            Some(source) => {
                let agent = match (source, source_agent) {
                    (_, Some(agent)) => Ok(agent),
                    (Source::Snapshot(id), None) => self.registry.holder(id).map_err(Into::into),
                    (Source::Volume(id), None) => self.holder(&id.to_string()).await,
                };
                agent.map(|agent| Some((source.id(), agent)))
            }
            None => Ok(None),
        };
        let create_on = async |agent: &AgentClient| {
            if let Ok(Some((id, source_agent))) = &source_agent {
                agent.expect(*id, source_agent).await?;
            }
            if let Some(backup) = source.map(Source::id).filter(|id| id.is_backup()) {
                agent.repository_of(backup)?;
            }
            let volume = match self.makes_provisional {
                true => agent.reserve(vec![request.clone()]).await?.pop(),
                false => agent.answer(agent.csi().create_volume(request.clone())).await?.volume,
            };
            Ok::<_, CallError>((agent.clone(), volume.unwrap_or_default()))
        };
        let mut uncertain = self.create_lock(&request.name).lock_owned().await;
        let earlier = uncertain.as_ref().map(|node| self.registry.agent(node));
        if let Some(Err(unreachable @ Unroutable::Unreachable { .. })) = earlier {
            return Err(unreachable.into());
        }
        let mut remember = |agent: &AgentClient, outcome: &CallResult<_>| {
            *uncertain =
                outcome.as_ref().is_err_and(CallError::is_uncertain).then(|| agent.node.clone());
        };
        let agents = self.registry.agents();
        let found = try_join_all(agents.iter().map(|agent| agent.has_volume_named(&request.name)));
        if let Some((holder, _)) = agents.iter().zip(found.await?).find(|(_, exists)| *exists) {
            // The volume may be complete and its source gone, so a failed source lookup is ignored
            // here.
            let outcome = create_on(holder).await;
            remember(holder, &outcome);
            return outcome;
        }
        let source_node = source_agent.clone()?.map(|(_, source_agent)| source_agent.node);
        let mut refusals = Vec::new();
        for (agent, obstacle) in candidates(&agents, &request, source_node).await {
            if !obstacle.is_empty() {
                refusals.push((agent.node.clone(), obstacle));
                continue;
            }
            match create_on(agent).await {
                Err(error) if error.cause == Cause::NodeUnsuitable => {
                    refusals.push((agent.node.clone(), error.message));
                }
                outcome => {
                    remember(agent, &outcome);
                    return outcome;
                }
            }
        }
        let unreachable =
            |(node, agent): (_, Result<_, Unroutable>)| Some((node, agent.err()?.to_string()));
        refusals.extend(self.registry.nodes().into_iter().filter_map(unreachable));
        let reasons = placement::summarize(&refusals);
        Err(Cause::NodeUnsuitable.error(format!("the volume fits on no node ({reasons})")))
    }
}

/// Returns the nodes within the requisite topology, each with its obstacle if it has one. The
/// preferred nodes come first, then the one that has the source, then those with most capacity.
async fn candidates<'a>(
    agents: &'a [AgentClient],
    request: &CreateVolumeRequest,
    source_node: Option<String>,
) -> Vec<(&'a AgentClient, String)> {
    let TopologyRequirement { requisite, preferred } =
        request.accessibility_requirements.clone().unwrap_or_default();
    let allowed = agents
        .iter()
        .filter(|agent| requisite.is_empty() || agent.topology().is_within(&requisite));
    let parameters = &request.parameters.clone().into_iter().collect();
    let mut measured = join_all(allowed.map(|agent| async move {
        let unmeasured = |error: CallError| Room { obstacle: error.message, ..Room::default() };
        (agent, agent.measure(parameters).await.unwrap_or_else(unmeasured))
    }))
    .await;
    measured.sort_by_cached_key(|(agent, capacity)| {
        let here = agent.topology();
        let rank = preferred.chunks(1).position(|place| here.is_within(place));
        let lacks_source = source_node.as_ref() != Some(&agent.node);
        (rank.unwrap_or(usize::MAX), lacks_source, Reverse(capacity.available_bytes))
    });
    measured.into_iter().map(|(agent, capacity)| (agent, capacity.obstacle)).collect()
}

#[cfg(test)]
mod tests {
    use holdfast_csi::v1::VolumeCapability;
    use holdfast_csi::v1::volume_capability::access_mode::Mode;
    use holdfast_csi::v1::volume_capability::{AccessMode, AccessType};

    use super::*;
    use crate::AgentRegistry;

    #[tokio::test]
    async fn a_refusal_names_the_agents_that_cannot_be_reached() {
        // A registry that has no certificate never dials.
        let registry = AgentRegistry::new(Default::default());
        registry.locate("n1", Some(([127, 0, 0, 1], 0).into()));
        let capability = VolumeCapability {
            access_mode: Some(AccessMode { mode: Mode::SingleNodeWriter.into() }),
            access_type: Some(AccessType::Block(Default::default())),
        };
        let request = CreateVolumeRequest {
            name: "a".into(),
            volume_capabilities: vec![capability],
            ..Default::default()
        };
        let error = Router::new(registry).create(request, None).await.err().unwrap();
        assert!(error.message.contains("the agent on n1 cannot be reached"), "{error}");
    }
}
