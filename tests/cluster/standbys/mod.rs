//! Standbys, as an operator uses them.

mod postgres;

use std::time::SystemTime;

use holdfast_model::{Ownership, VolumeId};
use serde_json::{Value, json};

use crate::changes::attributes;
use crate::lab::{Lab, check, eventually, text};
use crate::moves::wait_until_settled;
use crate::moves::writer::Writer;
use crate::objects::{claim, pod};
use crate::workloads::*;

/// Waits until the claim's standby is on the node, with all that has been written so far.
#[track_caller]
fn protected_on(lab: &Lab, claim: &str, node: &str) -> Value {
    let began = SystemTime::now();
    eventually(|| {
        let volume = lab.volume_of(claim);
        let lag = volume["standby"]["lagSeconds"].as_u64().unwrap_or(u64::MAX);
        let is_current = lag.saturating_add(1) < began.elapsed().unwrap().as_secs();
        check(
            volume["standby"]["node"] == node && volume["healthy"] == true && is_current,
            &volume,
        )?;
        Ok(volume)
    })
}

fn states_on(lab: &Lab, node: &str) -> Result<Vec<String>, String> {
    let volumes = lab.holdfast(node, "volume list")?;
    let mut states: Vec<_> =
        volumes.as_array().unwrap().iter().map(|one| text(&one["state"]).to_owned()).collect();
    states.sort();
    Ok(states)
}

#[track_caller]
fn wait_for_states(lab: &Lab, node: &str, wanted: &[&str]) {
    eventually(|| states_on(lab, node).and_then(|states| check(states == wanted, states)));
}

#[test]
fn a_node_loses_its_power_and_its_volumes_go_on_from_their_standbys() {
    let lab = Lab::take();
    let classes = [
        impatient("safe", json!({"standbyEvery": "5s"})),
        impatient("safe-cache", json!({"standbyEvery": "5s", "failoverMode": "availability"})),
    ];
    lab.run("kubectl cordon node2");
    lab.apply(
        &[&classes[..], &[stateful_set("cache", "safe-cache"), stateful_set("db", "safe")]]
            .concat(),
    );
    let written = ["cache-0", "db-0"].map(|pod| lab.shell(pod, WRITE));
    lab.wait_for_plugin(
        "describe data-db-0",
        "it is unprotected: no node can keep its standby: node2: it is cordoned",
    );
    lab.wait_for_event("data-db-0", "VolumeUnprotected", "it is cordoned");
    assert!(lab.plugin("promote data-db-0 --yes").unwrap_err().contains("has no standby"));
    lab.run("kubectl uncordon node2");
    protected_on(&lab, "data-cache-0", "node2");
    protected_on(&lab, "data-db-0", "node2");
    assert!(lab.plugin("volumes").unwrap().contains("s behind"));
    assert!(lab.plugin("promote data-db-0 --yes").unwrap_err().contains("is not silent"));

    lab.run("node-stop node1");
    runs_on(&lab, "cache", "node2");
    lab.wait_for_event("data-cache-0", "VolumeStandbyPromoted", "with the data as of 20");
    lab.wait_for_event("data-db-0", "VolumeNodeLost", "kubectl holdfast promote data-db-0");
    assert!(lab.plugin("describe data-db-0").unwrap().contains("node2, as of 20"));
    let asked = lab.plugin("promote data-db-0 </dev/null").unwrap_err();
    assert!(asked.contains("s ago)") && asked.contains("nothing was changed"), "{asked}");
    assert_eq!(lab.get("pod/db-0")["spec"]["nodeName"], "node1");
    lab.plugin("promote data-db-0 --yes").unwrap();
    runs_on(&lab, "db", "node2");
    assert_eq!(["cache-0", "db-0"].map(|pod| lab.shell(pod, READ)), written);

    lab.run("node-start node1");
    wait_for_states(
        &lab,
        "node1",
        &["journal", "journal", "quarantined", "quarantined", "standby", "standby"],
    );
    protected_on(&lab, "data-db-0", "node1");
    wait_until_settled(&lab);
}

#[test]
fn an_attributes_class_turns_a_standby_on_and_off_and_a_move_or_an_evacuation_uses_it() {
    let lab = Lab::take();
    let writer = Writer::start(&lab, "db", ["holdfast", "holdfast"]);
    let classes = [("every-5s", "5s"), ("every-1s", "1s"), ("no-standby", "off")];
    lab.apply(&classes.map(|(name, every)| attributes(name, json!({"standbyEvery": every}))));
    let choose = |claim: &str, class: &str| {
        lab.patch(&format!("pvc/{claim}"), json!({"spec": {"volumeAttributesClassName": class}}));
    };
    choose("data-db-0", "every-1s");
    lab.wait_for_event("data-db-0", "VolumeModifyFailed", "5s or more");
    let claims = ["data-db-0", "raw-db-0"];
    claims.iter().for_each(|claim| choose(claim, "every-5s"));
    claims.iter().for_each(|claim| drop(protected_on(&lab, claim, "node2")));
    eventually(|| {
        let standbys = lab.holdfast("node2", "volume list")?;
        let instants = standbys
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|one| one["standby"]["instant"].as_str());
        check(matches!(instants.collect::<Vec<_>>()[..], [one, other] if one == other), &standbys)
    });

    lab.plugin("move data-db-0").unwrap();
    writer.goes_on("node2");
    wait_for_states(&lab, "node1", &["journal", "journal", "standby", "standby"]);
    protected_on(&lab, "raw-db-0", "node1");
    assert!(lab.plugin("wait node1 --to-wipe").unwrap().contains("is a standby"));

    choose("raw-db-0", "no-standby");
    wait_for_states(&lab, "node1", &["journal", "standby"]);
    lab.plugin("evacuate node1").unwrap();
    wait_for_states(&lab, "node1", &["quarantined"]);
    lab.wait_for_plugin("describe data-db-0", "it is unprotected");
    lab.run("kubectl uncordon node1");
    protected_on(&lab, "data-db-0", "node1");
    writer.verify();
}

#[test]
fn standbys_that_were_committed_separately_are_promoted_with_their_pod() {
    let lab = Lab::take();
    let claims = ["data", "log"];
    lab.apply(&[impatient("rare", json!({"standbyEvery": "1h"}))]);
    lab.run("kubectl cordon node2");
    for name in claims {
        lab.apply(&[claim(name, "rare", "32Mi"), pod(name, &[name])]);
        lab.shell(name, "true");
    }
    lab.run("kubectl uncordon node2");
    let has_commit = |name| {
        let volume = lab.volume_of(name);
        check(volume["standby"]["instant"].is_string(), volume)
    };
    eventually(|| claims.into_iter().try_for_each(has_commit));
    lab.run("node-stop node1");
    lab.apply(&[workload("StatefulSet", "db", pod("", &claims))]);

    let said = eventually(|| lab.plugin("promote data --yes"));
    assert!(said.contains("default/log") && said.contains("committed separately"), "{said}");
    assert!(!said.contains("is not promoted with them"), "{said}");
    runs_on(&lab, "db", "node2");
    lab.run("node-start node1");
}

#[test]
fn a_move_ends_although_an_attributes_class_has_placed_a_standby_in_its_target() {
    let lab = Lab::take();
    start_on_node1(&lab, &[stateful_set("db", "holdfast")]);
    let written = lab.shell("db-0", WRITE);
    lab.run("kubectl create pdb db --selector app=db --min-available 1");
    lab.plugin("move data-db-0 --no-wait").unwrap();
    wait_for_states(&lab, "node2", &["incoming"]);

    // The controller gets here if it places the standby just as the move begins.
    lab.apply(&[attributes("every-5s", json!({"standbyEvery": "5s"}))]);
    lab.patch("pvc/data-db-0", json!({"spec": {"volumeAttributesClassName": "every-5s"}}));
    lab.wait("pvc/data-db-0", "/status/currentVolumeAttributesClassName", "every-5s");
    let owner = Ownership::first(VolumeId::parse(text(&lab.volume_of("data-db-0")["id"])).unwrap());
    let placed = format!("{owner},standby={}", text(&lab.default_pool("node2")["uuid"]));
    lab.run(&format!("kubectl annotate pv --all holdfast.csi/owner={placed}"));
    lab.wait_for_plugin("describe data-db-0", "gets a standby afterwards");

    lab.run("kubectl delete pdb db");
    runs_on(&lab, "db", "node2");
    assert_eq!(lab.shell("db-0", READ), written);
    protected_on(&lab, "data-db-0", "node1");
}
