//! Pools that are read-only, frozen, hung or full. The pool `default` falls sick, and the pool
//! `other` must not notice.

use std::fs;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use crate::agent::{get, log_lines};
use crate::pools::{room, sized};
use crate::support::sandbox::on_disks;
use crate::support::*;

fn configure(node: &Node) {
    let other = "[pools.other]\nlocation = 'file:other'\nreserve = 0";
    node.configure("httpAddress = '127.0.0.1:0'", other);
}

fn condition(claim: &Claim) -> VolumeCondition {
    claim.get().unwrap().status.unwrap().volume_condition.unwrap()
}

fn assert_other_pool_works(agent: &Agent) {
    agent.probe(ProbeRequest {}).unwrap();
    assert!(room(agent, "pool=other") > 0);
    let claim = agent.claim("elsewhere", Kind::Ext4, "pool=other");
    let sum = claim.fill();
    claim.stop();
    claim.assert_holds(&sum);
    claim.delete().unwrap();
}

/// Checks every place where an operator would look, before and after a restart of the agent.
fn assert_sick(claim: &Claim, words: &str) {
    let (agent, node) = (claim.agent, claim.agent.node);
    wait_until("the condition shows it", || condition(claim).message.contains(words));
    for _ in 0..2 {
        assert!(condition(claim).abnormal);
        let request = GetCapacityRequest::default();
        assert_eq!(agent.get_capacity(request).unwrap().available_capacity, 0);
        let refusal = agent.create_volume(request_for("new")).unwrap_err();
        assert!(refusal.code() != Code::Internal && refusal.message().contains(words), "{refusal}");
        let metrics = get(agent, "/metrics");
        assert!(metrics.contains("holdfast_pool_healthy{pool=\"default\"} 0"), "{metrics}");
        assert!(metrics.contains("holdfast_pool_healthy{pool=\"other\"} 1"), "{metrics}");
        assert!(metrics.contains("holdfast_volumes{pool=\"other\",state=\"ready\"}"), "{metrics}");
        assert!(get(agent, "/healthz").contains(words));
        assert_other_pool_works(agent);
        agent.restart();
    }
    let listed = node.command(&[]).args(["pool", "list", "-o", "json"]).output().unwrap();
    let pools: serde_json::Value = serde_json::from_slice(&listed.stdout).unwrap();
    assert!(pools[0]["healthy"] == false && pools[1]["healthy"] == true, "{pools}");
    assert!(pools[0]["problems"].to_string().contains(words), "{pools}");
    assert!(crate::doctor::kinds(node, &[]).contains(&"unhealthy-pool".to_owned()));
}

fn request_for(name: &str) -> CreateVolumeRequest {
    request(name, Kind::Ext4, "")
}

fn assert_recovered(claim: &Claim, sum: &str) {
    wait_until("it is well again", || !condition(claim).abnormal);
    assert_eq!(claim.agent.node.json("pool list")[0]["healthy"], true);
    claim.assert_holds(sum);
}

#[test]
fn a_read_only_pool_is_unhealthy_and_its_data_can_be_rescued() {
    isolated(|node| {
        configure(node);
        node.give_pool_a_disk("ext4", "512M");
        let agent = node.agent();
        let claims = Kind::ALL.map(|kind| agent.claim(&format!("{kind:?}"), kind, ""));
        let sums = claims.each_ref().map(|claim| (claim.fill(), claim.stop()).0);
        sh("mount -o remount,ro \"$1\"", &[&node.pool()]);
        assert_sick(&claims[0], "is read-only");

        let before = whole_checksum(&claims[0].image());
        for (claim, sum) in claims.iter().zip(&sums) {
            let writer = claim.stage().and_then(|()| claim.publish());
            assert_refused(writer, Code::FailedPrecondition, "is read-only");
            assert!(node.is_inactive(&claim.id));
            assert_refused(claim.delete(), Code::FailedPrecondition, "is read-only");
            claim.sibling("reader", true).assert_holds(sum);
            assert!(node.is_inactive(&claim.id));
        }
        node.run("volume mount Ext4 rescue --read-only");
        assert_eq!(checksum(&node.path("rescue/data")), sums[0]);
        node.run("volume unmount Ext4");
        node.run("volume create copy --from Ext4 -p pool=other --mount copy");
        assert_eq!(checksum(&node.path("copy/data")), sums[0]);
        node.run("volume unmount copy");
        assert_eq!(whole_checksum(&claims[0].image()), before);

        sh("mount -o remount,rw \"$1\"", &[&node.pool()]);
        // An agent that started meanwhile has its own copy of the mount, which stays read-only.
        agent.restart();
        claims.iter().zip(&sums).for_each(|(claim, sum)| assert_recovered(claim, sum));
    });
}

#[test]
fn a_pool_that_an_error_has_stopped_under_a_workload_is_unhealthy_and_can_be_rescued() {
    isolated(|node| {
        configure(node);
        node.give_pool_a_disk("ext4", "128M");
        sh("mount -o remount,errors=remount-ro \"$1\"", &[&node.pool()]);
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        sh("sync -f \"$1\"", &[&claim.target]);
        let fail = "disk=$(findmnt -no SOURCE \"$1\"); echo test >/sys/fs/ext4/${disk##*/}/trigger_fs_error";
        sh(fail, &[&node.pool()]);
        assert_sick(&claim, "is read-only");
        claim.stop();
        // Its journal is still to be replayed, which only a copy can do.
        node.run("volume mount v rescue --read-only");
        node.run("volume unmount v");
        node.run("volume create copy --from v -p pool=other --mount copy");
        assert_eq!(checksum(&node.path("copy/data")), sum);
        node.run("volume unmount copy");
    });
}

#[test]
fn data_can_be_rescued_when_the_state_directory_is_read_only_too() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "128M");
        let run = |words: &str| node.run(&format!("volume {words} --state-dir pool/state"));
        run("create v --size 16Mi --mount mnt");
        let sum = write_data(&node.path("mnt/data"), 1);
        run("unmount v");
        sh("mount -o remount,ro \"$1\"", &[&node.pool()]);
        run("mount v mnt --read-only");
        assert_eq!(checksum(&node.path("mnt/data")), sum);
        run("unmount v mnt");
    });
}

#[test]
fn a_frozen_pool_is_unhealthy_and_holds_up_no_call() {
    isolated(|node| {
        configure(node);
        node.give_pool_a_disk("ext4", "128M");
        let agent = node.agent();
        let [claim, idle] = ["v", "idle"].map(|name| agent.claim(name, Kind::Ext4, ""));
        let sum = claim.fill();
        let backup = Stall::freeze(&node.pool());
        assert_sick(&claim, "is frozen");
        assert!(claim.stats().unwrap().volume_condition.unwrap().abnormal);

        // More calls than the agent has threads.
        for number in 0..200 {
            let created = agent.create_volume(request_for(&format!("v{number}"))).map(drop);
            for refusal in [created, idle.stage()] {
                assert_refused(refusal, Code::FailedPrecondition, "is frozen");
            }
        }
        assert_other_pool_works(&agent);
        claim.unpublish().unwrap();
        assert_refused(claim.unstage(), Code::FailedPrecondition, "is frozen");
        drop(backup);
        assert_recovered(&claim, &sum);
    });
}

#[test]
fn a_hung_pool_is_unhealthy_and_holds_up_no_call() {
    on_disks(&["128M"], &[&[0]], |node, _| {
        configure(node);
        let mount = "dmsetup create slow --table '0 262144 linear /dev/vda 0'
            mkfs.ext4 -q /dev/mapper/slow; mkdir \"$1\"; mount /dev/mapper/slow \"$1\"";
        sh(mount, &[&node.pool()]);
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        let hang = Stall::suspend("slow");
        assert_sick(&claim, "do not return");
        assert!(claim.stats().unwrap().volume_condition.unwrap().abnormal);
        claim.unpublish().unwrap();
        drop(hang);
        assert_recovered(&claim, &sum);
    });
}

#[test]
fn a_pool_without_inodes_is_unhealthy_and_its_volumes_stay_usable() {
    isolated(|node| {
        configure(node);
        let disk = "truncate -s 128M \"$1\"; mkfs.ext4 -q -m 0 -N 128 \"$1\"";
        sh(disk, &[&node.path("disk")]);
        node.mount_pool_disk();
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        claim.stop();
        let take_inodes = || try_sh("while mktemp \"$1/hog.XXXXXX\"; do :; done", &[&node.pool()]);
        take_inodes().unwrap();
        assert_sick(&claim, "has no inodes left");
        claim.assert_holds(&sum);
        claim.modify("readAhead=64Ki").unwrap();

        // With the spare inodes gone too, a change fails, and must not pass for recorded.
        sh("rm \"$1\"/spare-inode-*", &[&node.pool()]);
        take_inodes().unwrap();
        let refusal = claim.modify("undeleteWindow=1h").unwrap_err();
        let message = refusal.message();
        assert!(!message.contains("recorded") && message.contains("df -i"), "{refusal}");
        assert_eq!(node.json("volume show v")["parameters"].to_string(), r#"{"readAhead":"64Ki"}"#);
        claim.assert_holds(&sum);

        sh("rm \"$1\"/hog.*", &[&node.pool()]);
        assert_recovered(&claim, &sum);
    });
}

fn fill_disk(node: &Node) {
    let hog = "cat /dev/zero >>\"$1/hog\" || sync -f \"$1\"; cat /dev/zero >>\"$1/hog\"";
    try_sh(hog, &[&node.pool()]).unwrap_err();
}

#[test]
fn a_create_in_a_pool_without_bytes_is_told_that_there_is_no_room() {
    isolated(|node| {
        for filesystem in ["ext4", "xfs"] {
            node.give_pool_a_disk(filesystem, "320M");
            let agent = node.agent();
            fill_disk(node);
            for parameters in ["", "provisioning=thin"] {
                let refusal = agent.create_volume(request("v", Kind::Ext4, parameters));
                assert_refused(refusal, Code::ResourceExhausted, "");
            }
            agent.kill();
            node.unmount_pool_disk();
            sh("rm -r \"$1\" \"$2\"", &[&node.path("state"), &node.path("disk")]);
        }
    });
}

#[test]
fn a_thick_volume_that_shares_blocks_is_unhealthy_before_others_have_filled_the_disk() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "512M");
        let agent = node.agent();
        let [shared, alone] =
            ["shared", "alone"].map(|name| sized(&agent, name, 64 * MIB, "").unwrap());
        let overwrite = "dd if=/dev/urandom of=\"$1\" bs=1M count=64 oflag=direct conv=fsync";
        shared.start();
        sh(overwrite, &[&shared.data()]);
        let snapshot = shared.snapshot("s").unwrap();
        assert!(!condition(&shared).abnormal);

        let free = node.json("pool list")[0]["freeBytes"].as_i64().unwrap();
        sh(&format!("fallocate -l {} \"$1/hog\"", free - 40 * MIB), &[&node.pool()]);
        assert!(condition(&shared).message.contains("before writes fail"));
        assert!(!condition(&alone).abnormal);
        agent.forget_snapshot(&snapshot).unwrap();
        wait_until("it is well again", || !condition(&shared).abnormal);
        shared.stop();
    });
}

#[test]
fn idle_connections_do_not_keep_calls_out() {
    isolated(|node| {
        configure(node);
        holdfast_host::raise_descriptor_limit();
        let agent = Agent::start(node, &["prlimit", "--nofile=1024"]);
        let line = log_lines(&agent).into_iter().rfind(|line| line["address"].is_string()).unwrap();
        let connect = |_| {
            let port = TcpStream::connect(line["address"].as_str().unwrap()).unwrap();
            (port, UnixStream::connect(node.path("csi.sock")).unwrap())
        };
        let _idle: Vec<_> = (0..1100).map(connect).collect();
        assert_other_pool_works(&agent);
        assert!(get(&agent, "/healthz").starts_with("HTTP/1.0 200"));
        assert!(fs::read_dir(format!("/proc/{}/fd", agent.process_id())).unwrap().count() < 600);
    });
}
