//! Backups to a real S3 server, through Nomad's snapshot commands and on a schedule.

use crate::lab::*;
use crate::s3::{SECRETS, Server};

/// Runs the script on each client, and restarts the agents.
fn configure(lab: &Lab, script: &str) {
    for node in NODES {
        lab.on_node(node, script);
        lab.restart("holdfast-node", node);
    }
    lab.wait_for_plugin();
}

#[test]
fn a_backup_outlasts_its_volume_and_is_restored_on_the_other_client() {
    let lab = Lab::take();
    let home = tempfile::tempdir().unwrap();
    let _server = Server::start(&std::env::var("NOMAD_LAB_NAME").unwrap(), home.path());
    let location =
        lab.sh("echo s3:$NOMAD_ADDR/backups").replace("https", "http").replace(":4646", ":9000");
    let secrets = SECRETS.map(|(key, value)| format!("echo {value} >default/{key}")).join("; ");
    configure(
        &lab,
        &format!(
            r#"mkdir -p /etc/holdfast/default; cd /etc/holdfast; {secrets}
               echo 'backupRepositories.default = {{ location = "{location}", secretDir = "default" }}' >config.toml"#
        ),
    );
    let [node, spare] = NODES;
    lab.create_on(node, "database", "").unwrap();
    lab.start("database");
    let first = lab.write("database");
    lab.assert_refuses(
        "nomad volume snapshot create -parameter backupRepository=defalt database b",
        "default",
    );
    lab.sh(manual("Backups"));
    let second = lab.write("database");
    lab.sh("holdfast nomad modify database backupEvery=1h");
    let rows = eventually(|| {
        let rows = lab.list("holdfast nomad backups -o json");
        check(rows.len() == 2 && rows[1]["scheduled"] == true, &rows).map(|()| rows)
    });
    lab.sh("nomad job stop -purge database");
    eventually(|| lab.try_sh("nomad volume delete database"));

    let scheduled = text(&rows[1]["id"]);
    lab.create_on(
        spare,
        "database",
        &format!(r#"s/database/far/; 1a snapshot_id = "{scheduled}""#),
    )
    .unwrap();
    for (copy, written) in [("from-backup", first), ("far", second)] {
        lab.start(copy);
        assert_eq!(lab.checksum(copy), written);
    }
    let listed = lab.sh("nomad volume snapshot list -plugin holdfast -verbose");
    for id in rows.iter().map(|row| text(&row["id"])) {
        assert!(listed.contains(id), "{listed}");
        lab.sh(&format!("nomad volume snapshot delete holdfast {id}"));
    }
    assert!(lab.list("holdfast nomad backups -o json").is_empty());
    configure(&lab, "rm -r /etc/holdfast");
}
