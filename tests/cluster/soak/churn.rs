//! Volumes that are made, snapshotted, restored, cloned and deleted while the faults go on.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::json;

use super::reports::Reports;
use super::{PATIENCE, poll, remove};
use crate::lab::{Lab, NODES};
use crate::objects::*;
use crate::waiting::within;

const WRITE: &str =
    "[ -e file ] || { head -c 4000000 /dev/urandom >new; sync new; mv new file; }; sync .";
const TELL: &str = "while :; do say $(sha256sum file || echo nothing); sleep 1; done";

/// Gives the number of rounds.
pub fn run(lab: &Lab, reports: &Reports, is_over: &AtomicBool) -> usize {
    let mut chance = holdfast_test_support::chance(2);
    let mut start = |name: &str, source: serde_json::Value| {
        let script = if source.is_null() { format!("{WRITE}; {TELL}") } else { TELL.to_owned() };
        let claim = with(claim(name, "holdfast", "32Mi"), json!({"spec": {"dataSource": source}}));
        lab.apply(&[claim, on(NODES[chance.usize(..2)], reports.pod(name, name, &script))]);
    };
    let checksum = |name: &str| {
        within(PATIENCE, || {
            Ok(reports.of(name).pop().ok_or(format!("{name} is silent"))?.remove(0))
        })
    };
    lab.apply_text(include_str!("../../../examples/snapshot.yaml").split("---").next().unwrap());
    for round in 1.. {
        let [source, restored, clone] =
            ["source", "restored", "clone"].map(|role| format!("{role}-{round}"));
        start(&source, json!(null));
        let written = checksum(&source);
        lab.apply(&[json!({
            "apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshot", "metadata": {"name": source},
            "spec": {"volumeSnapshotClassName": "holdfast", "source": {"persistentVolumeClaimName": source}},
        })]);
        poll(
            lab,
            &format!("kubectl get volumesnapshot/{source} -o jsonpath={{.status.readyToUse}}"),
            |is| (is == "true").then_some(()),
        );
        start(
            &restored,
            json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": source}),
        );
        start(&clone, json!({"kind": "PersistentVolumeClaim", "name": source}));
        assert_eq!([checksum(&restored), checksum(&clone)], [&written; 2].map(String::clone));
        remove(
            lab,
            &format!(
                "pod/{source} pod/{restored} pod/{clone} pvc/{source} pvc/{restored} pvc/{clone} volumesnapshot/{source}"
            ),
        );
        if is_over.load(SeqCst) {
            return round;
        }
    }
    unreachable!()
}
