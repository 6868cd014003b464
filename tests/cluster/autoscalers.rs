//! What Karpenter and cluster-autoscaler read: a Node's annotations, and the room on a new node.

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually};
use crate::objects::*;
use crate::workloads::*;

const KARPENTER: &str = "karpenter.sh/do-not-disrupt";
const AUTOSCALER: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

#[track_caller]
fn wait_for_annotations(lab: &Lab, node: &str, wanted: [Option<&str>; 2]) {
    eventually(|| {
        let all = lab.get(&format!("node/{node}"))["metadata"]["annotations"].take();
        check([KARPENTER, AUTOSCALER].map(|key| all[key].as_str()) == wanted, &all)
    });
}

#[test]
fn a_node_is_kept_while_it_holds_data_and_anothers_annotation_stays() {
    let lab = Lab::take();
    wait_for_annotations(&lab, "node1", [None, None]);
    lab.run(&format!("kubectl annotate node node1 {KARPENTER}=true"));
    let template = json!({"volumeClaimTemplate": {"spec": claim("", "holdfast", "64Mi")["spec"]}});
    let volumes = json!({"spec": {"volumes": [{"name": "scratch", "ephemeral": template}]}});
    lab.apply(&[on("node2", with(pod("scratch", &["scratch"]), volumes))]);
    lab.shell("scratch", "true");
    lab.apply(&[class("first", "Immediate", only_on("node1")), claim("data", "first", "64Mi")]);
    wait_for_annotations(&lab, "node1", [Some("true"); 2]);
    wait_for_annotations(&lab, "node2", [None, None]);
    lab.run("kubectl delete pvc data");
    wait_for_annotations(&lab, "node1", [Some("true"), None]);

    lab.run(&format!("kubectl annotate node node1 {KARPENTER}-"));
    lab.apply(&[claim("data", "first", "64Mi")]);
    wait_for_annotations(&lab, "node1", [Some("true"); 2]);
    lab.helm_upgrade(&["--set", "autoscaling.protectNodes=false"]);
    wait_for_annotations(&lab, "node1", [None, None]);
    lab.helm_upgrade(&[]);
}

#[test]
fn a_pod_leaves_a_new_node_that_gets_no_agent() {
    let lab = Lab::take();
    start_on_node1(&lab, &[stateful_set("cache", "holdfast-availability")]);
    let written = lab.shell("cache-0", WRITE);
    lab.run("kubectl cordon node1 node2");
    // With no label for its system, the node is no DaemonSet's. It stays ready while its Lease is renewed.
    let room = json!({"pods": "10", "cpu": "1", "memory": "1Gi"});
    let status = json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
    lab.apply(&[
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "bare"}, "status": status}),
    ]);
    let renew = || {
        let now = humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string();
        let metadata = json!({"name": "bare", "namespace": "kube-node-lease"});
        lab.apply(&[json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {"renewTime": now}})]);
    };
    renew();
    lab.run("kubectl uncordon node1");
    lab.run("kubectl taint node node1 busy=true:NoSchedule");
    lab.run("kubectl delete pod cache-0");
    lab.wait("pod/cache-0", "/spec/nodeName", "bare");
    lab.run("kubectl taint node node1 busy-");
    lab.run("kubectl uncordon node2");
    eventually(|| {
        renew();
        check(lab.get("pod/cache-0")["metadata"]["deletionTimestamp"].is_string(), "the Pod stays")
    });
    // A kubelet would confirm that.
    lab.run("kubectl delete pod cache-0 --force");
    assert_eq!(lab.shell("cache-0", READ), written);
    assert!(lab.plugin("doctor --node bare").unwrap_err().contains("no agent runs on the node"));
    lab.run("kubectl delete node bare");
}

/// Cluster-autoscaler runs the scheduler's own filters on a template, so the scheduler stands in.
#[test]
fn the_scheduler_finds_room_on_a_template_node_and_on_no_other_without_a_pool() {
    let lab = Lab::take();
    let room = json!({"pods": "10", "cpu": "1", "memory": "1Gi"});
    lab.apply(&[json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "template", "labels": {"kubernetes.io/hostname": "template"}},
        "status": {"capacity": room, "allocatable": room},
    })]);
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    lab.apply(&[
        claim("data", "holdfast", "1Gi"),
        on("template", with(pod("data", &["data"]), tolerant)),
    ]);
    lab.wait_for_event("data", "FailedScheduling", "did not have enough free storage");
    lab.run("kubectl label node template cluster-autoscaler.kubernetes.io/template-node=true");
    let selected = "/metadata/annotations/volume.kubernetes.io~1selected-node";
    let outcome: Value = lab.wait("pvc/data", selected, "template");
    lab.run("kubectl delete pod/data node/template");
    assert_eq!(outcome["status"]["phase"], "Pending");
}
