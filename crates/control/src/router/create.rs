//! Choosing the node for a volume that a CSI caller asks for.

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
    /// Gives the node too. `source_agent` is the one that has the request's source, if the caller knows.
    pub async fn create(
        &self,
        request: CreateVolumeRequest,
        source_agent: Option<AgentClient>,
    ) -> CallResult<(AgentClient, Volume)> {
        let router = self.clone();
        // A task of its own keeps the turn if the caller gives up.
        let created =
            tokio::spawn(async move { router.create_in_turn(request, source_agent).await });
        created.await.map_err(|error| Cause::Other(Code::Internal).error(error))?
    }

    async fn create_in_turn(
        &self,
        request: CreateVolumeRequest,
        source_agent: Option<AgentClient>,
    ) -> CallResult<(AgentClient, Volume)> {
        let source = holdfast_csi::create_request(&request)?.source;
        let source_agent = match (source, source_agent) {
            (None, _) => Ok(None),
            (Some(source), Some(source_agent)) => Ok(Some((source.id(), source_agent))),
            (Some(Source::Snapshot(id)), None) => self
                .registry
                .holder(id)
                .map(|source_agent| Some((id, source_agent)))
                .map_err(CallError::from),
            (Some(Source::Volume(id)), None) => {
                self.holder(&id.to_string()).await.map(|source_agent| Some((id, source_agent)))
            }
        };
        let ask = async |agent: &AgentClient| {
            if let Ok(Some((id, source_agent))) = &source_agent {
                agent.expect(*id, source_agent).await?;
            }
            let volume = match self.makes_provisional {
                true => agent.reserve(vec![request.clone()]).await?.pop(),
                false => agent.answer(agent.csi().create_volume(request.clone())).await?.volume,
            };
            Ok::<_, CallError>((agent.clone(), volume.unwrap_or_default()))
        };
        let mut uncertain = self.turn_for(&request.name).lock_owned().await;
        let earlier = uncertain.as_ref().map(|node| self.registry.agent(node));
        if let Some(Err(silent @ Unroutable::Unreachable { .. })) = earlier {
            return Err(silent.into());
        }
        let mut note = |agent: &AgentClient, outcome: &CallResult<_>| {
            *uncertain =
                outcome.as_ref().is_err_and(CallError::is_uncertain).then(|| agent.node.clone());
        };
        let agents = self.registry.agents();
        let found = try_join_all(agents.iter().map(|agent| agent.has_volume_named(&request.name)));
        if let Some((holder, _)) = agents.iter().zip(found.await?).find(|(_, exists)| *exists) {
            // It may be done, and its source gone.
            let outcome = ask(holder).await;
            note(holder, &outcome);
            return outcome;
        }
        let near = source_agent.clone()?.map(|(_, source_agent)| source_agent.node);
        let mut refusals = Vec::new();
        for (agent, obstacle) in candidates(&agents, &request, near).await {
            let why = match obstacle {
                Some(obstacle) => obstacle,
                None => match ask(agent).await {
                    Err(full) if full.cause == Cause::NodeUnsuitable => full.to_string(),
                    outcome => {
                        note(agent, &outcome);
                        return outcome;
                    }
                },
            };
            refusals.push((agent.node.clone(), why));
        }
        let reasons = placement::summarize(&refusals);
        Err(Cause::NodeUnsuitable.error(format!("the volume fits on no node ({reasons})")))
    }
}

/// The nodes within the requisite topology: the preferred first, then the one that has the source,
/// then those with most room.
async fn candidates<'a>(
    agents: &'a [AgentClient],
    request: &CreateVolumeRequest,
    near: Option<String>,
) -> Vec<(&'a AgentClient, Option<String>)> {
    let TopologyRequirement { requisite, preferred } =
        request.accessibility_requirements.clone().unwrap_or_default();
    let allowed = agents
        .iter()
        .filter(|agent| requisite.is_empty() || agent.topology().is_within(&requisite));
    let parameters = &request.parameters.clone().into_iter().collect();
    let mut measured = join_all(allowed.map(|agent| async move {
        let room = agent.measure(parameters).await;
        (
            agent,
            room.unwrap_or_else(|status| Room {
                obstacle: status.to_string(),
                ..Default::default()
            }),
        )
    }))
    .await;
    measured.sort_by_cached_key(|(agent, room)| {
        let here = agent.topology();
        let rank = preferred.chunks(1).position(|place| here.is_within(place));
        (
            rank.unwrap_or(usize::MAX),
            near.as_ref() != Some(&agent.node),
            Reverse(room.available_bytes),
        )
    });
    measured
        .into_iter()
        .map(|(agent, room)| (agent, Some(room.obstacle).filter(|why| !why.is_empty())))
        .collect()
}
