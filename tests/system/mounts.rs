//! Staging and publishing. The test runs in a mount namespace that is a peer of the agent's.

use std::fs;
use std::path::Path;

use crate::support::*;

fn can_write(path: &Path) -> bool {
    try_sh("dd if=/dev/zero of=\"$1\" bs=4k count=1 conv=notrunc,fsync", &[path]).is_ok()
}

#[test]
fn a_read_only_publish_cannot_be_written_from_a_peer_namespace() {
    isolated(|node| {
        let agent = node.agent();
        for kind in Kind::ALL {
            let writer = agent.claim("v", kind, "");
            let sum = writer.fill();
            let reader = writer.sibling("reader", true);
            reader.publish().unwrap();
            assert!(!can_write(&reader.data()), "{kind:?}");
            assert_eq!(checksum(&reader.data()), sum);
            let newer = write_data(&writer.data(), 2);
            assert_eq!(checksum(&reader.data()), newer);
            let writable = Claim { read_only: false, ..reader.clone() };
            assert_refused(writable.publish(), Code::AlreadyExists, "other options");
            reader.unpublish().unwrap();
            assert_eq!(node.loop_devices(&writer.id).len(), 1);
            writer.stop();

            let by_mode = writer.with(Mode::SingleNodeReaderOnly, &[]);
            by_mode.start();
            assert!(!can_write(&by_mode.data()), "{kind:?}");
            by_mode.finish();
        }
    });
}

#[test]
fn a_hundred_repeats_and_restarts_leave_the_mounts_as_they_were() {
    isolated(|node| {
        let agent = node.agent();
        let claims =
            [Kind::Ext4, Kind::Block].map(|kind| agent.claim(&format!("{kind:?}"), kind, ""));
        let readers = claims.each_ref().map(|claim| claim.sibling("reader", true));
        let call_all = || claims.iter().chain(&readers).for_each(Claim::start);
        let count = || {
            let devices = claims.each_ref().map(|claim| node.loop_devices(&claim.id));
            (mount_table(Path::new("/proc/self")), devices)
        };
        call_all();
        let before = count();
        assert_eq!(node.mounts().len(), 6);
        for _ in 0..100 {
            agent.restart();
            call_all();
        }
        assert_eq!(count(), before);
        readers.iter().for_each(|reader| reader.unpublish().unwrap());
        claims[1].stop();
        claims[1].delete().unwrap();
        claims[0].finish();
    });
}

#[test]
fn a_single_writer_has_the_volume_to_itself_across_restarts() {
    isolated(|node| {
        let agent = node.agent();
        for kind in [Kind::Ext4, Kind::Block] {
            let shared = agent.claim("v", kind, "");
            let alone = shared.with(Mode::SingleNodeSingleWriter, &[]);
            let (second, third) = (alone.sibling("second", false), shared.sibling("third", true));
            alone.start();
            agent.restart();
            assert_refused(second.publish(), Code::FailedPrecondition, "allows one user");
            assert_refused(third.publish(), Code::FailedPrecondition, "allows one user");
            node.assert_refuses("volume mount v mnt", "allows one user");

            // The kernel's table decides, not what Holdfast remembers.
            sh("umount \"$1\"", &[&alone.target]);
            third.publish().unwrap();
            assert_refused(second.publish(), Code::FailedPrecondition, "allows one user");
            third.unpublish().unwrap();
            second.publish().and_then(|()| second.unpublish()).unwrap();
            alone.finish();
        }
    });
}

#[test]
fn the_deepest_mount_over_each_path_must_be_shared() {
    isolated(|node| {
        let pods = node.path("kubelet/pods");
        sh("mkdir \"$1\"; mount --bind \"$1\" \"$1\"; mount --make-private \"$1\"", &[&pods]);
        node.configure("mountRoots = ['kubelet']", "");
        let agent = node.agent();
        let claim = Claim { target: pods.join("target"), ..agent.claim("v", Kind::Ext4, "") };
        assert_refused(agent.probe(ProbeRequest {}), Code::FailedPrecondition, "kubelet/pods");
        claim.stage().unwrap();
        assert_refused(claim.publish(), Code::FailedPrecondition, "kubelet/pods");

        // In the caller's own namespace nothing needs to propagate.
        agent.restart_with(&[]);
        agent.probe(ProbeRequest {}).unwrap();
        claim.publish().and_then(|()| claim.unpublish()).unwrap();
        sh("umount \"$1\"", &[&pods]);
        claim.finish();
    });
}

#[test]
fn a_holder_is_named_and_nothing_is_detached_lazily() {
    isolated(|node| {
        let agent = node.agent();
        for (kind, hold) in [(Kind::Ext4, "cd \"$1\""), (Kind::Block, "exec 3<\"$1\"")] {
            let claim = agent.claim("v", kind, "");
            let sum = claim.fill();
            let holder = Background::after(&[], hold, &[&claim.target]);
            let named = format!("process {} (\"sleep\")", holder.0.id());
            assert_refused(claim.unpublish(), Code::Unavailable, &named);
            assert_eq!(checksum(&claim.data()), sum);
            drop(holder);
            claim.finish();
        }
    });
}

#[test]
fn a_private_copy_of_the_stage_is_unmounted_unless_something_uses_it() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        claim.stage().unwrap();
        let user = Background::after(&["unshare", "--mount"], "cd \"$1\"", &[&claim.staging]);
        let named = format!("mount namespace of process {}", user.0.id());
        assert_refused(claim.unstage(), Code::Unavailable, &named);
        assert_refused(claim.delete(), Code::FailedPrecondition, &named);
        drop(user);

        // A monitor has the host's root at another path.
        claim.stage().unwrap();
        let host = "mkdir -p \"$1/host\"; mount --rbind \"$1/kubelet\" \"$1/host\"";
        let _monitor = Background::after(&["unshare", "--mount"], host, &[&node.path("")]);
        claim.finish();
    });
}

#[test]
fn promise_8_a_workloads_own_mount_is_never_unmounted_for_it() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        let bind = "mkdir \"$2\"; mount --bind \"$1\" \"$2\"";
        let own = node.path("own");
        let workload = Background::after(&["unshare", "--mount"], bind, &[&claim.target, &own]);
        claim.unpublish().unwrap();
        assert_refused(claim.unstage(), Code::Unavailable, "/own");
        let seen = format!("/proc/{}/root{}/data", workload.0.id(), own.display());
        assert_eq!(checksum(seen.as_ref()), sum);
        drop(workload);
        claim.finish();
    });
}

#[test]
fn a_raw_device_that_is_still_open_stays_attached_for_its_next_use() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Block, "");
        let sum = claim.fill();
        let device = node.loop_devices(&claim.id).remove(0);
        let holder = Background::after(&[], "exec 3<\"$1\"", &[&device]);
        claim.unpublish().unwrap();
        assert_refused(claim.unstage(), Code::Unavailable, &format!("process {}", holder.0.id()));
        assert_refused(claim.delete(), Code::FailedPrecondition, "in use");
        claim.start();
        drop(holder);
        assert_eq!(checksum(&claim.data()), sum);

        sh("losetup --detach \"$1\"", &[&device]);
        claim.finish();
    });
}

#[test]
fn what_a_workload_mounts_stays_its_own_and_goes_with_it() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        let sibling = claim.sibling("sibling", false);
        sibling.publish().unwrap();
        let outside = node.path("outside");
        let nest = "mkdir -p \"$1/a\" \"$2\"; echo kept >\"$2/file\"; mount -t tmpfs none \"$1/a\"
            mkdir \"$1/a/b\"; mount --bind \"$2\" \"$1/a/b\"; mount -t tmpfs none \"$1\"";
        sh(nest, &[&claim.target, &outside]);
        let elsewhere = node.mounts().into_iter().filter(|path| !path.starts_with(&claim.target));
        assert_eq!(elsewhere.collect::<Vec<_>>(), [claim.staging.clone(), sibling.target.clone()]);

        claim.unpublish().unwrap();
        assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "kept\n");
        assert_eq!(checksum(&sibling.data()), sum);
        sibling.finish();
    });
}

#[test]
fn layers_are_all_removed_and_strangers_are_left_alone() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        claim.start();
        let pile = "for i in 1 2 3; do mount --bind \"$1\" \"$2\"; done";
        sh(pile, &[&claim.staging, &claim.target]);
        claim.unpublish().unwrap();
        assert_eq!(node.mounts(), std::slice::from_ref(&claim.staging));

        sh("mkdir \"$1\"; echo kept >\"$1/file\"; mount -t tmpfs none \"$1\"", &[&claim.target]);
        assert_refused(claim.publish(), Code::AlreadyExists, "something else is mounted");
        claim.unpublish().unwrap();
        sh("umount \"$1\"", &[&claim.target]);
        claim.publish().and_then(|()| claim.unpublish()).unwrap();
        sh("grep kept \"$1/file\"; rm \"$1/file\"", &[&claim.target]);
        claim.finish();
    });
}

#[test]
fn a_volume_that_is_no_longer_known_can_still_be_taken_down() {
    isolated(|node| {
        let agent = node.agent();
        for kind in [Kind::Ext4, Kind::Block] {
            let claim = agent.claim("v", kind, "");
            claim.start();
            fs::remove_file(claim.image()).unwrap();
            let condition = claim.stats().unwrap().volume_condition.unwrap();
            assert!(condition.abnormal && condition.message.contains("missing"), "{condition:?}");
            fs::remove_dir_all(node.record(&claim.id).parent().unwrap()).unwrap();
            agent.restart();
            claim.finish();
        }
    });
}

#[test]
fn paths_may_have_links_spaces_and_trailing_slashes() {
    isolated(|node| {
        let agent = node.agent();
        let odd = node.path("kubelet/a b\t\\040\n");
        fs::create_dir(&odd).unwrap();
        std::os::unix::fs::symlink(&odd, node.path("link")).unwrap();
        let claim = Claim { target: node.path("link/target/"), ..agent.claim("v", Kind::Ext4, "") };
        let sum = claim.fill();
        claim.publish().unwrap();
        assert_eq!((checksum(&odd.join("target/data")), node.mounts().len()), (sum, 2));
        for (target, words) in [("relative".into(), "absolute"), (node.pool(), "hide a pool")] {
            assert_refused(
                Claim { target, ..claim.clone() }.publish(),
                Code::InvalidArgument,
                words,
            );
        }
        claim.finish();
    });
}

#[test]
fn a_new_filesystem_is_empty_and_gets_its_owner_once() {
    isolated(|node| {
        let agent = Agent::start(node, &["sh", "-c", "umask 077; exec \"$0\" \"$@\""]);
        for kind in [Kind::Ext4, Kind::Xfs] {
            let root_of =
                |claim: &Claim| sh("stat -c '%u %g %a' \"$1\"; ls -A \"$1\"", &[&claim.target]);
            let plain = agent.claim("v", kind, "");
            plain.start();
            assert_eq!(root_of(&plain), "0 0 755");
            plain.finish();

            let claim = agent.claim("v", kind, "uid=1000 gid=2000 mode=2770");
            let describe = || root_of(&claim);
            claim.start();
            assert_eq!(describe(), "1000 2000 2770");
            sh("chown 5 \"$1\"", &[&claim.target]);
            claim.stop();
            claim.expand(kind.small_size() * 2).unwrap();
            claim.start();
            assert_eq!(describe(), "5 2000 2770");
            assert!(claim.visible_bytes() > kind.small_size());
            claim.finish();
        }
    });
}

#[test]
fn stats_follow_the_workload_and_report_a_failed_filesystem() {
    isolated(|node| {
        let agent = node.agent();
        for (kind, wreck) in [
            (Kind::Xfs, "xfs_io -x -c shutdown \"$1\""),
            (Kind::Ext4, "echo test >\"/sys/fs/ext4/${2##*/}/trigger_fs_error\""),
        ] {
            let claim = agent.claim("v", kind, "");
            claim.start();
            let before = claim.stats().unwrap();
            let sum = write_data(&claim.data(), 1);
            let after = claim.stats().unwrap();
            assert!(after.usage[0].used >= before.usage[0].used + MIB);
            assert_eq!(after.usage[0].total, claim.visible_bytes());
            assert_eq!(after.usage[1].used, before.usage[1].used + 1);
            assert!(!after.volume_condition.unwrap().abnormal);

            sh(wreck, &[&claim.target, &node.loop_devices(&claim.id)[0]]);
            let is_abnormal = || claim.stats().unwrap().volume_condition.unwrap().abnormal;
            wait_until("the failure shows", is_abnormal);
            claim.sibling("late", false).publish().unwrap_err();
            claim.stop();
            claim.start();
            assert_eq!((checksum(&claim.data()), is_abnormal()), (sum, false));
            claim.finish();
        }
    });
}

#[test]
fn many_volumes_are_staged_and_taken_down_side_by_side() {
    isolated(|node| {
        let agent = node.agent();
        let claims: Vec<_> = (0..96)
            .map(|n| agent.claim(&format!("v{n}"), Kind::Ext4, "provisioning=thin"))
            .collect();
        let for_each = |work: fn(&Claim)| {
            std::thread::scope(|scope| {
                claims.iter().for_each(|claim| drop(scope.spawn(move || work(claim))))
            });
        };
        for_each(|claim| claim.start());
        assert_eq!(node.mounts().len(), 2 * claims.len());
        for_each(|claim| {
            claim.unpublish().and_then(|()| claim.unstage()).and_then(|()| claim.delete()).unwrap()
        });
        claims.iter().for_each(|claim| node.assert_nothing_is_left(&claim.id));
    });
}
