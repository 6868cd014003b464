//! From the first release to this checkout, under writers, and through each mix of the two.

use std::path::Path;

use serde_json::{Value, json};

use crate::changes::request;
use crate::lab::{Lab, NODES, ROOT, check, eventually, text};
use crate::names::{Names, released_binary, released_checkout};
use crate::objects::*;
use crate::snapshots::start_snapshot_controller;
use crate::soak::reports::Reports;
use crate::soak::writers::Writers;
use crate::workloads::*;

/// What `kubectl holdfast` prints, and what the controller and an agent export.
fn names_of(lab: &Lab, binary: &Path) -> Names {
    let parameters = json!({"parameters": {"undeleteWindow": "1h"}});
    lab.apply(&[
        class("named", "WaitForFirstConsumer", parameters),
        claim("named", "named", "16Mi"),
    ]);
    lab.apply(&[on("node1", pod("named", &["named"]))]);
    lab.shell("named", "true");
    let mut names = Names::default();
    let mut add = |name: &str, words: &str| {
        let (Ok(json) | Err(json)) =
            lab.plugin_of(binary, &format!("{name} {words} -o json 2>/dev/null"));
        names.add_fields(name, &serde_json::from_str(&json).unwrap());
    };
    for (name, words) in [("pools", ""), ("volumes", ""), ("describe", "named"), ("doctor", "")] {
        add(name, words);
    }
    lab.run("kubectl delete pod named");
    add("wait", "node1");
    lab.run("kubectl delete pvc named");
    eventually(|| check(lab.list("pv").is_empty(), "the PV is still there"));
    add("undelete", "named");
    lab.stop_retaining();
    for pod in lab.list("pods -n holdfast") {
        let path =
            format!("/api/v1/namespaces/holdfast/pods/{}:9809", text(&pod["metadata"]["name"]));
        // One that is just ending does not answer.
        names.add_metrics(
            &lab.attempt(&format!("kubectl get --raw {path}/proxy/metrics")).unwrap_or_default(),
        );
    }
    names
}

#[test]
fn the_first_releases_json_and_metrics_are_all_there() {
    let lab = Lab::take();
    names_of(&lab, env!("CARGO_BIN_EXE_holdfast").as_ref()).assert_include_released("cluster.txt");
}

fn install_the_release(lab: &Lab) {
    // The release leaves these two to the operator.
    lab.run("kubectl create namespace holdfast");
    lab.run("kubectl label namespace holdfast pod-security.kubernetes.io/enforce=privileged");
    let priorities = ["system-node-critical", "system-cluster-critical"];
    let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": priorities});
    lab.apply(&[json!({
        "apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "by-hand", "namespace": "holdfast"},
        "spec": {"hard": {"pods": "100"}, "scopeSelector": {"matchExpressions": [scope]}},
    })]);
    lab.run(&format!(
        "exec control helm install holdfast {}/charts/holdfast -n holdfast --wait -f {ROOT}/tests/cluster/values.yaml --set image.tag=released",
        released_checkout().display()
    ));
    lab.wait_for_agents();
}

/// Starts a Pod with the claim at `/data`, runs a script there, and ends the Pod.
fn visit(lab: &Lab, node: &str, claim: &str, script: &str) -> String {
    let mut visitor = on(node, pod("visitor", &["data"]));
    visitor["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = claim.into();
    lab.apply(&[visitor]);
    let printed = lab.shell("visitor", script);
    lab.run("kubectl delete pod visitor");
    printed
}

fn made_from(name: &str, source: Value) -> Value {
    with(claim(name, "holdfast", "1Gi"), json!({"spec": {"dataSource": source}}))
}

/// Makes, grows, moves, clones and deletes volumes in both directions, with both plugins looking on.
fn assert_everything_old_works(lab: &Lab) {
    lab.wait_for_agents();
    for [here, there] in [NODES, [NODES[1], NODES[0]]] {
        lab.apply(&[claim("trial", "holdfast-availability", "32Mi")]);
        let written = visit(lab, here, "trial", WRITE);
        request(lab, "trial", "48Mi");
        assert_eq!(visit(lab, there, "trial", READ), written);
        lab.apply(&[made_from("copy", json!({"kind": "PersistentVolumeClaim", "name": "trial"}))]);
        assert_eq!(visit(lab, here, "copy", READ), written);
        eventually(|| check(lab.volume_of("trial")["sizeBytes"] == 48 << 20, "it has not grown"));
        assert!(lab.plugin_of(&released_binary(), "describe trial").unwrap().contains(there));
        lab.run("kubectl delete pvc trial copy");
    }
    eventually(|| {
        let phases = lab.run("kubectl get pv -o jsonpath={.items[*].status.phase}");
        check(phases.split(' ').all(|phase| phase == "Bound"), phases)
    });
}

/// `new_nodes` are those that have both a new agent and a new controller.
fn assert_new_things_work_only_on(lab: &Lab, new_nodes: &[&str]) {
    for node in NODES {
        let name = format!("inodes-{node}-{}", new_nodes.len());
        let extra = with(only_on(node), json!({"parameters": {"bytesPerInode": "4Ki"}}));
        lab.apply(&[class(&name, "Immediate", extra), claim(&name, &name, "16Mi")]);
        let said = lab.plugin(&format!("wait {node} --to-wipe --timeout 1s")).unwrap_err();
        if new_nodes.contains(&node) {
            lab.wait(&format!("pvc/{name}"), "/status/phase", "Bound");
        } else {
            lab.wait_for_event(&name, "ProvisioningFailed", "bytesPerInode");
        }
        assert_eq!(said.contains("upgrade Holdfast"), !new_nodes.contains(&node), "{said}");
        lab.run(&format!("kubectl delete pvc {name}"));
    }
}

fn replace_agent(lab: &Lab, node: &str) {
    let name = lab.agent_pod(node)["metadata"]["name"].take();
    lab.run(&format!("kubectl -n holdfast delete pod {}", text(&name)));
}

#[track_caller]
fn wait_for_tags(lab: &Lab, component: &str, expected: [&str; 2]) {
    eventually(|| {
        let mut pods =
            lab.list(&format!("pods -n holdfast -l app.kubernetes.io/component={component}"));
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        let tag = |pod| text(pod).rsplit(':').next().unwrap();
        let tags: Vec<_> =
            pods.iter().map(|pod| tag(&pod["spec"]["containers"][0]["image"])).collect();
        check(tags == expected, tags)
    });
}

#[test]
#[ignore = "`cargo xtask upgrade-test` builds the release and runs this"]
fn upgrade_the_chart_under_writers() {
    let lab = Lab::take_bare();
    install_the_release(&lab);
    let released_names = names_of(&lab, &released_binary());
    lab.empty();

    let (_snapshots, reports) = (start_snapshot_controller(&lab), Reports::listen(&lab));
    let writers = Writers::start(&lab, &reports);
    let careful =
        class("careful", "WaitForFirstConsumer", json!({"parameters": {"undeleteWindow": "1h"}}));
    lab.apply(&[
        careful,
        claim("gone", "careful", "32Mi"),
        claim("data", "holdfast-availability", "32Mi"),
    ]);
    lab.apply(&[block_claim("raw", "16Mi"), on("node1", block_pod("raw", "raw"))]);
    let raw = "head -c 1048576 /dev/raw | sha256sum";
    let on_raw = lab
        .shell("raw", &format!("dd if=/dev/urandom of=/dev/raw bs=4k count=256 conv=fsync; {raw}"));
    let deleted = visit(&lab, "node2", "gone", WRITE);
    lab.run("kubectl delete pvc gone");
    let superseded = visit(&lab, "node1", "data", WRITE);
    let snapshotted = visit(&lab, "node2", "data", WRITE);
    lab.apply_text(include_str!("../../examples/snapshot.yaml"));
    lab.run(
        "kubectl wait --for=jsonpath={.status.readyToUse}=true volumesnapshot/data --timeout=120s",
    );
    let current = visit(&lab, "node2", "data", WRITE);
    let [old_copy] = &quarantined_on(&lab, "node1").unwrap()[..] else { panic!("no old copy") };
    let containers = || {
        let status = |pod: Value| pod["status"]["containerStatuses"][0]["containerID"].to_string();
        lab.list("pods").into_iter().map(status).collect::<Vec<_>>()
    };
    let before = containers();

    lab.run("kubectl -n holdfast rollout pause deployment/holdfast-controller");
    lab.run(&format!(
        "exec control helm upgrade holdfast {ROOT}/charts/holdfast -n holdfast --reuse-values --set image.tag=dev,node.updateStrategy.type=OnDelete"
    ));
    replace_agent(&lab, "node2");
    wait_for_tags(&lab, "node", ["released", "dev"]);
    assert_everything_old_works(&lab);
    assert_new_things_work_only_on(&lab, &[]);
    wait_for_tags(&lab, "controller", ["released"; 2]);

    lab.run("kubectl -n holdfast rollout resume deployment/holdfast-controller");
    wait_for_tags(&lab, "controller", ["dev"; 2]);
    assert_everything_old_works(&lab);
    assert_new_things_work_only_on(&lab, &["node2"]);

    replace_agent(&lab, "node1");
    wait_for_tags(&lab, "node", ["dev"; 2]);
    lab.wait_for_agents();
    assert_new_things_work_only_on(&lab, &NODES);
    assert_eq!(containers(), before, "a workload has been restarted");
    assert_eq!(lab.findings(), [] as [Value; 0]);
    let offers = lab.list("csistoragecapacities -n holdfast");
    assert!(
        !json!(offers).to_string().contains("holdfast.csi/pool-"),
        "the release's offers are left"
    );

    writers.verify();
    lab.run("kubectl delete pod raw");
    lab.apply(&[block_pod("raw", "raw")]);
    assert_eq!(lab.shell("raw", raw), on_raw);
    lab.plugin("undelete gone").unwrap();
    lab.plugin(&format!("undelete {} --claim older", text(&old_copy["id"]))).unwrap();
    for (node, claim, sum) in [
        ("node1", "data", current),
        ("node1", "restored", snapshotted),
        ("node1", "older", superseded),
        ("node2", "gone", deleted),
    ] {
        assert_eq!(visit(&lab, node, claim, READ), sum, "{claim}");
    }
    lab.run("kubectl delete volumesnapshot data --timeout=120s");
    lab.stop_retaining();
    released_names.assert_are_the_released("cluster.txt");
}
