//! Backups of one node, on the command line and through CSI.

mod agent;
mod faults;
pub mod store;

use std::path::Path;

use self::store::Store;
use crate::standbys::pair::mount_bpffs;
use crate::support::*;

/// Writes this many random MiB at this MiB.
fn write(path: &Path, at: u64, mebibytes: u64) {
    let write = format!(
        "dd if=/dev/urandom of=\"$1\" bs=1M count={mebibytes} seek={at} iflag=fullblock conv=notrunc,fsync"
    );
    sh(&write, &[path]);
}

fn sum(path: &Path) -> String {
    sh("cksum <\"$1\"", &[path])
}

/// Makes the raw volume `v` of 64 MiB, which is mounted at `v`, and returns its checksum.
fn raw_volume(node: &Node, written: u64) -> String {
    mount_bpffs();
    node.run("volume create v --size 64Mi --block -p provisioning=thin --mount v");
    write(&node.path("v"), 0, written);
    sum(&node.path("v"))
}

fn remove(node: &Node, volume: &str) {
    node.run(&format!("volume unmount {volume}"));
    node.run(&format!("volume delete {volume}"));
}

/// Returns the checksum of a raw volume in a backup.
fn restored_sum(node: &Node, backup: &str) -> String {
    node.run(&format!("volume create restored --from-backup {backup} --mount restored"));
    let found = sum(&node.path("restored"));
    remove(node, "restored");
    found
}

fn names(node: &Node) -> Vec<String> {
    let all = node.json("backup list");
    all.as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_filesystem_in_use_comes_back_from_s3_thin_and_also_by_the_manuals_recipe() {
    isolated(|node| {
        let store = Store::on_s3(node);
        mount_bpffs();
        node.run("volume create v --size 200Mi -p provisioning=thin --mount v");
        let file = node.path("v/data");
        write(&file, 0, 12);
        node.run("backup create v first");
        let first = sum(&file);
        write(&file, 3, 2);
        let row = node.json("backup create v second");
        let second = sum(&file);
        assert!(node.run("backup create v second").contains("already exists"));
        assert!(node.json("volume show v")["backup"]["ageSeconds"].is_u64());
        remove(node, "v");

        for (backup, expected) in [("first", &first), ("second", &second)] {
            let made =
                node.json(&format!("volume create copy --from-backup {backup} --mount copy"));
            assert_eq!(sum(&node.path("copy/data")), *expected);
            assert!(
                made["sizeBytes"] == 200 * MIB && made["allocatedBytes"].as_i64() < Some(30 * MIB),
                "{made}"
            );
            remove(node, "copy");
        }
        node.run("backup delete first");
        assert_eq!(names(node), ["second"]);
        node.run("backup check");
        store.with_restic("restic check --read-data");

        let manual = include_str!("../../../docs/backups.md");
        let (_, section) = manual.split_once("## Without Holdfast").unwrap();
        let recipe = section.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
        let given = format!("snapshot=latest volume={} size={}", row["volumeId"], row["sizeBytes"]);
        store.with_restic(&format!("{given}\n{recipe}"));
        let read = "e2fsck -fy \"$1\" >/dev/null || [ $? = 1 ]; debugfs -R 'cat data' \"$1\" 2>/dev/null | cksum";
        assert_eq!(sh(read, &[&node.path("volume.img")]), second);
    });
}

#[test]
fn a_later_backup_stores_only_the_changes_and_each_one_restores_alone() {
    isolated(|node| {
        let (store, device) = (Store::in_directory(node), node.path("v"));
        let first = raw_volume(node, 24);
        node.run("backup create v first");
        assert_eq!(store.stored_mebibytes(), 24);
        write(&device, 40, 2);
        sh("blkdiscard -fz -o 1M -l 20M \"$1\"", &[&device]);
        node.run("backup create v second");
        assert_eq!(store.stored_mebibytes(), 26);
        assert_eq!(
            [restored_sum(node, "first"), restored_sum(node, "second")],
            [first, sum(&device)]
        );

        // The tracked changes are relative to a backup that is gone.
        node.run("backup delete second");
        write(&device, 50, 1);
        node.run("backup create v third");
        node.run("backup delete first");
        assert!(store.stored_mebibytes() < 10);
        assert_eq!(restored_sum(node, "third"), sum(&device));
        store.with_restic("restic check --read-data");
        let id = node.id_of("v");
        remove(node, "v");
        node.assert_nothing_is_left(&id);
        assert_eq!(sh("ls /sys/fs/bpf | grep holdfast || true", &[]), "");
    });
}

#[test]
fn without_tracking_a_raw_volume_that_is_never_still_is_read_from_a_reflink() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "1G");
        let _store = Store::in_directory(node);
        crate::live_copies::hide_btf();
        node.run("volume create v --size 8Mi --block --mount v");
        write(&node.path("v"), 0, 8);
        let head = |name: &str| sh("head -c 7M \"$1\" | cksum", &[&node.path(name)]);
        let expected = head("v");
        let mut fio = std::process::Command::new("fio");
        let job = "--name=w --thread --offset=7m --rw=randwrite --direct=1 --refill_buffers --time_based \
            --runtime=1h --output=/dev/null --ioengine=libaio --iodepth=8 --filename";
        let writer =
            Background(fio.args(job.split_whitespace()).arg(node.path("v")).spawn().unwrap());
        let before = sum(&node.path("v"));
        wait_until("it writes", || sum(&node.path("v")) != before);
        let ended = node.command(&[]).args(["backup", "create", "v", "b"]).output().unwrap();
        let log = String::from_utf8_lossy(&ended.stderr);
        assert!(ended.status.success() && log.contains("reading a temporary snapshot"), "{log}");
        drop(writer);
        node.run("volume create copy --from-backup b --mount copy");
        assert_eq!(head("copy"), expected);
        ["copy", "v"].into_iter().for_each(|volume| remove(node, volume));
        assert_eq!(node.volume_files(), [] as [String; 0]);
    });
}

#[test]
fn a_saved_repository_of_the_first_format_is_restored() {
    isolated(|node| {
        let _store = Store::in_directory(node);
        let saved = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/format-1/repository.tar.gz");
        sh("tar -xf \"$1\" -C \"$2\"", &[saved.as_ref(), &node.path("")]);
        node.run("volume create v --from-backup golden --mount v");
        assert_eq!(sum(&node.path("v/data")), sh("yes golden | head -c 3000000 | cksum", &[]));
        remove(node, "v");
    });
}
