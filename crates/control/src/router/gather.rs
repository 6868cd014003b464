//! The calls whose answer is made of every node's.

use futures_util::future::try_join_all;
use holdfast_csi::v1::*;
use holdfast_peer::{CallResult, Cause};

use crate::{AgentClient, AgentRegistry};

/// Fails while any agent is out of reach: a list without its entries would say that they are gone.
fn everyone(registry: &AgentRegistry) -> CallResult<Vec<AgentClient>> {
    let agents =
        registry.nodes().into_iter().map(|(_, agent)| agent).collect::<Result<Vec<_>, _>>()?;
    if agents.is_empty() {
        return Err(Cause::NoAnswer.error("no agent can be reached"));
    }
    Ok(agents)
}

/// One page with its token, out of each node's.
fn merge<E>(
    pages: Vec<(Vec<E>, String)>,
    max_entries: i32,
    id: impl Fn(&E) -> Option<String>,
) -> CallResult<(Vec<E>, String)> {
    let most = holdfast_csi::page_size(max_entries)?;
    let has_more = pages.iter().any(|(_, token)| !token.is_empty());
    let mut entries: Vec<_> = pages.into_iter().flat_map(|(entries, _)| entries).collect();
    entries.sort_by_cached_key(&id);
    let has_more = has_more || entries.len() > most;
    entries.truncate(most);
    let last = entries.last().and_then(id).filter(|_| has_more);
    Ok((entries, last.map(holdfast_csi::page_token).unwrap_or_default()))
}

pub(super) async fn list(
    registry: &AgentRegistry,
    request: &ListVolumesRequest,
) -> CallResult<ListVolumesResponse> {
    let pages = everyone(registry)?.into_iter().map(|agent| async move {
        agent
            .answer(agent.csi().list_volumes(request.clone()))
            .await
            .map(|page| (page.entries, page.next_token))
    });
    let id = |entry: &list_volumes_response::Entry| Some(entry.volume.as_ref()?.volume_id.clone());
    let (entries, next_token) = merge(try_join_all(pages).await?, request.max_entries, id)?;
    Ok(ListVolumesResponse { entries, next_token })
}

pub(super) async fn snapshots(
    registry: &AgentRegistry,
    request: &ListSnapshotsRequest,
) -> CallResult<ListSnapshotsResponse> {
    let pages = everyone(registry)?.into_iter().map(|agent| async move {
        agent
            .answer(agent.csi().list_snapshots(request.clone()))
            .await
            .map(|page| (page.entries, page.next_token))
    });
    let id =
        |entry: &list_snapshots_response::Entry| Some(entry.snapshot.as_ref()?.snapshot_id.clone());
    let (entries, next_token) = merge(try_join_all(pages).await?, request.max_entries, id)?;
    Ok(ListSnapshotsResponse { entries, next_token })
}

pub(super) async fn capacity(
    registry: &AgentRegistry,
    request: &GetCapacityRequest,
) -> CallResult<GetCapacityResponse> {
    let place = request.accessible_topology.as_slice();
    let mut agents = registry.agents();
    agents.retain(|agent| place.is_empty() || agent.topology().is_within(place));
    let answers = agents
        .iter()
        .map(|agent| async move { agent.answer(agent.csi().get_capacity(request.clone())).await });
    let answers = try_join_all(answers).await?;
    Ok(GetCapacityResponse {
        available_capacity: answers
            .iter()
            .map(|one| one.available_capacity)
            .fold(0, i64::saturating_add),
        maximum_volume_size: answers
            .iter()
            .filter_map(|one| one.maximum_volume_size)
            .max()
            .or(Some(0)),
        minimum_volume_size: answers.iter().filter_map(|one| one.minimum_volume_size).min(),
    })
}
