//! Commands whose check-and-set loses to another writer, as it may to any replica of the controller.

use serde_json::Value;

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

    beside_rewrites("nomad volume delete cache");
    lab.assert_refuses(&read, "not found");
    assert_eq!(lab.volumes_on("node1")[0]["state"], "quarantined");
}
