//! This module keeps each standby ready for commits, and builds the orders for its source.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_model::ReplicaStatus;
use holdfast_model::state_name::INCOMING;
use holdfast_peer::proto::{ProtectedGroup, ProtectedVolume, Source, VolumeReport};
use holdfast_peer::{CallResult, Cause};
use uuid::Uuid;

use super::{Member, Orchestrator, Pass, StandbyEvent};
use crate::AgentClient;

/// A pool that could not keep a standby is passed over for this long, unless it then succeeds.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(600);

impl<O: Orchestrator> Pass<'_, O> {
    /// Returns an order for each node that has standbys of the group. There are several only while
    /// the group cannot be placed together, and `problem` then says why.
    pub(super) async fn order(
        &self,
        group: &mut [Member<'_>],
        problem: Option<String>,
    ) -> Vec<ProtectedGroup> {
        let mut orders: BTreeMap<Option<String>, ProtectedGroup> = BTreeMap::new();
        for member in group {
            let (standby, instant, failure) = self.ready_standby(member).await;
            let why = problem.clone().or(failure).unwrap_or_default();
            if standby.is_none() && !why.is_empty() {
                self.orchestrator
                    .emit(member.volume.id, StandbyEvent::Unprotected { why: why.clone() })
                    .await;
            }
            let order = orders.entry(standby.as_ref().map(|it| it.node.clone())).or_default();
            order.volumes.push(ProtectedVolume {
                volume_id: member.report.id.clone(),
                epoch: member.report.epoch,
                every_seconds: member.protection.every_seconds,
                instant,
            });
            if order.standby.as_ref().is_none_or(|known| known.address.is_empty()) {
                order.standby = standby;
            }
            if order.problem.is_empty() {
                order.problem = why;
            }
        }
        orders.into_values().collect()
    }

    /// Returns where the standby is, the instant of its commit, and what is wrong with it.
    async fn ready_standby(
        &self,
        member: &mut Member<'_>,
    ) -> (Option<Source>, Option<u64>, Option<String>) {
        let (node, instant) = (member.protection.node.clone(), member.protection.instant);
        // An order without an address leaves the commits as they are.
        let as_before =
            (!node.is_empty()).then(|| Source { node: node.clone(), address: String::new() });
        if member.volume.is_being_promoted || member.report.epoch > member.ownership.epoch {
            return (as_before, instant, None);
        }
        let Some(pool) = member.ownership.standby else { return (None, None, None) };
        let Ok(agent) = self.registry.holder_of_pool(pool) else {
            let why = "the standby's node cannot be reached; unless it returns within lostAfter, another is chosen";
            return (as_before, instant, Some(why.to_owned()));
        };
        let copy = match agent.copy_of(member.volume.id).await {
            Err(error) if error.cause == Cause::NotFound => Ok(VolumeReport::default()),
            copy => copy,
        };
        // A move has begun before the standby was made. Commits that fail would hide its progress.
        if copy.as_ref().is_ok_and(|copy| copy.state == INCOMING) {
            let why = format!("it is being moved to {}, and gets a standby afterwards", agent.node);
            return (None, None, Some(why));
        }
        match async { self.keep(member, &agent, pool, copy?).await }.await {
            Ok(instant) => (Some(agent.as_source()), instant, None),
            Err(error) => {
                if error.cause == Cause::NodeUnsuitable {
                    let key = (member.volume.id, pool);
                    self.protector.refusals.insert(key, error.message.clone(), REFUSAL_LIFETIME);
                }
                // A standby is busy while it applies a commit.
                let why =
                    (error.cause != Cause::TryAgain).then(|| format!("on {}, {error}", agent.node));
                (Some(agent.as_source()), instant.filter(|_| node == agent.node), why)
            }
        }
    }

    /// Makes the standby exist with its volume's size and epoch, and returns its instant.
    async fn keep(
        &self,
        member: &mut Member<'_>,
        agent: &AgentClient,
        pool: Uuid,
        mut copy: VolumeReport,
    ) -> CallResult<Option<u64>> {
        let (id, timeouts) = (member.volume.id, &member.volume.timeouts);
        let instant =
            |copy: &VolumeReport| copy.standby.as_ref().and_then(|standby| standby.instant);
        if let Some(former) = member.ownership.former_standby
            && instant(&copy).is_some()
            && (member.protection.node == agent.node && member.protection.is_healthy)
            && member.may_change()
        {
            self.give_up(member, former).await?;
        }
        let ownership = member.ownership;
        let is_granted =
            copy.standby.as_ref().is_some_and(|standby| standby.source == self.owner.node);
        let has_refused = self.protector.refusals.get(&(id, pool)).is_some();
        if is_granted
            && !has_refused
            && copy.problems.is_empty()
            && copy.size_bytes >= member.report.size_bytes
            && [copy.epoch, member.report.epoch] == [ownership.epoch; 2]
        {
            return Ok(instant(&copy));
        }
        let (ReplicaStatus::Current(mut volume) | ReplicaStatus::Sealed(mut volume)) =
            self.owner.reconcile(id, ownership, timeouts).await?
        else {
            return Err(Cause::TryAgain.error("the volume has another owner"));
        };
        member.report.epoch = volume.epoch();
        volume.pool_name = agent.pool_name(pool).unwrap_or_default().to_owned();
        agent.keep_standby(&volume, ownership, &self.owner.node).await?;
        copy = agent.copy_of(id).await?;
        if let Some(problem) = copy.problems.pop() {
            return Err(Cause::NodeUnsuitable.error(problem));
        }
        self.protector.refusals.remove(&(id, pool));
        Ok(instant(&copy))
    }
}
