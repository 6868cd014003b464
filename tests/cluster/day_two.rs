//! What `kubectl holdfast` answers about a node that is full, or is to be switched off or wiped.

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

const MIB: u64 = 1 << 20;

#[test]
fn a_node_is_safe_to_switch_off_or_to_wipe_only_when_it_is() {
    let lab = Lab::take();
    lab.apply(&[claim("data", "holdfast", "64Mi"), on("node1", pod("data", &["data"]))]);
    lab.shell("data", "true");
    let said = lab.plugin("wait node1 --timeout 1s").unwrap_err();
    assert!(said.contains("default/data is still in use"), "{said}");
    assert!(lab.plugin("wait node7").unwrap_err().contains("has no node"));
    assert!(lab.plugin("wait node2 --to-wipe").unwrap().contains("node2 is safe to wipe"));

    lab.run("kubectl delete pod data");
    assert!(lab.plugin("wait node1").unwrap().contains("node1 is safe to switch off"));
    let said = lab.plugin("wait node1 --to-wipe").unwrap_err();
    assert!(said.contains("default/data is a durability volume, and has its only copy"), "{said}");

    let source = text(&lab.volume_of("data")["id"]).to_owned();
    let snapshot = lab.holdfast("node1", &format!("snapshot create {source} kept")).unwrap();
    lab.run("kubectl delete pvc data");
    eventually(|| check(lab.list("pv").is_empty(), "the PV is still there"));
    let said = lab.plugin("wait node1 --to-wipe").unwrap_err();
    assert!(said.contains(&format!("{} is a snapshot", text(&snapshot["id"]))), "{said}");
    lab.holdfast("node1", "snapshot delete kept").unwrap();
    lab.plugin("wait node1 --to-wipe").unwrap();
}

#[test]
fn what_takes_a_nodes_space_is_shown_and_a_quarantine_can_be_ended() {
    let lab = Lab::take();
    let careful = with(only_on("node1"), json!({"parameters": {"undeleteWindow": "1h"}}));
    lab.apply(&[
        class("lingering", "Immediate", careful),
        claim("data", "lingering", "64Mi"),
        claim("gone", "lingering", "128Mi"),
    ]);
    let [data, gone] = ["data", "gone"].map(|name| {
        lab.wait(&format!("pvc/{name}"), "/status/phase", "Bound");
        text(&lab.volume_of(name)["id"]).to_owned()
    });
    lab.run("kubectl delete pvc gone");
    let said = lab.wait_for_plugin("volumes --node node1", "it had the claim default/gone");
    assert!(said.contains("in quarantine until 20") && said.contains("(deleted)"), "{said}");
    assert!(lab.plugin_json("volumes --node node2").unwrap().is_empty());

    let space = || lab.plugin_json("space --node node1").unwrap().remove(0);
    let part = |row: &Value, name: &str| row[format!("{name}Bytes")].as_u64().unwrap();
    let before = space();
    let sum: u64 = ["volume", "snapshot", "quarantine", "reserve", "other", "available"]
        .map(|name| part(&before, name))
        .iter()
        .sum();
    assert_eq!(sum, part(&before, "size"));
    assert_eq!(["volume", "quarantine"].map(|name| part(&before, name) / MIB), [64, 128]);

    assert!(lab.plugin(&format!("purge {data}")).unwrap_err().contains("is in quarantine"));
    lab.plugin(&format!("purge {gone}")).unwrap();
    assert_eq!(["volume", "quarantine"].map(|name| part(&space(), name) / MIB), [64, 0]);

    assert!(lab.plugin("describe data").unwrap().contains("undeleteWindow=1h"));
    lab.apply(&[claim("large", "holdfast", "1Ti"), pod("large", &["large"])]);
    lab.wait_for_plugin(
        "describe large",
        "it asks for 1Ti, and the most room in a pool named default is",
    );
    lab.on_node(&format!("rm /var/lib/holdfast/thick/{data}.img"));
    lab.apply(&[pod("data", &["data"])]);
    let said = lab.wait_for_plugin("describe data", "the Pod data cannot mount");
    assert!(said.contains("storage is missing"), "{said}");
}
