//! CSI volumes while every client is well.

use serde_json::Value;

use crate::lab::*;

#[test]
fn the_manual_works_and_data_outlives_restarts_and_follows_a_drain() {
    let lab = Lab::take();
    lab.sh(manual("Using volumes"));
    let (database, cache) = (lab.write("database"), lab.write("cache"));
    assert!((350..512).contains(&lab.room("database")));
    let printed = lab.sh(manual("Changing and listing volumes"));
    assert!(printed.contains("768Mi") && printed.contains("No findings."), "{printed}");
    assert!((600..768).contains(&lab.room("database")));
    lab.assert_refuses("nomad volume delete database", "in use by an allocation");
    lab.assert_refuses("holdfast nomad modify cache fenceAfter=1h", "shorter than lostAfter");

    lab.sh("nomad job restart -reschedule -yes -on-error fail database");
    assert_eq!(lab.checksum("database"), database);
    let home = text(&lab.running("database").unwrap()["NodeName"]).to_owned();
    lab.on_node(&home, "/etc/lab/node-init stop nomad; /etc/lab/node-init start nomad");
    assert_eq!(lab.checksum("database"), database);

    let from = text(&lab.running("cache").unwrap()["NodeName"]).to_owned();
    let id = lab.node_id(&from);
    lab.sh(&format!("NODE_ID={id}\n{}", manual("Draining a client")));
    lab.wait_until_on("cache", other(&from));
    assert_eq!(lab.checksum("cache"), cache);
    let rows = lab.list("holdfast nomad volumes -o json");
    assert_eq!(rows.iter().find(|row| row["claim"] == "cache").unwrap()["node"], other(&from));
    lab.sh(&format!("nomad node eligibility -enable {id}"));
    lab.wait_until_on("database", &home);
    assert_eq!(lab.checksum("database"), database);
}

#[test]
fn a_volume_is_copied_ahead_of_a_drain_and_an_idle_one_just_moves() {
    let lab = Lab::take();
    let [from, to] = NODES;
    ["cache", "database"].into_iter().for_each(|name| drop(lab.create_on(from, name, "").unwrap()));
    lab.assert_refuses(
        &format!("holdfast nomad move database --to {to}"),
        "Nomad ties a durability volume",
    );
    lab.assert_refuses("holdfast nomad move cache --to nowhere", "no agent runs on nowhere");
    lab.assert_refuses(
        &format!("holdfast nomad move cache --to {to} --to-pool fats"),
        "no pool named fats",
    );
    let [source, target] = NODES.map(|node| lab.node_id(node));
    lab.sh(&format!("nomad node eligibility -disable {target}"));
    lab.start("cache");
    lab.write("cache");
    lab.sh(&format!("nomad node eligibility -enable {target}"));

    let written = std::thread::scope(|scope| {
        let moving = scope.spawn(|| lab.sh(&format!("holdfast nomad move cache --to {to}")));
        eventually(|| {
            check(lab.volumes_on(to).iter().any(|one| one["state"] == "incoming"), "no replica")
        });
        let written = lab.write("cache");
        assert!(!moving.is_finished());
        lab.sh(&format!("nomad node drain -enable -ignore-system -yes {source}"));
        assert!(moving.join().unwrap().contains(&format!("default/cache is on {to}")));
        written
    });
    lab.wait_until_on("cache", to);
    assert_eq!(lab.checksum("cache"), written);
    lab.sh(&format!("nomad node eligibility -enable {source}; nomad job stop -purge cache"));
    lab.sh(&format!("holdfast nomad move cache --to {from}"));
    assert!(
        lab.volumes_on(from).iter().any(|one| one["name"] == "cache" && one["state"] == "ready")
    );
}

#[test]
fn calls_reach_the_client_that_nomad_does_not_call() {
    let lab = Lab::take();
    let far = NODES.into_iter().max_by_key(|node| lab.node_id(node)).unwrap();
    let sizes = || {
        lab.volumes_on(far)
            .iter()
            .map(|one| one["sizeBytes"].as_u64().unwrap() >> 20)
            .collect::<Vec<_>>()
    };
    lab.create_on(far, "database", "").unwrap();
    assert_eq!(sizes(), [512]);
    lab.create_on(far, "database", "s/512MiB/640MiB/").unwrap();
    lab.sh("holdfast nomad modify default/database readAhead=64Ki");
    assert_eq!(
        (sizes(), &lab.volumes_on(far)[0]["parameters"]["readAhead"]),
        (vec![640], &Value::from("64Ki"))
    );
    let twin = lab.create_on(far, "database", r#"s/^id .*/id = "twin"/"#).unwrap_err();
    assert!(twin.contains("default/database has this name"), "{twin}");
    lab.start("database");
    let written = lab.write("database");
    let id = lab.volumes_on(far)[0]["id"].as_str().unwrap().to_owned();
    let shown = lab.on_node(far, &format!("holdfast volume show {id}"));
    assert!(shown.contains("tracked during a copy"), "{shown}");
    lab.sh(manual("Snapshots"));
    lab.sh("nomad job stop -detach database");
    let is_unmounted = |volume: &Value| volume["device"].is_null();
    eventually(|| check(lab.volumes_on(far).iter().all(is_unmounted), "it is mounted"));
    let snapshot =
        lab.sh("nomad volume snapshot list -plugin holdfast -verbose | awk 'NR == 2 { print $1 }'");
    lab.create_on(
        other(far),
        "database",
        &format!(r#"s/database/far/; 1a snapshot_id = "{snapshot}""#),
    )
    .unwrap();
    assert_eq!(lab.volumes_on(other(far))[0]["name"], "far");
    for copy in ["restored", "far"] {
        lab.start(copy);
        assert_eq!(lab.checksum(copy), written);
    }
    lab.sh(&format!(
        "nomad volume snapshot delete holdfast {snapshot}; nomad volume delete database"
    ));
    assert_eq!(
        (sizes().len(), lab.on_node(far, "holdfast snapshot list -o json")),
        (1, "[]".to_owned())
    );
}

#[test]
fn a_volume_goes_to_its_preferred_client_as_soon_as_the_agent_there_has_restarted() {
    let lab = Lab::take();
    for node in NODES.repeat(2) {
        lab.restart("holdfast-node", node);
        lab.wait_for_plugin();
        lab.create_on(node, "cache", "").unwrap();
        assert_eq!(lab.list("holdfast nomad volumes -o json")[0]["node"], node);
        lab.sh("nomad volume delete cache");
    }
}

#[test]
fn an_agents_token_opens_nothing_and_doctor_warns_of_a_job_that_would_run_on() {
    let lab = Lab::take();
    let as_agent = |path: &str| {
        let script = format!(
            r#"eval "$(tr '\0' '\n' </proc/$(pgrep -of 'holdfast node')/environ | grep -E '^NOMAD_(TOKEN|SECRETS_DIR)=' | sed 's/^/export /')"
               NOMAD_ADDR=unix://$NOMAD_SECRETS_DIR/api.sock nomad var get -namespace holdfast -out json holdfast/{path}"#
        );
        lab.verb(&["exec", "node1", "sh", "-ec", &script])
    };
    assert!(as_agent("trust").unwrap().contains("BEGIN CERTIFICATE"));
    assert!(as_agent("authority").unwrap_err().contains("403"));

    lab.create_on("node1", "cache", "").unwrap();
    lab.sh("sed /stop_on_client_after/d examples/nomad/writer.nomad.hcl | nomad job run -detach -var volume=cache -");
    lab.assert_refuses("holdfast nomad doctor", "default/cache/writer");
}
