//! Clients that lose their power or their network.

use std::time::Instant;

use crate::lab::*;

/// The client that Nomad sends its controller calls to is the harder one to lose.
fn called(lab: &Lab) -> &'static str {
    NODES.into_iter().min_by_key(|node| lab.node_id(node)).unwrap()
}

/// Runs `cache` on the node, after these `sed` commands on its job.
fn start_cache(lab: &Lab, node: &str, edits: &str) -> String {
    lab.create_on(node, "cache", r#"s/^  uid/lostAfter = "5s"\nuid/"#).unwrap();
    let spare = lab.node_id(other(node));
    lab.sh(&format!(
        "nomad node eligibility -disable {spare}
         sed '{edits}' examples/nomad/writer.nomad.hcl | nomad job run -var volume=cache -
         nomad node eligibility -enable {spare}"
    ));
    lab.write("cache")
}

fn wait_for_quarantine(lab: &Lab, node: &str, names: &[&str]) {
    eventually(|| {
        let volumes = lab.volumes_on(node);
        let is_kept = |name: &&str| {
            volumes.iter().any(|one| one["name"] == *name && one["state"] == "quarantined")
        };
        check(names.iter().all(is_kept), &volumes)
    });
}

fn lose_a_client(purge: bool) {
    let lab = Lab::take();
    let node = called(&lab);
    let id = lab.node_id(node);
    lab.create_on(node, "database", "").unwrap();
    lab.create_on(node, "database", "s/database/spare/").unwrap();
    lab.start("database");
    let (cache, database) = (start_cache(&lab, node, ""), lab.write("database"));

    lab.cut_power(node);
    eventually(|| {
        check(
            lab.try_json(&format!("nomad operator api /v1/node/{id}"))?["Status"] == "down",
            "not down",
        )
    });
    let down_at = Instant::now();
    if purge {
        lab.sh(&format!("nomad operator api -X PUT /v1/node/{id}/purge </dev/null"));
    }
    lab.wait_until_on("cache", other(node));
    eprintln!("from down to running, with a lostAfter of 5s: {:.1?}", down_at.elapsed());
    assert_eq!(lab.checksum("cache"), "");
    assert!(lab.sh("holdfast nomad volumes").contains("emptied"));
    assert!(lab.log_of("controller", other(node)).contains("its unpublish is skipped"));
    assert_eq!(lab.running("database"), None);
    lab.sh("nomad volume delete spare");

    lab.power_on(node);
    lab.wait_until_on("database", node);
    assert_eq!(lab.checksum("database"), database);
    wait_for_quarantine(&lab, node, &["cache", "spare"]);
    let old = "holdfast volume undelete cache >&2; holdfast volume mount cache /data >&2; sha256sum /data/file
               holdfast volume unmount cache >&2; holdfast volume delete cache >&2";
    assert_eq!(lab.on_node(node, old), cache);
}

#[test]
fn a_client_without_power_loses_its_availability_task_and_keeps_its_durable_data() {
    lose_a_client(false);
}

#[test]
fn so_does_a_client_that_is_purged() {
    lose_a_client(true);
}

#[test]
fn a_disconnected_client_is_waited_for_until_lost_after() {
    let lab = Lab::take();
    lab.sh(
        r#"sed '/^node/,/}/s/read/write/' deploy/nomad/controller.policy.hcl |
             nomad acl policy apply -namespace holdfast -job holdfast-controller holdfast-controller -
           nomad job run -var purge_disconnected=true deploy/nomad/controller.nomad.hcl"#,
    );
    lab.wait_for_plugin();
    let node = called(&lab);
    let status = format!("nomad operator api /v1/node/{}", lab.node_id(node));
    start_cache(&lab, node, r#"s/stop_on_client_after.*/lost_after = "1h"/"#);
    lab.sh("holdfast nomad modify cache lostAfter=1h");
    lab.verb(&["partition", node]).unwrap();
    eventually(|| check(lab.try_json(&status)?["Status"] == "disconnected", "connected"));
    std::thread::sleep(std::time::Duration::from_secs(8));
    assert_eq!((lab.running("cache"), lab.volumes_on(other(node)).len()), (None, 0));

    lab.sh("holdfast nomad modify cache lostAfter=1s");
    lab.wait_until_on("cache", other(node));
    lab.verb(&["heal", node]).unwrap();
    wait_for_quarantine(&lab, node, &["cache"]);
    lab.sh(manual("CSI"));
}
