use serde_json::json;

use super::{Operator, commands_after};
use crate::lab::{Lab, check, eventually};
use crate::workloads::*;

const PAGE: &str = include_str!("../../../docs/runbooks/another-driver.md");
const LISTING: &str = "cd /data; find . | sort | xargs stat -c '%N %u %g %a %h'; sha256sum file";

#[test]
fn a_stateful_set_keeps_its_data_and_its_claims_name_when_it_comes_from_a_local_volume() {
    let lab = Lab::take();
    let operator = Operator::new(&lab);
    lab.run("exec node2 mkdir -m 2770 /old");
    let node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"]});
    let old = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "old"},
        "spec": {
            "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "old",
            "local": {"path": "/old"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
        },
    });
    lab.apply(&[old, stateful_set("db", "old")]);
    lab.shell("db-0", WRITE);
    lab.shell("db-0", "cd /data; mkdir .hidden; ln file .hidden/hard; ln -s missing link");
    // Kubelet applies the Pod's fsGroup at each start.
    lab.run("kubectl delete pod db-0");
    let before = lab.shell("db-0", LISTING);

    let follow = |words, size| {
        operator.try_sh(&format!(
            "SET=db REPLICAS=1 CLAIM=data-db-0 SIZE={size}\n{}",
            commands_after(PAGE, words)
        ))
    };
    // The first volume is too small for the files.
    assert!(follow("## Copy", "8Mi").unwrap().contains("Failed"));
    follow("## Give", "8Mi").unwrap_err();
    assert_eq!(lab.get("pvc/data-db-0")["spec"]["volumeName"], "old");
    lab.run("kubectl delete job/copy-claim pvc/data-db-0-new");
    ["## Copy", "## Give", "## Start"]
        .into_iter()
        .for_each(|words| _ = follow(words, "64Mi").unwrap());
    assert_eq!(lab.shell("db-0", LISTING), before);
    assert_eq!(lab.volume_of("data-db-0")["node"], "node2");
    eventually(|| check(lab.findings().is_empty(), lab.findings()));

    lab.wait("pv/old", "/status/phase", "Released");
    assert!(before.ends_with(
        &lab.try_run(&["exec", "node2", "sh", "-c", "cd /old; sha256sum file"], "").unwrap()
    ));
    lab.run("kubectl delete pv old");
    lab.run("exec node2 rm -r /old");
}
