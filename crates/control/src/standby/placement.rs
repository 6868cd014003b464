//! This module chooses the node for a group's standbys, and replaces those that can no longer serve.
//! The old standby stays as the former one until the new one has had a commit.

use std::time::{Duration, Instant};

use holdfast_model::parameters::Key;
use holdfast_model::{Ownership, ReplicaStatus, usual_journal_bytes};
use holdfast_peer::{CallResult, Cause, wire};
use uuid::Uuid;

use super::{Member, Orchestrator, Pass, StandbyEvent};
use crate::{AgentClient, placement};

/// Looking for a node reads the whole cluster, so a failure is remembered for this long.
const UNPLACED_FOR: Duration = Duration::from_secs(30);
/// An absence that no pass has looked at for this long is counted anew.
const ABSENCE_LIFETIME: Duration = Duration::from_secs(120);

/// This is the state of a volume's present standby.
#[derive(PartialEq)]
enum Home {
    On(String),
    /// Its node cannot be reached, and may come back.
    Away,
    /// There is no standby, or it needs another node.
    Wanted,
}

impl Member<'_> {
    /// A change of epoch would end a move or a promotion, and must not start from an old ownership.
    pub(super) fn may_change(&self) -> bool {
        !self.protection.is_moving
            && !self.volume.is_being_promoted
            && self.report.epoch <= self.ownership.epoch
    }
}

impl<O: Orchestrator> Pass<'_, O> {
    fn home_of(&self, Member { volume, ownership, .. }: &Member) -> Home {
        let Some(pool) = ownership.standby.filter(|pool| volume.must_leave != Some(*pool)) else {
            return Home::Wanted;
        };
        let absences = &self.protector.absences;
        let Ok(agent) = self.registry.holder_of_pool(pool) else {
            let since = absences.get(&pool).unwrap_or_else(Instant::now);
            absences.insert(pool, since, ABSENCE_LIFETIME);
            return if since.elapsed() < volume.timeouts.lost_after() {
                Home::Away
            } else {
                Home::Wanted
            };
        };
        absences.remove(&pool);
        let has_refused = self.protector.refusals.get(&(volume.id, pool)).is_some();
        if has_refused || agent.node == self.owner.node {
            Home::Wanted
        } else {
            Home::On(agent.node)
        }
    }

    /// Gives all of the group's volumes standbys on one node, or says why that cannot be done.
    pub(super) async fn place(&self, group: &mut [Member<'_>]) -> CallResult<()> {
        let homes: Vec<_> = group.iter().map(|member| self.home_of(member)).collect();
        let is_placed =
            homes.iter().all(|home| *home != Home::Wanted && Some(home) == homes.first());
        let Some(first) = group.first().map(|member| member.volume.id) else { return Ok(()) };
        if is_placed || homes.contains(&Home::Away) || !group.iter().all(Member::may_change) {
            return Ok(());
        }
        let why = match self.protector.unplaced.get(&first) {
            Some(why) => why,
            None => match self.choose(group).await? {
                Ok((agent, pools)) => return self.assign(group, &agent, pools).await,
                Err(why) => {
                    self.protector.unplaced.insert(first, why.clone(), UNPLACED_FOR);
                    why
                }
            },
        };
        for member in group {
            let leaving =
                member.volume.must_leave.filter(|pool| member.ownership.has_standby_in(*pool));
            if let Some(pool) = leaving {
                self.give_up(member, pool).await?;
            }
        }
        Err(Cause::NodeUnsuitable.error(format!("no node can keep its standby: {why}")))
    }

    /// Returns the best node and the pool for each volume there, or why no node will do.
    async fn choose(
        &self,
        group: &[Member<'_>],
    ) -> CallResult<Result<(AgentClient, Vec<Uuid>), String>> {
        let volumes: Vec<_> = group.iter().map(|member| member.volume).collect();
        let mut candidates = self.orchestrator.candidates(&volumes).await?;
        let (mut fitting, mut reasons) = (Vec::new(), Vec::new());
        for (node, agent) in
            self.registry.nodes().into_iter().filter(|(node, _)| *node != self.owner.node)
        {
            let Some(candidate) = candidates.remove(&node) else { continue };
            let fit = async {
                let (candidate, agent) =
                    (candidate.map_err(|why| Cause::Refused.error(why))?, agent?);
                let (pools, room_bytes) = self.fit(group, &agent).await?;
                let is_there =
                    |member: &&Member| member.ownership.standbys().any(|it| agent.has_pool(it));
                let copied = group.iter().filter(is_there).map(|member| member.report.size_bytes);
                let rank =
                    (copied.fold(0, u64::saturating_add), candidate.is_in_other_zone, room_bytes);
                CallResult::Ok((rank, agent, pools))
            };
            match fit.await {
                Ok(fit) => fitting.push(fit),
                Err(error) => reasons.push((node, error.message)),
            }
        }
        fitting.sort_by_key(|(rank, ..)| std::cmp::Reverse(*rank));
        for (_, agent, pools) in fitting {
            match self.clear(group, &agent).await {
                Ok(()) => return Ok(Ok((agent, pools))),
                Err(error) => reasons.push((agent.node, error.message)),
            }
        }
        Ok(Err(match &reasons[..] {
            [] => "no other node runs Holdfast's agent".to_owned(),
            reasons => placement::summarize(reasons),
        }))
    }

    /// Returns the pool for each volume on the node, and the room in the first one.
    async fn fit(&self, group: &[Member<'_>], agent: &AgentClient) -> CallResult<(Vec<Uuid>, u64)> {
        if !agent.state.knows_standbys {
            return Err(Cause::Unsupported.error("its agent is of an earlier release; upgrade it"));
        }
        let (mut pools, mut rooms) = (Vec::new(), Vec::new());
        for Member { volume, ownership, report, .. } in group {
            let listed = ownership.standbys().find(|pool| agent.has_pool(*pool));
            let name = listed.and_then(|pool| agent.pool_name(pool)).unwrap_or(&report.pool);
            let mut parameters: std::collections::BTreeMap<_, _> =
                report.parameters.clone().into_iter().collect();
            parameters.insert(Key::Pool.to_string(), name.to_owned());
            let room = agent.measure(&parameters).await?;
            if !room.obstacle.is_empty() {
                return Err(Cause::NodeUnsuitable.error(room.obstacle));
            }
            let pool = wire::pool_in(&room.pool_uuid)?;
            let leaves =
                (volume.must_leave == Some(pool)).then(|| "it is being evacuated".to_owned());
            if let Some(why) = leaves.or(self.protector.refusals.get(&(volume.id, pool))) {
                return Err(Cause::NodeUnsuitable.error(why));
            }
            let bytes = report.size_bytes.saturating_add(usual_journal_bytes(report.size_bytes));
            pools.push(pool);
            rooms.push((if listed.is_some() { 0 } else { bytes }, room));
        }
        let sizes: Vec<_> = rooms.iter().map(|(bytes, room)| (*bytes, room)).collect();
        if let Err(misfit) = placement::check(&sizes) {
            let wanted_bytes = sizes.iter().map(|(bytes, _)| *bytes).fold(0, u64::saturating_add);
            let pool = group.first().map_or("", |member| &member.report.pool);
            let blame = placement::blame_quarantine(agent, pool, wanted_bytes).await;
            return Err(
                Cause::NodeUnsuitable.error(format!("{misfit}{}", blame.unwrap_or_default()))
            );
        }
        Ok((pools, rooms.first().map_or(0, |(_, room)| room.available_bytes)))
    }

    /// Quarantines the node's old copies of the volumes. Once the ownership named their pool, they
    /// would be taken for standbys and overwritten.
    async fn clear(&self, group: &[Member<'_>], agent: &AgentClient) -> CallResult<()> {
        for Member { volume, ownership, .. } in group {
            match agent.reconcile(volume.id, *ownership, &volume.timeouts).await? {
                ReplicaStatus::Nothing | ReplicaStatus::Standby(..) => {}
                _ => return Err(Cause::TryAgain.error("the volume is moving there")),
            }
        }
        Ok(())
    }

    async fn assign(
        &self,
        group: &mut [Member<'_>],
        agent: &AgentClient,
        pools: Vec<Uuid>,
    ) -> CallResult<()> {
        for (member, pool) in group.iter_mut().zip(pools) {
            let Ownership { standby, former_standby, .. } = member.ownership;
            if standby != Some(pool) {
                // The owner reports on the former standby until it has been told of the present one.
                let holder = former_standby.and_then(|it| self.registry.holder_of_pool(it).ok());
                let has_commit = member.protection.instant.is_some()
                    && holder.is_none_or(|holder| holder.node != member.protection.node);
                let former = if has_commit {
                    standby.or(former_standby)
                } else {
                    former_standby.or(standby)
                };
                self.swap(member, member.ownership.with_standbys(Some(pool), former)).await?;
                let event = StandbyEvent::Placed { node: agent.node.clone() };
                self.orchestrator.emit(member.volume.id, event).await;
            }
        }
        Ok(())
    }

    async fn swap(&self, member: &mut Member<'_>, next: Ownership) -> CallResult<()> {
        self.orchestrator.swap(member.volume.id, member.ownership, next).await?;
        member.ownership = next;
        Ok(())
    }

    /// Removes a standby from the ownership, and quarantines it as the source of a move would be.
    pub(super) async fn give_up(&self, member: &mut Member<'_>, pool: Uuid) -> CallResult<()> {
        self.swap(member, member.ownership.without_standby_in(pool)).await?;
        let (id, ownership, timeouts) =
            (member.volume.id, member.ownership, &member.volume.timeouts);
        let retired = async {
            self.registry.holder_of_pool(pool)?.settle(id, ownership, timeouts, true).await
        };
        if let Err(error) = retired.await {
            tracing::info!(volume = %id, error = error.message, "a standby is left to the sweep");
        }
        Ok(())
    }
}
