//! Availability volumes follow their Pods, and durability volumes wait for their disks.

use serde_json::json;

use crate::changes::attributes;
use crate::lab::{Lab, NODES, check, eventually, text};
use crate::objects::*;
use crate::workloads::*;

#[test]
fn one_current_copy_follows_its_pod_there_and_back() {
    let lab = Lab::take();
    start_on_node1(
        &lab,
        &[stateful_set("cache", "holdfast-availability"), stateful_set("durable", "holdfast")],
    );
    let written = lab.shell("cache-0", WRITE);
    assert!(lab.plugin("wait node1 --timeout 1s").unwrap_err().contains("still in use"));
    drain(&lab, "node1");
    let said = lab.plugin("wait node1").unwrap();
    assert!(
        said.contains("data-durable-0 stays") && said.contains("node1 is safe to switch off"),
        "{said}"
    );
    runs_on(&lab, "cache", "node2");
    assert_eq!(lab.shell("cache-0", READ), written);
    lab.wait_for_event("data-cache-0", "VolumeMoving", "copying from node1 to node2");

    let newest = lab.shell("cache-0", WRITE);
    lab.patch(
        "pvc/data-cache-0",
        json!({"spec": {"resources": {"requests": {"storage": "1200Mi"}}}}),
    );
    lab.wait_for_event("data-cache-0", "FileSystemResizeRequired", "");
    lab.run("kubectl uncordon node1");
    drain(&lab, "node2");
    runs_on(&lab, "cache", "node1");
    lab.run("kubectl uncordon node2");
    assert_eq!(lab.shell("cache-0", READ), newest);
    assert_eq!(lab.volume_of("data-cache-0")["sizeBytes"], 1200 << 20);
    for node in ["node1", "node2"] {
        eventually(|| quarantined_on(&lab, node).and_then(|kept| check(kept.len() == 1, kept)));
    }
}

#[test]
fn a_rolling_update_completes_and_a_pod_leaves_a_node_that_has_no_room() {
    let lab = Lab::take();
    let on_node2 = json!({"weight": 100, "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node2"]}]}});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": vec![on_node2; 5]}});
    let template = with(pod("", &["data"]), json!({"spec": {"affinity": affinity}}));
    lab.run("kubectl cordon node2");
    lab.apply(&[
        claim("data", "holdfast-availability", "2Gi"),
        workload("Deployment", "web", template),
    ]);
    let written = lab.shell("deploy/web", WRITE);
    lab.run("kubectl uncordon node2");
    lab.run("kubectl rollout restart deploy/web");
    lab.run("kubectl rollout status deploy/web --timeout=120s");
    runs_on(&lab, "web", "node1");

    lab.fill("node2", 1 << 30);
    lab.run("kubectl delete pods -l app=web");
    lab.wait_for_event("data", "VolumeMoveRefused", "node2 cannot take the volume");
    runs_on(&lab, "web", "node1");
    assert_eq!(lab.shell("deploy/web", READ), written);
}

#[test]
fn never_destroy_on_a_guess_when_a_node_loses_its_power_and_returns() {
    let lab = Lab::take();
    let classes = [
        impatient("impatient", json!({})),
        impatient("impatient-cache", json!({"failoverMode": "availability"})),
    ];
    let sets = [
        stateful_set("cache", "impatient-cache"),
        stateful_set("durable", "impatient"),
        stateful_set("abandoned", "impatient"),
    ];
    start_on_node1(&lab, &[&classes[..], &sets].concat());
    let [cached, durable, _] =
        ["cache-0", "durable-0", "abandoned-0"].map(|pod| lab.shell(pod, WRITE));
    assert!(
        lab.plugin("abandon data-durable-0 --yes").unwrap_err().contains("its node is not silent")
    );
    lab.run("node-stop node1");

    runs_on(&lab, "cache", "node2");
    assert_eq!(lab.shell("cache-0", "ls -A /data"), "");
    lab.wait_for_event("data-cache-0", "VolumeEmptied", "restarts empty on node2");
    lab.wait_for_event("data-durable-0", "VolumeNodeLost", "waits until its disks return");
    assert!(
        lab.plugin("abandon data-abandoned-0 </dev/null")
            .unwrap_err()
            .contains("nothing was changed")
    );
    lab.plugin("abandon data-abandoned-0 --yes").unwrap();
    runs_on(&lab, "abandoned", "node2");
    eventually(|| check(lab.list("pv").len() == 3, "the abandoned claim's PV is still there"));
    assert_eq!(lab.get("pod/durable-0")["spec"]["nodeName"], "node1");

    lab.run("node-start node1");
    assert_eq!(lab.shell("durable-0", READ), durable);
    let kept = eventually(|| {
        quarantined_on(&lab, "node1").and_then(|kept| check(kept.len() == 2, &kept).map(|()| kept))
    });
    let old_cache =
        kept.iter().find(|volume| volume["workload"]["pvc/name"] == "data-cache-0").unwrap();
    let (id, place) = (text(&old_cache["id"]), "/var/lib/kubelet/old");
    lab.holdfast("node1", &format!("volume undelete {id}")).unwrap();
    lab.holdfast("node1", &format!("volume mount {id} {place}")).unwrap();
    assert_eq!(
        lab.run(&format!("exec node1 sha256sum {place}/file")).replace(place, "/data"),
        cached
    );
    lab.holdfast("node1", &format!("volume unmount {id}")).unwrap();
    lab.holdfast("node1", &format!("volume delete {id}")).unwrap();
}

#[test]
fn never_destroy_on_a_guess_when_a_node_is_deleted_and_registers_again() {
    let lab = Lab::take();
    start_on_node1(&lab, &[stateful_set("cache", "holdfast-availability")]);
    let written = lab.shell("cache-0", WRITE);
    lab.run("stop-kubelet node1");
    lab.run("kubectl delete node node1");
    lab.run("kubectl delete pod cache-0 --force");
    lab.wait_for_event("cache-0", "FailedMount", "the node that has the volume is silent");
    let can_modify = lab.has_attributes_classes();
    if can_modify {
        lab.apply(&[attributes("patient", json!({"lostAfter": "1h"}))]);
        lab.patch("pvc/data-cache-0", json!({"spec": {"volumeAttributesClassName": "patient"}}));
        lab.wait("pvc/data-cache-0", "/status/currentVolumeAttributesClassName", "patient");
    }

    lab.run("start-kubelet node1");
    runs_on(&lab, "cache", "node2");
    assert_eq!(lab.shell("cache-0", READ), written);
    let volume = lab
        .holdfast("node2", &format!("volume show {}", text(&lab.volume_of("data-cache-0")["id"])))
        .unwrap();
    assert_eq!(volume["parameters"]["lostAfter"].as_str(), can_modify.then_some("1h"));
}

#[test]
fn never_destroy_on_a_guess_when_most_nodes_fall_silent_together() {
    let lab = Lab::take();
    let class = impatient("impatient-cache", json!({"failoverMode": "availability"}));
    start_on_node1(&lab, &[class, stateful_set("cache", "impatient-cache")]);
    let (written, pod) = (lab.shell("cache-0", WRITE), lab.get("pod/cache-0"));
    for node in NODES {
        lab.run(&format!("stop-kubelet {node}"));
    }
    lab.wait_for_event("data-cache-0", "VolumeNodeSilent", "so are or were most nodes");
    assert_eq!(lab.get("pod/cache-0")["metadata"]["uid"], pod["metadata"]["uid"]);
    assert!(lab.get("pod/cache-0")["metadata"]["deletionTimestamp"].is_null());
    for node in NODES {
        lab.run(&format!("start-kubelet {node}"));
    }
    lab.run("kubectl wait --for=condition=Ready nodes --all --timeout=120s");
    assert_eq!(lab.shell("cache-0", READ), written);
    assert!(lab.list("events --field-selector reason=VolumeEmptied").is_empty());
}

#[test]
fn one_current_copy_is_written_when_a_node_with_fence_after_is_cut_off() {
    let lab = Lab::take();
    let fenced = impatient("fenced", json!({"failoverMode": "availability", "fenceAfter": "6s"}));
    start_on_node1(&lab, &[fenced, stateful_set("cache", "fenced")]);
    lab.shell(
        "cache-0",
        "(while date +%s >>/data/times && sync /data/times; do sleep 0.2; done) >/dev/null 2>&1 &",
    );
    let times = || {
        lab.try_run(
            &[
                "exec",
                "node1",
                "sh",
                "-c",
                "cat /var/lib/kubelet/plugins/kubernetes.io/csi/*/*/globalmount/times",
            ],
            "",
        )
    };
    // While it is confirmed, it is written for longer than fenceAfter.
    eventually(|| check(times()?.lines().count() > 40, "too few writes"));
    lab.run("partition node1");

    runs_on(&lab, "cache", "node2");
    let last_write: u64 = times().unwrap().lines().last().unwrap().parse().unwrap();
    let takeover =
        lab.list("events --field-selector reason=VolumeEmptied")[0]["firstTimestamp"].take();
    assert!(
        std::time::UNIX_EPOCH + std::time::Duration::from_secs(last_write)
            < humantime::parse_rfc3339(text(&takeover)).unwrap()
    );
    lab.run("heal node1");
    eventually(|| {
        check(quarantined_on(&lab, "node1")?.len() == 1, "the old copy is not in quarantine")
    });
}
