//! Faults of every kind under writers, while volumes are moved, promoted, copied and backed up, and
//! others come and go. `cargo xtask soak` runs it at length.

mod churn;
mod copies;
mod faults;
mod history;
pub mod reports;
pub mod rings;
pub mod writers;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use holdfast_test_support::{chance, size};

use self::copies::Copies;
use self::faults::Fault;
use self::reports::Reports;
use self::rings::Rings;
use self::writers::Writers;
use crate::groups::wait_until_no_object_is_left;
use crate::lab::{Lab, NODES, check, eventually};
use crate::snapshots::backups::Store;
use crate::snapshots::start_snapshot_controller;
use crate::waiting::within;

/// Faults keep coming meanwhile, and kubelet pauses for up to two minutes between tries.
const PATIENCE: Duration = Duration::from_secs(900);

pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Runs a command until `read` accepts what it prints. It pauses longer than other waits do, to
/// leave the processors to the cluster.
#[track_caller]
fn poll<T>(lab: &Lab, words: &str, read: impl Fn(&str) -> Option<T>) -> T {
    within(PATIENCE, || {
        std::thread::sleep(Duration::from_secs(1));
        lab.attempt(words).and_then(|printed| read(&printed).ok_or(format!("{words}: {printed}")))
    })
}

#[track_caller]
fn remove(lab: &Lab, objects: &str) {
    lab.run(&format!("kubectl delete {objects} --wait=false --ignore-not-found"));
    poll(lab, &format!("kubectl get {objects} --ignore-not-found"), |left| {
        left.is_empty().then_some(())
    });
}

#[test]
fn no_acknowledged_write_is_lost_and_nothing_leaks() {
    let (lab, home) = (Lab::take(), tempfile::tempdir().unwrap());
    let (_snapshots, reports) = (start_snapshot_controller(&lab), Reports::listen(&lab));
    let store = Store::start(&lab, home.path());
    let (rings, copies) = (Rings::start(&lab, &reports), Copies { lab: &lab, reports: &reports });
    let (mut writers, mut chance) = (Writers::start(&lab, &reports), chance(1));
    rings.wait_for_progress();
    let (is_over, mut counts, began) = (AtomicBool::new(false), BTreeMap::new(), Instant::now());
    let (rounds, mut restored) = std::thread::scope(|scope| {
        let churn = scope.spawn(|| churn::run(&lab, &reports, &is_over));
        let copying = scope.spawn(|| copies.run(&is_over));
        let stop = SetOnDrop(&is_over);
        for (number, fault) in Fault::plan(&mut chance, size(5, 250)).into_iter().enumerate() {
            assert!(
                !churn.is_finished() && !copying.is_finished(),
                "the other volumes have failed"
            );
            let changes = [writers.change(&mut chance), rings.change(&mut chance)].join("; ");
            let node = NODES[chance.usize(..2)];
            println!("{:4} s, {number}: {changes}; {fault:?} on {node}", began.elapsed().as_secs());
            fault.suffer(&lab, node, &mut writers, &rings, &mut chance);
            *counts.entry(fault).or_insert(0) += 1;
            std::thread::sleep(Duration::from_millis(chance.u64(..1500)));
            if number % 10 == 9 {
                writers.wait_for_progress();
                rings.wait_for_progress();
            }
        }
        drop(stop);
        (churn.join().unwrap(), copying.join().unwrap())
    });
    println!("{counts:?}\n{rounds} rounds of create, snapshot, restore, clone and delete");
    rings.verify();
    writers.verify();
    lab.empty();
    restored.push(copies.read_scheduled());
    restored.iter().for_each(|copy| copy.verify(&rings));
    let count = |kind| restored.iter().filter(|copy| copy.name.starts_with(kind)).count();
    println!(
        "{} group snapshots and {} backups were restored whole",
        count("group"),
        count("backup") + count("scheduled")
    );
    store.assert_restic_finds_it_whole();

    lab.empty();
    lab.wait_for_no_traces();
    for node in NODES {
        eventually(|| {
            let files = lab.run(&format!("exec {node} find /var/lib/holdfast -mindepth 2"));
            check(files.is_empty(), files)
        });
    }
    wait_until_no_object_is_left(&lab);
    eventually(|| {
        let findings = lab.findings();
        check(findings.is_empty(), findings)
    });
}
