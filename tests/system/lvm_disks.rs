//! Which disks an LVM pool takes, and finding it again.

use std::fs;

use crate::support::sandbox::{cut_power, on_disks};
use crate::support::*;

/// `ACTION` or the reason, for the disk.
pub fn planned(node: &Node, path: &str) -> String {
    let plan = node.json("pool plan");
    let disk = plan.as_array().unwrap().iter().find(|disk| disk["path"] == path).unwrap();
    disk["reason"].as_str().or(disk["action"].as_str()).unwrap().to_owned()
}

fn stripes(node: &Node, name: &str) -> String {
    let report =
        format!("lvs --noheadings --units k -o stripes,stripe_size pool/hf-{}", node.id_of(name));
    sh(&report, &[]).split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn promise_3_a_selector_builds_a_striped_pool_and_takes_no_disk_that_holds_anything() {
    on_disks(&["1G", "512M", "1G"], &[&[0, 1, 2]], |node, _| {
        sh("mkfs.ext4 -q /dev/vdb", &[]);
        let before = sh("cksum </dev/vdb", &[]);
        sh(
            r"for n in 0 1 2 3; do truncate -s 600M /run/$n; done
            printf '\0\0\2\0\203\0\0\0\0\10\0\0\0\10\0\0' | dd of=/run/0 bs=1 seek=446 conv=notrunc
            printf '\125\252' | dd of=/run/0 bs=1 seek=510 conv=notrunc
            for n in 0 1 2 3; do losetup /dev/loop$n /run/$n; done
            dmsetup create held --table '0 8 linear /dev/loop1 0'
            mkfs.ext4 -q /dev/loop2; mkdir /run/mounted; mount /dev/loop2 /run/mounted
            losetup -r /dev/loop4 /dev/loop3",
            &[],
        );
        node.use_lvm("");
        assert_eq!(planned(node, "/dev/vda"), "no pool has a selector for disks");
        node.assert_refuses("pool list", "there is no volume group pool");
        node.use_lvm("disks.minSize = '2Gi'");
        assert_eq!(planned(node, "/dev/vda"), "it does not match the selector's minSize");
        assert!(planned(node, "/dev/loop0").contains("not a local, fixed disk"));

        node.use_lvm("disks.path = '/dev/*'");
        let plan = node.run("pool plan");
        for (disk, words) in [
            ("vda", "take"),
            ("vdb", "signature (ext4)"),
            ("vdc", "take"),
            ("loop0", "signature (dos)"),
            ("loop1", "rests on it"),
            ("loop2", "mounted"),
            ("loop3", "loop4 rests on it"),
            ("loop4", "read-only"),
        ] {
            assert!(
                plan.lines()
                    .any(|line| line.starts_with(&format!("/dev/{disk} ")) && line.contains(words)),
                "{disk}: {plan}"
            );
        }
        sh("cmp -n 1M /dev/vda /dev/zero", &[]);

        node.run("volume create wide --size 600Mi --block --mount wide");
        node.run("volume create narrow --size 16Mi -p stripes=1");
        node.run("volume create coarse --size 16Mi -p stripes=2 -p stripeSize=256Ki");
        assert_eq!(
            ["wide", "narrow", "coarse"].map(|name| stripes(node, name)),
            ["2 64.00k", "1 0k", "2 256.00k"]
        );
        node.assert_refuses(
            "volume create v --size 16Mi -p stripes=3",
            "3 stripes need as many disks",
        );
        node.assert_refuses(
            "volume create v --size 16Mi -p stripes=2 -p provisioning=thin",
            "remove stripes",
        );
        let device = node.json("volume show wide")["device"].take();
        assert_eq!(planned(node, device.as_str().unwrap()), "it is a volume, or lies within one");
        node.run("pool list");
        assert_eq!(sh("pvs --noheadings -o pv_name | xargs", &[]), "/dev/vda /dev/vdc");
        assert_eq!(sh("cksum </dev/vdb", &[]), before);

        sh("wipefs -aq /dev/vdb", &[]);
        let _agent = node.agent();
        assert_eq!(planned(node, "/dev/vdb"), "keep");
        node.run("volume create wider --size 16Mi");
        assert_eq!(stripes(node, "wider"), "3 64.00k");
        assert_eq!(node.json("volume show wider")["sizeBytes"], 24 * MIB);
    });
}

#[test]
fn promise_3_a_group_that_exists_is_shared_and_one_inside_a_volume_is_ignored() {
    on_disks(&["1G"], &[&[0]], |node, _| {
        sh("vgcreate -q pool /dev/vda; lvcreate -q -n theirs -L 100M pool", &[]);
        let theirs = write_data("/dev/pool/theirs".as_ref(), 7);
        node.use_lvm("");
        node.run("volume create tenant --size 64Mi --block --mount tenant");
        let device = node.json("volume show tenant")["device"].take();
        let nest = "losetup /dev/loop0 \"$1\"; vgcreate -q --devices /dev/loop0 inner /dev/loop0";
        sh(nest, &[device.as_str().unwrap().as_ref()]);
        node.assert_refuses("--pool other=lvm:inner pool list", "there is no volume group inner");
        sh("losetup -d /dev/loop0", &[]);

        // Room that another user of the group takes or gives up counts at once.
        sh("lvcreate -q -n more -l 100%FREE pool", &[]);
        node.assert_refuses("volume create v --size 64Mi", "has room for 0");
        sh("lvremove -qf pool/more", &[]);
        node.run("volume create v --size 64Mi --mount v");
        node.run("volume unmount v");
        sh(&format!("lvremove -qf pool/hf-{}", node.id_of("v")), &[]);
        node.assert_refuses("volume mount v v", "storage is missing");
        for words in ["delete v", "unmount tenant", "delete tenant"] {
            node.run(&format!("volume {words}"));
        }
        node.run("pool wipe");
        assert_eq!(node.logical_volumes(), ["theirs"]);
        assert_eq!(checksum("/dev/pool/theirs".as_ref()), theirs);
    });
}

#[test]
fn promise_2_disks_give_back_every_volume_in_any_order_on_any_node_and_after_one_was_missing() {
    let volumes = [
        ("striped", Kind::Ext4, ""),
        ("thin", Kind::Xfs, "provisioning=thin"),
        ("raw", Kind::Block, "stripes=1"),
    ];
    // The records are on the first, which is the largest.
    on_disks(&["1100M", "1G", "1G"], &[&[0, 1, 2], &[0, 1], &[2, 1, 0]], |node, boot| {
        node.use_lvm("disks.path = '/dev/vd*'");
        let config = node.path("config.toml");
        fs::write(
            &config,
            fs::read_to_string(&config).unwrap().replace("'n1'", &format!("'n{boot}'")),
        )
        .unwrap();
        let agent = node.agent();
        let info = agent.node_get_info(Default::default()).unwrap();
        assert_eq!(info.node_id, format!("n{boot}"));
        if boot == 1 {
            for (name, kind, parameters) in volumes {
                let claim = agent.claim(name, kind, parameters);
                fs::write(name, format!("{} {}", claim.id, claim.fill())).unwrap();
            }
            cut_power();
        }
        assert_eq!(agent.list_volumes(Default::default()).unwrap().entries.len(), 3);
        if boot == 2 {
            let striped = agent.claim_existing("striped");
            assert!(
                striped
                    .get()
                    .unwrap()
                    .status
                    .unwrap()
                    .volume_condition
                    .unwrap()
                    .message
                    .contains("is missing")
            );
            assert_refused(striped.stage(), Code::FailedPrecondition, "attach it again");
            assert!(agent.create_volume(request("new", Kind::Block, "")).is_err());
            let pool = &node.json("pool list")[0];
            assert!(pool["healthy"] == false && pool["availableBytes"] == 0, "{pool}");
            cut_power();
        }
        for (name, kind, parameters) in volumes {
            assert!(node.is_inactive(&node.id_of(name)));
            let claim = agent.claim(name, kind, parameters);
            claim.start();
            assert_eq!(
                format!("{} {}", claim.id, checksum(&claim.data())),
                fs::read_to_string(name).unwrap()
            );
        }
        assert_eq!(node.json("pool list")[0]["healthy"], true);
    });
}
