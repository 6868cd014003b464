//! Workloads that have the claim `data`, and where they run.

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

pub const WRITE: &str =
    "head -c 8000000 /dev/urandom >/data/file; sync /data/file; sha256sum /data/file";
pub const READ: &str = "sha256sum /data/file";

pub fn workload(kind: &str, name: &str, template: Value) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": template["spec"]});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": {"selector": {"matchLabels": labels}, "template": template}})
}

/// Its Pod is `NAME-0`, with the claim `data-NAME-0`.
pub fn stateful_set(name: &str, class: &str) -> Value {
    let template = with(pod("", &["data"]), json!({"spec": {"volumes": []}}));
    let claims = json!([{"metadata": {"name": "data"}, "spec": claim("", class, "1Gi")["spec"]}]);
    with(workload("StatefulSet", name, template), json!({"spec": {"volumeClaimTemplates": claims}}))
}

pub fn impatient(name: &str, parameters: Value) -> Value {
    class(
        name,
        "WaitForFirstConsumer",
        json!({"parameters": with(json!({"lostAfter": "8s"}), parameters)}),
    )
}

pub fn start_on_node1(lab: &Lab, objects: &[Value]) {
    lab.run("kubectl cordon node2");
    lab.apply(objects);
    for set in objects.iter().filter(|object| object["kind"] == "StatefulSet") {
        runs_on(lab, text(&set["metadata"]["name"]), "node1");
    }
    lab.run("kubectl uncordon node2");
}

#[track_caller]
pub fn runs_on(lab: &Lab, set: &str, node: &str) {
    eventually(|| {
        let pods = lab.list(&format!("pods -l app={set}"));
        check(
            matches!(&pods[..], [pod] if pod["spec"]["nodeName"] == node && pod["status"]["phase"] == "Running"),
            lab.run("kubectl get pods -o wide"),
        )
    });
}

pub fn drain(lab: &Lab, node: &str) {
    lab.run(&format!("kubectl drain {node} --pod-selector app --timeout=120s"));
}

pub fn quarantined_on(lab: &Lab, node: &str) -> Result<Vec<Value>, String> {
    let mut volumes = lab.holdfast(node, "volume list")?.as_array().unwrap().clone();
    volumes.retain(|volume| volume["state"] == "quarantined");
    Ok(volumes)
}
