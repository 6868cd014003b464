//! Group snapshots, with Kubernetes' own snapshot-controller.

use holdfast_csi::v1::group_controller_client::GroupControllerClient;
use holdfast_csi::v1::*;
use serde_json::{Value, json};
use tonic::Code;

use crate::lab::{Lab, NODES, check, eventually, text};
use crate::objects::*;
use crate::snapshots::start_snapshot_controller;

const API: &str = "groupsnapshot.storage.k8s.io/v1beta2";

fn labelled(name: &str, labels: Value) -> Value {
    with(claim(name, "holdfast", "32Mi"), json!({"metadata": {"labels": labels}}))
}

fn group(name: &str, spec: Value) -> Value {
    json!({"apiVersion": API, "kind": "VolumeGroupSnapshot", "metadata": {"name": name}, "spec": spec})
}

fn of_label(name: &str, labels: Value) -> Value {
    let source = json!({"selector": {"matchLabels": labels}});
    group(name, json!({"volumeGroupSnapshotClassName": "holdfast", "source": source}))
}

pub fn wait_until_ready(lab: &Lab, what: &str) {
    lab.run(&format!(
        "kubectl wait --for=jsonpath={{.status.readyToUse}}=true {what} --timeout=120s"
    ));
}

pub fn wait_until_no_object_is_left(lab: &Lab) {
    let kinds =
        "volumegroupsnapshots,volumegroupsnapshotcontents,volumesnapshots,volumesnapshotcontents";
    eventually(|| {
        let left = lab.list(kinds);
        check(left.is_empty(), left)
    });
}

fn wait_until_nothing_is_left(lab: &Lab) {
    wait_until_no_object_is_left(lab);
    for node in NODES {
        eventually(|| {
            let left = lab.holdfast(node, "snapshot list")?;
            check(left == json!([]), left)
        });
    }
}

/// Calls the GroupController service on the CSI socket of a controller.
fn assert_the_controller_routes(lab: &Lab, [data, wal, far]: [String; 3]) {
    let pod = lab.list("pods -n holdfast -l app.kubernetes.io/component=controller").remove(0);
    let root = lab.run(&format!("root {}", text(&pod["spec"]["nodeName"])));
    let volumes = format!("{root}/var/lib/kubelet/pods/{}/volumes", text(&pod["metadata"]["uid"]));
    // The socket's own path is too long for an address.
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("csi.sock");
    std::os::unix::fs::symlink(
        format!("{volumes}/kubernetes.io~empty-dir/socket/csi.sock"),
        &socket,
    )
    .unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let endpoint =
            tonic::transport::Endpoint::from_shared(format!("unix://{}", socket.display()));
        let mut client = GroupControllerClient::new(endpoint.unwrap().connect_lazy());
        let of = |other| CreateVolumeGroupSnapshotRequest {
            name: "routed".into(),
            source_volume_ids: vec![data.clone(), other],
            ..Default::default()
        };
        let refusal = client.create_volume_group_snapshot(of(far)).await.unwrap_err();
        assert!(
            refusal.code() == Code::FailedPrecondition && refusal.message().contains("is on node2"),
            "{refusal}"
        );
        let taken =
            client.create_volume_group_snapshot(of(wal)).await.unwrap().into_inner().group_snapshot;
        let group_snapshot_id = taken.clone().unwrap().group_snapshot_id;
        let get = GetVolumeGroupSnapshotRequest {
            group_snapshot_id: group_snapshot_id.clone(),
            ..Default::default()
        };
        let found = client.get_volume_group_snapshot(get.clone()).await.unwrap();
        assert_eq!(found.into_inner().group_snapshot, taken);
        let delete = DeleteVolumeGroupSnapshotRequest { group_snapshot_id, ..Default::default() };
        client.delete_volume_group_snapshot(delete).await.unwrap();
        assert_eq!(client.get_volume_group_snapshot(get).await.unwrap_err().code(), Code::NotFound);
    });
}

/// Gives a group that was taken on the node its objects, with this deletion policy.
fn import(lab: &Lab, taken: &Value, policy: &str) {
    let (name, members) = ("imported", taken["snapshots"].as_array().unwrap());
    let handles = json!({
        "volumeGroupSnapshotHandle": taken["id"],
        "volumeSnapshotHandles": members.iter().map(|member| &member["id"]).collect::<Vec<_>>(),
    });
    let mut objects = vec![
        json!({
            "apiVersion": API,
            "kind": "VolumeGroupSnapshotContent",
            "metadata": {"name": name},
            "spec": {
                "driver": "holdfast.csi",
                "deletionPolicy": policy,
                "source": {"groupSnapshotHandles": handles},
                "volumeGroupSnapshotRef": {"namespace": "default", "name": name},
            },
        }),
        group(name, json!({"source": {"volumeGroupSnapshotContentName": name}})),
    ];
    let member =
        json!({"apiVersion": "snapshot.storage.k8s.io/v1", "metadata": {"name": "member"}});
    objects.push(with(
        member.clone(),
        json!({
            "kind": "VolumeSnapshotContent",
            "spec": {
                "driver": "holdfast.csi",
                "deletionPolicy": "Delete",
                "source": {"snapshotHandle": members[0]["id"]},
                "volumeSnapshotRef": {"namespace": "default", "name": "member"},
            },
        }),
    ));
    let source = json!({"volumeSnapshotContentName": "member"});
    objects.push(with(member, json!({"kind": "VolumeSnapshot", "spec": {"source": source}})));
    lab.apply(&objects);
    wait_until_ready(lab, "volumegroupsnapshot/imported volumesnapshot/member");
    lab.wait("volumesnapshot/member", "/metadata/ownerReferences/0/name", name);
}

fn start_database_and_a_distant_claim(lab: &Lab) {
    lab.apply(&[
        labelled("data", json!({"app": "database", "spread": "yes"})),
        labelled("wal", json!({"app": "database"})),
        labelled("far", json!({"spread": "yes"})),
        on("node1", pod("database", &["data", "wal"])),
        on("node2", pod("far", &["far"])),
    ]);
    lab.shell("far", "true");
}

#[test]
fn the_claims_of_a_running_pod_are_taken_together_and_those_of_two_nodes_are_refused() {
    let lab = Lab::take();
    let _controller = start_snapshot_controller(&lab);
    start_database_and_a_distant_claim(&lab);
    let write = "for at in /data /wal; do head -c 3000000 /dev/urandom >$at/file; done";
    let written = lab.shell("database", &format!("{write}; cat /data/file /wal/file | sha256sum"));

    lab.apply_text(include_str!("../../examples/group-snapshot.yaml"));
    lab.apply(&[of_label("spread", json!({"spread": "yes"}))]);
    wait_until_ready(&lab, "volumegroupsnapshot/database");
    lab.shell("database", write);
    let mut objects = vec![pod("copy", &["copy-data", "copy-wal"])];
    for member in lab.list("volumesnapshots") {
        let name = format!("copy-{}", text(&member["spec"]["source"]["persistentVolumeClaimName"]));
        let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": member["metadata"]["name"]});
        objects
            .push(with(claim(&name, "holdfast", "32Mi"), json!({"spec": {"dataSource": source}})));
    }
    wait_until_ready(&lab, "volumesnapshots --all");
    // The restores cross the link.
    objects[0] = on("node2", objects[0].take());
    lab.apply(&objects);
    assert_eq!(lab.shell("copy", "cat /copy-data/file /copy-wal/file | sha256sum"), written);
    let listed = lab.plugin_json("snapshots").unwrap();
    assert!(
        listed.len() == 2
            && listed[0]["groupId"].is_string()
            && listed[0]["groupId"] == listed[1]["groupId"]
    );

    eventually(|| {
        let status = lab.get("volumegroupsnapshot/spread")["status"]["error"].to_string();
        let reasons = ["the claim default/data is on node1", "the claim default/far is on node2"];
        check(reasons.iter().all(|reason| status.contains(reason)), status)
    });
    lab.run("kubectl delete volumegroupsnapshots --all --timeout=120s");
    wait_until_nothing_is_left(&lab);

    let ids = ["data", "wal", "far"].map(|claim| text(&lab.volume_of(claim)["id"]).to_owned());
    let by_hand = format!("snapshot create-group by-hand {} {}", ids[0], ids[1]);
    assert_the_controller_routes(&lab, ids);

    let taken = lab.holdfast("node1", &by_hand).unwrap();
    import(&lab, &taken, "Retain");
    lab.run("kubectl delete volumegroupsnapshot/imported --timeout=120s");
    lab.run("kubectl delete volumegroupsnapshotcontent/imported --timeout=120s");
    wait_until_no_object_is_left(&lab);
    assert_eq!(lab.holdfast("node1", "snapshot list").unwrap(), taken["snapshots"]);
    import(&lab, &taken, "Delete");
    lab.run("kubectl delete volumegroupsnapshot/imported --timeout=120s");
    wait_until_nothing_is_left(&lab);
}

#[test]
fn never_leak_a_group_that_is_deleted_while_its_node_is_lost() {
    let lab = Lab::take();
    let _controller = start_snapshot_controller(&lab);
    let label = json!({"app": "database"});
    lab.apply(&[
        labelled("data", label.clone()),
        labelled("wal", label),
        on("node1", pod("database", &["data", "wal"])),
    ]);
    lab.shell("database", "true");
    lab.run("kubectl delete pod database");
    lab.apply_text(include_str!("../../examples/group-snapshot.yaml"));
    wait_until_ready(&lab, "volumegroupsnapshot/database");
    wait_until_ready(&lab, "volumesnapshots --all");

    lab.run("node-stop node1");
    lab.run("kubectl taint node node1 node.kubernetes.io/out-of-service=lost:NoExecute");
    lab.run("kubectl delete volumegroupsnapshot database --timeout=180s");
    wait_until_no_object_is_left(&lab);
    lab.run("kubectl taint node node1 node.kubernetes.io/out-of-service-");
    lab.run("node-start node1");
    wait_until_nothing_is_left(&lab);
}
