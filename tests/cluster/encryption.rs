//! Encrypted claims, on two virtual nodes. The lab's other nodes may have no device-mapper.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::changes::{attributes, request};
use crate::lab::{Lab, ROOT, check, text};
use crate::objects::*;
use crate::snapshots::backups::Store;
use crate::waiting::within;
use crate::workloads::workload;

const PATIENCE: Duration = Duration::from_secs(600);
const CLASS: &str = include_str!("../../examples/encrypted.yaml");
const CLAIMS: [&str; 2] = ["data", "plain"];
/// The markers are put together in the Pod, since a node may log the script.
const WRITE: &str = "for at in data plain; do yes marker-in-$at | head -c 2000000 >/$at/file; done
    sync /data/file /plain/file";
const READ: &str = "cat /data/file /plain/file | sha256sum";

fn secret(values: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "data-key"}, "stringData": values})
}

fn runs_on(lab: &Lab, node: &str) {
    within(PATIENCE, || {
        let pods = lab.list("pods -l app=db");
        let is_there = |pod: &Value| {
            pod["spec"]["nodeName"] == node
                && pod["status"]["phase"] == "Running"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        check(pods.iter().any(is_there), lab.run("kubectl get events"))
    });
}

/// The claim `plain` is not encrypted, and shows that the search would find a marker.
#[track_caller]
fn assert_only_the_plain_marker(place: &str, search: impl Fn(&str) -> String) {
    let found = search("grep -aohE 'marker-in-(data|plain)' | sort -u");
    assert_eq!(found, "marker-in-plain", "{place}");
}

fn wait_for_standbys_and_backups(lab: &Lab) {
    let since = SystemTime::now();
    for claim in CLAIMS {
        within(PATIENCE, || {
            let volume = lab.volume_of(claim);
            let is_later = |age: &Value| {
                age.as_u64().is_some_and(|age| age + 2 < since.elapsed().unwrap().as_secs())
            };
            let ages = [&volume["standby"]["lagSeconds"], &volume["backup"]["ageSeconds"]];
            check(volume["standby"]["node"] == "node4" && ages.into_iter().all(is_later), &volume)
        });
    }
}

fn stop_the_pod(lab: &Lab) {
    lab.run("kubectl scale statefulset db --replicas=0");
    within(PATIENCE, || check(!lab.run("exec node4 dmsetup ls").contains("crypt"), "it is open"));
}

/// The claim `copy` is made from a backup that began after the change of the passphrase.
fn restore_the_next_backup(lab: &Lab) {
    let since = SystemTime::now();
    let is_next = |row: &Value| {
        row["claim"] == "data" && humantime::parse_rfc3339(text(&row["createdAt"])).unwrap() > since
    };
    let backup = within(PATIENCE, || {
        lab.plugin_json("backups")?.into_iter().find(is_next).ok_or("no new backup".to_owned())
    });
    let restore = format!("restore {} --claim copy", text(&backup["id"]));
    assert!(lab.plugin(&restore).unwrap_err().contains("give it with --class"));
    lab.plugin(&format!("{restore} --class encrypted")).unwrap();
    let key = secret(json!({"passphrase": "second-passphrase"}));
    let key = with(key, json!({"metadata": {"name": "copy-key"}}));
    lab.apply(&[key, on("node3", pod("copy", &["copy"]))]);
    lab.run("kubectl wait --for=condition=Ready pod/copy --timeout=600s");
    assert_eq!(
        lab.shell("copy", "sha256sum </copy/file"),
        lab.shell("db-0", "sha256sum </data/file")
    );
}

fn lose_the_claim_and_adopt_its_volume(lab: &Lab) {
    stop_the_pod(lab);
    let volume = format!("pv/{}", text(&lab.get("pvc/data")["spec"]["volumeName"]));
    lab.patch(&volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    lab.run(&format!("kubectl delete pvc/data {volume} storageclass/encrypted --timeout=600s"));
    assert!(lab.plugin("adopt").unwrap_err().contains("only a StorageClass can name its Secret"));
    lab.apply_text(CLASS);
    assert_eq!(lab.plugin("adopt").unwrap().matches("  adopted  ").count(), 1);
    lab.run("kubectl scale statefulset db --replicas=1");
    runs_on(lab, "node4");
}

#[test]
fn a_class_that_names_no_secret_is_refused_with_the_fix() {
    let lab = Lab::take();
    let keyless = class("keyless", "Immediate", json!({"parameters": {"encryption": "luks"}}));
    lab.apply(&[keyless, claim("data", "keyless", "64Mi")]);
    lab.wait_for_plugin("describe data", "add csi.storage.k8s.io/node-stage-secret-namespace");
}

#[test]
#[ignore = "it is slow; `cargo xtask soak encryption` runs it"]
fn a_marker_from_a_pod_is_on_no_disk_in_no_standby_and_in_no_backup() {
    let (lab, home) = (Lab::take(), tempfile::tempdir().unwrap());
    lab.helm_upgrade(&["-f", &format!("{ROOT}/tests/cluster/virtual-node.yaml")]);
    let store = Store::start(&lab, home.path());
    lab.run("add-virtual-node");
    lab.apply_text(CLASS);
    lab.apply(&[
        secret(json!({"passphrase": "first-passphrase\n"})),
        claim("data", "encrypted", "64Mi"),
        claim("plain", "holdfast", "64Mi"),
        workload("StatefulSet", "db", pod("db", &CLAIMS)),
    ]);
    runs_on(&lab, "node3");
    lab.run("add-virtual-node");
    lab.shell("db-0", WRITE);
    let sum = lab.shell("db-0", READ);
    request(&lab, "data", "128Mi");
    lab.wait_for_event("data", "FileSystemResizeRequired", "");
    lab.run("kubectl annotate pod db-0 look=now");
    lab.wait("pvc/data", "/status/capacity/storage", "128Mi");

    lab.apply(&[attributes("safe", json!({"standbyEvery": "30s", "backupEvery": "2m"}))]);
    let protect = json!({"spec": {"volumeAttributesClassName": "safe"}});
    CLAIMS.iter().for_each(|claim| lab.patch(&format!("pvc/{claim}"), protect.clone()));
    wait_for_standbys_and_backups(&lab);
    let state = PathBuf::from(lab.run("exec control printenv KUBECONFIG")).with_file_name("..");
    for node in ["node3", "node4"] {
        lab.run(&format!("exec {node} sync"));
        assert_only_the_plain_marker(node, |search| {
            let script =
                format!("cat {}/{node}/*.img | tr -s '\\0' '\\n' | {search}", state.display());
            lab.try_run(&["exec", "control", "sh", "-ec", &script], "").unwrap()
        });
    }
    assert_only_the_plain_marker("the backup", |search| {
        store.restic(&format!("dump latest / | {search}"))
    });

    let both = json!({"passphrase": "second-passphrase", "previousPassphrase": "first-passphrase"});
    lab.apply(&[secret(both)]);
    lab.plugin("move data --to node4").unwrap();
    runs_on(&lab, "node4");
    assert_eq!(lab.shell("db-0", READ), sum);
    assert!(!lab.run("exec node3 dmsetup ls").contains("crypt"));

    lab.apply(&[secret(json!({"passphrase": "first-passphrase"}))]);
    stop_the_pod(&lab);
    lab.run("kubectl scale statefulset db --replicas=1");
    lab.wait_for_plugin("describe data", "the passphrase does not open the volume");
    lab.apply(&[secret(json!({"passphrase": "second-passphrase"}))]);
    runs_on(&lab, "node4");
    assert_eq!(lab.shell("db-0", READ), sum);

    restore_the_next_backup(&lab);
    lose_the_claim_and_adopt_its_volume(&lab);
    assert_eq!(lab.shell("db-0", READ), sum);
    for node in ["node3", "node4"] {
        let agent = lab.agent_pod(node)["metadata"]["name"].take();
        let log = lab.run(&format!("kubectl -n holdfast logs {}", text(&agent)));
        assert!(!(log + &lab.run("kubectl get events,pv -o yaml")).contains("-passphrase"));
    }
    // The virtual nodes and their volumes go with the lab.
    drop(store);
    std::mem::forget(lab);
}
