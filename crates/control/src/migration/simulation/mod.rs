//! This test runs [`step`], planned moves, promotions and the model's replica roles in a simulated
//! cluster of three nodes. Calls interleave at random, get lost, and take effect long after their
//! caller has crashed.
#![allow(clippy::arithmetic_side_effects, clippy::cast_possible_truncation)]

mod cluster;
mod nodes;

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};

use holdfast_model::State;

use self::cluster::{SimCluster, pause};
use self::nodes::{Counts, Replica, Sim, pool};
use super::*;

const NODES: [&str; 3] = ["0", "1", "2"];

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

/// Takes the steps of a pass of the protector, which wants the standby on this node. A `choice` of 0
/// turns standbys off, and one of 1 gives up the former one.
async fn protect(sim: Rc<RefCell<Sim>>, node: usize, choice: usize) -> CallResult<()> {
    let cluster = SimCluster::now(&sim);
    let mut ownership @ Ownership { standby, former_standby, .. } = cluster.ownership;
    if choice == 0 {
        cluster.swap(ownership.with_standbys(None, None)).await?;
        for node in ownership.standbys().map(|pool| pool.as_u128() as usize) {
            cluster.call(Some(node), move |sim| sim.remove_standby(node, ownership)).await?;
        }
        return Ok(());
    }
    if let Some(former) = former_standby.filter(|_| choice == 1) {
        return cluster.swap(ownership.without_standby_in(former)).await;
    }
    if ownership.pool != pool(node)
        && (standby.is_none() || (choice == 2 && standby != Some(pool(node))))
    {
        let (ReplicaStatus::Nothing | ReplicaStatus::Standby(..)) =
            cluster.reconcile(NODES[node], ownership).await?
        else {
            return Ok(());
        };
        ownership = ownership.with_standbys(Some(pool(node)), standby);
        cluster.swap(ownership).await?;
    }
    let Some(node) = ownership.standby.map(|pool| pool.as_u128() as usize) else { return Ok(()) };
    cluster.reconcile(&cluster.owner()?, ownership).await?;
    cluster.call(Some(node), move |sim| sim.keep_standby(node, ownership)).await
}

/// Simulates an operator who promotes the standby of a node that seems to be gone.
async fn promote_by_hand(sim: Rc<RefCell<Sim>>) {
    let cluster = SimCluster::now(&sim);
    if cluster.liveness().await.is_ok_and(|liveness| liveness != Liveness::Live) {
        let _lost = promotion::promote_standby(&cluster).await;
    }
}

type Task = Pin<Box<dyn Future<Output = ()>>>;

fn has_ended(task: &mut Task) -> bool {
    task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

fn run(seed: u64, is_durable: bool, has_standbys: bool, counts: Counts) -> Counts {
    let first = Replica { epoch: 1, state: State::Ready, data: vec![0, 0], is_mounted: false };
    let shared = Rc::new(RefCell::new(Sim {
        seed,
        random: seed,
        has_faults: true,
        is_durable,
        following: [None; 3],
        grants: [None; 3],
        ownership: Ownership::new(pool(0), 1),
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
        sim.check_that_only_the_owner_has_the_volume();
        let (node, task, delayed) =
            (sim.below(3), sim.below(tasks.len().max(1)), sim.delayed.len());
        match sim.below(200) {
            0..=3 if sim.is_durable => {
                let epoch = sim.copies[node].as_ref().map_or(0, |copy| copy.epoch);
                sim.mount(node, epoch);
            }
            60 | 61 if tasks.len() < 4 => tasks.push(Box::pin(carry_out(Rc::clone(&shared), node))),
            75..=78 if has_standbys && tasks.len() < 4 => {
                let pass = protect(Rc::clone(&shared), node, sim.below(12));
                tasks.push(Box::pin(async move { drop(pass.await) }));
            }
            79 if has_standbys && is_durable => {
                tasks.push(Box::pin(promote_by_hand(Rc::clone(&shared))))
            }
            80..=95 if has_standbys => sim.commit(node),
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
        if let Some(standby) = sim.ownership.standby.map(|pool| pool.as_u128() as usize) {
            let _moving_there = sim.keep_standby(standby, sim.ownership);
            sim.commit(standby);
        }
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
    let counts = (0..1000).fold(Counts::default(), |counts, seed| run(seed, false, false, counts));
    let Counts { moves, takeovers, aborted, mounts, copied_ahead, .. } = counts;
    let all = [moves, takeovers, aborted, mounts, copied_ahead];
    assert!(all.iter().all(|count| *count > 100), "too little happened: {counts:?}");
}

#[test]
fn promises_5_and_8_a_durability_volume_that_is_ready_is_current_through_all_planned_moves() {
    let counts = (0..1000).fold(Counts::default(), |counts, seed| run(seed, true, false, counts));
    let Counts { moves, takeovers, aborted, mounts, copied_ahead, .. } = counts;
    assert!([moves, aborted, mounts, copied_ahead].iter().all(|count| *count > 500), "{counts:?}");
    assert_eq!(takeovers, 0);
}

#[test]
fn promise_5_there_are_never_two_current_copies_and_a_promoted_standby_was_once_the_volume() {
    for is_durable in [false, true] {
        let seeds = 0..holdfast_test_support::size(1500, 100_000) as u64;
        let counts =
            seeds.fold(Counts::default(), |counts, seed| run(seed, is_durable, true, counts));
        let Counts { promotions, moves_to_standby, mounts, .. } = counts;
        assert!(
            [promotions, moves_to_standby, mounts].iter().all(|count| *count > 100),
            "{counts:?}"
        );
    }
}
