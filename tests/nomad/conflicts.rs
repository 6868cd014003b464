//! These tests run commands while another writer changes the owner record, or the node is busy.

use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock};
use serde_json::{Value, json};

use crate::lab::*;

/// This script stores `$variable` again and again in the background, for 3 to 4 seconds or until it
/// is deleted. Nomad answers both a write and a conflict with the variable as it now is.
const REWRITE: &str = r#"
    call() { curl -sS --cacert "$NOMAD_CACERT" -H "X-Nomad-Token: $NOMAD_TOKEN" "$@"; }
    url="$NOMAD_ADDR/v1/var/$variable?namespace=holdfast"
    now=$(call --fail "$url")
    end=$(($(date +%s) + 4))
    while index=${now##*ModifyIndex\":}; index=${index%%,*}; test "$index" != 0 -a "$(date +%s)" -lt $end; do
        now=$(call -X PUT -d "$now" "$url&cas=$index")
    done &"#;

#[test]
fn a_volume_is_changed_grown_and_deleted_while_its_owner_record_keeps_changing() {
    let lab = Lab::take();
    lab.create_on("node1", "cache", "").unwrap();
    let id = lab.volumes_on("node1")[0]["id"].take();
    let variable = format!("holdfast/volumes/{}", text(&id));
    let beside_rewrites = |script: &str| {
        lab.sh(&format!("variable={variable}\n{REWRITE}\nrewriter=$!\n{script}\nwait $rewriter"))
    };
    let read = format!("nomad var get -item document -namespace holdfast {variable}");

    beside_rewrites(
        "holdfast nomad modify cache readAhead=1Mi & other=$!
         holdfast nomad modify cache undeleteWindow=1h
         wait $other",
    );
    beside_rewrites("sed s/64MiB/128MiB/ examples/nomad/cache.volume.hcl | nomad volume create -");
    let summary = |volume: &Value| {
        let parameters = &volume["parameters"];
        format!(
            "{} {} {}",
            volume["sizeBytes"], parameters["readAhead"], parameters["undeleteWindow"]
        )
    };
    for volume in [lab.try_json(&read).unwrap(), lab.volumes_on("node1").remove(0)] {
        assert_eq!(summary(&volume), r#"134217728 "1Mi" "1h""#);
    }

    // An earlier attempt on another owner would have left this tombstone.
    let tombstone = format!("-namespace holdfast holdfast/deleted/{}", text(&id));
    let pools = lab.list("holdfast nomad pools -o json");
    let old_pool = text(&pools.iter().find(|pool| pool["node"] == "node2").unwrap()["uuid"]);
    let document = json!({"format": 1, "deletedIn": old_pool});
    lab.sh(&format!("nomad var put {tombstone} 'document={document}'"));
    beside_rewrites("nomad volume delete cache");
    // The sweep removes a tombstone that no node needs.
    match lab.try_sh(&format!("nomad var get -item document {tombstone}")) {
        Ok(stored) => assert!(!stored.contains(old_pool), "{stored}"),
        Err(error) => assert!(error.contains("not found"), "{error}"),
    }
    lab.assert_refuses(&read, "not found");
    assert_eq!(lab.volumes_on("node1")[0]["state"], "quarantined");
}

#[test]
fn a_move_and_a_snapshots_delete_wait_for_a_busy_node() {
    let lab = Lab::take();
    lab.create_on("node1", "cache", "").unwrap();
    let snapshot =
        lab.sh("nomad volume snapshot create -verbose cache nightly | awk 'NR == 2 { print $1 }'");
    let path = format!("{}/var/lib/holdfast/locks", lab.verb(&["root", "node1"]).unwrap());
    let locks = std::fs::File::options().write(true).open(path).unwrap();
    fcntl_lock(&locks, FlockOperation::LockExclusive).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| lab.sh("holdfast nomad move cache --to node1"));
        scope.spawn(|| lab.sh(&format!("nomad volume snapshot delete holdfast {snapshot}")));
        // An agent waits 5 seconds for a lock.
        std::thread::sleep(Duration::from_secs(8));
        drop(locks);
    });
    assert_eq!(lab.on_node("node1", "holdfast snapshot list -o json"), "[]");
}
