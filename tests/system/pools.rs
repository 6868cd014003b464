//! Space, and pools that come and go.

use std::fs;

use crate::support::*;

pub fn room(agent: &Agent, parameters: &str) -> i64 {
    let request = GetCapacityRequest {
        volume_capabilities: vec![Kind::Block.capability(Mode::SingleNodeWriter, &[])],
        parameters: pairs(parameters),
        ..Default::default()
    };
    agent.get_capacity(request).unwrap().maximum_volume_size.unwrap()
}

pub fn sized<'a>(
    agent: &'a Agent,
    name: &str,
    bytes: i64,
    parameters: &str,
) -> tonic::Result<Claim<'a>> {
    let capacity_range = range(bytes);
    let request = CreateVolumeRequest { capacity_range, ..request(name, Kind::Block, parameters) };
    agent.try_claim(request, Kind::Block)
}

#[test]
fn a_thick_volume_keeps_its_space_and_a_thin_one_gives_it_back() {
    isolated(|node| {
        let agent = node.agent();
        for kind in Kind::ALL {
            let punch = match kind {
                Kind::Block => {
                    "blkdiscard -f \"$1\" || :; blkdiscard -fz \"$1\"; fallocate -pl 4M \"$1\" || :"
                }
                _ => "rm \"$1/data\"; sync -f \"$1\"; sync -f \"$1\"; fstrim \"$1\" || :",
            };
            let claim = agent.claim("v", kind, "provisioning=thin");
            claim.fill();
            let (device, written) =
                (node.loop_devices(&claim.id).remove(0), allocated_bytes(&claim.image()));
            assert_eq!(sh("losetup -nO DIO \"$1\"", &[&device]), "1");
            assert!(written < kind.small_size() / 2);
            sh(if kind == Kind::Block { "blkdiscard -f \"$1\"" } else { punch }, &[&claim.target]);
            assert!(allocated_bytes(&claim.image()) < written, "{kind:?}");

            claim.stop();
            let claim = claim.with(Mode::SingleNodeWriter, &["discard"]);
            claim.start();
            claim.modify("provisioning=thick").unwrap();
            let born_thick = agent.claim("w", kind, "");
            for thick in [&claim, &born_thick] {
                thick.fill();
                sh(punch, &[&thick.target]);
                assert!(allocated_bytes(&thick.image()) >= kind.small_size(), "{kind:?}");
            }
            born_thick.stop();
            born_thick.delete().unwrap();
            claim.stop();
            claim.start();
            claim.finish();
        }
    });
}

#[test]
fn the_room_on_offer_is_real_and_the_reserve_stays_free() {
    isolated(|node| {
        node.configure(
            "",
            "reserve = '64Mi'\n[pools.other]\nlocation = 'file:pool/other'\nreserve = '64Mi'",
        );
        for filesystem in ["ext4", "xfs"] {
            node.give_pool_a_disk(filesystem, "400M");
            let agent = node.agent();
            let at_first = room(&agent, "");
            let thin = sized(&agent, "thin", 100 * MIB, "pool=other provisioning=thin").unwrap();
            let rest = room(&agent, "");
            assert!((at_first - 101 * MIB..=at_first - 100 * MIB).contains(&rest));
            let too_large = sized(&agent, "thick", rest + 2 * MIB, "").map(drop);
            assert_refused(too_large, Code::ResourceExhausted, "has room for");
            let thick = sized(&agent, "thick", rest, "").unwrap();
            assert_refused(thick.expand(rest + 8 * MIB), Code::OutOfRange, "has room for");
            assert_refused(thin.expand(108 * MIB), Code::OutOfRange, "has room for");
            assert_eq!(fs::metadata(thick.image()).unwrap().len() as i64, rest);

            for claim in [&thin, &thick] {
                claim.start();
                let fill = "dd if=/dev/zero of=\"$1\" bs=1M count=$(($(blockdev --getsize64 \"$1\") >> 20)) conv=fsync";
                sh(fill, &[&claim.target]);
                claim.stop();
            }
            assert!(node.json("pool list")[0]["freeBytes"].as_i64().unwrap() >= 63 * MIB);
            agent.kill();
            node.unmount_pool_disk();
            sh("rm -r \"$1\" \"$2\"", &[&node.path("state"), &node.path("disk")]);
        }
    });
}

#[test]
fn overcommit_admits_more_and_warns_before_the_disk_is_full() {
    isolated(|node| {
        node.configure("", "overcommit = 4");
        node.give_pool_a_disk("ext4", "128M");
        let agent = node.agent();
        assert!(room(&agent, "provisioning=thin") > 3 * room(&agent, ""));
        let claim = sized(&agent, "v", 256 * MIB, "provisioning=thin").unwrap();
        assert_refused(claim.modify("provisioning=thick"), Code::InvalidArgument, "has room for");
        claim.start();
        assert!(!claim.stats().unwrap().volume_condition.unwrap().abnormal);
        try_sh("cat /dev/zero >\"$1/hog\"", &[&node.pool()]).unwrap_err();
        assert!(claim.stats().unwrap().volume_condition.unwrap().message.contains("running out"));
        claim.finish();
        node.unmount_pool_disk();
    });
}

#[test]
fn a_thick_volume_works_and_can_be_deleted_on_a_full_disk() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "320M");
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let hog = "cat /dev/zero >>\"$1/hog\" || sync -f \"$1\"; cat /dev/zero >>\"$1/hog\"";
        let fill_disk = || try_sh(hog, &[&node.pool()]).unwrap_err();
        fill_disk();
        let sum = claim.fill();
        claim.stop();
        fill_disk();
        claim.assert_holds(&sum);
        fs::remove_file(node.pool().join("spare")).unwrap();
        fill_disk();
        claim.finish();
        node.unmount_pool_disk();
    });
}

#[test]
fn an_unmounted_disk_is_an_error_and_never_a_new_pool() {
    isolated(|node| {
        node.configure("", "[pools.other]\nlocation = 'file:other'\nreserve = 0");
        node.give_pool_a_disk("ext4", "128M");
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        claim.stop();
        let uuid = node.json("pool list")[0]["uuid"].clone();
        node.assert_refuses("pool forget default", "still holds the pool");

        node.unmount_pool_disk();
        agent.restart();
        let words = "probably not mounted";
        assert_refused(agent.probe(ProbeRequest {}), Code::FailedPrecondition, words);
        assert_refused(claim.stage(), Code::FailedPrecondition, words);
        assert_refused(claim.delete(), Code::FailedPrecondition, words);
        assert_refused(agent.list_volumes(Default::default()), Code::FailedPrecondition, words);
        node.assert_refuses("volume create v --size 1Mi", words);
        assert_eq!(fs::read_dir(node.pool()).unwrap().count(), 0);
        claim.stop();
        agent.claim("w", Kind::Block, "pool=other").delete().unwrap();

        node.mount_pool_disk();
        claim.assert_holds(&sum);
        node.unmount_pool_disk();
        assert_ne!(node.json("pool forget default")[0]["uuid"], uuid);
        assert_refused(claim.stage(), Code::FailedPrecondition, "which n1 does not have");
    });
}

#[test]
fn a_pool_beneath_an_unmounted_disk_is_not_made_anew_but_a_removed_one_is() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "64M");
        let list = "pool list --pool default=file:pool/deep";
        let uuid = node.json(list)[0]["uuid"].clone();
        node.unmount_pool_disk();
        node.assert_refuses(list, "probably not mounted");
        node.mount_pool_disk();
        fs::remove_dir_all(node.path("pool/deep")).unwrap();
        assert_ne!(node.json(list)[0]["uuid"], uuid);
        node.unmount_pool_disk();
    });
}

#[test]
fn a_pool_of_format_1_opens_on_another_node() {
    isolated(|node| {
        let golden = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/format-1");
        sh("mkdir \"$2\"; tar -xzf \"$1/pool.tar.gz\" -C \"$2\"", &[golden.as_ref(), &node.pool()]);
        assert_eq!(node.json("volume show raw")["state"], "quarantined");
        node.run("volume undelete raw");
        node.run("volume mount raw device");
        node.run("volume mount files mnt");
        assert_eq!(
            sh("cat \"$1/greeting\"; head -c 5 \"$2\"", &[&node.path("mnt"), &node.path("device")]),
            "hello\nworld"
        );
        node.run("volume unmount raw");
        node.run("volume unmount files");

        // Unpacking made holes, which the volume reports and can fill.
        assert_eq!(node.json("volume show files")["healthy"], false);
        assert_eq!(node.json("volume modify files provisioning=thick")["healthy"], true);

        // The node's memory of a pool is stored too.
        let recall = "mkdir -p \"$2/pools\"; cp \"$1\"/*.json \"$2/pools\"";
        sh(recall, &[golden.as_ref(), &node.path("state")]);
        node.assert_refuses("volume list --pool old=file:/nonexistent/holdfast", "held the pool");
    });
}

#[test]
fn workloads_can_end_after_their_pools_disk_has_failed() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "400M");
        let agent = node.agent();
        let claims =
            [Kind::Ext4, Kind::Block].map(|kind| agent.claim(&format!("{kind:?}"), kind, ""));
        claims.iter().for_each(Claim::start);
        let by_hand =
            node.json("volume create v --size 8Mi --mount m")["id"].as_str().unwrap().to_owned();
        let holder = Background::after(
            &[],
            "exec 3<\"$1\"",
            &node.loop_devices(&claims[1].id).iter().map(|path| &**path).collect::<Vec<_>>(),
        );
        sh("xfs_io -x -c shutdown \"$1\"", &[&node.pool()]);

        node.run(&format!("volume unmount {by_hand} m"));
        claims[1].unpublish().and_then(|()| claims[1].unstage()).unwrap_err();
        drop(holder);
        for claim in &claims {
            claim.stop();
            assert_refused(claim.delete(), Code::FailedPrecondition, "unavailable");
            assert!(node.is_inactive(&claim.id));
        }
        node.unmount_pool_disk();
    });
}

#[test]
fn an_unmounted_disk_is_noticed_through_a_bind_and_after_a_move() {
    isolated(|node| {
        let (list, view) = ("pool list --pool default=file:view/deep", node.path("view"));
        let bind =
            || sh("mkdir -p \"$1\" \"$2\"; mount --bind \"$1\" \"$2\"", &[&node.pool(), &view]);
        let unbind = || sh("umount \"$1\"", &[&view]);
        bind();
        node.run(list);
        unbind();
        sh("mv \"$1/deep\" \"$2\"", &[&node.pool(), &node.path("moving")]);
        node.give_pool_a_disk("ext4", "64M");
        sh("mv \"$2\" \"$1/deep\"", &[&node.pool(), &node.path("moving")]);
        bind();
        node.run(list);
        unbind();

        node.unmount_pool_disk();
        bind();
        node.assert_refuses(list, "probably not mounted");
    });
}

#[test]
fn growing_and_thickening_need_room_only_for_what_they_add() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "400M");
        let agent = node.agent();
        let claim = sized(&agent, "v", 200 * MIB, "provisioning=thin").unwrap();
        claim.start();
        sh("dd if=/dev/zero of=\"$1\" bs=1M count=180 conv=fsync", &[&claim.target]);
        claim.modify("provisioning=thick").unwrap();
        assert_eq!(claim.expand(210 * MIB).unwrap(), 210 * MIB);

        sh("fallocate --punch-hole -l 8M \"$1\"", &[&claim.image()]);
        agent.restart();
        assert!(allocated_bytes(&claim.image()) >= 210 * MIB);
        claim.finish();
        node.unmount_pool_disk();
    });
}

#[test]
fn thick_volumes_work_with_a_containers_own_dev_and_read_only_sys() {
    isolated(|node| {
        let container = "mount -t sysfs -o ro sysfs /sys; mount -t tmpfs dev /dev
            mknod /dev/null c 1 3; mknod /dev/loop-control c 10 237; exec \"$0\" \"$@\"";
        let launcher = ["unshare", "-mn", "--propagation", "unchanged", "sh", "-ec", container];
        let agent = Agent::start(node, &launcher);
        for kind in Kind::ALL {
            let claim = agent.claim("v", kind, "");
            let sum = claim.fill();
            assert_eq!(sh("lsblk -bdno DISC-MAX \"$1\"", &[&node.loop_devices(&claim.id)[0]]), "0");
            agent.restart();
            claim.assert_holds(&sum);
            claim.finish();
        }
    });
}

#[test]
fn the_largest_volume_on_offer_fits_even_with_no_byte_to_spare() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "64M");
        let free = node.json("pool list")[0]["freeBytes"].as_i64().unwrap();
        node.configure("", &format!("reserve = {}", free - 20 * MIB));
        let agent = node.agent();
        sized(&agent, "v", room(&agent, ""), "").unwrap().finish();
        node.unmount_pool_disk();
    });
}
