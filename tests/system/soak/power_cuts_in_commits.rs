//! A standby's disk as a power cut would leave it at each flush of a commit of two volumes.

use std::fs::File;

use holdfast_model::{ReplicaStatus, WantedAccess};
use holdfast_pools::Location;
use holdfast_test_support::size;

use super::logged_disk::{Disk, flush_points, mark, nth_disk};
use super::write_log;
use crate::moves::{engine, in_files, reconcile};
use crate::standbys::pair::Pair;
use crate::support::sandbox::on_disks;
use crate::support::*;

fn replay(is_lvm: bool) {
    on_disks(&["1G"; 5], &[&[0, 1, 2, 3, 4]], |node, _| {
        sh(
            &format!("mkfs.ext4 -q {0}; mkdir \"$1\"; mount {0} \"$1\"", nth_disk(4)),
            &[&node.path("source")],
        );
        let disk = Disk { node, is_lvm };
        let engines = || {
            sh("mkdir -p \"$1/state\"; ln -sfn state \"$1/standby-state\"", &[&node.path("")]);
            let location = match is_lvm {
                true => Location::Group { name: "pool".into(), disks: None },
                false => Location::Directory(node.pool()),
            };
            [in_files(node, "source"), engine(node, "standby", location)]
        };
        disk.begin_log();
        let pair = Pair::new(
            node,
            engines(),
            &[(WantedAccess::Block, 8, "thick"), (WantedAccess::Block, 8, "thin")],
        );
        mark();
        let mut history = vec![None, None];
        for round in 0..2_u8 {
            pair.write(u64::from(round) * 2, 3 << 10);
            sh("blkdiscard -fz -l 1M \"$1\"", &[&pair.data(round.into())]);
            pair.commit();
            mark();
            history.push(Some(pair.sums()));
        }
        pair.unmount(&pair.source);
        let ids = pair.ids.clone();
        drop(pair);
        disk.remove();

        let entries = write_log::read(&File::open(nth_disk(1)).unwrap());
        let mut points: Vec<_> = flush_points(&entries, history.len()).into_iter().collect();
        points.retain(|(_, marks)| *marks >= size(3, 2));
        let chosen: Vec<_> =
            points.iter().copied().step_by(size(points.len() / 5, 1).max(1)).collect();
        let mut outcomes = [0; 2];
        disk.replay(&entries, &chosen, |marks| {
            let mut pair = Pair::open(node, engines());
            assert!(pair.standby.recover("default").is_empty());
            let instants: Vec<_> =
                ids.iter().map(|id| reconcile(&pair.standby, *id, pair.ownership)).collect();
            assert_eq!(instants[0], instants[1]);
            let found =
                matches!(instants[0], ReplicaStatus::Standby(_, Some(_))).then(|| pair.promote());
            assert!(
                history[marks - 1..].iter().take(2).any(|one| *one == found),
                "{found:?} is not in {history:?}"
            );
            outcomes[usize::from(found != history[marks - 1])] += 1;
        });
        println!(
            "of {} flush points, {outcomes:?} had the previous and the next commit",
            points.len()
        );
        assert!(outcomes.iter().all(|count| *count > 0));
    });
}

#[test]
fn a_standby_in_a_file_pool_shows_one_commit_after_a_power_cut_at_any_flush() {
    replay(false);
}

#[test]
#[ignore = "it is long; `cargo xtask soak power-cuts` runs it"]
fn a_standby_on_lvm_shows_one_commit_after_a_power_cut_at_any_flush() {
    replay(true);
}
