//! This test runs [`step`], planned moves and the model's replica roles in a simulated cluster of
//! three nodes. Calls interleave at random, get lost, and take effect long after their caller has crashed.
#![allow(clippy::arithmetic_side_effects, clippy::cast_possible_truncation)]

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use holdfast_model::{ReplicaRole, State, may_mount};
use holdfast_peer::{CallResult, Cause};

use super::*;
use crate::liveness::Liveness;

const NODES: [&str; 3] = ["0", "1", "2"];

#[derive(Clone, Debug)]
struct Replica {
    epoch: u64,
    state: State,
    /// This lists every write that the replica holds.
    data: Vec<u64>,
    is_mounted: bool,
}

#[derive(Debug, Default)]
struct Counts {
    moves: u32,
    takeovers: u32,
    aborted: u32,
    mounts: u32,
    copied_ahead: u32,
}

type Effect = Box<dyn FnOnce(&mut Sim)>;

struct Sim {
    seed: u64,
    random: u64,
    has_faults: bool,
    /// A durability volume is mounted without a question to the controller, and is never replaced.
    is_durable: bool,
    /// Each node may be following the source of this epoch, into this replica.
    following: [Option<(u64, IncomingReplica)>; 3],
    ownership: Ownership,
    copies: [Option<Replica>; 3],
    liveness: [Liveness; 3],
    is_partitioned: [bool; 3],
    /// These are the ownerships at which the user was warned that the volume restarts empty.
    warned_at: Vec<Ownership>,
    /// These calls are still in flight, though their caller has given up.
    delayed: Vec<Effect>,
    counts: Counts,
}

fn pool(node: usize) -> Uuid {
    Uuid::from_u128(node as u128)
}

fn outdated<T>() -> CallResult<T> {
    Err(Cause::TryAgain.error("outdated"))
}

impl Sim {
    fn below(&mut self, bound: usize) -> usize {
        self.random =
            self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize % bound
    }

    fn owner(&self) -> usize {
        self.ownership.pool.as_u128() as usize
    }

    /// Checks promise 3: only a copy that never held the whole volume is destroyed.
    fn destroy(&mut self, node: usize) {
        let copy = self.copies[node].take().unwrap();
        let is_worthless = matches!(copy.state, State::Incoming(incoming) if !incoming.is_complete() || incoming.is_empty());
        assert!(is_worthless && !copy.is_mounted, "seed {}: destroyed {copy:?}", self.seed);
    }

    fn reconcile(&mut self, node: usize, ownership: Ownership) -> CallResult<ReplicaStatus<u64>> {
        let Some(copy) = &mut self.copies[node] else { return Ok(ReplicaStatus::Nothing) };
        match ownership.replica_role(pool(node), copy.epoch, &copy.state) {
            ReplicaRole::Current => {
                (copy.state, copy.epoch) = (State::Ready, ownership.epoch);
                return Ok(ReplicaStatus::Current(copy.epoch));
            }
            ReplicaRole::Sealed => return Ok(ReplicaStatus::Sealed(copy.epoch)),
            ReplicaRole::Awaited(incoming) => {
                return Ok(ReplicaStatus::Incoming(pool(node), incoming));
            }
            ReplicaRole::Superseded if !copy.is_mounted => self.copies[node] = None,
            ReplicaRole::Worthless => self.destroy(node),
            ReplicaRole::Unknown | ReplicaRole::Superseded => return outdated(),
        }
        Ok(ReplicaStatus::Nothing)
    }

    fn seal(&mut self, node: usize, ownership: Ownership) -> CallResult<u64> {
        match &mut self.copies[node] {
            Some(copy)
                if ownership.may_seal(pool(node), copy.epoch, &copy.state) && !copy.is_mounted =>
            {
                copy.state = State::Sealed;
                Ok(copy.epoch)
            }
            _ => outdated(),
        }
    }

    fn prepare(
        &mut self,
        node: usize,
        ownership: Ownership,
        total_bytes: u64,
    ) -> CallResult<IncomingReplica> {
        match self.reconcile(node, ownership)? {
            ReplicaStatus::Nothing => {}
            ReplicaStatus::Incoming(_, incoming) if incoming.serves_for(total_bytes) => {
                return Ok(incoming);
            }
            ReplicaStatus::Incoming(..) => self.destroy(node),
            ReplicaStatus::Current(_) | ReplicaStatus::Sealed(_) => return outdated(),
        }
        let incoming =
            IncomingReplica { attempt: self.below(1 << 30) as u32, copied_bytes: 0, total_bytes };
        let (epoch, state) = (ownership.renewed().epoch, State::Incoming(incoming));
        self.copies[node] = Some(Replica { epoch, state, data: Vec::new(), is_mounted: false });
        Ok(incoming)
    }

    /// Copies one half of the data.
    fn copy(&mut self, from: usize, to: usize, epoch: u64, incoming: IncomingReplica) {
        let Some(source) = self.copies[from]
            .clone()
            .filter(|copy| copy.state == State::Sealed && copy.epoch == epoch)
        else {
            return;
        };
        assert!(!source.is_mounted, "seed {}: a copy that is being written is a source", self.seed);
        let is_due = |copy: &&mut Replica| {
            copy.state == State::Incoming(incoming)
                && copy.epoch == epoch + 1
                && !incoming.is_complete()
        };
        if let Some(copy) = self.copies[to].as_mut().filter(is_due) {
            let half = source.data.len() / 2;
            copy.data.extend(if incoming.copied_bytes == 0 {
                &source.data[..half]
            } else {
                &source.data[half..]
            });
            copy.state = State::Incoming(IncomingReplica {
                copied_bytes: incoming.copied_bytes + 1,
                ..incoming
            });
        }
    }

    /// Sends one round to a node that follows. While the source is in use, that shows no instant.
    fn round(&mut self, from: usize, to: usize) {
        let Some((epoch, incoming)) = self.following[to].take() else { return };
        let Some(source) = self.copies[from].clone().filter(|copy| copy.epoch == epoch) else {
            return;
        };
        let is_due = |copy: &&mut Replica| copy.state == State::Incoming(incoming);
        let Some(copy) = self.copies[to].as_mut().filter(is_due) else { return };
        copy.data = source.data;
        if source.state == State::Sealed {
            copy.state =
                State::Incoming(IncomingReplica { copied_bytes: 2, total_bytes: 2, ..incoming });
            self.counts.copied_ahead += 1;
        } else {
            copy.data.push(u64::MAX);
            self.following[to] = Some((epoch, incoming));
        }
    }

    fn swap(&mut self, from: Ownership, next: Ownership) -> CallResult<()> {
        if self.ownership != from {
            return outdated();
        }
        let old = self.copies[self.owner()].clone().unwrap();
        self.ownership = next;
        let new = self.copies[self.owner()].as_ref().unwrap();
        if next.since == from.since {
            self.counts.aborted += 1;
        } else if matches!(new.state, State::Incoming(incoming) if incoming.is_empty()) {
            assert!(
                self.warned_at.contains(&from),
                "seed {}: emptied without a warning",
                self.seed
            );
            self.counts.takeovers += 1;
        } else {
            assert!(
                new.data == old.data && !old.is_mounted,
                "seed {}: {old:?} became {new:?}",
                self.seed
            );
            self.counts.moves += 1;
        }
        Ok(())
    }

    /// Checks promise 5. The only exception is a node that is declared lost at the very moment of
    /// its mount.
    fn mount(&mut self, node: usize, epoch: u64) -> bool {
        let Some(copy) = self.copies[node]
            .as_mut()
            .filter(|copy| may_mount(copy.epoch, &copy.state, Some(epoch)))
        else {
            return false;
        };
        let is_current = self.ownership.replica_role(pool(node), copy.epoch, &copy.state)
            == ReplicaRole::Current;
        let was_given_up =
            self.warned_at.iter().any(|at| at.pool == pool(node) && at.epoch >= epoch);
        assert!(
            is_current || was_given_up,
            "seed {}: mounted {copy:?} under {}",
            self.seed,
            self.ownership
        );
        copy.is_mounted = true;
        self.counts.mounts += 1;
        true
    }

    fn check_that_the_owner_has_the_volume(&self) {
        let replica_role = self.copies[self.owner()]
            .as_ref()
            .map(|copy| self.ownership.replica_role(self.ownership.pool, copy.epoch, &copy.state));
        assert!(
            matches!(replica_role, Some(ReplicaRole::Current | ReplicaRole::Sealed)),
            "seed {}: {replica_role:?}",
            self.seed
        );
    }
}

/// Lets other tasks run.
async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| {
        if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

struct SimCluster {
    sim: Rc<RefCell<Sim>>,
    ownership: Ownership,
}

impl SimCluster {
    fn now(sim: &Rc<RefCell<Sim>>) -> Self {
        Self { sim: Rc::clone(sim), ownership: sim.borrow().ownership }
    }

    /// Simulates a call to a node, or to the orchestrator if `node` is `None`.
    async fn call<T>(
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
            sim.warned_at.extend((event == MigrationEvent::Emptied).then_some(at));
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

    async fn retire(&self, node: &str, moved: Ownership) -> CallResult<()> {
        self.reconcile(node, moved).await.map(drop)
    }

    async fn offer(&self, node: &str, reader: &str) -> CallResult<Lag> {
        let reader: usize = reader.parse().unwrap();
        self.call(node.parse().ok(), move |sim| {
            let is_followed = sim.following[reader].is_some();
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

async fn stage(sim: Rc<RefCell<Sim>>, node: usize) {
    for _ in 0..30 {
        if let Ok(Outcome::Granted(epoch)) = step(&SimCluster::now(&sim), NODES[node]).await {
            pause().await;
            if sim.borrow_mut().mount(node, epoch) {
                return;
            }
        }
    }
}

/// Simulates a leader that carries out a plan, and calls it off if it does not get through.
async fn carry_out(sim: Rc<RefCell<Sim>>, node: usize) {
    let mut has_caught_up = false;
    for _ in 0..12 {
        let cluster = SimCluster::now(&sim);
        if cluster.ownership.pool == pool(node) {
            let _lost = cluster.reconcile(NODES[node], cluster.ownership).await;
            return;
        } else if !has_caught_up {
            let lag = planned::copy_ahead(&cluster, NODES[node], true).await;
            has_caught_up = lag.is_ok_and(|lag| lag.has_caught_up);
        } else if let Ok(Handover::Complete(pool)) = planned::hand_over(&cluster, NODES[node]).await
        {
            let _lost = finish_move(&cluster, NODES[node], pool).await;
        }
    }
    let _lost = planned::call_off(&SimCluster::now(&sim), NODES[node]).await;
}

/// Simulates the leader's sweep, which also aborts moves that seem stalled.
async fn sweep(sim: Rc<RefCell<Sim>>, node: usize, aborts: bool) {
    let cluster = SimCluster::now(&sim);
    let replica_status = cluster.reconcile(NODES[node], cluster.ownership).await;
    if aborts
        && matches!(replica_status, Ok(ReplicaStatus::Sealed(_) | ReplicaStatus::Incoming(..)))
    {
        let _lost = cluster.swap(cluster.ownership.renewed()).await;
    }
}

type Task = Pin<Box<dyn Future<Output = ()>>>;

fn has_ended(task: &mut Task) -> bool {
    task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

fn run(seed: u64, is_durable: bool, counts: Counts) -> Counts {
    let first = Replica { epoch: 1, state: State::Ready, data: vec![0, 0], is_mounted: false };
    let shared = Rc::new(RefCell::new(Sim {
        seed,
        random: seed,
        has_faults: true,
        is_durable,
        following: [None; 3],
        ownership: Ownership { pool: pool(0), since: 1, epoch: 1 },
        copies: [Some(first), None, None],
        liveness: [Liveness::Live; 3],
        is_partitioned: [false; 3],
        warned_at: Vec::new(),
        delayed: Vec::new(),
        counts,
    }));
    let mut tasks: Vec<Task> = Vec::new();
    for tick in 0..2000 {
        let mut sim = shared.borrow_mut();
        sim.check_that_the_owner_has_the_volume();
        let (node, task, delayed) =
            (sim.below(3), sim.below(tasks.len().max(1)), sim.delayed.len());
        match sim.below(200) {
            0..=3 if sim.is_durable => {
                let epoch = sim.copies[node].as_ref().map_or(0, |copy| copy.epoch);
                sim.mount(node, epoch);
            }
            60 | 61 if tasks.len() < 4 => tasks.push(Box::pin(carry_out(Rc::clone(&shared), node))),
            62 => sim.following[node] = None,
            63..=74 => {
                let owner = sim.owner();
                sim.round(owner, node);
            }
            0..=3 if tasks.len() < 4 => tasks.push(Box::pin(stage(Rc::clone(&shared), node))),
            4 | 5 => tasks.push(Box::pin(sweep(Rc::clone(&shared), node, sim.below(4) == 0))),
            6 if !tasks.is_empty() => drop(tasks.swap_remove(task)),
            7 => sim.is_partitioned[node] = sim.below(3) == 0,
            8 | 9 => {
                sim.liveness[node] =
                    [Liveness::Lost, Liveness::Silent(Duration::ZERO), Liveness::Live]
                        [sim.below(6).min(2)]
            }
            10..=19 => sim.copies[node].iter_mut().for_each(|copy| copy.is_mounted = false),
            20..=39 => sim.copies[node]
                .iter_mut()
                .filter(|copy| copy.is_mounted)
                .for_each(|copy| copy.data.push(tick)),
            40..=59 if delayed > 0 => {
                let index = sim.below(delayed);
                sim.delayed.swap_remove(index)(&mut sim);
            }
            _ if !tasks.is_empty() => {
                drop(sim);
                if has_ended(&mut tasks[task]) {
                    drop(tasks.swap_remove(task));
                }
            }
            _ => {}
        }
    }

    // Whatever state the faults have left, any node gets the volume once they stop.
    let node = {
        let sim = &mut *shared.borrow_mut();
        (sim.has_faults, sim.is_partitioned, sim.liveness) =
            (false, [false; 3], [Liveness::Live; 3]);
        sim.copies.iter_mut().flatten().for_each(|copy| copy.is_mounted = false);
        sim.following = [None; 3];
        sim.below(3)
    };
    let mut last: Task = Box::pin(stage(Rc::clone(&shared), node));
    while !has_ended(&mut last) {
        let sim = &mut *shared.borrow_mut();
        std::mem::take(&mut sim.delayed).into_iter().for_each(|call| call(sim));
        (0..3).for_each(|node| sim.round(sim.owner(), node));
    }
    let sim = &mut *shared.borrow_mut();
    assert!(
        sim.copies[node].as_ref().is_some_and(|copy| copy.is_mounted),
        "seed {seed}: stuck at {:?}",
        sim.copies
    );
    std::mem::take(&mut sim.counts)
}

#[test]
fn promises_3_and_5_hold_through_crashes_partitions_and_racing_stagers() {
    let counts = (0..1000).fold(Counts::default(), |counts, seed| run(seed, false, counts));
    let Counts { moves, takeovers, aborted, mounts, copied_ahead } = counts;
    let all = [moves, takeovers, aborted, mounts, copied_ahead];
    assert!(all.iter().all(|count| *count > 100), "too little happened: {counts:?}");
}

#[test]
fn promises_5_and_8_a_durability_volume_that_is_ready_is_current_through_all_planned_moves() {
    let counts = (0..1000).fold(Counts::default(), |counts, seed| run(seed, true, counts));
    let Counts { moves, takeovers, aborted, mounts, copied_ahead } = counts;
    assert!([moves, aborted, mounts, copied_ahead].iter().all(|count| *count > 500), "{counts:?}");
    assert_eq!(takeovers, 0);
}
