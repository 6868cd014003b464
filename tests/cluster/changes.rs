//! Growing volumes, and changing their class, while they are in use.

use serde_json::{Value, json};

use crate::lab::{Lab, text};
use crate::objects::*;

pub fn request(lab: &Lab, claim: &str, size: &str) {
    lab.patch(
        &format!("pvc/{claim}"),
        json!({"spec": {"resources": {"requests": {"storage": size}}}}),
    );
}

pub fn attributes(name: &str, parameters: Value) -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "VolumeAttributesClass",
        "metadata": {"name": name},
        "driverName": "holdfast.csi",
        "parameters": parameters,
    })
}

#[test]
fn volumes_grow_under_running_pods_also_after_a_size_that_was_too_large() {
    let lab = Lab::take();
    lab.apply(&[
        xfs_class(),
        claim("data", "xfs", "1Gi"),
        pod("files", &["data"]),
        block_claim("raw", "64Mi"),
        block_pod("raw", "raw"),
    ]);
    let written =
        lab.shell("files", "head -c 1000000 /dev/urandom >/data/file; sha256sum /data/file");
    request(&lab, "data", "1Ti");
    lab.wait("pvc/data", "/status/allocatedResourceStatuses/storage", "ControllerResizeInfeasible");
    assert!(lab.plugin("describe data").unwrap().contains("ControllerResizeError"));
    assert_eq!(lab.volume_of("data")["sizeBytes"], 1 << 30);

    request(&lab, "data", "2Gi");
    // The event, since kubelet may end the claim's state of waiting before anybody sees it.
    lab.wait_for_event("data", "FileSystemResizeRequired", "");
    // Kubelet otherwise looks at a Pod's volumes only once a minute.
    lab.run("kubectl annotate pod files look=now");
    let grown = lab.wait("pvc/data", "/status/capacity/storage", "2Gi");
    assert_eq!(grown["status"]["conditions"], Value::Null);
    assert!(lab.shell("files", "stat -fc %b /data").parse::<u64>().unwrap() * 4096 > 3 << 29);
    assert_eq!(lab.shell("files", "sha256sum /data/file"), written);

    assert_eq!(lab.shell("raw", "blockdev --getsize64 /dev/raw"), (64 << 20).to_string());
    request(&lab, "raw", "128Mi");
    let grown = lab.wait("pvc/raw", "/status/capacity/storage", "128Mi");
    assert_eq!(
        [&grown["status"]["conditions"], &grown["status"]["allocatedResourceStatuses"]],
        [&Value::Null; 2]
    );
    assert_eq!(lab.shell("raw", "blockdev --getsize64 /dev/raw"), (128 << 20).to_string());

    lab.run("kubectl delete pod files");
    // This is how a kubelet before 1.32 leaves a claim that it has finished with.
    lab.run(r#"kubectl patch pvc/data --subresource=status -p {"status":{"allocatedResourceStatuses":{"storage":"NodeResizePending"}}}"#);
    request(&lab, "data", "3Gi");
    lab.wait("pvc/data", "/status/allocatedResourceStatuses/storage", "NodeResizePending");
    lab.apply(&[pod("files", &["data"])]);
    lab.wait("pvc/data", "/status/capacity/storage", "3Gi");
    assert!(lab.shell("files", "stat -fc %b /data").parse::<u64>().unwrap() * 4096 > 5 << 29);
    assert_eq!(lab.shell("files", "sha256sum /data/file"), written);
}

#[test]
fn an_impossible_attributes_class_changes_nothing_and_the_next_good_one_is_applied() {
    let lab = Lab::take();
    lab.apply_text(include_str!("../../examples/attributes-class.yaml"));
    lab.apply(&[attributes("impossible", json!({"readAhead": "2Mi", "provisioning": "thin"}))]);
    lab.apply(&[claim("data", "holdfast", "64Mi"), on("node1", pod("files", &["data"]))]);
    let read_ahead = || {
        lab.shell("files", "cat /sys/block/$(grep -o 'loop[0-9]* /data' /proc/mounts | cut -d' ' -f1)/queue/read_ahead_kb")
    };
    let name =
        |class: &str| lab.patch("pvc/data", json!({"spec": {"volumeAttributesClassName": class}}));
    assert_ne!(read_ahead(), "1024");

    name("careful");
    lab.wait("pvc/data", "/status/currentVolumeAttributesClassName", "careful");
    assert_eq!(read_ahead(), "1024");
    let show = format!("volume show {}", text(&lab.volume_of("data")["id"]));
    let before = lab.holdfast("node1", &show).unwrap();

    name("impossible");
    let refused = lab.wait("pvc/data", "/status/modifyVolumeStatus/status", "Infeasible");
    assert!(
        refused["status"]["conditions"].to_string().contains("a thick volume cannot become thin")
    );
    assert_eq!(refused["status"]["currentVolumeAttributesClassName"], "careful");
    assert_eq!(lab.holdfast("node1", &show).unwrap()["parameters"], before["parameters"]);
    assert_eq!(read_ahead(), "1024");

    let late = format!("late-{}", std::process::id());
    name(&late);
    lab.wait("pvc/data", "/status/modifyVolumeStatus/status", "Pending");
    lab.apply(&[attributes(&late, json!({"readAhead": "4Mi"}))]);
    let applied = lab.wait("pvc/data", "/status/currentVolumeAttributesClassName", &late);
    assert_eq!(
        [&applied["status"]["conditions"], &applied["status"]["modifyVolumeStatus"]],
        [&Value::Null; 2]
    );
    assert_eq!(lab.list("pv")[0]["spec"]["volumeAttributesClassName"], late);
    assert_eq!(read_ahead(), "4096");
}
