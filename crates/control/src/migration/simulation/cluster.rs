//! This is the controller's view of the simulated nodes, through calls that may be lost or late.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::Poll;

use super::super::*;
use super::nodes::{Sim, pool};

/// Lets other tasks run.
pub async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| {
        if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

pub struct SimCluster {
    sim: Rc<RefCell<Sim>>,
    pub ownership: Ownership,
}

impl SimCluster {
    pub fn now(sim: &Rc<RefCell<Sim>>) -> Self {
        Self { sim: Rc::clone(sim), ownership: sim.borrow().ownership }
    }

    /// Simulates a call to a node, or to the orchestrator if `node` is `None`.
    pub async fn call<T>(
        &self,
        node: Option<usize>,
        effect: impl FnOnce(&mut Sim) -> CallResult<T> + 'static,
    ) -> CallResult<T> {
        pause().await;
        let outcome = {
            let sim = &mut *self.sim.borrow_mut();
            let lost = Err(Cause::NoAnswer.error("no answer"));
            match if sim.has_faults { sim.below(16) } else { 9 } {
                _ if node.is_some_and(|node| sim.is_partitioned[node]) => lost,
                0 => effect(sim).and(lost),
                1 => {
                    sim.delayed.push(Box::new(|sim| drop(effect(sim))));
                    lost
                }
                _ => effect(sim),
            }
        };
        pause().await;
        outcome
    }
}

impl Cluster for SimCluster {
    /// The description is the source's epoch.
    type Description = u64;

    fn ownership(&self) -> Ownership {
        self.ownership
    }

    async fn swap(&self, next: Ownership) -> CallResult<()> {
        let from = self.ownership;
        self.call(None, move |sim| sim.swap(from, next)).await
    }

    async fn authorize(&self, _: &str) -> CallResult<()> {
        self.call(None, |_| Ok(())).await
    }

    async fn liveness(&self) -> CallResult<Liveness> {
        let owner = self.ownership.pool.as_u128() as usize;
        self.call(None, move |sim| Ok(sim.liveness[owner])).await
    }

    async fn emit(&self, _: &str, event: MigrationEvent) -> CallResult<()> {
        let at = self.ownership;
        self.call(None, move |sim| {
            sim.warned_at.extend(
                matches!(event, MigrationEvent::Emptied | MigrationEvent::Promoted(_))
                    .then_some(at),
            );
            Ok(())
        })
        .await
    }

    fn owner(&self) -> CallResult<String> {
        Ok(self.ownership.pool.as_u128().to_string())
    }

    async fn reconcile(&self, node: &str, ownership: Ownership) -> CallResult<ReplicaStatus<u64>> {
        let node = node.parse().unwrap();
        self.call(Some(node), move |sim| sim.reconcile(node, ownership)).await
    }

    async fn hold(&self, pool: Uuid) -> CallResult<(String, ReplicaStatus<u64>)> {
        let (node, ownership) = (pool.as_u128() as usize, self.ownership);
        self.call(Some(node), move |sim| {
            sim.grants[node].take_if(|(_, epoch)| *epoch <= ownership.epoch);
            Ok((node.to_string(), sim.reconcile(node, ownership)?))
        })
        .await
    }

    async fn is_lost(&self, pool: Uuid) -> CallResult<bool> {
        self.call(None, move |sim| Ok(sim.liveness[pool.as_u128() as usize] == Liveness::Lost))
            .await
    }

    fn is_target(&self, _: &str, _: Uuid) -> bool {
        true
    }

    async fn retire(&self, node: &str, moved: Ownership) -> CallResult<()> {
        self.reconcile(node, moved).await.map(drop)
    }

    async fn offer(&self, node: &str, reader: &str) -> CallResult<Lag> {
        let reader: usize = reader.parse().unwrap();
        self.call(node.parse().ok(), move |sim| {
            let is_followed = sim.following[reader].is_some() || sim.grants[reader].is_some();
            Ok(Lag { is_followed, has_caught_up: is_followed, ..Lag::default() })
        })
        .await
    }

    async fn follow(&self, node: &str, epoch: u64, _: &str) -> CallResult<bool> {
        let (node, ownership): (usize, _) = (node.parse().unwrap(), self.ownership);
        self.call(Some(node), move |sim| {
            if sim.following[node].is_none() {
                let incoming = sim.prepare(node, ownership, IncomingReplica::OPEN_ENDED)?;
                let is_next = epoch == ownership.epoch && incoming.is_open_ended();
                sim.following[node] = is_next.then_some((epoch, incoming));
            }
            Ok(true)
        })
        .await
    }

    async fn seal(&self, node: &str, _: &str) -> CallResult<u64> {
        let (node, ownership) = (node.parse().unwrap(), self.ownership);
        self.call(Some(node), move |sim| sim.seal(node, ownership)).await
    }

    async fn prepare(
        &self,
        node: &str,
        origin: Origin<u64>,
    ) -> CallResult<(Uuid, IncomingReplica)> {
        let (node, ownership): (usize, _) = (node.parse().unwrap(), self.ownership);
        self.call(Some(node), move |sim| {
            let total_bytes = if matches!(origin, Origin::Nothing) { 0 } else { 2 };
            if let Some((epoch, incoming)) = sim.following[node]
                && epoch == ownership.epoch
                && total_bytes > 0
            {
                return Ok((pool(node), incoming));
            }
            let incoming = sim.prepare(node, ownership, total_bytes)?;
            if let Origin::Copy(epoch, source) = origin {
                sim.delayed.push(Box::new(move |sim| {
                    sim.copy(source.parse().unwrap(), node, epoch, incoming)
                }));
            }
            Ok((pool(node), incoming))
        })
        .await
    }
}
