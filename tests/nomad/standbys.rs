//! Standbys of both kinds of volume, through the loss of their client.

use crate::lab::*;

fn wait_until_protected(lab: &Lab, node: &str) {
    let began = std::time::Instant::now();
    eventually(|| {
        let mut rows = lab.list("holdfast nomad volumes -o json");
        rows.retain(|row| row["claim"].is_string());
        let is_current = |row: &serde_json::Value| {
            let lag = row["standby"]["lagSeconds"].as_u64().unwrap_or(u64::MAX);
            row["standby"]["node"] == node && lag.saturating_add(1) < began.elapsed().as_secs()
        };
        check(rows.len() == 2 && rows.iter().all(is_current), rows)
    });
}

#[test]
fn a_client_without_power_leaves_its_volumes_to_their_standbys() {
    let lab = Lab::take();
    let (node, spare) = (NODES[0], NODES[1]);
    lab.create_on(node, "cache", r#"s/^  uid/lostAfter = "5s"\nstandbyEvery = "5s"\nuid/"#)
        .unwrap();
    lab.create_on(node, "database", "").unwrap();
    let spare_id = lab.node_id(spare);
    lab.sh(&format!("nomad node eligibility -disable {spare_id}"));
    let jobs = ["cache", "database"];
    jobs.iter().for_each(|job| lab.start(job));
    let written = jobs.map(|job| lab.write(job));
    lab.sh(&format!("nomad node eligibility -enable {spare_id}"));
    lab.assert_refuses("holdfast nomad modify database standbyEvery=1s", "5s or more");
    lab.assert_refuses("holdfast nomad promote database --yes", "has no standby");
    lab.sh("holdfast nomad modify database standbyEvery=5s");
    wait_until_protected(&lab, spare);
    lab.assert_refuses("holdfast nomad promote database --yes", "is ready");
    let id = text(
        &lab.volumes_on(node).into_iter().find(|one| one["name"] == "database").unwrap()["id"],
    )
    .to_owned();

    lab.cut_power(node);
    lab.wait_until_on("cache", spare);
    assert!(lab.sh("holdfast nomad volumes").contains("promoted as of 20"));
    lab.assert_refuses("holdfast nomad promote database </dev/null", "nothing was changed");
    assert!(
        lab.sh("holdfast nomad promote database --yes")
            .contains(&format!("existingVolume = \"{id}\""))
    );
    lab.sh(&format!(
        r#"sed 's/^  uid/existingVolume = "{id}"\nuid/' examples/nomad/database.volume.hcl | nomad volume create -
           nomad job eval -detach -force-reschedule database"#
    ));
    lab.wait_until_on("database", spare);
    assert_eq!(jobs.map(|job| lab.checksum(job)), written);

    lab.power_on(node);
    wait_until_protected(&lab, node);
    let count =
        |state: &str| lab.volumes_on(node).iter().filter(|one| one["state"] == state).count();
    assert_eq!([count("quarantined"), count("standby")], [2, 2]);
    lab.sh("holdfast nomad modify database standbyEvery=off");
    eventually(|| check(count("standby") == 1, "it is still there"));
}
