//! No volume stays frozen, whoever froze it and whatever became of them.

use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::faults::step_named;
use crate::support::sandbox::on_disks;
use crate::support::*;

#[test]
fn promise_4_a_filesystem_that_a_hook_left_frozen_is_thawed_with_its_last_publish() {
    isolated(|node| {
        let agent = node.agent();
        for kind in [Kind::Ext4, Kind::Xfs] {
            let claim = agent.claim("v", kind, "");
            let sum = claim.fill();
            let sibling = claim.sibling("sibling", false);
            sibling.publish().unwrap();
            let _hook = Stall::freeze(&claim.staging);
            sibling.unpublish().unwrap();
            assert!(is_frozen(&claim.target), "the hook may still be at work");
            claim.unpublish().unwrap();
            assert!(!is_frozen(&claim.staging));

            let _hook = Stall::freeze(&claim.staging);
            claim.unstage().unwrap();
            assert!(node.is_inactive(&claim.id));
            claim.assert_holds(&sum);

            node.run("volume mount v mnt");
            let _hook = Stall::freeze(&node.path("mnt"));
            let backup = Background::after(&[], "cd \"$1\"", &[&node.path("mnt")]);
            node.assert_refuses("volume unmount v", "in use");
            assert!(is_frozen(&node.path("mnt")), "an unmount that failed has thawed it");
            drop(backup);
            node.run("volume unmount v");
            assert!(node.is_inactive(&claim.id));
            claim.finish();
        }
    });
}

#[test]
fn promise_4_a_filesystem_that_was_unmounted_while_frozen_can_be_used_and_deleted() {
    isolated(|node| {
        let agent = node.agent();
        for kind in [Kind::Ext4, Kind::Xfs] {
            let claim = agent.claim("v", kind, "");
            let abandon = || {
                let script = "fsfreeze -f \"$1\"; umount \"$1\" \"$2\"";
                sh(script, &[&claim.target, &claim.staging])
            };
            let sum = claim.fill();
            abandon();
            claim.start();
            assert!(!is_frozen(&claim.target));
            assert_eq!(checksum(&claim.data()), sum);
            abandon();
            claim.finish();
        }
    });
}

#[test]
fn promise_4_several_filesystems_are_frozen_together_and_all_are_thawed_whatever_happens() {
    use std::time::Duration;

    use holdfast_host::mount::DetachedMount;
    use holdfast_host::{HostError, Lock, filesystem};

    isolated(|node| {
        let agent = node.agent();
        let claims =
            [("a", Kind::Ext4), ("b", Kind::Xfs)].map(|(name, kind)| agent.claim(name, kind, ""));
        claims.iter().for_each(|claim| claim.start());
        let mounts = claims.each_ref().map(|claim| DetachedMount::bind(&claim.target).unwrap());
        let lock = Lock::acquire(&node.path("lock"), 0, Duration::ZERO).unwrap().unwrap();
        let both = mounts.each_ref().map(|mount| (mount, &lock));
        let frozen = || claims.each_ref().map(|claim| is_frozen(&claim.target));
        let limit = Duration::from_secs(60);

        let look = || {
            assert_eq!(frozen(), [true; 2]);
            Ok::<_, HostError>(())
        };
        filesystem::while_frozen(&both, limit, look).unwrap();
        assert_eq!(frozen(), [false; 2]);

        filesystem::while_frozen(&both, limit, || Err(HostError::FreezeEnded { limit }))
            .unwrap_err();
        assert_eq!(frozen(), [false; 2]);

        for claim in &claims {
            let thaw_one = || {
                sh("fsfreeze -u \"$1\"", &[&claim.target]);
                Ok(())
            };
            let outcome = filesystem::while_frozen(&both, limit, thaw_one);
            assert!(matches!(outcome, Err(HostError::FreezeEnded { .. })), "{outcome:?}");
            assert_eq!(frozen(), [false; 2]);
        }
        drop(mounts);
        let [first, last] = claims;
        first.stop();
        first.delete().unwrap();
        last.finish();
    });
}

#[test]
fn growing_a_frozen_filesystem_is_refused_and_holds_no_lock() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Xfs, "");
        claim.start();
        claim.expand(400 * MIB).unwrap();
        let hook = Stall::freeze(&claim.target);
        assert_refused(claim.expand_on_node(), Code::Aborted, "fsfreeze --unfreeze");
        claim.modify("readAhead=64Ki").unwrap();
        drop(hook);
        assert_eq!(claim.expand_on_node().unwrap(), 400 * MIB);
        claim.finish();
    });
}

/// Starts a snapshot of the volume `v`, and returns once it has paused with `mount` frozen.
fn pause_in_mid_freeze(node: &Node, launcher: &[&str], mount: &Path) -> Background {
    let snapshot = || drop(node.run("snapshot create v s"));
    // The first snapshot of a pool takes more steps than the later ones.
    let steps = [(); 2].map(|()| {
        let step = step_named(node, "thaw", snapshot);
        node.run("snapshot delete s");
        step
    });
    node.arm("pause", steps[1]);
    let mut command = node.command(launcher);
    let child = command.args(["snapshot", "create", "v", "s"]).stderr(Stdio::piped()).spawn();
    let taking = Background(child.unwrap());
    wait_until("the freeze has begun", || node.steps().len() >= steps[1]);
    assert!(is_frozen(mount));
    taking
}

fn mounted_volume(node: &Node) -> std::path::PathBuf {
    node.give_pool_a_disk("xfs", "1G");
    node.run("volume create v --size 300Mi --fs-type xfs --mount mnt -p provisioning=thin");
    node.path("mnt")
}

fn assert_no_snapshot_is_kept(node: &Node) {
    // A sweep removes what a killed command has left.
    drop(node.agent());
    assert_eq!(node.json("snapshot list"), serde_json::json!([]));
}

#[test]
fn promise_8_a_freeze_ends_with_the_command_that_began_it_though_no_agent_runs() {
    isolated(|node| {
        let mount = mounted_volume(node);
        for (signal, size) in [(Signal::KILL, 320), (Signal::INT, 340), (Signal::TERM, 360)] {
            // A shell's background job ignores SIGINT, and so would all that it starts.
            let mut taking = pause_in_mid_freeze(node, &["--default-signal"], &mount);
            kill_process(Pid::from_child(&taking.0), signal).unwrap();
            wait_until("the command has ended", || taking.0.try_wait().unwrap().is_some());
            node.disarm();
            wait_until("it is thawed", || !is_frozen(&mount));
            node.run(&format!("volume expand v --size {size}Mi"));
            assert_no_snapshot_is_kept(node);
        }
        node.run("volume unmount v");
    });
}

#[test]
fn a_snapshot_whose_freeze_ended_early_is_discarded() {
    isolated(|node| {
        let mount = mounted_volume(node);
        let at_the_limit = || wait_until("the freeze has ended", || !is_frozen(&mount));
        let by_hand = || drop(sh("fsfreeze -u \"$1\"", &[&mount]));
        for end_freeze in [&at_the_limit as &dyn Fn(), &by_hand] {
            let mut taking = pause_in_mid_freeze(node, &[], &mount);
            end_freeze();
            node.disarm();
            let complaint = std::io::read_to_string(taking.0.stderr.take().unwrap()).unwrap();
            assert!(complaint.contains("was thawed before the copy was done"), "{complaint}");
            assert_eq!(node.json("snapshot list"), serde_json::json!([]));
        }
        node.run("volume unmount v");
    });
}

#[test]
fn a_snapshot_leaves_a_hooks_freeze_to_the_hook() {
    isolated(|node| {
        let mount = mounted_volume(node);
        let sum = write_data(&mount.join("data"), 1);
        let hook = Stall::freeze(&mount);
        node.run("snapshot create v s");
        assert!(is_frozen(&mount));
        drop(hook);
        node.run("volume create r --from s --mount restored");
        assert_eq!(checksum(&node.path("restored/data")), sum);
        drop(["v", "r"].map(|name| node.run(&format!("volume unmount {name}"))));
    });
}

#[test]
fn promise_8_a_freeze_ends_when_the_whole_container_is_killed() {
    const CONTAINER: &str = "echo $$ >/sys/fs/cgroup/container/cgroup.procs
        exec unshare --cgroup --mount --propagation unchanged \"$0\" \"$@\"";
    on_disks(&["1G", "1G"], &[&[0, 1]], |node, _| {
        node.use_lvm("disks.path = '/dev/vda'\n[pools.files]\nlocation = 'file:xfs'\nreserve = 0");
        sh("mkfs.xfs -q /dev/vdb; mkdir \"$1\"; mount /dev/vdb \"$1\"", &[&node.path("xfs")]);
        sh("mkdir /sys/fs/cgroup/container", &[]);
        let kill = |mut command: Background| {
            sh("echo 1 >/sys/fs/cgroup/container/cgroup.kill", &[]);
            command.0.wait().unwrap();
        };
        let mount = node.path("mnt");
        node.run("volume create v --size 16Mi --mount mnt -p pool=files");
        kill(pause_in_mid_freeze(node, &["sh", "-c", CONTAINER], &mount));
        node.disarm();
        wait_until("it is thawed", || !is_frozen(&mount));

        // LVM freezes a volume by itself, so it has to finish. This one takes its time over that.
        node.run("volume create thin --size 16Mi --mount thin -p provisioning=thin");
        let slow = format!(
            "#!/bin/sh\nPATH=/usr/sbin:/usr/bin\n[ $1 = lvcreate ] || exec lvm \"$@\"\n\
             dmsetup suspend {device}; touch /run/began; until [ -e /run/go ]; do sleep 0.1; done\n\
             dmsetup resume {device}; exec lvm \"$@\"\n",
            device = node.json("volume show thin")["device"]
        );
        std::fs::write("/run/bin/lvm", slow).unwrap();
        sh("chmod +x /run/bin/lvm", &[]);
        let mut command = node.command(&["sh", "-c", CONTAINER]);
        let taking = Background(command.args(["snapshot", "create", "thin", "t"]).spawn().unwrap());
        wait_until("LVM has frozen it", || Path::new("/run/began").exists());
        kill(taking);
        sh("touch /run/go", &[]);
        wait_until("it is thawed", || !sh("dmsetup info", &[]).contains("SUSPENDED"));
        write_data(&node.path("thin/data"), 1);
        assert_no_snapshot_is_kept(node);
    });
}
