//! A fault at every host step of every operation.
//!
//! Round N takes a volume through its whole life, and each operation suffers the fault at
//! its Nth step. Rounds go on until no operation has that many.

use std::cell::Cell;
use std::fs;

use holdfast_model::{HEADER_BYTES, Source};

use crate::snapshots::from;
use crate::support::*;

pub struct Round<'a> {
    pub agent: &'a Agent<'a>,
    fault: &'static str,
    pub step: usize,
    faults: Cell<usize>,
    restart_and_check: Cell<fn(&Agent, &str)>,
}

impl Round<'_> {
    /// Runs an operation with the fault, recovers, and runs it again as an orchestrator would.
    pub fn survive<T, E: std::fmt::Display>(
        &self,
        name: &str,
        operation: impl Fn() -> Result<T, E>,
    ) -> T {
        let node = self.agent.node;
        let mounts_before = node.mounts();
        node.arm(self.fault, self.step);
        let first = operation();
        node.disarm();
        let Some(action) = node.steps().into_iter().nth(self.step - 1) else {
            return first.unwrap_or_else(|error| panic!("{name}, with no fault: {error}"));
        };
        self.faults.set(self.faults.get() + 1);
        let context = format!("{name}, {} at step {} ({action})", self.fault, self.step);
        if self.fault == "fail" && first.is_err() && name.starts_with("mount") {
            assert_eq!(node.mounts(), mounts_before, "{context}: not rolled back");
        }
        // After a failure, a retry must do both with and without a restart.
        if self.fault == "kill" || (self.step + self.faults.get()).is_multiple_of(2) {
            self.restart_and_check.get()(self.agent, &context);
        }
        operation().unwrap_or_else(|error| panic!("{context}: {error}"))
    }

    fn command(&self, name: &str, words: &str) {
        self.survive(name, || self.agent.node.try_run(words));
    }
}

/// What must hold after a start, even if nobody ever retries.
fn restart_and_assert_no_strays(agent: &Agent, context: &str) {
    let node = agent.node;
    let id_in = |file: &String| Some(file.rsplit_once('/')?.1.split_once('.')?.0.to_owned());
    let ids_before: Vec<_> = node.volume_files().iter().filter_map(id_in).collect();
    agent.restart();
    let volumes = node.json("volume list");
    let volumes = volumes.as_array().unwrap();
    for volume in volumes {
        assert!(["ready", "quarantined"].contains(&volume["state"].as_str().unwrap()), "{context}");
        assert!(
            volume["pendingParameters"].is_null() && volume["healthy"] == true,
            "{context}: {volume}"
        );
        let id = volume["id"].as_str().unwrap();
        let length = fs::metadata(node.image(id)).unwrap().len();
        let header = if volume["parameters"]["encryption"] == "luks" { HEADER_BYTES } else { 0 };
        assert_eq!(volume["sizeBytes"], length - header, "{context}");
        // A raw volume's mount point may stand for a mount out of sight, so it waits for the retry.
        let mount_points = sh("find \"$1\" -type f", &[&node.path("kubelet")]);
        if node.mounts().is_empty() && mount_points.is_empty() {
            assert!(node.is_inactive(id), "{context}: a loop device is left");
        }
    }
    for id in ids_before {
        let is_listed = volumes.iter().any(|volume| volume["id"] == id);
        assert!(is_listed || node.is_inactive(&id), "{context}: a loop device is left");
    }
    let files = node.volume_files();
    let strays = files.iter().any(|file| file.ends_with(".partial") || volumes.is_empty());
    assert!(volumes.len() <= 1 && !strays, "{context}: {files:?}");
}

fn csi_life(round: &Round, kind: Kind) {
    let (agent, size) = (round.agent, kind.small_size());
    // Thin ones become thick on the way; ext4 is thick from the start.
    let parameters = if kind == Kind::Ext4 { "uid=7" } else { "provisioning=thin" };
    let claim = round.survive("create", || agent.try_claim(request("v", kind, parameters), kind));
    let reader = claim.sibling("reader", true);
    round.survive("mount: first stage", || claim.stage());
    round.survive("mount: publish", || claim.publish());
    if kind == Kind::Ext4 {
        assert_eq!(sh("stat -c %u \"$1\"; ls -A \"$1\"", &[&claim.target]), "7");
    }
    let sum = write_data(&claim.data(), round.step as u64);
    round.survive("mount: publish read-only", || reader.publish());

    assert_eq!(round.survive("expand", || claim.expand(size * 2)), size * 2);
    // The virtual machine's tests grow ext4 while it is mounted.
    if kind != Kind::Ext4 {
        round.survive("node expand", || reader.expand_on_node());
        assert!(claim.visible_bytes() > size && reader.visible_bytes() > size);
    }
    round.survive("modify", || claim.modify("provisioning=thick readAhead=64Ki undeleteWindow=1h"));
    assert!(allocated_bytes(&claim.image()) >= size * 2);
    assert_eq!(checksum(&reader.data()), sum);
    round.survive("unpublish read-only", || reader.unpublish());
    round.survive("unpublish", || claim.unpublish());
    round.survive("unstage", || claim.unstage());
    assert!(agent.node.is_inactive(&claim.id));

    round.survive("quarantine", || claim.delete());
    round.command("undelete", "volume undelete v");
    claim.modify("undeleteWindow=0").unwrap();
    claim.expand(size * 3).unwrap();
    round.survive("mount: publish that stages and grows", || claim.publish());
    assert_eq!(checksum(&claim.data()), sum);
    assert!(claim.visible_bytes() > size * 2);
    claim.stop();
    round.survive("delete", || claim.delete());
    agent.node.assert_nothing_is_left(&claim.id);
}

fn command_line_life(round: &Round) {
    let node = round.agent.node;
    round.command("mount: create", "volume create v --size 16Mi --mount mnt");
    let id = node.id_of("v");
    let sum = write_data(&node.path("mnt/data"), round.step as u64);
    round.command("unmount", "volume unmount v");
    round.command("expand", "volume expand v --size 32Mi");
    round.command("mount: again", "volume mount v mnt");
    assert_eq!(checksum(&node.path("mnt/data")), sum);
    node.run("volume unmount v");
    node.run("volume delete v --quarantine");
    round.survive("undelete under another name", || {
        node.try_run("volume undelete v --as w").or_else(|_| node.try_run("volume undelete w"))
    });
    // Only a sweep comes by the old name's directory again.
    round.agent.restart();
    node.run("volume mount w mnt");
    assert_eq!(checksum(&node.path("mnt/data")), sum);
    node.run("volume unmount w");
    node.run("volume delete w");
    node.assert_nothing_is_left(&id);
}

fn restart_and_assert_copies_are_whole(agent: &Agent, context: &str) {
    let node = agent.node;
    agent.restart();
    let lists = ["volume list", "snapshot list"].map(|words| node.json(words));
    let all: Vec<_> = lists.iter().flat_map(|list| list.as_array().unwrap()).collect();
    assert!(
        all.iter().all(|one| one["state"] == "ready" && one["healthy"] == true),
        "{context}: {all:?}"
    );
    for file in node.volume_files() {
        let is_owned = all.iter().any(|one| file.contains(&one["id"].as_str().unwrap()[..16]));
        assert!(
            is_owned && !file.ends_with(".partial") && !file.contains("/frozen/"),
            "{context}: {file}"
        );
    }
    for mount in node.mounts() {
        assert!(
            try_sh("fsfreeze --unfreeze \"$1\"", &[&mount]).is_err(),
            "{context}: it is frozen"
        );
    }
}

fn snapshot_life(round: &Round, has_reflinks: bool) {
    let (agent, kind) = (round.agent, Kind::Ext4);
    round.restart_and_check.set(restart_and_assert_copies_are_whole);
    let source = agent.claim("v", kind, "provisioning=thin");
    let sum = source.fill();
    if !has_reflinks {
        source.stop();
    }
    let snapshot = round.survive("snapshot", || source.snapshot("s"));
    let make = |name, origin: fn(_) -> _, id| {
        round.survive(name, || {
            agent.try_claim(from(origin, id, request(name, kind, "provisioning=thin")), kind)
        })
    };
    let copies =
        [make("restore", Source::Snapshot, &snapshot), make("clone", Source::Volume, &source.id)];
    round.survive("delete the snapshot", || agent.forget_snapshot(&snapshot));
    for copy in copies {
        copy.assert_holds(&sum);
        copy.delete().unwrap();
    }
    source.finish();
}

/// Returns how many operations of `life` have reached the step.
pub fn run_round(agent: &Agent, fault: &'static str, step: usize, life: impl Fn(&Round)) -> usize {
    let restart_and_check = Cell::new(restart_and_assert_no_strays as _);
    let round = Round { agent, fault, step, faults: Cell::new(0), restart_and_check };
    life(&round);
    round.faults.get()
}

fn campaign(fault: &'static str, disk: Option<&str>, life: impl Fn(&Round)) {
    isolated(|node| {
        disk.inspect(|filesystem| node.give_pool_a_disk(filesystem, "1G"));
        let agent = node.agent();
        let round = |step| run_round(&agent, fault, step, &life);
        let faults: Vec<_> = (1..).map(round).take_while(|faults| *faults > 0).collect();
        println!("{} faults in {} rounds", faults.iter().sum::<usize>(), faults.len());
        assert!(faults.len() > 30, "faults are not being injected");
    });
}

macro_rules! campaigns {
    ($($name:ident: $fault:literal $(on $disk:literal)?, $life:expr;)*) => {
        $(#[test]
        fn $name() {
            campaign($fault, None$(.or(Some($disk)))?, $life);
        })*
    };
}

campaigns! {
    promise_4_never_leak_when_killed_with_ext4: "kill", |round| csi_life(round, Kind::Ext4);
    promise_4_never_leak_when_killed_with_xfs: "kill", |round| csi_life(round, Kind::Xfs);
    promise_4_never_leak_when_killed_with_block: "kill", |round| csi_life(round, Kind::Block);
    promise_4_never_leak_when_a_command_is_killed: "kill", command_line_life;
    promise_4_never_leak_after_a_failure_with_ext4: "fail", |round| csi_life(round, Kind::Ext4);
    promise_4_never_leak_after_a_failure_with_xfs: "fail", |round| csi_life(round, Kind::Xfs);
    promise_4_never_leak_after_a_failure_with_block: "fail", |round| csi_life(round, Kind::Block);
    promise_4_never_leak_when_killed_in_a_reflink: "kill" on "xfs", |round| snapshot_life(round, true);
    promise_4_never_leak_when_killed_in_a_copy: "kill" on "ext4", |round| snapshot_life(round, false);
    promise_4_never_leak_after_a_failure_in_a_reflink: "fail" on "xfs", |round| snapshot_life(round, true);
    promise_4_never_leak_after_a_command_fails: "fail", command_line_life;
}

/// The number of the first step of that name in `operation`, which is run to find out.
pub fn step_named(node: &Node, action: &str, operation: impl FnOnce()) -> usize {
    node.arm("fail", 0);
    operation();
    node.disarm();
    node.steps().iter().position(|step| step.starts_with(action)).expect(action) + 1
}

#[test]
fn promise_4_never_leak_when_the_start_itself_is_killed() {
    isolated(|node| {
        for step in 1.. {
            sh("rm -rf \"$1\" \"$2\"", &[&node.pool(), &node.path("state")]);
            node.arm("kill", step);
            let made_the_pool = node.try_run("pool list").is_ok();
            node.disarm();
            assert_eq!(node.json("pool list")[0]["healthy"], true, "step {step}");
            if made_the_pool {
                break;
            }
        }
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        claim.stop();
        let before_attaching = step_named(node, "mount at", || claim.stage().unwrap());
        claim.unstage().unwrap();
        for step in 1.. {
            node.arm("kill", before_attaching);
            claim.stage().unwrap_err();
            node.arm("kill", step);
            let has_started = agent.try_restart();
            node.disarm();
            restart_and_assert_no_strays(&agent, &format!("start, step {step}"));
            if has_started {
                break;
            }
        }
        claim.assert_holds(&sum);
        claim.finish();
    });
}

#[test]
fn promise_4_never_leak_when_the_caller_gives_up() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        claim.stage().and_then(|()| claim.unstage()).unwrap();
        let step = step_named(node, "mount at", || claim.stage().unwrap());
        claim.unstage().unwrap();

        node.arm("pause", step);
        agent.runtime.block_on(async {
            let mut client = node_client::NodeClient::new(agent.channel());
            let call = tokio::spawn({
                let request = claim.stage_request();
                async move { client.node_stage_volume(request).await }
            });
            while node.steps().len() < step {
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            }
            call.abort();
        });
        assert_refused(claim.delete(), Code::Aborted, "another call");
        let other = agent.claim("other", Kind::Block, "");
        other.delete().unwrap();
        node.disarm();
        wait_until("the abandoned call ends", || node.mounts() == [claim.staging.clone()]);
        claim.finish();
    });
}

#[test]
fn promise_4_never_leak_when_a_call_that_was_given_up_would_begin_after_the_teardown() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let step = step_named(node, "lock", || claim.stage().unwrap());
        claim.unstage().unwrap();
        node.arm("pause", step);
        let given_up = giving_up(move |node| node.steps().len() >= step, || claim.stage());
        assert_refused(given_up, Code::Cancelled, "");
        claim.stage().unwrap();
        claim.unstage().unwrap();
        let calls = || {
            agent
                .log()
                .lines()
                .filter(|line| line.contains("NodeStageVolume") && line.contains("\"call "))
                .count()
        };
        let before = calls();
        node.disarm();
        wait_until("the first call ends", || calls() > before);
        claim.delete().unwrap();
        node.assert_nothing_is_left(&claim.id);
    });
}

#[test]
fn a_program_that_outlives_a_killed_agent_keeps_the_volume_locked() {
    isolated(|node| {
        let slow = node.path("bin/mkfs.ext4");
        let script = format!(
            "#!/bin/sh\nPATH=/usr/sbin:/usr/bin\ncd {:?}\ntouch began\n\
             until [ -e go ]; do sleep 0.01; done\nexec mkfs.ext4 \"$@\"\n",
            node.path("bin")
        );
        fs::create_dir(node.path("bin")).unwrap();
        fs::write(&slow, script).unwrap();
        sh("chmod +x \"$1\"", &[&slow]);
        node.run("volume create v --size 16Mi");
        let mut command = node.command(&[&format!("PATH={}", node.path("bin").display())]);
        let mounting = Background(command.args(["volume", "mount", "v", "mnt"]).spawn().unwrap());
        wait_until("mkfs has begun", || node.path("bin/began").exists());
        drop(mounting);

        let agent = node.agent();
        let claim = agent.claim_existing("v");
        assert_refused(claim.stage(), Code::Aborted, "another call");
        fs::write(node.path("bin/go"), "").unwrap();
        let sum = claim.fill();
        claim.stop();
        claim.assert_holds(&sum);
        claim.finish();
    });
}
