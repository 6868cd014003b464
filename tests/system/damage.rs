//! Filesystems that the kernel will not mount as they are, or not with direct I/O.

use crate::support::*;

fn damaged_volume<'a>(agent: &'a Agent, kind: Kind, damage: &str) -> (Claim<'a>, String) {
    let claim = agent.claim("v", kind, "");
    let sum = claim.fill();
    claim.stop();
    sh(damage, &[&claim.image()]);
    (claim, sum)
}

#[test]
fn ext4_that_does_not_mount_and_has_no_error_mark_is_checked_and_mounted() {
    isolated(|node| {
        let agent = node.agent();
        let (claim, sum) =
            damaged_volume(&agent, Kind::Ext4, "debugfs -w -R 'set_bg 0 checksum 7' \"$1\"");
        claim.assert_holds(&sum);
        assert!(agent.log().contains("checking a filesystem that does not mount"));
        claim.finish();
    });
}

#[test]
fn damage_that_needs_a_person_names_the_repair_and_shows_in_health_until_it_is_done() {
    isolated(|node| {
        let agent = node.agent();
        for (kind, damage, tool) in [
            (Kind::Ext4, "debugfs -w -R 'clri <2>' \"$1\"", "e2fsck -f"),
            (
                Kind::Xfs,
                "xfs_db -x -c 'sb 0' -c 'addr rootino' -c 'write -c core.magic 0' \"$1\"",
                "xfs_repair",
            ),
        ] {
            let (claim, _) = damaged_volume(&agent, kind, damage);
            let advice = format!("run `{tool}` on the file {:?}", claim.image());
            assert_refused(claim.stage(), Code::FailedPrecondition, &advice);
            assert!(node.is_inactive(&claim.id));
            agent.restart();
            let condition = || claim.get().unwrap().status.unwrap().volume_condition.unwrap();
            assert!(condition().abnormal && condition().message.contains(&advice));
            assert_eq!(crate::doctor::kinds(node, &[]), ["unhealthy-volume"]);

            let agree = if kind == Kind::Ext4 { "-y" } else { "-L" };
            sh(&format!("{tool} {agree} \"$1\" || [ $? = 1 ]"), &[&claim.image()]);
            claim.start();
            assert!(!condition().message.contains("repair"), "{:?}", condition());
            claim.finish();
        }
    });
}

#[test]
fn a_check_runs_outside_the_agents_memory_limit_and_one_that_is_killed_is_no_damage() {
    sandbox::in_virtual_machine(1, |node, _| {
        node.run("volume create v --size 16Mi --mount mnt");
        let sum = write_data(&node.path("mnt/data"), 1);
        node.run("volume unmount v");
        sh("debugfs -w -R 'ssv state 2' \"$1\"", &[&node.image(&node.id_of("v"))]);
        let killed = "#!/bin/sh\nsleep 1; cat /proc/$$/cgroup >/run/cgroup; kill -9 $$\n";
        std::fs::write("/run/bin/e2fsck", killed).unwrap();
        sh("chmod +x /run/bin/e2fsck; mkdir /sys/fs/cgroup/task", &[]);
        let in_task = ["sh", "-c", "echo $$ >/sys/fs/cgroup/task/cgroup.procs; exec \"$0\" \"$@\""];
        let output = node.command(&in_task).args(["volume", "mount", "v", "mnt"]).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && said.contains("SIGKILL") && !said.contains("damage"),
            "{said}"
        );
        assert_eq!(sh("cat /run/cgroup", &[]), sh("cat /proc/1/cgroup", &[]));
        let problems = node.json("volume show v")["problems"].to_string();
        assert!(problems.contains("SIGKILL") && !problems.contains("e2fsck -f"), "{problems}");
        sh("rm /run/bin/e2fsck", &[]);
        node.run("volume mount v mnt");
        assert_eq!(checksum(&node.path("mnt/data")), sum);
    });
}

#[test]
fn a_filesystem_volume_keeps_direct_io_after_a_reflink_and_a_raw_one_says_if_it_does_not() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "2G");
        let agent = node.agent();
        for kind in Kind::ALL {
            let source = agent.claim("source", kind, "provisioning=thin");
            source.fill();
            let snapshot = source.snapshot("s").unwrap();
            source.stop();
            let copy = agent.claim_for(
                node.json("volume create copy --from s -p provisioning=thin")["id"]
                    .as_str()
                    .unwrap()
                    .into(),
                kind,
            );
            for (name, claim) in [("source", &source), ("copy", &copy)] {
                claim.start();
                let has_it =
                    sh("losetup -nO DIO \"$1\"", &[&node.loop_devices(&claim.id)[0]]) == "1";
                assert!(has_it || kind == Kind::Block, "{kind:?}");
                assert_eq!(node.json(&format!("volume show {name}"))["directIo"], has_it);
                assert_eq!(
                    node.run(&format!("volume show {name}")).contains("Direct I/O"),
                    !has_it
                );
            }
            agent.forget_snapshot(&snapshot).unwrap();
            copy.discard();
            source.finish();
        }
    });
}

#[test]
fn a_volume_with_small_sectors_works_in_a_pool_on_a_disk_with_large_ones() {
    // An older kernel than the host's may be the one that fails such I/O.
    sandbox::in_virtual_machine(1, |node, _| {
        let disk = "cd \"$1\"; truncate -s 200M large; mkdir ../large
            device=$(losetup -f --show --sector-size 4096 large); mkfs.ext4 -q $device; mount $device ../large";
        sh(disk, &[&node.pool()]);
        node.configure("", "[pools.large]\nlocation = 'file:large'\nreserve = 0");
        node.run("volume create small --size 16Mi --block --mount small");
        let sum = write_data(&node.path("small"), 1);
        node.run("volume unmount small");
        node.run("volume create copy --from small -p pool=large --mount copy");
        let copy = node.path("copy");
        assert_eq!(sh("blockdev --getss \"$1\"", &[&copy]), "512");
        let sector = "dd if=/dev/urandom of=/run/sector bs=512 count=1
            dd if=/run/sector of=\"$1\" bs=512 seek=4097 oflag=direct conv=fsync
            dd if=\"$1\" bs=512 skip=4097 count=1 iflag=direct | cmp - /run/sector";
        sh(sector, &[&copy]);
        assert_eq!(
            (checksum(&copy), &node.json("volume show copy")["directIo"]),
            (sum, &false.into())
        );
    });
}
