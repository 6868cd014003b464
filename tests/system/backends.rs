//! One body of tests, on every kind of pool.

use crate::support::sandbox::{in_virtual_machine, on_disks};
use crate::support::*;

fn room(agent: &Agent, parameters: &str) -> GetCapacityResponse {
    agent
        .get_capacity(GetCapacityRequest { parameters: pairs(parameters), ..Default::default() })
        .unwrap()
}

fn life_of_a_volume(agent: &Agent, kind: Kind, parameters: &str) {
    let node = agent.node;
    let claim = agent.claim("v", kind, &format!("{parameters} undeleteWindow=1h"));
    assert!(node.is_inactive(&claim.id));
    assert_eq!(agent.claim("v", kind, &format!("{parameters} undeleteWindow=1h")).id, claim.id);
    let sum = claim.fill();
    let reader = claim.sibling("reader", true);
    reader.publish().unwrap();
    assert!(try_sh("echo x >\"$1\"", &[&reader.data()]).is_err());

    claim.modify("readAhead=1Mi").unwrap();
    let before = claim.visible_bytes();
    let size = claim.expand(kind.small_size() + 97 * MIB).unwrap();
    assert_eq!(claim.expand_on_node().unwrap(), size);
    assert!(size >= kind.small_size() + 97 * MIB && reader.visible_bytes() > before + 80 * MIB);
    let device = node.json("volume show v")["device"].take();
    assert_eq!(
        sh("blockdev --getra --getsize64 \"$1\"", &[device.as_str().unwrap().as_ref()]),
        format!("2048\n{size}")
    );

    agent.restart();
    assert_eq!(checksum(&reader.data()), sum);
    assert!(!claim.stats().unwrap().volume_condition.unwrap().abnormal);
    assert_refused(claim.delete(), Code::FailedPrecondition, "in use");
    reader.unpublish().unwrap();
    claim.stop();
    assert!(node.is_inactive(&claim.id));

    claim.delete().unwrap();
    assert_refused(claim.stage(), Code::NotFound, "undelete");
    node.run("volume undelete v");
    claim.start();
    assert_eq!(checksum(&claim.data()), sum);
    claim.modify("undeleteWindow=0").unwrap();
    claim.finish();
}

fn a_filesystem_that_is_gone_is_not_made_anew(agent: &Agent, parameters: &str) {
    let claim = agent.claim("v", Kind::Ext4, parameters);
    claim.fill();
    let device = agent.node.json("volume show v")["device"].take();
    // Held open, so that the device outlasts the unmount.
    let holder = Background::after(&[], "exec 3<\"$1\"", &[device.as_str().unwrap().as_ref()]);
    claim.unpublish().unwrap();
    assert_refused(claim.unstage(), Code::Unavailable, "sleep");
    sh("dd if=/dev/zero of=\"$1\" bs=4k count=1 conv=fsync", &[device.as_str().unwrap().as_ref()]);
    drop(holder);
    assert_refused(claim.stage(), Code::FailedPrecondition, "it was not formatted");
    claim.finish();
}

fn the_largest_volume_on_offer_fits_and_shows_no_earlier_one(agent: &Agent, parameters: &str) {
    let earlier = agent.claim("earlier", Kind::Block, parameters);
    earlier.fill();
    earlier.finish();
    let largest = room(agent, parameters).maximum_volume_size.unwrap();
    let of_size = |bytes| CreateVolumeRequest {
        capacity_range: range(bytes),
        ..request("v", Kind::Block, parameters)
    };
    assert_refused(
        agent.create_volume(of_size(largest + 8 * MIB)),
        Code::ResourceExhausted,
        "has room for",
    );
    let claim = agent.try_claim(of_size(largest), Kind::Block).unwrap();
    assert!(room(agent, parameters).available_capacity < 8 * MIB);
    assert_refused(claim.expand(largest + 64 * MIB), Code::OutOfRange, "has room for");
    claim.start();
    assert_eq!(claim.visible_bytes(), largest);
    sh("cmp -n 64M \"$1\" /dev/zero", &[&claim.data()]);
    claim.finish();
}

fn body(node: &Node, parameters: &str) {
    let agent = node.agent();
    Kind::ALL.into_iter().for_each(|kind| life_of_a_volume(&agent, kind, parameters));
    a_filesystem_that_is_gone_is_not_made_anew(&agent, parameters);
    the_largest_volume_on_offer_fits_and_shows_no_earlier_one(&agent, parameters);
}

pub fn on_lvm(test: impl FnOnce(&Node)) {
    on_disks(&["1G", "1G"], &[&[0, 1]], |node, _| {
        node.use_lvm("disks.path = '/dev/vd*'");
        test(node);
    });
}

#[test]
fn volumes_work_in_a_file_pool() {
    in_virtual_machine(1, |node, _| body(node, ""));
}

#[test]
fn volumes_work_on_thick_lvm() {
    on_lvm(|node| body(node, ""));
}

#[test]
fn volumes_work_on_thin_lvm() {
    on_lvm(|node| body(node, "provisioning=thin"));
}

#[test]
fn lvm_volumes_work_while_udev_runs() {
    on_lvm(|node| {
        sh("/lib/systemd/systemd-udevd --daemon >/dev/null 2>&1; udevadm control --ping", &[]);
        let agent = node.agent();
        for parameters in ["", "provisioning=thin"] {
            let claim = agent.claim("v", Kind::Ext4, parameters);
            let sum = claim.fill();
            claim.expand(64 * MIB).unwrap();
            claim.stop();
            claim.assert_holds(&sum);
            claim.finish();
        }
        assert_ne!(sh("udevadm settle; ls /run/udev/data", &[]), "", "udev has seen no device");
    });
}

#[test]
fn reading_an_lvm_pool_runs_no_program() {
    on_lvm(|node| {
        node.run("volume create thick --size 16Mi --mount thick");
        node.run("volume create thin --size 16Mi --mount thin -p provisioning=thin");
        let agent = node.agent();
        let claims = ["thick", "thin"]
            .map(|name| Claim { target: node.path(name), ..agent.claim_existing(name) });
        node.arm("fail", 0);
        assert_eq!(agent.list_volumes(Default::default()).unwrap().entries.len(), 2);
        assert!(room(&agent, "provisioning=thin").available_capacity > 0);
        assert!(claims.iter().all(|claim| claim.stats().is_ok()));
        assert!(
            node.json("volume show thin")["allocatedBytes"]
                .as_i64()
                .is_some_and(|bytes| bytes > 0 && bytes < 8 * MIB)
        );
        assert!(node.steps().len() > 10 && !node.steps().contains(&"run".to_owned()));
    });
}
