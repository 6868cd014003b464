//! This reconciler carries out a plan. Each call reads the plan, the PVs and the Pods afresh and
//! takes one step, so a new leader goes on where the last one ended.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use holdfast_control::migration::Handover;
use holdfast_csi::topology::pool_key;
use holdfast_peer::{CallError, Cause};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DeleteParams;
use serde_json::json;

use super::group::objection;
use super::members::{Members, all_users, users_at_source};
use super::progress::{Progress, conclude};
use crate::admission::required_rules;
use crate::documents::Stored;
use crate::error::{Error, Result};
use crate::moves::{Ending, Phase, Plan, Request, Step};
use crate::names::SELECTED_NODE;
use crate::reconcilers::context::Context;
use crate::reconcilers::queue::Next;
use crate::{api, pods};

const WHILE_COPYING: Next = Next::After(Duration::from_millis(500));
/// The workload is down meanwhile.
const WHILE_STOPPED: Next = Next::After(Duration::from_millis(100));
/// A move outlasts a reboot of either node while its workload runs.
const COPY_PATIENCE: Duration = Duration::from_secs(600);
/// A stopped workload waits this long for a failing move, and then starts again where it was.
const STOP_PATIENCE: Duration = Duration::from_secs(45);
/// A drain that has not come back for its eviction within this time has been given up.
const DRAIN_PATIENCE: Duration = Duration::from_secs(3600);
const MAX_SETBACKS: u32 = 2;
/// A copy that has broken off this often would go on doing so.
const MAX_INTERRUPTIONS: u32 = 10;
/// Without admission, each successor may get to the volume before the seal does.
const MAX_EVICTIONS: u32 = 4;

#[derive(Default)]
struct Memory {
    progress: Progress,
    failing_since: Option<Instant>,
    interruptions: u32,
    evictions: u32,
    awaits_drain_since: Option<Instant>,
    awaits_pv_since: Option<Instant>,
}

#[derive(Default)]
pub struct Mover(RefCell<HashMap<String, Memory>>);

impl Mover {
    /// `key` is that of the plan's ConfigMap.
    pub async fn advance(&self, cx: &Context, key: &str) -> Result<Next> {
        let mut memory = self.0.borrow_mut().remove(key).unwrap_or_default();
        let outcome = async {
            let name = key.rsplit('/').next().unwrap_or_default();
            let Some(stored) = Stored::<Plan>::read(&cx.client, name).await? else {
                return Ok(Next::Done);
            };
            let members = Members::read(cx, &stored.document).await?;
            Turn {
                cx,
                stored: &stored,
                plan: &stored.document,
                members: &members,
                memory: &mut memory,
            }
            .take()
            .await
        };
        let outcome = outcome.await;
        if !matches!(outcome, Ok(Next::Done)) {
            self.0.borrow_mut().insert(key.to_owned(), memory);
        }
        outcome
    }
}

/// A turn is one step of one plan.
struct Turn<'a> {
    cx: &'a Context,
    stored: &'a Stored<Plan>,
    plan: &'a Plan,
    members: &'a Members<'a>,
    memory: &'a mut Memory,
}

impl Turn<'_> {
    async fn take(&mut self) -> Result<Next> {
        let Members { claims, pending, arrived, obstacle } = self.members;
        let lead = claims.iter().find(|claim| claim.name_any() == self.plan.requested_by);
        let is_wanted = lead.and_then(Request::of).as_ref() == Some(&self.plan.request);
        let is_stuck = self.memory.failing_since.is_some_and(|at| at.elapsed() > STOP_PATIENCE);
        let outcome = match (&self.plan.step, obstacle) {
            // A swap that seemed to fail has taken effect.
            (Step::Undo { then, .. }, _) if !arrived.is_empty() && *then != Ending::Split => {
                return self.go_to(Step::Stop).await;
            }
            (Step::Undo { then, why }, _) => return self.undo(*then, why).await,
            (_, Some(why)) if arrived.is_empty() => return self.give_up(Ending::Fail, why).await,
            _ if pending.is_empty() => self.finish().await,
            // Once one volume has arrived, the others must follow, or their Pod could run nowhere.
            _ if !is_wanted && arrived.is_empty() => return self.give_up(Ending::Cancel, "").await,
            _ if !is_wanted && is_stuck => {
                return self.give_up(Ending::Split, "it was cancelled").await;
            }
            (Step::Copy, _) if !arrived.is_empty() => return self.go_to(Step::Stop).await,
            (Step::Copy, _) => self.copy().await,
            (Step::Stop, _) => self.stop().await,
        };
        match outcome {
            Err(Error::NotMoved(why)) if arrived.is_empty() => {
                self.give_up(Ending::Fail, &why).await
            }
            Err(Error::NotMoved(why)) => self.fail(Cause::Refused.error(why)).await,
            Err(Error::Agent(error)) => self.fail(error).await,
            outcome => outcome,
        }
    }

    fn phase(&self) -> Phase {
        match self.plan.step {
            _ if !self.members.arrived.is_empty() => Phase::Switching,
            Step::Copy => Phase::Copying,
            Step::Stop | Step::Undo { .. } => Phase::Stopping,
        }
    }

    async fn report(&mut self, message: Option<String>) -> Result<()> {
        let (phase, subject) = (self.phase(), (self.plan, &*self.members.claims));
        self.memory.progress.report(self.cx, subject, phase, message).await
    }

    async fn go_to(&mut self, step: Step) -> Result<Next> {
        let is_retry = matches!(step, Step::Undo { then: Ending::Retry, .. });
        let setbacks = self.plan.setbacks.saturating_add(is_retry.into());
        tracing::info!(
            claim = self.plan.requested_by,
            namespace = self.plan.namespace,
            ?step,
            "a move goes on"
        );
        self.stored.replace(&self.cx.client, &Plan { step, setbacks, ..self.plan.clone() }).await?;
        (self.memory.failing_since, self.memory.evictions) = (None, 0);
        Ok(Next::After(Duration::ZERO))
    }

    async fn give_up(&mut self, then: Ending, why: &str) -> Result<Next> {
        self.go_to(Step::Undo { then, why: why.to_owned() }).await
    }

    /// Decides whether to wait for a node's failure to pass.
    async fn fail(&mut self, error: CallError) -> Result<Next> {
        let memory = &mut *self.memory;
        memory.interruptions =
            memory.interruptions.saturating_add(memory.failing_since.is_none().into());
        let failing_for = memory.failing_since.get_or_insert_with(Instant::now).elapsed();
        let is_lasting = memory.interruptions > MAX_INTERRUPTIONS
            || matches!(
                error.cause,
                Cause::NodeUnsuitable | Cause::Invalid | Cause::NotFound | Cause::Unsupported
            );
        let ending = match self.phase() {
            Phase::Switching => (failing_for > COPY_PATIENCE && !self.members.pending.is_empty())
                .then_some(Ending::Split),
            _ if is_lasting => Some(Ending::Fail),
            Phase::Copying => (failing_for > COPY_PATIENCE).then_some(Ending::Fail),
            _ if failing_for < STOP_PATIENCE => None,
            _ => Some(if self.plan.setbacks < MAX_SETBACKS { Ending::Retry } else { Ending::Fail }),
        };
        match ending {
            Some(then) => self.give_up(then, &error.message).await,
            // A volume is unmounted a moment after its Pod has gone.
            None if failing_for < Duration::from_secs(3) && self.plan.step == Step::Stop => {
                Ok(WHILE_STOPPED)
            }
            None => self.report(Some(error.message)).await.map(|()| WHILE_COPYING),
        }
    }

    /// Keeps the copies going. Returns `None` if all have caught up, or else what to say of them.
    async fn copy_ahead(&mut self, is_in_use: bool) -> Result<Option<Option<String>>> {
        let pending = &self.members.pending;
        let lags = join_all(pending.iter().map(|(_, one)| one.copy_ahead(is_in_use))).await;
        let lags = lags.into_iter().collect::<Result<Vec<_>, _>>()?;
        let (mut read_bytes, mut left_bytes) = (0_u64, 0_u64);
        for (lag, (member, _)) in lags.iter().zip(pending) {
            let left = if lag.has_caught_up { 0 } else { lag.left_bytes };
            read_bytes = read_bytes.saturating_add(lag.read_bytes);
            left_bytes =
                left_bytes.saturating_add(if lag.is_followed { left } else { member.size_bytes });
        }
        self.memory.progress.measure(read_bytes, left_bytes);
        if self.plan.step == Step::Copy
            && lags.iter().all(|lag| lag.is_followed || lag.has_caught_up)
        {
            self.memory.failing_since = None;
        }
        let outrun = "it changes as fast as it is copied; the move ends once the workload is quieter or stopped";
        let message = lags.iter().any(|lag| lag.is_outrun).then(|| outrun.to_owned());
        Ok(lags.iter().any(|lag| !lag.has_caught_up).then_some(message))
    }

    /// Returns whether the drain that asked for the move has been called off.
    fn drain_has_ended(&self, users: &[Pod]) -> bool {
        let node_of = |pod| pods::node_of(pod).and_then(|node| self.cx.caches.nodes.get(node));
        self.plan
            .request
            .drained_at
            .is_some_and(|at| crate::time_since(at) > Duration::from_secs(2))
            && users.iter().filter_map(node_of).any(|node| !node.is_being_drained)
    }

    /// Evicts the Pods, and returns the reason if one of them may not be evicted now.
    async fn evict(&mut self, users: &[Pod], is_dry_run: bool) -> Result<Option<String>> {
        if let Some(why) = users.iter().find_map(|pod| objection(pod, &self.plan.request)) {
            return Err(Error::NotMoved(why));
        }
        let once_more = self.memory.evictions.saturating_add((!is_dry_run).into());
        for pod in users.iter().filter(|_| self.plan.request.drained_at.is_none()) {
            match pods::evict(&self.cx.evictions, pod, is_dry_run).await {
                Err(error) if !error.has_status(404) && !error.is_conflict() => {
                    return Ok(Some(format!(
                        "the Pod {} cannot be evicted yet: {error}",
                        pod.name_any()
                    )));
                }
                _ => self.memory.evictions = once_more,
            }
        }
        Ok(None)
    }

    async fn copy(&mut self) -> Result<Next> {
        let mut users = users_at_source(self.cx, self.plan).await?;
        // After a setback the workload is about to start again.
        let is_in_use = !users.is_empty() || self.plan.setbacks > 0;
        users.retain(pods::is_running);
        if self.drain_has_ended(&users) {
            return self.give_up(Ending::Cancel, "the node is no longer being drained").await;
        }
        if users.is_empty() {
            let is_elsewhere = |pod: &Pod| {
                pods::is_running(pod)
                    && pods::node_of(pod).is_some_and(|node| !self.plan.involves(node))
            };
            if all_users(self.cx, self.plan).await?.iter().any(is_elsewhere) {
                return self
                    .give_up(Ending::Cancel, "its Pod has gone to another node meanwhile")
                    .await;
            }
        }
        let message = match self.copy_ahead(is_in_use).await? {
            Some(message) => message,
            None => match self.evict(&users, true).await? {
                None => return self.go_to(Step::Stop).await,
                refusal => refusal,
            },
        };
        self.report(message).await.map(|()| WHILE_COPYING)
    }

    async fn stop(&mut self) -> Result<Next> {
        let (users, leaving): (Vec<_>, Vec<_>) =
            users_at_source(self.cx, self.plan).await?.into_iter().partition(pods::is_running);
        let is_first =
            self.memory.evictions == 0 && leaving.is_empty() && self.members.arrived.is_empty();
        if users.iter().any(|pod| !pods::is_pending(pod)) {
            if is_first && (self.drain_has_ended(&users) || self.copy_ahead(true).await?.is_some())
            {
                return self.go_to(Step::Copy).await;
            }
            return self.end_users(&users).await;
        }
        let pending = &self.members.pending;
        let handovers = join_all(pending.iter().map(|(_, one)| one.hand_over())).await;
        let handovers = match handovers.into_iter().collect::<Result<Vec<_>, _>>() {
            Err(error)
                if error.cause == Cause::TryAgain
                    && !users.is_empty()
                    && self.memory.evictions < MAX_EVICTIONS =>
            {
                return self.end_users(&users).await;
            }
            // A Pod may take as long as it likes to end.
            Err(error) if error.cause == Cause::TryAgain && !leaving.is_empty() => {
                let names: Vec<_> = leaving.iter().map(ResourceExt::name_any).collect();
                self.report(Some(format!("waiting for the Pod {} to end", names.join(", "))))
                    .await?;
                return Ok(WHILE_STOPPED);
            }
            handovers => handovers?,
        };
        let complete = |handover: &Handover| {
            if let Handover::Complete(pool) = handover { Some(*pool) } else { None }
        };
        if let Some(pools) = handovers.iter().map(complete).collect::<Option<Vec<_>>>() {
            let swaps =
                join_all(pending.iter().zip(pools).map(|((_, one), pool)| one.swap(pool))).await;
            if swaps.iter().all(Result::is_err) {
                swaps.into_iter().collect::<Result<(), _>>()?;
            }
            self.memory.failing_since = None;
            return Ok(Next::After(Duration::ZERO));
        }
        self.memory.failing_since = None;
        let left = |handover: &Handover| {
            if let Handover::Copying { left_bytes } = handover { *left_bytes } else { None }
        };
        let left_bytes = handovers.iter().filter_map(left).fold(0, u64::saturating_add);
        let total_bytes = self.plan.status(Phase::Stopping, None).total_bytes;
        self.memory.progress.measure(total_bytes.saturating_sub(left_bytes), left_bytes);
        self.report(None).await?;
        Ok(if left_bytes > 1 << 30 { WHILE_COPYING } else { WHILE_STOPPED })
    }

    /// Evicts the Pods, or waits for the drain to do so. The claims first tell admission to hold
    /// the successors back.
    async fn end_users(&mut self, users: &[Pod]) -> Result<Next> {
        if self.plan.request.drained_at.is_some() {
            if self.memory.awaits_drain_since.get_or_insert_with(Instant::now).elapsed()
                > DRAIN_PATIENCE
            {
                return self.give_up(Ending::Cancel, "the drain has not evicted the Pod").await;
            }
            self.report(Some("waiting for the drain to evict the Pod".to_owned())).await?;
            return Ok(Next::After(Duration::from_millis(250)));
        }
        if self.memory.evictions >= MAX_EVICTIONS {
            let why =
                "its Pods keep starting on the old node; check that the admission webhook works";
            return Err(Error::NotMoved(why.to_owned()));
        }
        self.report(None).await?;
        let Some(why) = self.evict(users, false).await? else { return Ok(WHILE_STOPPED) };
        if self.memory.evictions > 0 || !self.members.arrived.is_empty() {
            return Err(Cause::Refused.error(why).into());
        }
        // Another Pod has taken the budget since the dry run. Nothing has been stopped.
        tracing::info!(claim = self.plan.requested_by, why, "a move waits");
        tokio::time::sleep(Duration::from_secs(1)).await;
        self.go_to(Step::Copy).await
    }

    /// Waits until the volumes can be mounted on the target, and lets their Pods start.
    async fn finish(&mut self) -> Result<Next> {
        let (cx, plan, arrived) = (self.cx, self.plan, &self.members.arrived);
        let Some(records) =
            arrived.iter().map(|(_, record)| record.as_ref()).collect::<Option<Vec<_>>>()
        else {
            let is_late = self.memory.awaits_pv_since.get_or_insert_with(Instant::now).elapsed()
                > Duration::from_secs(5);
            self.report(
                is_late.then(|| "a PV has yet to be replaced; see the claim's events".to_owned()),
            )
            .await?;
            return Ok(if is_late {
                WHILE_COPYING
            } else {
                Next::After(Duration::from_millis(50))
            });
        };
        let promoted = try_join_all(records.iter().map(|record| cx.holder(Some(record)))).await;
        let has_waited = self.memory.failing_since.is_some_and(|at| at.elapsed() > STOP_PATIENCE);
        let message = match promoted {
            Ok(_) => None,
            // The sweep finishes this when the node is back, and Pods must not stay gated until then.
            Err(error) if has_waited => Some(format!("it cannot be mounted there yet: {error}")),
            Err(error) => return Err(error.into()),
        };
        let is_tied = records.iter().any(|record| !record.is_movable);
        for pod in all_users(cx, plan).await?.iter().filter(|pod| is_stranded(pod, plan, is_tied)) {
            api::delete(&api::beside(&cx.client, pod), pod, DeleteParams::default()).await?;
        }
        self.end(Phase::Moved, message).await
    }

    async fn undo(&mut self, then: Ending, why: &str) -> Result<Next> {
        for (_, one) in &self.members.pending {
            one.call_off().await?;
        }
        let message = (!why.is_empty()).then(|| why.to_owned());
        match then {
            Ending::Fail => self.end(Phase::Failed, message).await,
            Ending::Split => {
                let message =
                    format!("only some of the volumes have arrived, so move them again: {why}");
                self.end(Phase::Failed, Some(message)).await
            }
            Ending::Cancel => self.end(Phase::Cancelled, message).await,
            Ending::Retry => {
                let message = format!(
                    "the workload starts again where it was, and the move begins anew: {why}"
                );
                let claims = self.members.claims.iter();
                claims.for_each(|claim| {
                    self.cx.events.warning(claim, "VolumeMoveInterrupted", &message)
                });
                self.go_to(Step::Copy).await
            }
        }
    }

    async fn end(&self, phase: Phase, message: Option<String>) -> Result<Next> {
        let (cx, plan, status) = (self.cx, self.plan, self.plan.status(phase, message));
        let conclude_on = async |claim| {
            conclude(cx, claim, &plan.request, &status).await?;
            if phase == Phase::Moved && claim.annotations().contains_key(SELECTED_NODE) {
                let changes = json!({"metadata": {"annotations": {SELECTED_NODE: plan.node}}});
                api::patch(&cx.claim_api(claim), claim, changes).await?;
            }
            Ok::<_, Error>(())
        };
        try_join_all(self.members.claims.iter().map(conclude_on)).await?;
        self.stored.remove(&cx.client).await?;
        for member in &plan.members {
            for node in [&member.from_node, &plan.node] {
                cx.queues.orphans.add_after(node, Duration::from_secs(2));
            }
        }
        Ok(Next::Done)
    }
}

/// Returns whether a Pod that admission has not held back waits for the old node, and would be
/// recreated. `is_tied` says that one of the volumes does not follow its Pod.
fn is_stranded(pod: &Pod, plan: &Plan, is_tied: bool) -> bool {
    let affinity =
        pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.node_affinity.as_ref());
    let left_behind = plan.members.iter().filter(|member| member.from_node != plan.node);
    let old_pools: Vec<_> = left_behind.map(|member| pool_key(member.from_pool)).collect();
    let waits_in_vain = match pods::node_of(pod) {
        Some(node) => node != plan.node && (is_tied || plan.involves(node)),
        None => {
            affinity.into_iter().flat_map(required_rules).any(|rule| old_pools.contains(&rule.key))
        }
    };
    waits_in_vain && pods::is_running(pod) && pods::is_pending(pod) && pods::can_be_replaced(pod)
}
