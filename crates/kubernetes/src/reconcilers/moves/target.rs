//! This module chooses a node that has room for a group's volumes, and on which its Pods can run.

use holdfast_control::{AgentClient, placement};
use holdfast_model::parameters::Key;
use holdfast_model::text::{self, excerpt};
use holdfast_peer::{CallError, wire};
use kube::ResourceExt;

use super::group::{ClaimedVolume, Group};
use super::hosts::{survey, unfit};
use crate::error::{Error, Result};
use crate::moves::fit::Host;
use crate::moves::{Member, Plan, Request};
use crate::reconcilers::context::Context;
use crate::{owner_record, quantity};

pub enum Choice {
    Target(String, Vec<Member>),
    /// A node that is needed has as many moves as it may.
    Later(String),
    /// No node can take it, but the agent on one of them may only be restarting.
    Unanswered(String),
    /// The volume is where the request wants it, on this node.
    Already(String),
}

/// This is a volume with the agent that has it now, and the name of its pool there.
struct Located<'a> {
    volume: &'a ClaimedVolume,
    holder: AgentClient,
    pool_name: String,
}

fn has_pool(agent: &AgentClient, name: &str) -> bool {
    agent.state.pools.iter().any(|pool| pool.name == name)
}

fn require_upgraded(agent: &AgentClient) -> Result<()> {
    if agent.state.moves_at_once == 0 {
        let why = format!("the agent on {} is of an earlier release; upgrade it", agent.node);
        return Err(Error::NotMoved(why));
    }
    Ok(())
}

/// Returns why the node must not begin another move yet.
pub fn busy(agent: &AgentClient, plans: &[Plan]) -> Option<String> {
    let (node, count) =
        (&agent.node, plans.iter().filter(|plan| plan.involves(&agent.node)).count());
    (count > 0 && count >= agent.state.moves_at_once as usize)
        .then(|| format!("{node} takes part in as many moves as its moves.atOnce allows"))
}

pub async fn choose(
    cx: &Context,
    group: &Group,
    request: &Request,
    plans: &[Plan],
) -> Result<Choice> {
    let mut volumes = Vec::new();
    for volume in &group.volumes {
        let holder = cx.registry.holder_of_pool(volume.record.ownership.pool)?;
        require_upgraded(&holder)?;
        let pool_name =
            holder.pool_name(volume.record.ownership.pool).unwrap_or_default().to_owned();
        volumes.push(Located { volume, holder, pool_name });
    }
    let lead = volumes.first().ok_or_else(|| Error::NotMoved("the claim has no volume".into()))?;
    let (home, pool) = (&lead.holder.node, request.pool.as_ref().unwrap_or(&lead.pool_name));
    let named = match request.node.as_deref() {
        Some(Request::ELSEWHERE) => None,
        None => has_pool(&lead.holder, pool).then_some(home.as_str()),
        named => named,
    };
    if named == Some(home) && *pool == lead.pool_name {
        return Ok(Choice::Already(home.clone()));
    }
    if let Some(why) = volumes.iter().find_map(|one| busy(&one.holder, plans)) {
        return Ok(Choice::Later(why));
    }
    let cluster = survey(cx, !group.pods.is_empty(), plans).await?.without(&group.pods);
    if let Some(node) = named.filter(|node| !cluster.hosts.contains_key(*node)) {
        let likely = text::nearest(node, cluster.hosts.keys().map(String::as_str));
        let fix = likely
            .map_or("see `kubectl get nodes`".to_owned(), |name| format!("did you mean {name}?"));
        return Err(Error::NotMoved(format!("the cluster has no node {:?}; {fix}", excerpt(node))));
    }
    let is_candidate = |host: &&Host| {
        named.map_or(host.name != *home && host.facts.has_agent(), |node| host.name == node)
    };
    let (mut fitting, mut reasons, mut later) = (Vec::new(), Vec::new(), None);
    let mut is_unanswered = false;
    for host in cluster.hosts.values().filter(is_candidate) {
        let placed = async {
            let agent = cx.registry.agent(&host.name)?;
            require_upgraded(&agent)?;
            let why = unfit(cx, group, &cluster, host, named.is_some());
            why.map_or(Ok(()), |why| Err(Error::NotMoved(why)))?;
            Ok::<_, Error>((place(&volumes, request, &agent).await?, agent))
        };
        match placed.await {
            Ok((placed, agent)) => match busy(&agent, plans) {
                None => fitting.push((placed, agent.node)),
                why => later = why,
            },
            Err(error @ Error::Unroutable(_)) if named.is_some() => return Err(error),
            Err(error) => {
                let is_silent = matches!(error, Error::Unroutable(_) | Error::Agent(_));
                is_unanswered |= is_silent && host.facts.is_live();
                reasons.push((host.name.clone(), error.to_string()));
            }
        }
    }
    match (fitting.into_iter().max_by_key(|((_, rank), _)| *rank), later) {
        (Some(((members, _), node)), _) => Ok(Choice::Target(node, members)),
        (None, Some(why)) => Ok(Choice::Later(why)),
        (None, None) if reasons.is_empty() => {
            Err(Error::NotMoved("no other node runs Holdfast's agent".into()))
        }
        (None, None) => {
            let why = format!("no node can take it: {}", placement::summarize(&reasons));
            if is_unanswered { Ok(Choice::Unanswered(why)) } else { Err(Error::NotMoved(why)) }
        }
    }
}

/// Returns the volumes that would move to the agent's node, and the node's rank: first by the data
/// that its standbys have already, and then by the room in the first volume's pool.
async fn place(
    volumes: &[Located<'_>],
    request: &Request,
    agent: &AgentClient,
) -> Result<(Vec<Member>, (u64, u64))> {
    let (mut members, mut rooms, mut standby_bytes) = (Vec::new(), Vec::new(), 0_u64);
    for (index, Located { volume, holder, pool_name }) in volumes.iter().enumerate() {
        // The other volumes keep their pool's name if they can.
        let wanted = request.pool.as_ref().filter(|_| index == 0 || !has_pool(agent, pool_name));
        let wanted = wanted.unwrap_or(pool_name);
        if holder.node == agent.node && wanted == pool_name {
            continue;
        }
        let mut parameters = owner_record::parameters(&volume.volume).unwrap_or_default().to_text();
        parameters.insert(Key::Pool.to_string(), wanted.clone());
        let room = agent.measure(&parameters).await?;
        if !room.obstacle.is_empty() {
            return Err(Error::NotMoved(room.obstacle));
        }
        let to_pool = wire::pool_in(&room.pool_uuid).map_err(CallError::from)?;
        let capacity = volume.volume.spec.as_ref().and_then(|spec| spec.capacity.as_ref());
        let no_size = || Error::NotMoved(format!("the PV of {} states no capacity", volume.claim));
        let size_bytes = quantity::storage(capacity).ok_or_else(no_size)?;
        let has_standby = volume.record.ownership.standby == Some(to_pool);
        standby_bytes = standby_bytes.saturating_add(if has_standby { size_bytes } else { 0 });
        members.push(Member {
            claim: volume.claim.clone(),
            persistent_volume: volume.volume.name_any(),
            id: volume.record.id,
            size_bytes,
            from_node: holder.node.clone(),
            from_pool: volume.record.ownership.pool,
            to_pool,
            to_pool_name: wanted.clone(),
        });
        rooms.push((if has_standby { 0 } else { size_bytes }, room));
    }
    let sizes: Vec<_> = rooms.iter().map(|(bytes, room)| (*bytes, room)).collect();
    if let Err(misfit) = placement::check(&sizes) {
        let pool = members.first().map_or("", |member| &member.to_pool_name);
        let in_pool = members.iter().filter(|member| member.to_pool_name == pool);
        let wanted_bytes = in_pool.map(|member| member.size_bytes).fold(0, u64::saturating_add);
        let blame = placement::blame_quarantine(agent, pool, wanted_bytes).await;
        return Err(Error::NotMoved(format!("{misfit}{}", blame.unwrap_or_default())));
    }
    Ok((members, (standby_bytes, rooms.first().map_or(0, |(_, room)| room.available_bytes))))
}
