//! Snapshots and clones across nodes, with Kubernetes' own snapshot-controller.

pub mod backups;

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::lab::{Beside, Lab, check, eventually, text};
use crate::objects::*;

/// The CRDs come only now, long after Holdfast's controller has started.
pub fn start_snapshot_controller(lab: &Lab) -> Beside {
    let directory = PathBuf::from(std::env::var_os("HOLDFAST_TEST_SNAPSHOTTER").unwrap());
    let program = directory.join("snapshot-controller");
    // `cargo xtask cluster-test` builds it meanwhile, and says so if that fails.
    while !program.exists() {
        assert!(!directory.join("failed").exists(), "the snapshot-controller did not build");
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    lab.run(&format!("kubectl apply -k {}", directory.join("crd").display()));
    lab.run("kubectl wait --for=condition=Established crd --all");
    let config = lab.run("exec control printenv KUBECONFIG");
    Beside::start(
        &[
            program.to_str().unwrap(),
            "--kubeconfig",
            &config,
            "--retry-interval-max=10s",
            "--feature-gates=CSIVolumeGroupSnapshot=true",
        ],
        &directory,
    )
}

fn made_from(name: &str, size: &str, source: Value) -> Value {
    with(claim(name, "holdfast", size), json!({"spec": {"dataSource": source}}))
}

fn checksum(lab: &Lab, name: &str) -> String {
    lab.shell(name, &format!("cd /{name}; sha256sum file"))
}

/// Starts a Pod on node2, and kills the agent on `victim` while the Pod's volume is being filled.
fn copy_despite_a_kill(lab: &Lab, claim: Value, victim: &str) {
    let (name, agent) = (text(&claim["metadata"]["name"]).to_owned(), lab.agent_pod(victim));
    let watch = format!(
        "until grep -lE 'copiedBytes.: [1-9]' {}/var/lib/holdfast/records/*/*.json 2>/dev/null; do sleep 0.02; done",
        lab.run("root node2")
    );
    lab.apply(&[claim, on("node2", pod(&name, &[&name]))]);
    let first_try = Command::new("timeout").args(["120", "sh", "-c", &watch]).output().unwrap();
    lab.kill(&agent);
    assert!(first_try.status.success(), "no copy began");
    lab.wait(&format!("pvc/{name}"), "/status/phase", "Bound");
    let volume = lab.volume_of(&name);
    assert_eq!(volume["node"], "node2");
    assert!(
        !String::from_utf8_lossy(&first_try.stdout).contains(text(&volume["id"])),
        "the kill came too late"
    );
}

#[test]
fn a_snapshot_is_restored_and_a_claim_cloned_on_another_node_also_when_agents_die() {
    let lab = Lab::take();
    let _controller = start_snapshot_controller(&lab);
    lab.apply(&[claim("data", "holdfast", "1Gi"), on("node1", pod("data", &["data"]))]);
    lab.shell("data", "cd /data; head -c 8000000 /dev/urandom >part; for n in $(seq 50); do cat part; done >file; sync file");
    let written = checksum(&lab, "data");

    // The lab's disks have no reflinks, so the copies of this volume are made in rounds.
    lab.shell("data", "while sleep 0.01; do date >/data/clock; sync /data/clock; done </dev/null >/dev/null 2>&1 &");
    let id = text(&lab.volume_of("data")["id"]).to_owned();
    let shown = lab.holdfast("node1", &format!("volume show {id}")).unwrap();
    assert_eq!(shown["changedBlocks"]["method"], "tracking", "{shown}");

    let pool = format!("{}/var/lib/holdfast", lab.run("root node1"));
    let (image, aside) = (format!("{pool}/thick/{id}.img"), format!("{pool}/aside"));
    std::fs::rename(&image, &aside).unwrap();
    lab.apply_text(include_str!("../../../examples/snapshot.yaml"));
    eventually(|| {
        let status = lab.get("volumesnapshot/data")["status"].to_string();
        check(status.contains("storage is missing"), status)
    });
    std::fs::rename(&aside, &image).unwrap();
    lab.run(
        "kubectl wait --for=jsonpath={.status.readyToUse}=true volumesnapshot/data --timeout=120s",
    );

    lab.apply(&[pod("restored", &["restored"])]);
    let preferred = lab.get("pod/restored")["spec"]["affinity"].to_string();
    assert!(preferred.contains(text(&lab.default_pool("node1")["uuid"])), "{preferred}");
    let snapshot =
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "data"});
    copy_despite_a_kill(&lab, made_from("far", "2Gi", snapshot), "node2");
    assert_eq!(
        ["far", "restored"].map(|name| checksum(&lab, name)),
        [&written; 2].map(String::clone)
    );
    assert!(lab.shell("far", "df -m /far | awk 'END { print $2 }'").parse::<u32>().unwrap() > 1900);
    let source = json!({"kind": "PersistentVolumeClaim", "name": "data"});
    copy_despite_a_kill(&lab, made_from("clone", "1Gi", source), "node1");
    assert_eq!(checksum(&lab, "clone"), written);

    // Two clones of a source that takes one reader at a time, and a clone of a claim of the same Pod.
    let of = |name: &str| json!({"kind": "PersistentVolumeClaim", "name": name});
    lab.apply(&[
        claim("new", "holdfast", "16Mi"),
        made_from("one", "16Mi", of("new")),
        made_from("two", "16Mi", of("new")),
        on("node2", pod("all", &["new", "one", "two"])),
    ]);
    assert_eq!(lab.shell("all", "find /new /one /two | xargs"), "/new /one /two");

    let [listed] = &lab.plugin_json("snapshots --node node1").unwrap()[..] else { panic!() };
    assert_eq!([&listed["name"], &listed["sourceClaim"]], ["data", "default/data"]);
    assert!(lab.plugin_json("snapshots --node node2").unwrap().is_empty());

    // A content that names an existing snapshot is deleted before anything has given it a status.
    let source = format!("snapshot create {} by-hand", text(&lab.volume_of("data")["id"]));
    let by_hand = lab.holdfast("node1", &source).unwrap();
    lab.apply(&[json!({
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshotContent",
        "metadata": {
            "name": "by-hand",
            "annotations": {"snapshot.storage.kubernetes.io/volumesnapshot-being-deleted": "yes"},
            "finalizers": ["snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"],
        },
        "spec": {
            "driver": "nobody",
            "deletionPolicy": "Delete",
            "source": {"snapshotHandle": by_hand["id"]},
            "volumeSnapshotRef": {"namespace": "default", "name": "by-hand"},
        },
    })]);
    lab.run("kubectl delete volumesnapshotcontent by-hand --wait=false");
    lab.run(r#"kubectl patch volumesnapshotcontent by-hand --type=merge -p {"spec":{"driver":"holdfast.csi"}}"#);

    lab.run("kubectl delete volumesnapshot data --timeout=120s");
    eventually(|| {
        check(lab.holdfast("node1", "snapshot list")? == json!([]), "the snapshot is still there")
    });
    eventually(|| {
        check(lab.list("volumesnapshotcontents").is_empty(), "the content is still there")
    });
}
