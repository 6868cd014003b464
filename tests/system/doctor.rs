//! `holdfast doctor` with no cluster. The test is process 1, and so its mounts are the host's.

use std::fs;

use serde_json::Value;

use crate::support::*;

/// The kind and subject of each finding. It fails if and only if there is one.
pub fn findings(node: &Node, launcher: &[&str], flags: &str) -> Vec<(String, String)> {
    let mut doctor = node.command(launcher);
    doctor
        .args(["doctor", "--kubelet-dir", "kubelet", "-o", "json"])
        .args(flags.split_whitespace());
    let output = doctor.env("KUBECONFIG", node.path("absent")).output().unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.success(), findings.is_empty());
    let pair = |finding: &Value| {
        let field = |name| finding[name].as_str().unwrap().to_owned();
        assert!(!field("evidence").is_empty() && !field("remedy").is_empty());
        (field("kind"), field("subject"))
    };
    // The machine's own mounts are copied into the namespace.
    let is_ours =
        |(kind, path): &(String, String)| kind != "piled-mounts" || path.contains("holdfast-test");
    findings.iter().map(pair).filter(is_ours).collect()
}

pub fn kinds(node: &Node, launcher: &[&str]) -> Vec<String> {
    findings(node, launcher, "").into_iter().map(|(kind, _)| kind).collect()
}

#[test]
fn doctor_finds_mounts_that_would_not_reach_pods() {
    isolated(|node| {
        node.run("pool list");
        let root = node.path("kubelet");
        sh("mkdir \"$1/pods\"; cp /bin/sleep \"$1/containerd\"", &[&root]);
        assert_eq!(findings(node, &[], ""), []);

        let slave = ["unshare", "--mount", "--propagation", "slave"];
        let runtime = Background::after(&slave, "\"$1/containerd\" 600 & :", &[&root]);
        assert_eq!(findings(node, &[], ""), [("slave-namespace".into(), "containerd".into())]);
        sh("kill $(cat /proc/$1/task/$1/children)", &[runtime.0.id().to_string().as_ref()]);

        sh("cd \"$1\"; mount -t tmpfs x pods; mount --make-private pods", &[&root]);
        assert_eq!(kinds(node, &[]), ["not-recursively-shared"]);
        sh("mount --make-private \"$1/..\"", &[&root]);
        assert_eq!(kinds(node, &[]), ["not-shared"]);
    });
}

#[test]
fn doctor_finds_what_is_wrong_with_the_installation() {
    isolated(|node| {
        node.run("volume create lost --size 16Mi");
        node.run("volume create stray --size 16Mi --mount mnt");
        assert_eq!(findings(node, &[], ""), []);
        fs::remove_file(node.image(&node.id_of("lost"))).unwrap();
        sh("umount \"$1\"", &[&node.path("mnt")]);
        node.configure("ioCgroup = '/var/tmp'", "[pools.gone]\nlocation = 'file:gone'");
        node.run("pool list");
        fs::remove_dir_all(node.path("gone")).unwrap();
        sh("mount --bind /dev/null /usr/sbin/resize2fs", &[]);
        let expected = [
            "unhealthy-pool",
            "unhealthy-volume",
            "missing-tool",
            "missing-kernel-feature",
            "stray-loop-device",
        ];
        assert_eq!(kinds(node, &[]), expected);
        node.run("volume unmount stray");
        assert_eq!(kinds(node, &[]), expected[..4]);
    });
}

#[test]
fn promise_3_doctor_reports_every_bad_record_and_fixes_nothing_without_the_api_server() {
    isolated(|node| {
        node.run("pool list");
        let script = "cd \"$1\"; n=0
            for make in : touch mkfifo mkdir 'cp /bin/true' 'ln -s /dev/zero' 'truncate -s 1G'; do
                n=$((n + 1)); volume=pods/$n/volumes/kubernetes.io~csi/pv
                mkdir -p $volume/mount; mount -t tmpfs x $volume/mount; $make $volume/vol_data.json
            done";
        sh(script, &[&node.path("kubelet")]);
        let found = findings(node, &[], "--fix --grace-period 1s");
        let count = |kind| found.iter().filter(|(found, _)| found == kind).count();
        assert_eq!(
            (count("unreadable-record"), count("orphaned-publish"), found.len()),
            (7, 7, 14)
        );
        assert_eq!(node.mounts().len(), 7);
    });
}
