use super::{Operator, commands_after};
use crate::database::{self, Database};
use crate::lab::{Lab, check, eventually, text};
use crate::snapshots::backups::Store;
use crate::soak::rings::millis;
use crate::workloads::runs_on;

const README: &str = include_str!("../../../README.md");
const PAGE: &str = include_str!("../../../docs/runbooks/postgresql.md");
const CHECKSUM: &str = "SELECT count(*), md5(string_agg(text, '' ORDER BY text)) FROM rows";

fn query(lab: &Lab, sql: &str) -> String {
    let psql = ["kubectl", "exec", "postgres-0", "--", "psql", "-U", "postgres", "-XAtqc", sql];
    eventually(|| lab.try_run(&psql, ""))
}

/// Returns the table's checksum, and a time by which the rows were acknowledged.
fn add_rows(lab: &Lab) -> (String, u128) {
    query(lab, "INSERT INTO rows SELECT md5(random()::text) FROM generate_series(1, 5000)");
    (query(lab, CHECKSUM), std::time::UNIX_EPOCH.elapsed().unwrap().as_millis())
}

#[test]
fn the_readme_and_the_runbook_move_promote_and_restore_a_database_with_an_attributes_class() {
    let (lab, home) = (Lab::take(), tempfile::tempdir().unwrap());
    let (_store, operator) = (Store::start(&lab, home.path()), Operator::new(&lab));
    Database::load_image();
    let environment = format!(
        "env:\n            - {{name: PATH, value: '{}/bin:/bin'}}\n            - {{name: TZ, value: GMT}}",
        database::prefix()
    );
    let for_the_lab = [
        ("postgres:18", database::IMAGE),
        ("env:", &environment),
        ("999", "1000"),
        ("10Gi", "256Mi"),
        ("30s", "5s"),
    ];
    operator.edit("examples/postgresql.yaml", &for_the_lab);
    operator.edit("examples/backup-schedule.yaml", &[("1h", "10s")]);
    for section in ["Start", "Move", "Lose"] {
        let shown = commands_after(README, &format!("**{section}"));
        assert_eq!(shown, commands_after(PAGE, &format!("## {section}")));
    }

    operator.sh(commands_after(PAGE, "## Start"));
    query(&lab, "CREATE TABLE rows (text text)");
    let (written, _) = add_rows(&lab);
    let first = lab.get("pod/postgres-0")["spec"]["nodeName"].take();
    let (first, second) = (text(&first), if first == "node1" { "node2" } else { "node1" });
    operator.sh(commands_after(PAGE, "## Move"));
    runs_on(&lab, "postgres", second);
    assert_eq!(query(&lab, CHECKSUM), written);

    let (written, instant) = add_rows(&lab);
    operator.sh(commands_after(PAGE, "## Back"));
    let backup = eventually(|| {
        let newest = lab.plugin_json("backups")?.pop().ok_or("there is no backup")?;
        check(u128::from(millis(text(&newest["createdAt"]))) > instant, &newest).map(|()| newest)
    });
    eventually(|| {
        let standby = lab.volume_of("data-postgres-0")["standby"].take();
        let as_of = standby["instant"].as_str().map(millis).map(u128::from);
        check(standby["node"] == first && as_of > Some(instant), standby)
    });
    lab.run(&format!("node-stop {second}"));
    eventually(|| {
        operator.try_sh(&format!("yes data-postgres-0 | {{\n{}}}", commands_after(PAGE, "## Lose")))
    });
    runs_on(&lab, "postgres", first);
    assert_eq!(query(&lab, CHECKSUM), written);
    lab.run(&format!("node-start {second}"));

    query(&lab, "TRUNCATE rows");
    operator.sh(&format!(
        "BACKUP={}\n{}",
        text(&backup["name"]),
        commands_after(PAGE, "## Restore")
    ));
    assert_eq!(query(&lab, CHECKSUM), written);
    assert_eq!(lab.get("pvc/data-postgres-0")["spec"]["storageClassName"], "database");
    lab.empty();
    lab.run("kubectl delete secret/postgres service/postgres");
    lab.run("kubectl delete volumeattributesclass backup-hourly --wait=false");
}
