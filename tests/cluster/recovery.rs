//! Mounts that kubelet has forgotten go, and those that are wanted never do.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::kubelet::find;
use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

/// Several times the grace period of `values.yaml`.
pub const MANY_SWEEPS: Duration = Duration::from_secs(7);

/// Each is the name of a Pod and its claim.
const DAMAGE: [(&str, &str); 9] = [
    ("none", ":"),
    ("local", "rm $volume/vol_data.json"),
    (
        "directory",
        "umount $volume/mount; rmdir $volume/mount; rm $volume/vol_data.json; rmdir $volume",
    ),
    ("global", "rm $stage/vol_data.json"),
    ("corrupt", "truncate -s 20 $stage/vol_data.json"),
    ("both", "rm $volume/vol_data.json $stage/vol_data.json"),
    ("raw-record", "rm $block/data/vol_data.json"),
    ("raw-link", "rm $link"),
    ("garbage", "head -c 99 /dev/urandom >$volume/vol_data.json"),
];

fn is_raw(name: &str) -> bool {
    name.starts_with("raw")
}

fn user_of(name: &str) -> Value {
    let mut user =
        on("node1", if is_raw(name) { block_pod(name, name) } else { pod(name, &[name]) });
    if name == "local" {
        user["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "part".into();
    }
    user
}

fn file_of(name: &str) -> String {
    if is_raw(name) { format!("/dev/{name}") } else { format!("/{name}/file") }
}

fn checksum(lab: &Lab, name: &str) -> String {
    lab.shell(name, &format!("test -e {0}; head -c 65536 {0} | sha256sum", file_of(name)))
}

/// Gives the checksum.
pub fn write(lab: &Lab, name: &str) -> String {
    lab.shell(name, &format!("dd if=/dev/urandom of={} bs=4k count=16 conv=fsync", file_of(name)));
    checksum(lab, name)
}

fn start(lab: &Lab, names: &[&str]) -> Vec<String> {
    let claim_of = |name: &&str| {
        if is_raw(name) { block_claim(name, "32Mi") } else { claim(name, "holdfast", "32Mi") }
    };
    lab.apply(
        &names
            .iter()
            .map(claim_of)
            .chain(names.iter().map(|name| user_of(name)))
            .collect::<Vec<_>>(),
    );
    names.iter().map(|name| write(lab, name)).collect()
}

/// In new Pods.
pub fn checksums(lab: &Lab, names: &[&str]) -> Vec<String> {
    lab.apply(&names.iter().map(|name| user_of(name)).collect::<Vec<_>>());
    names.iter().map(|name| checksum(lab, name)).collect()
}

/// Leaves kubelet stopped, and the Pods deleted but running.
pub fn damage(lab: &Lab, rows: &[(&str, &str)]) {
    let script: String =
        rows.iter().map(|(name, harm)| format!("{}{harm}\n", lab.paths_of(name))).collect();
    lab.run("stop-kubelet node1");
    lab.on_node(&script);
    let names: Vec<_> = rows.iter().map(|(name, _)| *name).collect();
    lab.run(&format!("kubectl delete pods --force {}", names.join(" ")));
}

#[test]
fn never_leak_what_kubelet_forgets_with_or_without_a_reboot() {
    let lab = Lab::take();
    let names = DAMAGE.map(|(name, _)| name);
    lab.helm_upgrade(&["--set", "mountRecovery.enabled=false"]);
    let written = start(&lab, &names);
    let stages =
        names.map(|name| lab.on_node(&format!("{}echo $stage ${{block##*/}}", lab.paths_of(name))));
    damage(&lab, &DAMAGE);
    lab.run("start-kubelet node1");
    for source in ["global-record", "handle-hash", "device"] {
        lab.wait_for_event("node1", "OrphanedMount", &format!("identity: {source}"));
    }
    sleep(MANY_SWEEPS);
    let (findings, mounts) = (lab.findings(), lab.on_node("cat /proc/1/mountinfo"));
    for (name, paths) in names.iter().zip(&stages) {
        let (stage, pv) = paths.split_once(' ').unwrap();
        let stage = if is_raw(name) { format!("staging/{pv}") } else { stage.to_owned() };
        assert_eq!(mounts.contains(&stage), *name != "none", "{name}: {mounts}");
        if *name != "none" {
            assert_eq!(find(&findings, "orphaned-stage", &stage)["node"], "node1");
        }
    }
    find(&findings, "orphaned-publish", "/mount");
    find(&findings, "unreadable-record", "vol_data.json");
    let (findings, is_well) = lab.doctor("--fix --grace-period 1s");
    assert!(is_well && findings.len() >= 8, "{findings:#?}");
    lab.wait_for_no_traces();

    lab.helm_upgrade(&[]);
    assert_eq!(checksums(&lab, &names), written);
    damage(&lab, &DAMAGE);
    lab.run("start-kubelet node1");
    lab.wait_for_no_traces();
    lab.wait_for_event("node1", "MountRecovered", "identity: handle-hash");
    let metrics = lab.agent_metrics();
    for source in ["global-record", "handle-hash", "device"] {
        let line =
            format!("holdfast_mount_recoveries_total{{outcome=\"cleaned\",source=\"{source}\"}}");
        assert!(metrics.contains(&line), "{metrics}");
    }

    assert_eq!(checksums(&lab, &names), written);
    // With nothing mounted, nothing would prove whose a record of garbage is.
    lab.run("kubectl delete pod garbage");
    damage(&lab, &DAMAGE[..8]);
    lab.run("exec node1 sync --file-system /");
    drop(["node-stop node1", "node-start node1"].map(|verb| lab.run(verb)));
    lab.wait_for_no_traces();
    assert_eq!(checksums(&lab, &names), written);
}

#[test]
fn never_leak_when_the_power_is_cut_just_after_a_pod_has_started() {
    let lab = Lab::take();
    let names = ["files", "raw"];
    let written = start(&lab, &names);
    lab.run("node-stop node1");
    lab.run("kubectl delete pods --all --force");
    lab.run("node-start node1");
    lab.wait_for_no_traces();
    assert_eq!(checksums(&lab, &names), written);
}

#[test]
fn never_destroy_the_mounts_of_pods_that_start_while_the_sweep_runs() {
    let lab = Lab::take();
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let written = start(&lab, &names);
    // Without this record kubelet skips the unstage.
    let script = names.map(|name| format!("{}rm $stage/vol_data.json\n", lab.paths_of(name)));
    lab.on_node(&script.concat());
    lab.run("kubectl delete pods --all");
    // From well before the end of the grace period to well after it.
    for name in names {
        lab.apply(&[user_of(name)]);
        sleep(Duration::from_millis(700));
    }
    assert_eq!(checksums(&lab, &names), written);
    lab.wait_for_event("node1", "MountRecovered", "");
    sleep(MANY_SWEEPS);
    let mounted = "mountpoint $stage/globalmount; mountpoint $volume/mount\n";
    lab.on_node(&names.map(|name| lab.paths_of(name) + mounted).concat());
    assert_eq!(checksums(&lab, &names), written);
}

#[test]
fn never_destroy_a_mount_that_a_static_pod_has_or_without_the_api_server() {
    let lab = Lab::take();
    let written = start(&lab, &["data"]);
    let paths = lab.paths_of("data");
    let stage = lab.on_node(&format!("{paths}echo $stage/globalmount"));
    let assert_staged = || lab.on_node(&format!("mountpoint {stage}"));
    let volume = json!({"spec": {"volumes": [{"name": "data", "hostPath": {"path": stage}}]}});
    let manifest = "/etc/kubernetes/manifests/static.json";
    let still = with(pod("static", &["data"]), volume).to_string();
    lab.try_run(&["exec", "node1", "tee", manifest], &still).unwrap();
    lab.shell("static-node1", "test -e /data/file");

    // The API server no longer knows this Pod, but it runs on.
    damage(&lab, &[("data", "rm $stage/vol_data.json")]);
    sleep(MANY_SWEEPS);
    lab.on_node(&format!("{paths}mountpoint $volume/mount"));
    lab.run("start-kubelet node1");
    lab.wait_for_event("node1", "OrphanedMount", "has it mounted at");
    sleep(MANY_SWEEPS);
    assert_staged();
    assert_eq!(lab.shell("static-node1", "sha256sum </data/file"), written[0]);

    let agent =
        format!("/var/log/pods/*{}*/*/*.log", text(&lab.agent_pod("node1")["metadata"]["uid"]));
    let refusals =
        || lab.on_node(&format!("cat {agent} | grep -c 'mounts are left alone' || true"));
    let before = refusals();
    lab.run("partition node1");
    lab.on_node(&format!("rm {manifest}"));
    eventually(|| check(lab.on_node("pgrep -f 'slee[p] 3600' || true").is_empty(), "it runs"));
    eventually(|| check(refusals() != before, "the agent has not asked"));
    assert_staged();
    lab.run("heal node1");
    lab.wait_for_no_traces();
    assert_eq!(checksums(&lab, &["data"]), written);
}
