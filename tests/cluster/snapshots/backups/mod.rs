//! Backups to a real S3 server: as snapshots, as groups, and on a schedule.

mod postgres;
mod store;

use serde_json::{Value, json};

pub use self::store::Store;
use super::{made_from, start_snapshot_controller};
use crate::groups::{wait_until_no_object_is_left, wait_until_ready};
use crate::lab::{Lab, NODES, check, eventually, text};
use crate::objects::*;
use crate::s3::SECRETS;

const SNAPSHOTS: &str = "snapshot.storage.k8s.io";

/// Returns the volumes of the scheduled backups, or else of the others. The oldest is first.
fn listed(lab: &Lab, are_scheduled: bool) -> Vec<Value> {
    let mut rows = eventually(|| lab.plugin_json("backups"));
    rows.retain(|row| row["scheduled"] == are_scheduled);
    rows
}

/// Another namespace names the backup as a claim's source, and in a content that would delete it.
fn assert_out_of_reach(lab: &Lab, id: &str) {
    let elsewhere = json!({"metadata": {"namespace": "stranger"}});
    let source = json!({"apiGroup": "holdfast.csi", "kind": "Backup", "name": id});
    let claim = with(claim("stolen", "at-once", "1Gi"), json!({"spec": {"dataSourceRef": source}}));
    let object = json!({"apiVersion": format!("{SNAPSHOTS}/v1"), "metadata": {"name": "stolen"}});
    let content = json!({
        "driver": "holdfast.csi",
        "deletionPolicy": "Delete",
        "source": {"snapshotHandle": id},
        "volumeSnapshotRef": {"namespace": "stranger", "name": "stolen"},
    });
    let snapshot = json!({"kind": "VolumeSnapshot", "spec": {"source": {"volumeSnapshotContentName": "stolen"}}});
    lab.apply(&[
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "stranger"}}),
        class("at-once", "Immediate", json!({})),
        with(claim, elsewhere.clone()),
        with(object.clone(), json!({"kind": "VolumeSnapshotContent", "spec": content})),
        with(with(object, snapshot), elsewhere),
    ]);
    lab.wait_for_plugin("describe -n stranger stolen", "the namespace stranger has no backup");
    eventually(|| {
        let status = lab.get("volumesnapshotcontent/stolen")["status"].to_string();
        check(status.contains("another namespace"), status)
    });
    assert!(lab.plugin(&format!("restore -n stranger {id}")).unwrap_err().contains("is no backup"));
    lab.run("kubectl -n stranger delete pvc,volumesnapshots --all --timeout=120s");
    eventually(|| {
        check(lab.attempt("kubectl get volumesnapshotcontent/stolen").is_err(), "it stays")
    });
    lab.run("kubectl delete namespace stranger --wait=false");
}

#[test]
fn backups_outlast_their_claims_come_back_on_another_node_and_stay_in_their_namespace() {
    let lab = Lab::take();
    let home = tempfile::tempdir().unwrap();
    let (_controller, store) = (start_snapshot_controller(&lab), Store::start(&lab, home.path()));
    lab.wait_for_plugin("backups", "make the first backup");
    let parameters = json!({"backupEvery": "10s", "backupKeep": "2", "provisioning": "thin"});
    let labels = json!({"metadata": {"labels": {"app": "database"}}});
    let mut objects = vec![
        class("backed-up", "WaitForFirstConsumer", json!({"parameters": parameters})),
        on("node1", pod("database", &["data", "wal"])),
    ];
    objects.splice(
        1..1,
        ["data", "wal"].map(|name| with(claim(name, "backed-up", "64Mi"), labels.clone())),
    );
    lab.apply(&objects);
    let write = "for at in /data /wal; do head -c 3000000 /dev/urandom >$at/file; done; sync";
    let read = |pod: &str, claims: &str| {
        lab.shell(pod, &format!("for at in {claims}; do sha256sum </$at/file; done"))
    };
    lab.shell("database", write);
    let (data, both) = (read("database", "data"), read("database", "data wal"));

    lab.apply_text(include_str!("../../../../examples/backup.yaml"));
    let group = include_str!("../../../../examples/group-snapshot.yaml")
        .replace("ClassName: holdfast", "ClassName: backup")
        .replace("name: holdfast\n", "name: backup\nparameters: {backupRepository: default}\n");
    lab.apply_text(&group);
    wait_until_ready(&lab, "volumesnapshot/data-backup volumegroupsnapshot/database");
    wait_until_ready(&lab, "volumesnapshots --all");
    let asked_for = listed(&lab, false);
    assert!(asked_for.len() == 3 && lab.plugin_json("snapshots").unwrap().is_empty());
    let single = asked_for.iter().find(|row| row["groupId"].is_null()).unwrap();
    assert_out_of_reach(&lab, text(&single["id"]));
    assert_eq!(listed(&lab, false), asked_for);

    lab.shell("database", write);
    let (latest, written_at) = (read("database", "data wal"), std::time::SystemTime::now());
    let scheduled = eventually(|| {
        let mut rows = listed(&lab, true);
        let is_new =
            |row: &Value| humantime::parse_rfc3339(text(&row["createdAt"])).unwrap() > written_at;
        check(
            rows.len() == 4 && is_new(&rows[3]) && rows[2]["groupId"] == rows[3]["groupId"],
            &rows,
        )?;
        Ok(rows.remove(3)["name"].take())
    });
    assert!(lab.plugin("describe data").unwrap().contains("Last backup"));
    store.set_password("mistyped");
    lab.wait_for_plugin("describe data", "check RESTIC_PASSWORD");
    assert!(lab.plugin("doctor").unwrap_err().contains("scheduled backup failed"));
    lab.run("kubectl delete pod/database pvc/data pvc/wal --timeout=120s");
    eventually(|| check(lab.list("pv").is_empty(), "the volumes are still there"));
    store.set_password(SECRETS[0].1);

    let newest = listed(&lab, true).pop().unwrap();
    assert!(text(&newest["name"]) >= text(&scheduled));
    let restore = |flags: &str| lab.plugin(&format!("restore {} {flags}", text(&newest["name"])));
    restore("--class mistyped").unwrap();
    lab.wait_for_plugin("describe data", "the StorageClass mistyped does not exist");
    assert!(restore("--class backed-up").unwrap_err().contains("with the class \"mistyped\""));
    lab.run("kubectl delete pvc/data pvc/wal --timeout=120s");
    restore("").unwrap();
    restore("--class backed-up").unwrap();
    let mut objects = Vec::new();
    for member in
        lab.list("volumesnapshots").iter().filter(|one| one["metadata"]["name"] != "data-backup")
    {
        let name = format!("copy-{}", text(&member["spec"]["source"]["persistentVolumeClaimName"]));
        let source = json!({"apiGroup": SNAPSHOTS, "kind": "VolumeSnapshot", "name": member["metadata"]["name"]});
        objects.push(made_from(&name, "64Mi", source));
    }
    objects.push(on("node2", pod("copy", &["data", "wal", "restored", "copy-data", "copy-wal"])));
    lab.apply(&objects);
    let found = ["restored", "copy-data copy-wal", "data wal"].map(|claims| read("copy", claims));
    assert_eq!(found, [data, both, latest]);
    assert_eq!(lab.get("pvc/data")["spec"]["storageClassName"], "backed-up");

    lab.run("kubectl delete pod/copy volumesnapshot/data-backup volumegroupsnapshot/database --timeout=120s");
    wait_until_no_object_is_left(&lab);
    assert_eq!(listed(&lab, false), [] as [Value; 0]);
    for node in NODES {
        let log = lab.run(&format!(
            "kubectl -n holdfast logs {}",
            text(&lab.agent_pod(node)["metadata"]["name"])
        ));
        assert!(!SECRETS.iter().any(|(_, secret)| log.contains(secret)));
    }
    lab.empty();
    store.assert_restic_finds_it_whole();
}
