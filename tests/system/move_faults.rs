//! A fault at every host step of a move and of a fence.
//!
//! Only the peer link reaches these operations in the binary. So each runs in a child process of
//! the test, which has the same engine and can be killed.

use std::cell::Cell;
use std::process::{Command, Stdio};

use holdfast_engine::{Engine, Error};
use holdfast_model::{Description, Ownership, ReplicaStatus, State, VolumeId};
use holdfast_pools::{Location, PoolSpec};

use crate::moves::{engine_of, frames, in_files, mount, receive};
use crate::support::*;

const OPERATION: &str = "HOLDFAST_TEST_OPERATION";
const NODES: [&str; 2] = ["pool/source", "pool/target"];

/// If this file exists, both pools belong to one node.
const ONE_NODE: &str = "one-node";

fn engines(node: &Node) -> [Engine; 2] {
    if !node.path(ONE_NODE).exists() {
        return NODES.map(|name| in_files(node, name));
    }
    let spec = |(name, place): (&str, _)| {
        PoolSpec::new(name.into(), Location::Directory(node.path(place)))
    };
    [(); 2].map(|()| {
        engine_of(node, "both", ["default", "other"].into_iter().zip(NODES).map(spec).collect())
    })
}

fn recover(engine: &Engine) -> Vec<(Option<VolumeId>, Error)> {
    engine.pool_statuses().iter().flat_map(|pool| engine.recover(&pool.spec.name)).collect()
}

fn moved(id: VolumeId, target: &Engine) -> Ownership {
    Ownership::first(id).moved_to(target.pool_statuses().pop().unwrap().state.unwrap().0)
}

/// Each operation begins from what is stored, as the controller's retry would.
fn perform(node: &Node, operation: &str, id: VolumeId) -> Result<(), Error> {
    let [source, target] = engines(node);
    let (first, moved) = (Ownership::first(id), moved(id, &target));
    let pool_name = target.pool_statuses().pop().unwrap().spec.name;
    let seal =
        || Ok::<_, Error>(Description { pool_name: pool_name.clone(), ..source.seal(id, first)? });
    let prepare = || {
        let sealed = seal()?;
        Ok::<_, Error>((target.prepare_incoming(&sealed, first, false)?.1, sealed))
    };
    let prepared = matches!(operation, "copy").then(prepare).transpose()?;
    let sent = prepared.as_ref().map(|(arrival, sealed)| frames(&source, sealed, *arrival));
    let sealed = matches!(operation, "prepare").then(seal).transpose()?;
    // The fault is armed only now, so that its steps count from the operation's first.
    let _unarmed = std::fs::rename(node.path("faults.planned"), node.path("faults"));
    match (operation, prepared.zip(sent), sealed) {
        ("fence", ..) => source.fence(id),
        ("unfence", ..) => source.unfence(id),
        ("cut off", ..) => source.cut_off(id),
        ("unmount", ..) => source.unmount(id, None).map(drop),
        ("seal", ..) => source.seal(id, first).map(drop),
        ("prepare", _, Some(sealed)) => target.prepare_incoming(&sealed, first, false).map(drop),
        ("copy", Some(((arrival, _), _)), _) if arrival.is_complete() => Ok(()),
        ("copy", Some(((arrival, sealed), sent)), _) => receive(&target, &sealed, arrival, sent),
        ("promote", ..) => target.reconcile(id, moved, &Default::default()).map(drop),
        ("supersede", ..) => source.reconcile(id, moved, &Default::default()).map(drop),
        _ => panic!("there is no operation {operation}"),
    }
}

struct Round<'a> {
    node: &'a Node,
    engines: [Engine; 2],
    fault: &'static str,
    step: usize,
    faults: Cell<usize>,
}

impl Round<'_> {
    /// Runs the operation with the fault, sweeps both pools in every other round, and repeats it.
    fn survive(&self, operation: &str, id: VolumeId) {
        let node = self.node;
        node.arm(self.fault, self.step);
        std::fs::rename(node.path("faults"), node.path("faults.planned")).unwrap();
        let test = std::thread::current().name().unwrap().to_owned();
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", &test]).env(OPERATION, format!("{id} {operation}"));
        let status =
            child.env("HOLDFAST_FAULTS", node.path("faults")).stdout(Stdio::null()).status();
        node.disarm();
        let context = format!("{operation}, {} at step {}", self.fault, self.step);
        if node.steps().len() < self.step {
            return assert!(status.unwrap().success(), "{context}: it failed with no fault");
        }
        self.faults.set(self.faults.get() + 1);
        if self.step.is_multiple_of(2) {
            for engine in &self.engines {
                let failures = recover(engine);
                assert!(failures.is_empty(), "{context}: {failures:?}");
            }
        }
        perform(node, operation, id).unwrap_or_else(|error| panic!("{context}: {error}"));
    }

    /// Makes a clone in the source's pool, since a volume that shares blocks has more to rename.
    fn mounted_volume(&self, flags: &str) -> VolumeId {
        let run =
            |words: &str| self.node.json(&format!("{words} --pool default=file:{}", NODES[0]));
        run(&format!("volume create origin --size 16Mi{flags}"));
        let id = run("volume create v --from origin -p failoverMode=availability")["id"].take();
        run("volume delete origin");
        let id = VolumeId::parse(id.as_str().unwrap()).unwrap();
        crate::moves::reconcile(&self.engines[0], id, Ownership::first(id));
        mount(self.node, &self.engines[0], id, Some(1)).unwrap();
        id
    }

    /// Checks each copy's data, deletes it, and checks that nothing is left.
    fn finish(&self, data: &std::path::Path, sum: &str, copies: usize) {
        let mut found = 0;
        for engine in &self.engines {
            assert!(recover(engine).is_empty());
            for volume in engine.list(None, 9, |_| true).unwrap().volumes {
                let record = match engine.undelete(volume.id) {
                    Err(Error::NameTaken { .. }) => engine.undelete_as(volume.id, "old", None),
                    record => record,
                };
                let record = record.unwrap();
                mount(self.node, engine, record.id, Some(record.epoch)).unwrap();
                assert_eq!(checksum(data), sum, "step {}", self.step);
                engine.unmount(record.id, None).unwrap();
                engine.delete(record.id, &holdfast_engine::Deletion::Purge).unwrap();
                assert!(self.node.is_inactive(&record.id.to_string()));
                found += 1;
            }
        }
        assert_eq!(found, copies, "step {}", self.step);
        assert_eq!(
            sh("find \"$1/source\" \"$1/target\" -mindepth 2", &[&self.node.pool()]),
            "",
            "step {}",
            self.step
        );
    }
}

fn a_move(round: &Round) {
    let (id, data) = (round.mounted_volume(""), round.node.path("mounted/data"));
    let [source, target] = &round.engines;
    let sum = write_data(&data, round.step as u64);
    source.unmount(id, None).unwrap();
    for operation in ["seal", "prepare", "copy"] {
        round.survive(operation, id);
        assert!(round.engines.iter().all(|engine| mount(round.node, engine, id, Some(1)).is_err()));
    }
    round.survive("promote", id);
    assert_eq!(target.record(id).unwrap().state, State::Ready);
    round.survive("supersede", id);
    let left = crate::moves::reconcile(source, id, moved(id, target));
    assert_eq!(left == ReplicaStatus::Nothing, !round.node.path(ONE_NODE).exists());
    round.finish(&data, &sum, 2);
}

fn a_fence(round: &Round) {
    let place = round.node.path("mounted");
    for (flags, data) in [("", place.join("data")), (" --block", place.clone())] {
        let id = round.mounted_volume(flags);
        let write = || {
            try_sh("dd if=/dev/zero of=\"$1\" bs=4k seek=300 count=1 conv=fsync,notrunc", &[&data])
        };
        let is_stopped = || if flags.is_empty() { is_frozen(&place) } else { write().is_err() };
        let sum = write_data(&data, round.step as u64);
        for (operation, stops) in [("fence", true), ("unfence", false), ("fence", true)] {
            round.survive(operation, id);
            assert_eq!(is_stopped(), stops, "{operation}, step {}", round.step);
        }
        round.survive("unmount", id);
        assert!(round.node.is_inactive(&id.to_string()), "step {}", round.step);

        mount(round.node, &round.engines[0], id, Some(1)).unwrap();
        round.engines[0].fence(id).unwrap();
        round.survive("cut off", id);
        write().unwrap_err();
        round.engines[0].unmount(id, None).unwrap();
        round.finish(&data, &sum, 1);
    }
}

fn campaign(fault: &'static str, life: fn(&Round), is_one_node: bool) {
    if let Ok(order) = std::env::var(OPERATION) {
        let (id, operation) = order.split_once(' ').unwrap();
        return perform(&sandbox::node_of_parent(), operation, VolumeId::parse(id).unwrap())
            .unwrap();
    }
    isolated(|node| {
        node.give_pool_a_disk("xfs", "4G");
        is_one_node.then(|| std::fs::write(node.path(ONE_NODE), "").unwrap());
        let round = |step| {
            let round = Round { node, engines: engines(node), fault, step, faults: Cell::new(0) };
            life(&round);
            round.faults.get()
        };
        let faults: Vec<_> = (1..).map(round).take_while(|faults| *faults > 0).collect();
        println!("{} faults in {} rounds", faults.iter().sum::<usize>(), faults.len());
        assert!(faults.len() > 20, "faults are not being injected");
    });
}

#[test]
fn promise_5_one_current_copy_when_a_move_is_killed() {
    campaign("kill", a_move, false);
}

#[test]
fn promise_5_one_current_copy_after_a_failure_in_a_move() {
    campaign("fail", a_move, false);
}

#[test]
fn promise_5_one_current_copy_when_a_move_between_two_pools_of_a_node_is_killed() {
    campaign("kill", a_move, true);
}

#[test]
fn promise_4_never_leak_when_a_fence_is_killed() {
    campaign("kill", a_fence, false);
}
