//! The findings that take real Pods. `tests/system/doctor.rs` has the others.

use serde_json::{Value, json};

use crate::kubelet::find;
use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

/// Privileged, with a directory of the node at `/host`.
fn host_path_pod(name: &str, path: &str, propagation: &str) -> Value {
    let volume = json!({"name": "host", "hostPath": {"path": path, "type": "DirectoryOrCreate"}});
    let changes = json!({"spec": {"securityContext": null, "volumes": [volume]}});
    let mut pod = on("node1", with(pod(name, &["host"]), changes));
    let container = &mut pod["spec"]["containers"][0];
    container["securityContext"] = json!({"privileged": true});
    container["volumeMounts"][0]["mountPropagation"] = propagation.into();
    pod
}

#[test]
fn doctor_finds_what_pods_do_to_mounts_and_nothing_on_a_healthy_node() {
    let lab = Lab::take();
    lab.apply(&[claim("data", "holdfast", "32Mi"), block_claim("raw", "32Mi")]);
    let monitor = host_path_pod("monitor", "/var/lib/kubelet", "HostToContainer");
    lab.apply(&[
        on("node1", pod("data", &["data"])),
        on("node1", block_pod("raw", "raw")),
        monitor,
    ]);
    lab.run("kubectl wait --for=condition=Ready pods --all --timeout=120s");
    assert_eq!(lab.doctor(""), (Vec::new(), true));
    assert_eq!(lab.findings(), [] as [Value; 0]);

    lab.apply(&[
        host_path_pod("mounter", "/srv/shared", "Bidirectional"),
        host_path_pod("backup", "/var/lib/kubelet/plugins", "None"),
    ]);
    lab.shell(
        "mounter",
        "cd /host; mkdir -p piled locked; for each in piled piled locked; do mount -t tmpfs x $each; done
         mount -o remount,bind,ro /host/locked",
    );
    lab.shell("backup", ":");
    // The container that follows gets the bare directory.
    let paths = lab.paths_of("data");
    lab.on_node(&format!("{paths}umount $volume/mount"));
    lab.kill(&lab.get("pod/data"));
    eventually(|| {
        let status = lab.get("pod/data")["status"]["containerStatuses"][0].take();
        check(status["restartCount"] == 1 && status["ready"] == true, status)
    });

    let findings = lab.findings();
    let pod_of = |kind, subject| text(&find(&findings, kind, subject)["podName"]);
    assert!(
        text(&find(&findings, "piled-mounts", "/srv/shared/piled")["evidence"]).starts_with('2')
    );
    assert_eq!(pod_of("nested-mount", "/srv/shared/piled"), "default/mounter");
    assert_eq!(pod_of("read-only-in-one-namespace", "/srv/shared/locked"), "default/mounter");
    assert_eq!(pod_of("held-mount", "globalmount"), "default/backup");
    assert!(text(&find(&findings, "held-mount", "globalmount")["evidence"]).contains("sleep"));
    assert_eq!(pod_of("writing-to-root-disk", "/mount"), "default/data");

    let mounts = || lab.on_node("grep /srv/shared /proc/1/mountinfo");
    let before = mounts();
    assert!(!lab.doctor("--fix --grace-period 1s").1);
    assert_eq!(mounts(), before);
    lab.on_node("cd /srv/shared; umount piled; umount piled locked");
}
