//! A fault at each host step of a commit, at either end. The commit runs in a child process of the
//! test, which can be killed.

use std::process::{Command, Stdio};

use holdfast_engine::Work;
use holdfast_test_support::size;

use super::pair::Pair;
use super::{RAW, in_file_pools};
use crate::moves::in_files;
use crate::support::*;

const IS_CHILD: &str = "HOLDFAST_TEST_COMMIT";

fn reopen(node: &Node) -> Pair<'_> {
    Pair::open(node, ["source", "pool"].map(|name| in_files(node, name)))
}

/// Returns whether the fault has struck.
fn commit_with_fault(node: &Node, fault: &str, step: usize) -> bool {
    node.arm(fault, step);
    std::fs::rename(node.path("faults"), node.path("faults.planned")).unwrap();
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", &test]).env(IS_CHILD, "1").env("HOLDFAST_FAULTS", node.path("faults"));
    let status = child.stdout(Stdio::null()).status().unwrap();
    node.disarm();
    let has_struck = node.steps().len() >= step;
    assert!(has_struck || status.success(), "it failed with no fault");
    has_struck
}

fn campaign(fault: &str) {
    if std::env::var_os(IS_CHILD).is_some() {
        let node = sandbox::node_of_parent();
        let pair = reopen(&node);
        std::fs::rename(node.path("faults.planned"), node.path("faults")).unwrap();
        pair.commit();
        return;
    }
    isolated(|node| {
        let mut pair = in_file_pools(node, &[(RAW, 8, "thick"), (RAW, 8, "thin")]);
        pair.commit();
        let (mut outcomes, mut compared) = ([0; 2], 0);
        for step in (1..).step_by(size(3, 1)) {
            let previous = pair.sums();
            pair.write(step as u64 % 6, 128);
            sh("blkdiscard -fz -o 6M -l 64K \"$1\"", &[&pair.data(0)]);
            let next = pair.sums();
            if !commit_with_fault(node, fault, step) {
                break;
            }
            pair = reopen(node);
            let failures = pair.standby.recover("default");
            let found = pair.standby_sums();
            assert!(
                failures.is_empty() && [&previous, &next].contains(&&found),
                "step {step}: {failures:?}"
            );
            outcomes[usize::from(found == next)] += 1;
            compared += usize::from(pair.work() == Work::Comparison);
            pair.commit();
            assert_eq!(pair.standby_sums(), next, "step {step}");
            pair.write(6, 64);
            pair.commit();
        }
        println!(
            "{outcomes:?} faults left the previous and the next commit, and {compared} a comparison"
        );
        assert!(outcomes.iter().all(|count| *count > 3), "faults are not being injected");
        pair = reopen(node);
        pair.unmount(&pair.source);
        pair.finish();
    });
}

#[test]
fn promise_5_a_commit_that_is_killed_counts_for_all_of_its_volumes_or_for_none() {
    campaign("kill");
}

#[test]
fn promise_5_a_commit_that_fails_counts_for_all_of_its_volumes_or_for_none() {
    campaign("fail");
}
