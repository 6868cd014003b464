//! These calls combine the answers of all nodes.

use futures_util::future::try_join_all;
use holdfast_csi::v1::*;
use holdfast_model::VolumeId;
use holdfast_peer::{CallResult, Cause};

use crate::{AgentClient, AgentRegistry};

/// Fails while any agent is unreachable, since a list without its entries would imply that they are
/// gone.
fn all_agents(registry: &AgentRegistry) -> CallResult<Vec<AgentClient>> {
    let agents =
        registry.nodes().into_iter().map(|(_, agent)| agent).collect::<Result<Vec<_>, _>>()?;
    if agents.is_empty() {
        return Err(Cause::NoAnswer.error("no agent can be reached"));
    }
    Ok(agents)
}

/// Merges one page from each node into a single page with its token.
fn merge<E>(
    pages: Vec<(Vec<E>, String)>,
    max_entries: i32,
    id: impl Fn(&E) -> Option<String>,
) -> CallResult<(Vec<E>, String)> {
    let page_size = holdfast_csi::page_size(max_entries)?;
    let has_more = pages.iter().any(|(_, token)| !token.is_empty());
    let mut entries: Vec<_> = pages.into_iter().flat_map(|(entries, _)| entries).collect();
    entries.sort_by_cached_key(&id);
    let has_more = has_more || entries.len() > page_size;
    entries.truncate(page_size);
    let last = entries.last().and_then(id).filter(|_| has_more);
    Ok((entries, last.map(holdfast_csi::page_token).unwrap_or_default()))
}

pub(super) async fn list(
    registry: &AgentRegistry,
    request: &ListVolumesRequest,
) -> CallResult<ListVolumesResponse> {
    let pages = all_agents(registry)?.into_iter().map(|agent| async move {
        let page = agent.answer(agent.csi().list_volumes(request.clone())).await;
        page.map(|page| (page.entries, page.next_token))
    });
    let id = |entry: &list_volumes_response::Entry| Some(entry.volume.as_ref()?.volume_id.clone());
    let (entries, next_token) = merge(try_join_all(pages).await?, request.max_entries, id)?;
    Ok(ListVolumesResponse { entries, next_token })
}

pub(super) async fn snapshots(
    registry: &AgentRegistry,
    request: &ListSnapshotsRequest,
) -> CallResult<ListSnapshotsResponse> {
    if let Some(id) = VolumeId::parse(&request.snapshot_id).filter(|id| id.is_backup()) {
        let agent = registry.agent_for_backup(id)?;
        return agent.answer(agent.csi().list_snapshots(request.clone())).await;
    }
    let pages = all_agents(registry)?.into_iter().map(|agent| async move {
        let page = agent.answer(agent.csi().list_snapshots(request.clone())).await;
        page.map(|page| (page.entries, page.next_token))
    });
    let id =
        |entry: &list_snapshots_response::Entry| Some(entry.snapshot.as_ref()?.snapshot_id.clone());
    let mut pages = try_join_all(pages).await?;
    if request.snapshot_id.is_empty() {
        pages.push((backups_for(registry, request).await?, String::new()));
    }
    let (entries, next_token) = merge(pages, request.max_entries, id)?;
    Ok(ListSnapshotsResponse { entries, next_token })
}

/// Returns the backups that the request asks for, from its token on.
async fn backups_for(
    registry: &AgentRegistry,
    request: &ListSnapshotsRequest,
) -> CallResult<Vec<list_snapshots_response::Entry>> {
    let is_wanted = |(id, snapshot): &(VolumeId, Snapshot)| {
        holdfast_csi::page_token(id) > request.starting_token
            && (request.source_volume_id.is_empty()
                || request.source_volume_id == snapshot.source_volume_id)
    };
    let backups = registry.backups().await?;
    let wanted = backups.iter().flat_map(holdfast_csi::backup_snapshots).filter(is_wanted);
    Ok(wanted.map(|(_, one)| list_snapshots_response::Entry { snapshot: Some(one) }).collect())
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
    let available = answers.iter().map(|answer| answer.available_capacity);
    let largest = answers.iter().filter_map(|answer| answer.maximum_volume_size).max();
    Ok(GetCapacityResponse {
        available_capacity: available.fold(0, i64::saturating_add),
        maximum_volume_size: Some(largest.unwrap_or(0)),
        minimum_volume_size: answers.iter().filter_map(|one| one.minimum_volume_size).min(),
    })
}
