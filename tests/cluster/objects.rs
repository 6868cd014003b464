//! Objects for the tests to apply.

use serde_json::{Value, json};

/// Objects are merged, and anything else is replaced.
pub fn with(mut base: Value, extra: Value) -> Value {
    let (true, Value::Object(fields)) = (base.is_object(), &extra) else { return extra };
    for (key, value) in fields {
        base[key] = with(base[key].take(), value.clone());
    }
    base
}

pub fn claim(name: &str, class: &str, size: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": {
            "storageClassName": class,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": size}},
        },
    })
}

pub fn class(name: &str, binding: &str, extra: Value) -> Value {
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name},
        "provisioner": "holdfast.csi",
        "volumeBindingMode": binding,
        "allowVolumeExpansion": true,
    });
    with(class, extra)
}

pub fn xfs_class() -> Value {
    class(
        "xfs",
        "WaitForFirstConsumer",
        json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}}),
    )
}

pub fn only_on(node: &str) -> Value {
    json!({"allowedTopologies": [{"matchLabelExpressions": [{"key": "holdfast.csi/node", "values": [node]}]}]})
}

pub fn block_claim(name: &str, size: &str) -> Value {
    with(claim(name, "holdfast", size), json!({"spec": {"volumeMode": "Block"}}))
}

/// Not root, with each claim mounted at `/NAME`.
pub fn pod(name: &str, claims: &[&str]) -> Value {
    let each =
        |entry: fn(&str) -> Value| claims.iter().map(|claim| entry(claim)).collect::<Vec<_>>();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "securityContext": {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000},
            "containers": [{
                "name": "main",
                "image": "localhost/busybox:lab",
                "command": ["/bin/sleep", "3600"],
                "volumeMounts": each(|claim| json!({"name": claim, "mountPath": format!("/{claim}")})),
            }],
            "volumes": each(|claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}})),
        },
    })
}

/// With the claim as the device `/dev/NAME`, which only root may open.
pub fn block_pod(name: &str, claim: &str) -> Value {
    let mut pod = pod(name, &[claim]);
    pod["spec"]["securityContext"] = json!({});
    let device = json!({"volumeMounts": [], "volumeDevices": [{"name": claim, "devicePath": format!("/dev/{claim}")}]});
    pod["spec"]["containers"][0] = with(pod["spec"]["containers"][0].take(), device);
    pod
}

pub fn on(node: &str, pod: Value) -> Value {
    with(pod, json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}))
}
