//! Synced data outlives whatever happens to Holdfast and to the node.

use serde_json::Value;

use crate::lab::{Lab, check, eventually};
use crate::objects::*;

/// Each Pod, and where it keeps its data.
const PLACES: [(&str, &str); 3] =
    [("files", "/ext4/file"), ("files", "/xfs/file"), ("raw", "/dev/raw")];

fn pods() -> [Value; 2] {
    [pod("files", &["ext4", "xfs"]), block_pod("raw", "raw")].map(|pod| on("node1", pod))
}

fn start(lab: &Lab) {
    lab.apply(&[
        xfs_class(),
        claim("ext4", "holdfast", "1Gi"),
        claim("xfs", "xfs", "1Gi"),
        block_claim("raw", "64Mi"),
    ]);
    lab.apply(&pods());
}

fn checksums(lab: &Lab) -> [String; 3] {
    PLACES.map(|(pod, path)| {
        lab.shell(pod, &format!("test -e {path}; head -c 1048576 {path} | sha256sum"))
    })
}

/// In the Pods that live through `disturb`, and then in new ones.
fn assert_survives(lab: &Lab, disturb: impl FnOnce()) {
    for (pod, path) in PLACES {
        lab.shell(pod, &format!("dd if=/dev/urandom of={path} bs=4k count=256 conv=fsync"));
    }
    let written = checksums(lab);
    disturb();
    assert_eq!(checksums(lab), written);
    lab.run("kubectl delete pods files raw --timeout=120s");
    lab.apply(&pods());
    assert_eq!(checksums(lab), written);
}

#[test]
fn workloads_outlive_holdfast_when_it_is_killed_or_upgraded_under_writes() {
    let lab = Lab::take();
    start(&lab);
    assert_survives(&lab, || {
        lab.run("restart-kubelet node1");
        lab.kill(&lab.agent_pod("node1"));
    });
    assert_survives(&lab, || {
        let writer = "while [ ! -e /ext4/stop ]; do
            n=$((n + 1)); head -c 4096 /dev/urandom >/xfs/$n; sync /xfs/$n; sha256sum /xfs/$n >>/ext4/sums; sleep 0.1
        done; touch /ext4/ended-well";
        lab.shell("files", &format!("sh -ec '{writer}' >/dev/null 2>&1 &"));
        let written = || lab.shell("files", "wc -l </ext4/sums").parse::<u32>().unwrap();
        let (before, old_agent) = (written(), lab.agent_pod("node1"));
        lab.helm_upgrade(&["--set", "logLevel=debug"]);
        assert_ne!(lab.agent_pod("node1")["metadata"]["uid"], old_agent["metadata"]["uid"]);
        assert!(written() > before);
        lab.shell("files", "touch /ext4/stop; timeout 60 sh -c 'until [ -e /ext4/ended-well ]; do sleep 0.1; done'");
    });
    lab.shell("files", "sha256sum -c /ext4/sums");
}

#[test]
fn workloads_outlive_holdfast_through_a_power_cut_with_no_controller() {
    let lab = Lab::take();
    start(&lab);
    lab.run("kubectl wait --for=condition=Ready pods --all --timeout=120s");
    lab.helm_upgrade(&["--set", "controller.replicas=0"]);
    let controllers = "pods -n holdfast -l app.kubernetes.io/component=controller";
    eventually(|| check(lab.list(controllers).is_empty(), "a controller still runs"));
    assert!(lab.plugin("describe xfs").unwrap().contains("controller does not answer"));
    assert_survives(&lab, || {
        drop(["node-stop node1", "node-start node1"].map(|verb| lab.run(verb)))
    });
    lab.helm_upgrade(&[]);
}

#[test]
fn the_examples_work_and_the_plugin_shows_them() {
    let lab = Lab::take();
    lab.apply_text(include_str!("../../examples/statefulset.yaml"));
    lab.apply_text(include_str!("../../examples/scratch.yaml"));
    lab.wait("pod/scratch", "/status/phase", "Succeeded");
    assert!(lab.run("kubectl logs scratch").contains("/dev/loop"));
    let scratch = lab.volume_of("scratch-scratch");
    lab.run("kubectl delete pod scratch");
    eventually(|| {
        check(
            lab.plugin_json("volumes")?.iter().all(|other| other["id"] != scratch["id"]),
            &scratch,
        )
    });

    lab.shell("database-1", "dd if=/dev/zero of=/data/table bs=1M count=100 conv=fsync");
    let (data, node) =
        (lab.volume_of("data-database-1"), lab.get("pod/database-1")["spec"]["nodeName"].take());
    assert_eq!((&data["node"], &lab.volume_of("wal-database-1")["node"]), (&node, &node));
    assert!((100 << 20..120 << 20).contains(&data["usedBytes"].as_u64().unwrap()), "{data}");
    let table = lab.plugin("volumes -n default").unwrap();
    let row = table.lines().find(|row| row.contains("data-database-1")).unwrap();
    let cells: Vec<_> = row.split_whitespace().collect();
    assert_eq!(
        [&cells[2..5], &cells[6..]].concat(),
        [node.as_str().unwrap(), "default", "2Gi", "ext4", "durability", "Bound", "ok", "-", "-"]
    );
    assert!(lab.plugin("describe nothing").unwrap_err().contains("there is no claim"));
}
