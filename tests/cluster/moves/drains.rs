//! Drains that take the data along, and the evacuation of a node.

use serde_json::json;

use super::writer::Writer;
use super::{assert_refused, wait_until_settled};
use crate::lab::{Lab, check, eventually};
use crate::objects::*;
use crate::snapshots::start_snapshot_controller;
use crate::workloads::*;

const PINNED: &str = "karpenter.sh/do-not-disrupt";

#[test]
fn a_drain_takes_the_volumes_along_and_is_never_blocked_for_good() {
    let lab = Lab::take();
    lab.apply(&[class(
        "follows",
        "WaitForFirstConsumer",
        json!({"parameters": {"onDrain": "move"}}),
    )]);
    let writer = Writer::start(&lab, "db", ["follows", "follows"]);
    eventually(|| {
        check(
            lab.get("node/node1")["metadata"]["annotations"][PINNED].is_null(),
            "the node is pinned",
        )
    });

    lab.run("kubectl cordon node1");
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "db-0"}});
    let evict =
        ["kubectl", "create", "--raw", "/api/v1/namespaces/default/pods/db-0/eviction", "-f", "-"];
    let refusal = lab.try_run(&evict, &eviction.to_string()).unwrap_err();
    assert!(
        refusal.contains("TooManyRequests") && refusal.contains("moves the Pod's volumes first"),
        "{refusal}"
    );
    lab.wait_for_plugin("describe data-db-0", "waiting for the drain");
    lab.run("kubectl uncordon node1");
    lab.wait_for_plugin("describe data-db-0", "no longer being drained");

    drain(&lab, "node1");
    lab.plugin("wait node1 --to-wipe").unwrap();
    writer.goes_on("node2");
    wait_until_settled(&lab);

    // No node can take the volumes, so the Pod is evicted without them. They follow when they can.
    drain(&lab, "node2");
    lab.wait_for_event("data-db-0", "VolumeMoveFailed", "node1: it is cordoned");
    eventually(|| {
        check(
            lab.get("node/node2")["metadata"]["annotations"][PINNED] == "true",
            "it is not pinned",
        )
    });
    lab.run("kubectl uncordon node1");
    writer.goes_on("node1");
    lab.run("kubectl uncordon node2");
    writer.verify();
    wait_until_settled(&lab);
}

#[test]
fn an_evacuation_moves_volumes_snapshots_and_groups_until_the_node_can_be_wiped() {
    let lab = Lab::take();
    let _controller = start_snapshot_controller(&lab);
    let writer = Writer::start(&lab, "db", ["holdfast", "holdfast-availability"]);
    let labelled = |name| {
        with(claim(name, "holdfast", "32Mi"), json!({"metadata": {"labels": {"app": "database"}}}))
    };
    lab.apply(&[labelled("data"), labelled("wal"), on("node1", pod("bare", &["data", "wal"]))]);
    lab.apply(&[class("first", "Immediate", only_on("node1")), claim("tied", "first", "32Mi")]);
    let written = lab.shell("bare", WRITE);
    lab.apply_text(include_str!("../../../examples/group-snapshot.yaml"));
    let class = json!({"kind": "VolumeSnapshotClass", "metadata": {"name": "holdfast"}, "driver": "holdfast.csi", "deletionPolicy": "Delete"});
    let spec = json!({"volumeSnapshotClassName": "holdfast", "source": {"persistentVolumeClaimName": "data"}});
    let single = json!({"kind": "VolumeSnapshot", "metadata": {"name": "single"}, "spec": spec});
    lab.apply(
        &[class, single]
            .map(|object| with(object, json!({"apiVersion": "snapshot.storage.k8s.io/v1"}))),
    );
    eventually(|| {
        let all = lab.list("volumesnapshots");
        check(all.len() == 3 && all.iter().all(|one| one["status"]["readyToUse"] == true), all)
    });
    lab.run("kubectl delete pod bare");

    assert_refused(&lab, "evacuate nod1", "has no node");
    assert_refused(&lab, "evacuate node1", "allowedTopologies of the class of tied");
    lab.run("kubectl delete pvc tied");
    assert!(eventually(|| lab.plugin("evacuate node1")).contains("node1 is safe to wipe"));
    writer.goes_on("node2");
    writer.verify();
    lab.run("kubectl uncordon node1");
    let snapshots = lab.plugin_json("snapshots").unwrap();
    assert!(
        snapshots.len() == 3
            && snapshots.iter().all(|one| one["node"] == "node2" && one["healthy"] == true),
        "{snapshots:?}"
    );

    let of_data =
        |one: &serde_json::Value| one["spec"]["source"]["persistentVolumeClaimName"] == "data";
    for (snapshot, node) in
        lab.list("volumesnapshots").into_iter().filter(of_data).zip(["node1", "node2"])
    {
        let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot["metadata"]["name"]});
        lab.apply(&[
            with(claim(node, "holdfast", "32Mi"), json!({"spec": {"dataSource": source}})),
            on(node, pod(node, &[node])),
        ]);
        assert_eq!(
            lab.shell(node, &format!("sha256sum /{node}/file")).replace(node, "data"),
            written
        );
    }
    lab.run("kubectl delete volumegroupsnapshot/database volumesnapshot/single --timeout=120s");
    eventually(|| lab.plugin_json("snapshots").and_then(|left| check(left.is_empty(), left)));
}
