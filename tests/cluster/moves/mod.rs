//! Moves that an operator asks for, and those that a drain causes.

mod drains;
mod faults;
mod postgres;
pub mod writer;

use serde_json::{Value, json};

use self::writer::Writer;
use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;
use crate::workloads::*;

#[track_caller]
fn assert_refused(lab: &Lab, words: &str, why: &str) {
    let said = lab.plugin(words).unwrap_err();
    assert!(said.contains(why), "{words}: {said}");
}

/// No claim is lost, no PV is released or retained, no Pod is gated, and each volume has one copy.
#[track_caller]
pub fn wait_until_settled(lab: &Lab) {
    eventually(|| {
        let left = lab.list("configmaps -n holdfast -l holdfast.csi/document");
        check(left.is_empty(), left)?;
        for object in lab.list("pv,pvc") {
            let is_retained = object["spec"]["persistentVolumeReclaimPolicy"] == "Retain";
            check(object["status"]["phase"] == "Bound" && !is_retained, object)?;
        }
        let pods = lab.list("pods");
        check(pods.iter().all(|pod| pod["spec"]["schedulingGates"].is_null()), pods)?;
        let rows = lab.plugin_json("volumes")?;
        let is_right = |row: &Value| {
            row["state"] == "quarantined"
                || (row["state"] == "ready" && row["claim"].is_string() && row["healthy"] == true)
        };
        check(rows.iter().all(is_right), rows)
    });
}

fn volume_of(lab: &Lab, claim: &str) -> Value {
    lab.get(&format!("pv/{}", text(&lab.get(&format!("pvc/{claim}"))["spec"]["volumeName"])))
}

fn refuses_before_anything_is_stopped(lab: &Lab) {
    assert_refused(lab, "move data-db-0 --to nod2", "did you mean node2?");
    assert_refused(lab, "move data-db-0 --to-pool fats", "is not a pool of this node");
    assert_refused(lab, "move data-db-0 --cancel", "is not being moved");
    assert!(lab.plugin("move data-db-0 --to node1").unwrap().contains("already"));
    lab.run("kubectl taint node node2 dedicated=other:NoSchedule");
    assert_refused(
        lab,
        "move data-db-0",
        "node2: the Pod db-0 does not tolerate the taint dedicated",
    );
    lab.run("kubectl taint node node2 dedicated-");
    lab.wait_for_event("data-db-0", "VolumeMoveFailed", "does not tolerate");

    lab.fill("node2", 100 << 20);
    eventually(|| {
        lab.plugin("move data-db-0 --to node2").map_or_else(
            |said| check(said.contains("it has room for"), said),
            |said| panic!("{said}"),
        )
    });
    let filler = text(&lab.volume_of("filler")["id"]).to_owned();
    lab.holdfast("node2", &format!("volume delete {filler} --quarantine")).unwrap();
    assert_refused(lab, "move data-db-0", "`kubectl holdfast purge`");
    lab.holdfast("node2", &format!("volume delete {filler} --purge")).unwrap();
    lab.run("kubectl delete pvc filler");
    eventually(|| {
        check(lab.default_pool("node2")["availableBytes"].as_u64() > Some(1 << 30), "it is full")
    });
}

fn takes_a_request_while_the_claim_keeps_changing(lab: &Lab) {
    let change = |count: u32| {
        let metadata = json!({"name": "data-db-0", "annotations": {"count": count.to_string()}});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata})
            .to_string()
    };
    let changes: String = (0..1000).map(change).collect();
    // The writer has a time limit, so that it does not outlast the plugin's retries on a slow
    // machine. `cat` reads the input that is left, so that writing it does not fail.
    let script = "timeout 5 kubectl apply --server-side --field-manager=other -f - || test $? = 124
                  cat >/dev/null";
    let apply = ["exec", "control", "sh", "-ec", script];
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| lab.try_run(&apply, &changes).unwrap());
        eventually(|| {
            let claim = lab.get("pvc/data-db-0");
            let has_begun = claim["metadata"]["annotations"]["count"].is_string();
            check(has_begun || writer.is_finished(), claim)
        });
        assert!(lab.plugin("move data-db-0 --to node1").unwrap().contains("already"));
    });
}

fn honours_a_budget_and_can_be_cancelled(lab: &Lab) {
    let spec = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": "db"}}});
    lab.apply(&[json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"}, "spec": spec})]);
    lab.run("kubectl annotate pvc data-db-0 holdfast.csi/move-to=Node2");
    let described = lab.wait_for_plugin("describe raw-db-0", "disruption budget");
    assert!(described.contains("copying from node1 to node2: 128Mi of 128Mi"), "{described}");
    let metrics: String =
        (lab.list("pods -n holdfast -l app.kubernetes.io/component=controller").iter())
            .map(|pod| {
                lab.run(&format!(
                    "kubectl get --raw /api/v1/namespaces/holdfast/pods/{}:9809/proxy/metrics",
                    text(&pod["metadata"]["name"])
                ))
            })
            .collect();
    assert!(metrics.contains("to=\"node2\",phase=\"Copying\"} 134217728"), "{metrics}");
    assert_refused(lab, "move raw-db-0 --to node2", "is being moved already");
    assert!(lab.plugin("move raw-db-0 --cancel").unwrap().contains("was cancelled"));
    lab.run("kubectl delete pdb db");
    wait_until_settled(lab);
}

#[test]
fn promise_8_a_running_pods_volumes_move_to_a_node_and_to_a_pool_and_mount_with_no_controller() {
    let lab = Lab::take();
    lab.apply(&[class("noatime", "WaitForFirstConsumer", json!({"mountOptions": ["noatime"]}))]);
    let writer = Writer::start(&lab, "db", ["noatime", "holdfast"]);
    let first_pod = lab.get("pod/db-0")["metadata"]["uid"].take();
    refuses_before_anything_is_stopped(&lab);
    takes_a_request_while_the_claim_keeps_changing(&lab);
    honours_a_budget_and_can_be_cancelled(&lab);
    assert_eq!(lab.get("pod/db-0")["metadata"]["uid"], first_pod);

    let name = text(&volume_of(&lab, "data-db-0")["metadata"]["name"]).to_owned();
    lab.run(&format!("kubectl label pv {name} team=shop"));
    let before = volume_of(&lab, "data-db-0");
    assert_eq!(lab.plugin("move data-db-0").unwrap(), "data-db-0: moved from node1 to node2.");
    writer.goes_on("node2");
    wait_until_settled(&lab);
    let mut after = volume_of(&lab, "data-db-0");
    assert!(
        after["spec"]["nodeAffinity"]
            .to_string()
            .contains(text(&lab.default_pool("node2")["uuid"]))
    );
    after["spec"]["nodeAffinity"] = before["spec"]["nodeAffinity"].clone();
    assert_eq!(
        (&after["spec"], &after["metadata"]["labels"]),
        (&before["spec"], &before["metadata"]["labels"])
    );

    let moved: Value =
        serde_json::from_str(&lab.plugin("move data-db-0 --to-pool extra -o json").unwrap())
            .unwrap();
    assert_eq!((&moved["phase"], &moved["to"]), (&json!("Moved"), &json!("node2")));
    writer.goes_on("node2");
    assert_eq!(
        ["data-db-0", "raw-db-0"].map(|claim| lab.volume_of(claim)["pool"].take()),
        ["extra", "default"]
    );
    wait_until_settled(&lab);
    // The lab's kernel may lack features that have nothing to do with moves.
    let (Ok(said) | Err(said)) = lab.plugin("doctor --node node2");
    let is_answer = said == "No findings." || said.starts_with("Finding:");
    let counts = ["Finding:", "missing-kernel-feature"].map(|word| said.matches(word).count());
    assert!(is_answer && counts[0] == counts[1], "{said}");

    lab.run("kubectl -n holdfast scale deployment holdfast-controller --replicas=0");
    lab.run("kubectl -n holdfast wait --for=delete pods -l app.kubernetes.io/component=controller --timeout=60s");
    lab.run("kubectl delete pod db-0");
    writer.goes_on("node2");
    lab.run("kubectl -n holdfast scale deployment holdfast-controller --replicas=2");
    writer.verify();
    lab.wait_for_agents();
}

#[test]
fn a_bare_pod_is_evicted_only_on_request_and_a_moved_volume_is_adopted_where_it_is() {
    let lab = Lab::take();
    lab.run("kubectl cordon node2");
    lab.apply(&[claim("data", "holdfast", "64Mi"), pod("bare", &["data"])]);
    let written = lab.shell("bare", WRITE);
    lab.run("kubectl uncordon node2");
    let old = volume_of(&lab, "data");
    assert_refused(&lab, "move data", "--evict-bare-pods");
    lab.plugin("move data --evict-bare-pods").unwrap();
    wait_until_settled(&lab);

    let name = format!("pv/{}", text(&old["metadata"]["name"]));
    lab.patch(&name, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    lab.run(&format!("kubectl delete pvc/data {name}"));
    assert!(lab.plugin("adopt").unwrap().contains("node2"));
    lab.apply(&[pod("bare", &["data"])]);
    assert_eq!(lab.shell("bare", READ), written);
    assert_eq!(lab.get("pod/bare")["spec"]["nodeName"], "node2");
    lab.run("kubectl delete pod bare");

    // This PV is as a restore of etcd would bring it back.
    let mut spec = old["spec"].clone();
    spec["claimRef"] = volume_of(&lab, "data")["spec"]["claimRef"].take();
    spec["persistentVolumeReclaimPolicy"] = json!("Retain");
    lab.run(&format!("kubectl delete {name} --wait=false"));
    lab.patch(&name, json!({"metadata": {"finalizers": null}}));
    lab.apply(&[json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": old["metadata"]["name"]}, "spec": spec})]);
    lab.wait_for_plugin("describe data", "has a newer copy");
    lab.plugin("adopt").unwrap();
    eventually(|| {
        let volume = lab.attempt(&format!("kubectl get {name} -o json"))?;
        check(
            !volume.contains("reclaim-policy")
                && volume.contains(&format!("pool-{}", text(&lab.default_pool("node2")["uuid"]))),
            volume,
        )
    });
    lab.wait("pvc/data", "/status/phase", "Bound");
    lab.stop_retaining();
    lab.plugin("move data --to node1").unwrap();

    // This status is as a restore of the claim alone would bring it back.
    let status = json!({"holdfast.csi/move-status": r#"{"phase": "Stopping"}"#});
    lab.patch("pvc/data", json!({"metadata": {"annotations": status}}));
    eventually(|| {
        let annotations = lab.get("pvc/data")["metadata"]["annotations"].to_string();
        check(annotations.contains("Cancelled"), annotations)
    });
    lab.apply(&[pod("bare", &["data"])]);
    assert_eq!(lab.shell("bare", READ), written);
}

#[test]
fn a_move_to_any_node_waits_for_an_agent_that_is_restarting() {
    let lab = Lab::take();
    start_on_node1(&lab, &[stateful_set("db", "holdfast")]);
    let (written, agent) = (lab.shell("db-0", WRITE), lab.agent_pod("node2"));
    lab.run("stop-kubelet node2");
    lab.kill(&agent);
    lab.run("kubectl annotate pvc data-db-0 holdfast.csi/move-to=*");
    lab.wait_for_plugin("describe data-db-0", "no node can take it: node2");
    lab.run("start-kubelet node2");
    runs_on(&lab, "db", "node2");
    assert_eq!(lab.shell("db-0", READ), written);
    wait_until_settled(&lab);
}
