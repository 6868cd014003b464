//! Pools that the first release has filled: saved ones, and ones that it fills here and now.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::support::names::{released_binary, released_checkout};
use crate::support::sandbox::on_disk_images;
use crate::support::*;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/first-release");
const ON_LVM: &str = "disks.path = '/dev/vda'";

/// Each volume's name, flags, and the file in its mount that has its data.
const VOLUMES: [(&str, &str, &str); 5] = [
    ("ext4", "--size 8Mi -p uid=7 -p readAhead=1Mi", "/data"),
    ("xfs", "--size 300Mi --fs-type xfs -p provisioning=thin", "/data"),
    ("raw", "--size 4Mi --block", ""),
    ("raw-thin", "--size 4Mi --block -p provisioning=thin", ""),
    ("deleted", "--size 8Mi -p undeleteWindow=3650d", "/data"),
];

fn with_mounted<T>(node: &Node, name: &str, file: &str, work: impl FnOnce(&Path) -> T) -> T {
    node.run(&format!("volume mount {name} at-{name}"));
    let outcome = work(&node.path(&format!("at-{name}{file}")));
    node.run(&format!("volume unmount {name}"));
    outcome
}

fn fill(node: &Node) {
    for (seed, (name, flags, file)) in (0..).zip(VOLUMES) {
        node.run(&format!("volume create {name} {flags}"));
        with_mounted(node, name, file, |path| write_data(path, seed));
    }
    node.run("snapshot create ext4 of-ext4");
    node.run("snapshot create raw-thin of-raw-thin");
    node.run("volume create clone --from raw");
    node.run("volume create blank --size 8Mi");
    // Its filesystem has yet to follow.
    node.run("volume expand ext4 --size 16Mi");
    node.run("volume delete deleted");
}

fn assert_whole(node: &Node) {
    let expected = |seed| write_data(&node.path("expected"), seed);
    assert_eq!(node.json("volume show deleted")["state"], "quarantined");
    node.run("volume undelete deleted");
    node.run("volume create from-ext4 --from of-ext4");
    node.run("volume create from-raw-thin --from of-raw-thin -p provisioning=thin");
    let made = (0..).zip(VOLUMES).map(|(seed, (name, _, file))| (name, file, seed));
    let copies = [("from-ext4", "/data", 0), ("clone", "", 2), ("from-raw-thin", "", 3)];
    for (name, file, seed) in made.chain(copies) {
        assert_eq!(with_mounted(node, name, file, checksum), expected(seed), "{name}");
    }
    with_mounted(node, "blank", "/data", |path| write_data(path, 9));
    let ext4 = node.json("volume show ext4");
    assert_eq!(
        (&ext4["sizeBytes"], &ext4["filesystemGrowthPending"]),
        (&(16 * MIB).into(), &false.into())
    );
    assert_eq!([&ext4["parameters"]["uid"], &ext4["parameters"]["readAhead"]], ["7", "1Mi"]);
}

fn unpack(archive: &str, directory: &Path) {
    sh(
        "mkdir -p \"$2\"; tar -xJf \"$1\" -C \"$2\"",
        &[&Path::new(GOLDEN).join(archive), directory],
    );
}

/// Leaves an archive beside the release, from where it can be made a golden sample.
fn save(archive: &str, directory: &Path, member: &str) {
    sh(
        "tar -cSJf \"$1\" -C \"$2\" \"$3\"",
        &[&released_checkout().join(archive), directory, member.as_ref()],
    );
}

#[test]
fn a_saved_file_pool_of_the_first_release_opens_whole() {
    isolated(|node| {
        unpack("file-pool.tar.xz", &node.pool());
        assert_whole(node);
    });
}

#[test]
fn a_saved_lvm_pool_of_the_first_release_opens_whole() {
    on_disk_images(
        |root| unpack("lvm-pool.tar.xz", root),
        &[&[0]],
        |node, _| {
            node.use_lvm(ON_LVM);
            assert_whole(node);
        },
    );
}

/// The release's agent stages a volume of each kind, and today's takes over while they are written.
fn upgrade_under_writers(node: &Node) {
    let agent = node.agent();
    let claims =
        [(Kind::Ext4, "thick"), (Kind::Xfs, "thin"), (Kind::Block, "thick")].map(|(kind, how)| {
            agent.claim(&format!("live-{kind:?}"), kind, &format!("provisioning={how}"))
        });
    claims.iter().for_each(Claim::start);
    let (files, is_over) = (claims.each_ref().map(Claim::data), AtomicBool::new(false));
    let sums = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let write = |round| files.each_ref().map(|file| write_data(file, round));
            (0..).map(write).find(|_| is_over.load(SeqCst)).unwrap()
        });
        let upgrade = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            assert!(agent.terminate().success());
            node.install(None);
            agent.restart();
            for claim in &claims {
                // Kubelet repeats these calls after any restart.
                claim.start();
                assert!(!claim.stats().unwrap().volume_condition.unwrap().abnormal);
            }
        }));
        is_over.store(true, SeqCst);
        upgrade.unwrap();
        writer.join().unwrap()
    });
    for (claim, sum) in claims.iter().zip(&sums) {
        claim.stop();
        claim.assert_holds(sum);
    }
    assert_whole(node);

    // A node that has used nothing new can go back, and only what is new is refused there.
    node.run("volume create new --size 8Mi -p bytesPerInode=4Ki");
    node.install(Some(&released_binary()));
    agent.restart();
    claims.iter().zip(&sums).for_each(|(claim, sum)| claim.assert_holds(sum));
    node.assert_refuses("volume mount new at-new", "upgrade");
}

#[test]
#[ignore = "`cargo xtask upgrade-test` builds the release and runs this"]
fn upgrade_a_file_pool_under_writers() {
    isolated(|node| {
        node.install(Some(&released_binary()));
        fill(node);
        save("file-pool.tar.xz", &node.pool(), ".");
        upgrade_under_writers(node);
    });
}

#[test]
#[ignore = "`cargo xtask upgrade-test` builds the release and runs this"]
fn upgrade_an_lvm_pool_under_writers() {
    sandbox::on_disks(&["2G"], &[&[0]], |node, _| {
        node.use_lvm(ON_LVM);
        node.install(Some(&released_binary()));
        fill(node);
        upgrade_under_writers(node);
    });
}

#[test]
#[ignore = "this makes a golden sample, after `cargo xtask upgrade-test` has built the release"]
fn save_an_lvm_pool() {
    let make = |root: &Path| drop(sh("truncate -s 1G \"$1/disk0\"", &[root]));
    let root = on_disk_images(make, &[&[0]], |node, _| {
        node.use_lvm(ON_LVM);
        node.install(Some(&released_binary()));
        fill(node);
    });
    root.inspect(|root| save("lvm-pool.tar.xz", root.path(), "disk0"));
}
