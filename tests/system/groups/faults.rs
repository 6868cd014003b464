//! A failure and a kill at every host step of a group's create and delete.

use std::path::Path;
use std::time::Duration;

use holdfast_engine::{Engine, Settings};
use holdfast_model::{Record, State, VolumeId};
use holdfast_pools::{Location, PoolSpec, Pools, Reserve};
use holdfast_test_support::size;

use super::two_volumes_in_two_pools;
use crate::faults::step_named;
use crate::support::*;

const POOLS: [(&str, &str); 2] = [("default", "pool"), ("other", "other")];

/// A kill before such a step is the same as one before the next step that changes something. The
/// short form therefore skips them, and makes only some of them fail.
const READS: [&str; 6] = ["look", "list", "read", "find", "measure", "open"];

/// Returns everything in both pools that belongs to some volume or snapshot.
pub fn files(node: &Node) -> Vec<String> {
    let [one, other] = POOLS.map(|(_, directory)| node.path(directory));
    sh("find \"$1\" \"$2\" -mindepth 2 | sort", &[&one, &other])
        .lines()
        .map(str::to_owned)
        .collect()
}

/// This engine runs in the test's own process, which suffers no faults, and saves starting agents.
fn engine(node: &Node) -> Engine {
    let specs = POOLS.map(|(name, directory)| PoolSpec {
        reserve: Reserve::Bytes(0),
        ..PoolSpec::new(name.into(), Location::Directory(node.path(directory)))
    });
    let settings =
        Settings { io_cgroup: None, mount_roots: Vec::new(), lock_timeout: Duration::from_secs(5) };
    Engine::new(Pools::new(specs.into(), &node.path("state")), settings)
}

struct Campaign<'a> {
    node: &'a Node,
    engine: Engine,
    /// These are the first bytes of the volumes `a` and `b`.
    data: [Vec<u8>; 2],
    files_without_group: Vec<String>,
}

fn first_mebibyte(image: &Path) -> Vec<u8> {
    std::fs::read(image).unwrap()[..1 << 20].into()
}

impl Campaign<'_> {
    fn snapshots(&self) -> Vec<Record> {
        let listed = self.engine.list_snapshots(None, usize::MAX, |_| true).unwrap().volumes;
        let mut records: Vec<_> = listed.into_iter().map(|one| one.record.unwrap()).collect();
        records.sort_by_key(|record| record.name.clone());
        records
    }

    fn sweep(&self) {
        for (pool, _) in POOLS {
            let failures = self.engine.recover(pool);
            assert!(failures.is_empty(), "{failures:?}");
        }
    }

    /// Asserts that the group is whole or absent, and returns whether it is whole.
    fn is_whole(&self, context: &str) -> bool {
        let members = self.snapshots();
        let is_whole = members.len() == 2 && members.iter().all(|one| one.state == State::Ready);
        assert!(is_whole || members.is_empty(), "{context}: {members:?}");
        is_whole
    }

    /// Asserts that the pools have the volumes, the members with their data, and nothing else.
    fn assert_no_strays(&self, context: &str) {
        let mut added = files(self.node);
        added.retain(|file| !self.files_without_group.contains(file));
        for (member, data) in self.snapshots().iter().zip(&self.data) {
            let (id, key) = (member.id.to_string(), member.id.key().to_string());
            let image = added.iter().find(|file| file.ends_with(&format!("{id}.img")));
            assert!(first_mebibyte(image.expect(context).as_ref()) == *data, "{context}");
            let own = [format!("{id}.img"), format!("{id}.json"), key];
            added.retain(|file| !own.iter().any(|end| file.ends_with(end)));
        }
        assert_eq!(added, [] as [String; 0], "{context}");
    }

    /// Runs the command with the fault, and returns `None` if it has no such step. Otherwise it
    /// recovers in one of three ways, and returns whether the group exists.
    fn survive(&self, words: &str, fault: &str, step: usize, retry: impl Fn()) -> Option<bool> {
        self.node.arm(fault, step);
        let outcome = self.node.try_run(words);
        self.node.disarm();
        let action = self.node.steps().into_iter().nth(step - 1)?;
        let context = format!("{words}, {fault} at step {step} ({action})");
        let usable =
            self.snapshots().iter().filter(|one| self.engine.is_ready_snapshot(one)).count();
        assert_ne!(usable, 1, "{context}: one member can be used without the other");
        let is_retried = step.is_multiple_of(3) && outcome.is_err();
        match step % 3 {
            _ if is_retried => retry(),
            1 => self.engine.recover_copies(),
            _ => self.sweep(),
        }
        let is_whole = self.is_whole(&context);
        if outcome.is_ok() || is_retried {
            assert_eq!(is_whole, words.contains("create"), "{context}");
        } else {
            assert_eq!(is_whole, usable == 2, "{context}: recovery changed the outcome");
        }
        self.sweep();
        self.assert_no_strays(&context);
        Some(is_whole)
    }

    /// Returns whether the group existed after each fault.
    fn at_each_step(
        &self,
        words: &str,
        fault: &str,
        prepare: &dyn Fn(),
        retry: &dyn Fn(),
    ) -> Vec<bool> {
        prepare();
        step_named(self.node, "", || drop(self.node.run(words)));
        let is_chosen = |(step, action): &(usize, String)| {
            let only_reads = READS.iter().any(|read| action.starts_with(read));
            !only_reads || step.is_multiple_of(size(if fault == "kill" { 1000 } else { 7 }, 1))
        };
        let steps = (1..).zip(self.node.steps()).filter(is_chosen);
        let outcomes = steps.filter_map(|(step, _)| {
            prepare();
            self.survive(words, fault, step, retry)
        });
        outcomes.collect()
    }
}

fn campaign(node: &Node, fault: &str) {
    two_volumes_in_two_pools(node);
    let engine = engine(node);
    let files_without_group = files(node);
    let sources = ["a", "b"].map(|name| VolumeId::parse(&node.id_of(name)).unwrap());
    let data = sources.map(|id| {
        let image = files_without_group.iter().find(|file| file.ends_with(&format!("{id}.img")));
        first_mebibyte(image.unwrap().as_ref())
    });
    let campaign = Campaign { node, engine, data, files_without_group };
    let create = || drop(campaign.engine.snapshot_group("g", &sources, &|_, _| {}).unwrap());
    let delete = || {
        if let Ok(group) = campaign.engine.resolve_group("g") {
            campaign.engine.delete_group(&group).unwrap();
        }
    };
    let creates = campaign.at_each_step("snapshot create-group g a b", fault, &delete, &create);
    let deletes = campaign.at_each_step("snapshot delete-group g", fault, &create, &delete);
    println!("{} faults in a create, {} in a delete", creates.len(), deletes.len());
    for outcomes in [creates, deletes] {
        assert!(outcomes.len() > 20 && outcomes.contains(&true) && outcomes.contains(&false));
    }
    campaign.assert_no_strays("at the end");
    assert!(sources.iter().all(|id| node.is_inactive(&id.to_string())));
}

#[test]
fn promise_4_a_group_is_whole_or_absent_after_a_kill_at_any_step() {
    isolated(|node| campaign(node, "kill"));
}

#[test]
fn promise_4_a_group_is_whole_or_absent_after_a_failure_at_any_step() {
    isolated(|node| campaign(node, "fail"));
}
