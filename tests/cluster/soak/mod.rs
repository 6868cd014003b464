//! Faults of every kind under writers, while other volumes come and go. `cargo xtask soak` runs it
//! at length.

mod churn;
mod faults;
pub mod reports;
pub mod writers;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use holdfast_test_support::{chance, size};

use self::faults::Fault;
use self::reports::Reports;
use self::writers::Writers;
use crate::lab::{Lab, NODES, check, eventually};
use crate::snapshots::start_snapshot_controller;

/// Faults keep coming meanwhile, and kubelet pauses for up to two minutes between tries.
const PATIENCE: Duration = Duration::from_secs(900);

pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn no_acknowledged_write_is_lost_and_nothing_leaks() {
    let lab = Lab::take();
    let (_snapshots, reports) = (start_snapshot_controller(&lab), Reports::listen(&lab));
    let (mut writers, mut chance) = (Writers::start(&lab, &reports), chance(1));
    let (is_over, mut counts, began) = (AtomicBool::new(false), BTreeMap::new(), Instant::now());
    let rounds = std::thread::scope(|scope| {
        let churn = scope.spawn(|| churn::run(&lab, &reports, &is_over));
        let stop = SetOnDrop(&is_over);
        for (number, fault) in Fault::plan(&mut chance, size(5, 200)).into_iter().enumerate() {
            assert!(!churn.is_finished(), "the other volumes have failed");
            let (change, node) = (writers.change(&mut chance), NODES[chance.usize(..2)]);
            println!("{:4} s, {number}: {change}; {fault:?} on {node}", began.elapsed().as_secs());
            fault.suffer(&lab, node, &mut writers, &mut chance);
            *counts.entry(fault).or_insert(0) += 1;
            std::thread::sleep(Duration::from_millis(chance.u64(..2500)));
            if number % 10 == 9 {
                writers.wait_for_progress();
            }
        }
        drop(stop);
        churn.join().unwrap()
    });
    println!("{counts:?}\n{rounds} rounds of create, snapshot, restore, clone and delete");
    writers.verify();

    lab.empty();
    lab.wait_for_no_traces();
    for node in NODES {
        eventually(|| {
            let files = lab.run(&format!("exec {node} find /var/lib/holdfast -mindepth 2"));
            check(files.is_empty(), files)
        });
    }
    eventually(|| {
        let (findings, contents) = (lab.findings(), lab.list("volumesnapshotcontents"));
        check(findings.is_empty() && contents.is_empty(), (findings, contents))
    });
}
