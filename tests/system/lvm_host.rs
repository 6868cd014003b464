//! LVM pools beside the host's own LVM, network disks and a thin pool that needs help.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::lvm_disks::planned;
use crate::support::sandbox::on_disks;
use crate::support::*;

/// Leaves the thin pool as a reboot would.
const DEACTIVATE_THIN_POOL: &str =
    "for layer in '' -tpool _tmeta _tdata; do dmsetup remove pool-holdfast--thin$layer || :; done";

fn thin_volume(node: &Node) -> String {
    node.use_lvm("disks.path = '/dev/vd*'");
    node.run("volume create v --size 16Mi -p provisioning=thin --mount v");
    let sum = write_data(&node.path("v/data"), 1);
    node.run("volume unmount v");
    sum
}

fn an_activation_that_was_killed_in_its_check_blocks_no_later_one(node: &Node, sum: &str) {
    let check = "/usr/sbin/thin_check";
    sh("mv \"$1\" \"$1.real\"", &[check.as_ref()]);
    fs::write(check, "#!/bin/sh\n[ \"$1\" = -V ] && echo 0.9.0 || kill -9 $PPID\n").unwrap();
    fs::set_permissions(check, fs::Permissions::from_mode(0o755)).unwrap();
    node.try_run("volume mount v v").unwrap_err();
    assert!(sh("dmsetup ls", &[]).contains("_tmeta"));
    sh("mv \"$1.real\" \"$1\"", &[check.as_ref()]);
    node.run("volume mount v v");
    assert_eq!(checksum(&node.path("v/data")), sum);
    node.run("volume unmount v");
}

fn a_thin_pool_with_damaged_metadata_is_repaired_beside_the_agent(node: &Node, sum: &str) {
    let room = node.json("pool list")[0]["availableBytes"].take();
    node.run(&format!("volume create rest --size {room} --block"));
    node.run("volume mount v v");
    node.assert_refuses("pool repair default", "unmount every thin volume");
    node.run("volume unmount v");
    let table = sh("dmsetup table pool-holdfast--thin_tmeta", &[]);
    sh(DEACTIVATE_THIN_POOL, &[]);
    // The superblock says where the index of the data's space map is. A repair builds that anew.
    let damage = "dmsetup create meta --table \"$1\"; root=$(od -An -tu8 -j80 -N8 /dev/mapper/meta)
        dd if=/dev/zero of=/dev/mapper/meta bs=4k seek=$((root)) count=1 conv=fsync; dmsetup remove meta";
    sh(damage, &[table.as_ref()]);
    let _agent = node.agent();
    node.try_run("volume mount v v").unwrap_err();
    assert!(node.json("pool list")[0]["problems"].to_string().contains("pool repair default"));
    assert_eq!(node.json("pool repair default")[0]["healthy"], true);
    node.run("volume mount v v");
    assert_eq!(checksum(&node.path("v/data")), sum);
}

#[test]
fn a_thin_pool_comes_back_after_a_killed_check_and_after_a_repair() {
    on_disks(&["1G"], &[&[0]], |node, _| {
        let sum = thin_volume(node);
        sh(DEACTIVATE_THIN_POOL, &[]);
        an_activation_that_was_killed_in_its_check_blocks_no_later_one(node, &sum);
        a_thin_pool_with_damaged_metadata_is_repaired_beside_the_agent(node, &sum);
    });
}

fn an_nvme_volume_over_tcp_is_taken_only_if_named_alone(node: &Node) {
    let export = "modprobe -a configfs nvmet nvmet-tcp nvme-tcp; mount -t configfs none /sys/kernel/config
        cd /sys/kernel/config/nvmet; mkdir subsystems/far subsystems/far/namespaces/1 ports/1
        echo 1 >subsystems/far/attr_allow_any_host
        printf /dev/vdb >subsystems/far/namespaces/1/device_path; echo 1 >subsystems/far/namespaces/1/enable
        cd ports/1; echo tcp >addr_trtype; echo ipv4 >addr_adrfam; echo 127.0.0.1 >addr_traddr
        echo 4420 >addr_trsvcid; ln -s ../../subsystems/far subsystems/far
        printf transport=tcp,traddr=127.0.0.1,trsvcid=4420,nqn=far >/dev/nvme-fabrics";
    sh(export, &[]);
    wait_until("the volume is attached", || fs::exists("/dev/nvme0n1").unwrap());
    assert!(sh("readlink /sys/block/nvme0n1", &[]).contains("nvme-subsystem"));
    for (selector, verdict) in [
        ("minSize = '1Mi'", "not a local, fixed disk"),
        ("path = '/dev/nvme*n1'", "reached over a network"),
        ("path = '/dev/nvme0n1'", "take"),
    ] {
        node.use_lvm(&format!("disks.{selector}"));
        assert!(planned(node, "/dev/nvme0n1").contains(verdict), "{selector}");
    }
}

fn a_group_with_a_system_id_is_named_and_gets_no_twin(node: &Node) {
    let as_host = "--config 'global/system_id_source=\"lvmlocal\" local/system_id=\"host\"'";
    sh(&format!("vgcreate -q {as_host} pool /dev/vda"), &[]);
    node.use_lvm("disks.path = '/dev/vd[ac]'");
    node.assert_refuses("pool list", "has the system ID \"host\"");
    sh("cmp -n 1M /dev/vdc /dev/zero", &[]);
    sh(&format!("vgchange -qy {as_host} --systemid '' pool"), &[]);
    node.use_lvm("");
}

fn a_disk_that_hangs_keeps_no_pool_from_starting(node: &Node) {
    sh("dmsetup create dead --table '0 8192 linear /dev/vdc 0'", &[]);
    let _hang = Stall::suspend("dead");
    let agent = node.agent();
    let claim = agent.claim("v", Kind::Ext4, "");
    claim.fill();
    claim.discard();
    assert!(agent.log().contains("does not answer"));
}

fn a_group_that_the_host_activated_within_a_raw_volume_is_named(node: &Node) {
    node.configure("", "");
    let agent = node.agent();
    let claim = agent.claim("raw", Kind::Block, "");
    claim.start();
    let guest = "vgcreate -q --devices $1 guest $1; lvcreate -q --devices $1 -n root -L 4M guest";
    sh(guest, &[&node.loop_devices(&claim.id)[0]]);
    let report = node.command(&[]).arg("doctor").output().unwrap().stdout;
    let report = String::from_utf8(report).unwrap();
    assert!(
        report.contains("host-activated-group") && report.contains("global_filter"),
        "{report}"
    );
    claim.unpublish().unwrap();
    assert_refused(claim.unstage(), Code::Unavailable, "the logical volume \"guest-root\"");
    sh("dmsetup remove guest-root", &[]);
    claim.discard();
}

#[test]
fn promise_3_a_pool_keeps_clear_of_the_hosts_lvm_and_of_network_disks() {
    on_disks(&["1G", "600M", "600M"], &[&[0, 1, 2]], |node, _| {
        an_nvme_volume_over_tcp_is_taken_only_if_named_alone(node);
        a_group_with_a_system_id_is_named_and_gets_no_twin(node);
        a_disk_that_hangs_keeps_no_pool_from_starting(node);
        a_group_that_the_host_activated_within_a_raw_volume_is_named(node);
    });
}
