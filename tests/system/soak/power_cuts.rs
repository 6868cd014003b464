//! The pool's disk as a power cut would leave it at each flush, and recovery from there.

use std::collections::BTreeMap;
use std::fs::File;

use holdfast_test_support::{chance, size};

use super::logged_disk::{Disk, flush_points, mark, nth_disk};
use super::write_log;
use crate::support::sandbox::on_disks;
use crate::support::*;

/// By name: the state, the size and the checksum, if anything has been written.
type Contents = BTreeMap<String, (String, i64, Option<String>)>;

const COMMANDS: [&str; 16] = [
    "pool list",
    "volume create a --size 16Mi --mount a",
    "write a",
    "volume unmount a",
    "volume create b --size 8Mi --block -p provisioning=thin --mount b",
    "write b",
    "volume unmount b",
    "volume expand a --size 24Mi",
    "volume modify a lostAfter=9m",
    "snapshot create b s",
    "volume create c --from s",
    "volume delete b --quarantine",
    "volume undelete b --as d",
    "volume delete a",
    "snapshot delete s",
    "pool wipe",
];

fn data_of(node: &Node, name: &str) -> std::path::PathBuf {
    if node.path(name).is_dir() { node.path(name).join("data") } else { node.path(name) }
}

/// With the ids.
fn listed(node: &Node) -> (Contents, Vec<String>) {
    let lists = ["volume list", "snapshot list"].map(|words| node.json(words));
    let entry = |one: &serde_json::Value| {
        assert_eq!(one["healthy"], true, "{one}");
        let [name, state] = ["name", "state"].map(|key| one[key].as_str().unwrap().to_owned());
        (name, (state, one["sizeBytes"].as_i64().unwrap(), None))
    };
    let all = lists.iter().flat_map(|list| list.as_array().unwrap());
    all.map(|one| (entry(one), one["id"].as_str().unwrap().to_owned())).unzip()
}

/// Gives what there is before the first command and after each, with a mark in the log for each.
fn record(disk: &Disk) -> Vec<Contents> {
    let node = disk.node;
    disk.begin_log();
    let (mut history, mut checksums) = (vec![Contents::new()], BTreeMap::new());
    for command in COMMANDS {
        match command.strip_prefix("write ") {
            Some(name) => {
                drop(checksums.insert(name, write_data(&data_of(node, name), history.len() as u64)))
            }
            None => drop(node.run(command)),
        }
        mark();
        let (mut now, _) = listed(node);
        for (name, (.., checksum)) in &mut now {
            *checksum = checksums.get(if name == "a" { "a" } else { "b" }).cloned();
        }
        history.push(now);
    }
    disk.remove();
    history
}

fn assert_the_thin_pool_has_no_backlog() {
    let finished =
        sh("dmsetup status --noflush --target thin-pool | grep ^pool- | cut -d' ' -f5", &[]);
    if !finished.is_empty() {
        assert_eq!(
            sh("lvs --noheadings -o transaction_id pool/holdfast-thin", &[]).trim(),
            finished
        );
    }
}

/// `before` has been acknowledged, and `after` is what the command under way makes of it.
fn recover(disk: &Disk, before: &Contents, after: &Contents) {
    let node = disk.node;
    let agent = node.agent();
    agent.kill();
    assert!(!agent.log().contains("recovery left something"));
    if disk.is_lvm {
        assert_the_thin_pool_has_no_backlog();
    }
    node.run("pool wipe");
    let (found, ids) = listed(node);
    let is_owned =
        |file: &String| ids.iter().any(|id| file.contains(id) || file.ends_with(&id[..16]));
    for file in node.volume_files() {
        assert!(
            is_owned(&file) && !file.contains("pending") && !file.ends_with("partial"),
            "{file}"
        );
    }
    let is_as = |expected: &Contents| {
        let facts = |all: &Contents| {
            all.iter()
                .map(|(name, (state, size, _))| format!("{name} {state} {size}"))
                .collect::<Vec<_>>()
        };
        facts(expected) == facts(&found)
    };
    let expected = [before, after].into_iter().find(|expected| is_as(expected));
    let expected =
        expected.unwrap_or_else(|| panic!("{found:?} is neither {before:?} nor {after:?}"));
    for (name, (state, _, written)) in expected {
        if name == "s" {
            node.run("volume create from-s --from s");
        } else if state == "quarantined" {
            node.run(&format!("volume undelete {name}"));
        }
        let name = if name == "s" { "from-s" } else { name };
        let place = format!("check-{name}");
        node.run(&format!("volume mount {name} {place}"));
        written
            .iter()
            .for_each(|written| assert_eq!(&checksum(&data_of(node, &place)), written, "{name}"));
        node.run(&format!("volume unmount {name}"));
    }
}

/// The flush points at which LVM and the kernel disagree about the thin pool. Even a short run
/// cuts at these.
fn points_within_thin_changes(
    entries: &[write_log::Entry],
    log: &File,
    points: &BTreeMap<usize, usize>,
) -> [usize; 3] {
    let point_from = |index: usize| *points.range(index..).next().unwrap().0;
    let during = |command: &str| {
        let marks = COMMANDS.iter().position(|own| own.starts_with(command)).unwrap() + 1;
        *points.iter().find(|(_, own)| **own == marks).unwrap().0
    };
    // LVM writes the text, and then its header twice: to prepare, and to commit.
    let noted = |command: &str, note: &str| {
        let later = entries.iter().enumerate().skip(during(command));
        let after_the_text = later.skip_while(|(_, entry)| !entry.writes(log, note));
        let commit = after_the_text.filter(|(_, entry)| entry.writes(log, " LVM2 x[")).nth(1);
        point_from(commit.unwrap().0)
    };
    // The kernel's commit ends with its superblock: a magic number, the version, and a count of snapshots.
    let superblock = [27_022_010_u32, 0, 2, 1].map(u32::to_le_bytes).concat();
    let snapshot_made =
        (during("snapshot create")..).find(|index| entries[*index].writes(log, &superblock));
    [
        noted("volume create b", "message1 {"),
        point_from(snapshot_made.unwrap()),
        noted("snapshot delete", "delete = "),
    ]
}

fn replay(is_lvm: bool) {
    on_disks(&["1G"; 5], &[&[0, 1, 2, 3, 4]], |node, _| {
        let disk = Disk { node, is_lvm };
        if is_lvm {
            node.use_lvm("");
        }
        let history = record(&disk);
        let log = File::open(nth_disk(1)).unwrap();
        let entries = write_log::read(&log);

        let points = flush_points(&entries, history.len());
        let always = is_lvm.then(|| points_within_thin_changes(&entries, &log, &points));
        let (all, mut chosen) = (points.len(), points.into_iter().collect::<Vec<_>>());
        chance(0).shuffle(&mut chosen);
        if let Some(always) = always {
            chosen.sort_by_key(|(index, _)| !always.contains(index));
        }
        // Beside those, a short run on LVM has two by chance.
        chosen.truncate(size(if is_lvm { 5 } else { 3 }, usize::MAX));
        chosen.sort_unstable();

        let (mut chance, mut points, mut second_cuts) = (chance(1), 0.., 0);
        disk.replay(&entries, &chosen, |marks| {
            println!("during {:?}", COMMANDS.get(marks - 1));
            let before = &history[marks - 1];
            let after = history.get(marks).unwrap_or(before);
            recover(&disk, before, after);
            if points.next().unwrap() % size(5, 2) == 1 {
                second_cuts += usize::from(disk.cut_again(&mut chance, || node.agent().kill()));
                recover(&disk, before, after);
            }
        });
        assert!(second_cuts > 0);
        println!(
            "recovered at {} of {all} flush points, and from {second_cuts} second cuts",
            chosen.len()
        );
    });
}

#[test]
fn a_file_pool_recovers_from_a_power_cut_at_any_flush() {
    replay(false);
}

#[test]
fn an_lvm_pool_recovers_from_a_power_cut_at_any_flush() {
    replay(true);
}
