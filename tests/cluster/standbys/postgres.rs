//! A real PostgreSQL under pgbench loses its node again and again, and goes on from its standbys.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, SystemTime};

use holdfast_test_support::{Rng, chance};
use serde_json::json;

use super::protected_on;
use crate::database::{CLAIM, Database, NODES};
use crate::lab::{Lab, check, eventually, text};
use crate::soak::SetOnDrop;
use crate::workloads::{impatient, runs_on};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    CutPower,
    /// The standby's node loses its power while it receives a commit, and then the volume's does.
    CutStandbyFirst,
    /// The volume's node runs on, and reaches neither its standby nor the control plane.
    Partition,
}

/// Returns the volume's node and its standby's, once all of the Pod's claims are protected there.
fn nodes(lab: &Lab) -> (String, String) {
    let standby = eventually(|| {
        let rows = lab.plugin_json("volumes")?;
        let own: Vec<_> = rows.iter().filter(|row| row["claim"].is_string()).collect();
        let node = &own[0]["standby"]["node"];
        check(
            node.is_string()
                && own.iter().all(|row| row["standby"]["node"] == *node && row["healthy"] == true),
            &own,
        )?;
        Ok(text(node).to_owned())
    });
    (text(&protected_on(lab, CLAIM, &standby)["node"]).to_owned(), standby)
}

/// Returns as soon as the node writes to a journal.
fn wait_for_a_round(lab: &Lab, node: &str) {
    let script = "cd /var/lib/holdfast/thick; touch /run/since
        until find . -name '*-*-????????????5*.img' -newer /run/since | grep -q .; do sleep 0.01; done";
    lab.try_run(&["exec", node, "timeout", "60", "sh", "-c", script], "").unwrap();
}

/// Returns the instant that the claim's warning names, and how long before the fault that was.
fn lose_node(lab: &Lab, fault: Fault, rng: &mut Rng) -> (SystemTime, Duration) {
    let (owner, standby) = nodes(lab);
    lab.run("kubectl delete events --all");
    std::thread::sleep(Duration::from_millis(rng.u64(..5000)));
    if fault == Fault::CutStandbyFirst {
        wait_for_a_round(lab, &standby);
        lab.run(&format!("node-stop {standby}"));
    }
    let struck_at = SystemTime::now();
    lab.run(&format!(
        "{} {owner}",
        if fault == Fault::Partition { "partition" } else { "node-stop" }
    ));
    if fault == Fault::CutStandbyFirst {
        lab.run(&format!("node-start {standby}"));
    }
    eventually(|| lab.plugin(&format!("promote {CLAIM} --yes")));
    runs_on(lab, "pg", &standby);
    lab.run(&format!("{} {owner}", if fault == Fault::Partition { "heal" } else { "node-start" }));

    let events = lab.list("events --field-selector reason=VolumeStandbyPromoted");
    let instant = |event: &serde_json::Value| {
        let (_, rest) = text(&event["message"]).split_once("as of ").unwrap();
        humantime::parse_rfc3339(rest.split_once(';').unwrap().0).unwrap()
    };
    let instants: Vec<_> = events.iter().map(instant).collect();
    assert!(instants.len() >= 3 && instants.iter().all(|one| *one == instants[0]), "{events:?}");
    (instants[0], struck_at.duration_since(instants[0]).unwrap_or_default())
}

#[test]
#[ignore = "it is long, and needs three nodes; `cargo xtask soak standbys` runs it"]
fn postgresql_holds_every_row_up_to_the_instant_through_power_cuts_and_partitions() {
    let lab = Lab::take();
    // The old copies would fill the nodes.
    lab.helm_upgrade(&["--set", "pools.default.quarantineFor=1s"]);
    lab.apply(&[impatient("safe", json!({"standbyEvery": "5s", "lostAfter": "2m"}))]);
    let (database, is_over, mut rng) =
        (Database::start(&lab, "safe"), AtomicBool::new(false), chance(6));
    let others = [Fault::CutStandbyFirst, Fault::Partition];
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| database.write(&is_over));
        scope.spawn(|| database.load(&is_over));
        for fault in [&others[..], &[Fault::CutPower; 20], &others].concat() {
            let began = Instant::now();
            let (instant, age) = lose_node(&lab, fault, &mut rng);
            database.goes_on();
            let lost = database.lost_rows();
            assert_eq!(
                lost.iter().find(|(_, at)| **at <= instant),
                None,
                "{fault:?} at {instant:?}"
            );
            database.assert_sound();
            database.acknowledged.lock().unwrap().retain(|row, _| !lost.contains_key(row));
            let (rows, seconds) = (lost.len(), began.elapsed().as_secs());
            println!(
                "{fault:?}: the instant was {age:.1?} old, {rows} later rows were lost, in {seconds} s"
            );
        }
    });
    let (owner, standby) = nodes(&lab);
    let spare = NODES.into_iter().find(|node| ![&*owner, &*standby].contains(node)).unwrap();
    lab.plugin(&format!("evacuate {standby}")).unwrap();
    assert_eq!(nodes(&lab), (owner.clone(), spare.to_owned()));
    lab.run(&format!("kubectl uncordon {standby}"));
    lab.run(&format!("node-stop {spare}"));
    protected_on(&lab, CLAIM, &standby);
    lab.run(&format!("node-start {spare}"));
    println!("{} acknowledged rows are on {owner}", database.acknowledged.lock().unwrap().len());
}
