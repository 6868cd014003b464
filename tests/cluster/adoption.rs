//! Volumes get their claims back: after the loss of the cluster's state, and out of quarantine.

use serde_json::json;

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

fn write(lab: &Lab, pod: &str, path: &str) -> String {
    lab.shell(pod, &format!("dd if=/dev/urandom of={path} bs=4k count=256 conv=fsync"));
    read(lab, pod, path)
}

fn read(lab: &Lab, pod: &str, path: &str) -> String {
    lab.shell(pod, &format!("test -e {path}; head -c 1048576 {path} | sha256sum"))
}

#[test]
fn never_destroy_on_a_guess_volumes_outlive_an_uninstall_and_are_adopted_or_undeleted() {
    let lab = Lab::take();
    let careful =
        class("careful", "WaitForFirstConsumer", json!({"parameters": {"undeleteWindow": "1h"}}));
    lab.apply(&[
        xfs_class(),
        careful,
        claim("data", "careful", "64Mi"),
        claim("xfs", "xfs", "300Mi"),
        block_claim("raw", "16Mi"),
        claim("cache", "holdfast-availability", "64Mi"),
        pod("files", &["data", "xfs"]),
        block_pod("raw", "raw"),
        on("node1", pod("cache", &["cache"])),
    ]);
    let older = write(&lab, "cache", "/cache/file");
    lab.run("kubectl delete pod cache");
    lab.apply(&[on("node2", pod("cache", &["cache"]))]);
    let places = [
        ("files", "/data/file"),
        ("files", "/xfs/file"),
        ("raw", "/dev/raw"),
        ("cache", "/cache/file"),
    ];
    let written = places.map(|(pod, path)| write(&lab, pod, path));
    lab.run("kubectl delete pods cache raw");

    lab.run("exec control helm uninstall holdfast -n holdfast --wait");
    lab.run("kubectl delete pvc,pv --all --wait=false");
    for object in lab.run("kubectl get pvc,pv -o name").lines() {
        // Some go by themselves meanwhile.
        drop(lab.attempt(&format!(
            r#"kubectl patch {object} -p {{"metadata":{{"finalizers":null}}}}"#
        )));
    }
    assert_eq!(read(&lab, "files", "/data/file"), written[0]);
    lab.helm_upgrade(&[]);
    lab.wait_for_agents();

    assert_eq!(lab.plugin_json("adopt --dry-run").unwrap().len(), 4);
    assert!(lab.list("pvc,pv").is_empty());
    // As when a user's manifests have been applied again.
    lab.apply(&[claim("xfs", "xfs", "300Mi")]);
    assert_eq!(lab.plugin("adopt").unwrap().matches("  adopted  ").count(), 4);
    assert!(lab.plugin_json("adopt").unwrap().is_empty());
    assert_eq!(lab.get("pvc/data")["spec"]["storageClassName"], "careful");
    lab.run("kubectl delete pod files");
    lab.apply(&[
        pod("files", &["data", "xfs"]),
        block_pod("raw", "raw"),
        on("node1", pod("cache", &["cache"])),
    ]);
    assert_eq!(places.map(|(pod, path)| read(&lab, pod, path)), written);

    // Node1 has the first copy, under the name that the current one has too.
    assert!(lab.plugin("undelete cache").unwrap_err().contains("give one of these ids"));
    let is_first =
        |row: &serde_json::Value| row["node"] == "node1" && row["state"] == "quarantined";
    let first = lab.plugin_json("volumes").unwrap().into_iter().find(is_first).unwrap();
    let undelete = format!("undelete {}", text(&first["id"]));
    assert!(lab.plugin(&undelete).unwrap_err().contains("a new name with --claim"));
    lab.plugin(&format!("{undelete} --claim older")).unwrap();
    lab.apply(&[on("node2", pod("older", &["older"]))]);
    assert_eq!(read(&lab, "older", "/older/file"), older);

    lab.stop_retaining();
    lab.run("kubectl delete pod/files pvc/data");
    eventually(|| check(lab.list("pv").len() == 4, "the PV is still there"));
    lab.plugin("undelete pvc/data").unwrap();
    lab.apply(&[pod("files", &["data"])]);
    assert_eq!(read(&lab, "files", "/data/file"), written[0]);
    lab.stop_retaining();
}
