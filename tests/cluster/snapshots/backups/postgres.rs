//! A real PostgreSQL is backed up under load in one lab, and restored in the next. Only the S3
//! server's directory is left of the first.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use serde_json::json;

use super::{Store, listed};
use crate::database::Database;
use crate::lab::{Lab, check, eventually, text};
use crate::objects::class;
use crate::soak::SetOnDrop;

const BACKUPS: usize = 4;
/// The test notes the acknowledged rows in this file.
const ROWS: &str = "rows.json";

fn home() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("backups-of-postgresql")
}

/// Returns the name and the instant of each scheduled backup.
fn backups(lab: &Lab) -> BTreeMap<String, SystemTime> {
    let instant =
        |row: &serde_json::Value| humantime::parse_rfc3339(text(&row["createdAt"])).unwrap();
    listed(lab, true).iter().map(|row| (text(&row["name"]).to_owned(), instant(row))).collect()
}

#[test]
#[ignore = "it is long, and leaves its lab to be destroyed; `cargo xtask soak backups` runs it"]
fn before_the_loss_of_the_cluster_postgresql_is_backed_up_under_load() {
    let lab = Lab::take();
    drop(fs::remove_dir_all(home()));
    let store = Store::start(&lab, &home());
    let parameters = json!({"backupEvery": "15s", "backupKeep": BACKUPS.to_string()});
    lab.apply(&[class("backed-up", "WaitForFirstConsumer", json!({"parameters": parameters}))]);
    let (database, is_over) = (Database::start(&lab, "backed-up"), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| database.write(&is_over));
        scope.spawn(|| database.load(&is_over));
        database.goes_on();
        let loaded_since = SystemTime::now();
        eventually(|| {
            let kept = backups(&lab);
            check(kept.len() >= BACKUPS && kept.values().all(|at| *at > loaded_since), kept)
        });
        drop(store);
    });
    fs::write(home().join(ROWS), json!(*database.acknowledged.lock().unwrap()).to_string())
        .unwrap();
    // The claims and the Pod go with the lab, and are never deleted.
    std::mem::forget(lab);
}

#[test]
#[ignore = "it needs the backups of an earlier lab; `cargo xtask soak backups` runs it"]
fn after_the_loss_of_the_cluster_each_backup_has_every_row_up_to_its_instant() {
    let lab = Lab::take();
    let store = Store::start(&lab, &home());
    store.assert_restic_finds_it_whole();
    let kept = backups(&lab);
    assert!(kept.len() >= BACKUPS, "{kept:?}");
    let rows: BTreeMap<u64, SystemTime> =
        serde_json::from_slice(&fs::read(home().join(ROWS)).unwrap()).unwrap();
    Database::load_image();
    for (name, instant) in kept {
        lab.plugin(&format!("restore {name}")).unwrap();
        let database = Database::resume(&lab, "holdfast");
        let mut before = rows.clone();
        before.retain(|_, at| *at <= instant);
        let count = before.len();
        *database.acknowledged.lock().unwrap() = before;
        assert!(count > 0 && database.lost_rows().is_empty(), "{name}");
        database.assert_sound();
        println!("{name} has all {count} rows that were acknowledged before its instant");
        lab.empty();
    }
    store.assert_restic_finds_it_whole();
    drop(store);
    fs::remove_dir_all(home()).unwrap();
}
