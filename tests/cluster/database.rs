//! A real PostgreSQL under pgbench, with its data and its log on two claims.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::json;

use crate::lab::{Lab, check, eventually};
use crate::objects::*;
use crate::waiting::within;
use crate::workloads::*;

pub const IMAGE: &str = "localhost/postgres:lab";
pub const NODES: [&str; 3] = ["node1", "node2", "node3"];
pub const CLAIM: &str = "data-pg-0";

const START: &str = r#"
    [ -e /data/pg/PG_VERSION ] || {
        initdb -D /data/pg -X /wal/pg -A trust -U postgres; echo 'host all all all trust' >>/data/pg/pg_hba.conf
    }
    busybox chmod 0700 /data/pg; busybox rm -f /data/pg/postmaster.pid
    exec postgres -D /data/pg -k /tmp -c listen_addresses='*' -c max_wal_size=64MB"#;

/// Each transaction of pgbench adds one amount to all four tables.
const BALANCES_AGREE: &str = "SELECT count(DISTINCT total) = 1 FROM (
    SELECT sum(abalance) AS total FROM pgbench_accounts UNION ALL SELECT sum(tbalance) FROM pgbench_tellers
    UNION ALL SELECT sum(bbalance) FROM pgbench_branches UNION ALL SELECT sum(delta) FROM pgbench_history) AS totals";

pub struct Database<'a> {
    lab: &'a Lab,
    prefix: String,
    /// Each row has a time by which the server had acknowledged it.
    pub acknowledged: Mutex<BTreeMap<u64, SystemTime>>,
}

pub fn prefix() -> String {
    let prefix = std::env::var("HOLDFAST_TEST_POSTGRESQL").expect("`cargo xtask` provides it");
    Path::new(&prefix).canonicalize().unwrap().to_str().unwrap().to_owned()
}

impl<'a> Database<'a> {
    pub fn load_image() {
        let prefix = prefix();
        let files = ["bin", "lib", "share", "bin/postgres", "bin/initdb", "bin/psql"]
            .map(|part| format!("{prefix}/{part}"));
        let mut load = Command::new(format!("{}/tests/lab/load-programs", crate::lab::ROOT));
        assert!(load.arg(IMAGE).args(files).status().unwrap().success());
    }

    pub fn start(lab: &'a Lab, class: &str) -> Self {
        Self::load_image();
        let database = Self::resume(lab, class);
        eventually(|| database.query("CREATE TABLE acknowledged (n bigint)"));
        database.client(&["pgbench", "-iqs", "5"]).unwrap();
        database
    }

    /// Runs the server on its claims. Those that do not exist yet get this class.
    pub fn resume(lab: &'a Lab, class: &str) -> Self {
        let prefix = prefix();
        let mut template = with(
            pod("", &["data", "wal"]),
            json!({"spec": {"volumes": [], "terminationGracePeriodSeconds": 5}}),
        );
        let environment = json!([{"name": "PATH", "value": format!("{prefix}/bin:/bin")}, {"name": "TZ", "value": "GMT"}]);
        let container =
            json!({"image": IMAGE, "command": ["/bin/sh", "-ec", START], "env": environment});
        template["spec"]["containers"][0] =
            with(template["spec"]["containers"][0].take(), container);
        // The faults strike at the steps of a raw volume, so the Pod has one that it does not use.
        template["spec"]["containers"][0]["volumeDevices"] =
            json!([{"name": "raw", "devicePath": "/dev/raw"}]);
        let claims = [
            claim("data", class, "384Mi"),
            claim("wal", class, "320Mi"),
            with(block_claim("raw", "16Mi"), json!({"spec": {"storageClassName": class}})),
        ];
        lab.run("kubectl cordon node3");
        start_on_node1(
            lab,
            &[with(
                workload("StatefulSet", "pg", template),
                json!({"spec": {"volumeClaimTemplates": claims}}),
            )],
        );
        lab.run("kubectl uncordon node3");
        Self { lab, prefix, acknowledged: Mutex::default() }
    }

    pub fn client(&self, words: &[&str]) -> Result<String, String> {
        let host = self.lab.attempt("kubectl get pod pg-0 -o jsonpath={.status.podIP}")?;
        check(!host.is_empty(), "the Pod has no address")?;
        let (host, program) =
            (format!("PGHOST={host}"), format!("{}/bin/{}", self.prefix, words[0]));
        let launcher = [
            "exec",
            "control",
            "env",
            &host,
            "PGUSER=postgres",
            "PGCONNECT_TIMEOUT=2",
            "timeout",
            "30",
            &program,
        ];
        self.lab.try_run(&[&launcher, &words[1..]].concat(), "")
    }

    pub fn query(&self, sql: &str) -> Result<String, String> {
        self.client(&["psql", "-XAtqc", sql])
    }

    /// Commits batches of rows one by one, and notes each that the server has acknowledged.
    pub fn write(&self, is_over: &AtomicBool) {
        for batch in (0_u64..).take_while(|_| !is_over.load(SeqCst)) {
            let insert = |row| {
                format!(
                    "-cINSERT INTO acknowledged VALUES ({}) RETURNING 'row ' || n || ' ' || (extract(epoch FROM clock_timestamp()) * 1000)::bigint || ' .'",
                    batch * 200 + row
                )
            };
            let commands: Vec<_> =
                (0..200).flat_map(|row| [insert(row), "-cSELECT pg_sleep(0.01)".into()]).collect();
            let words: Vec<_> =
                ["psql", "-XAtq"].into_iter().chain(commands.iter().map(String::as_str)).collect();
            let (Ok(said) | Err(said)) =
                self.client(&words).inspect_err(|_| std::thread::sleep(Duration::from_millis(500)));
            let row = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
                ["row", number, millis, ..] => Some((
                    number.parse::<u64>().ok()?,
                    UNIX_EPOCH + Duration::from_millis(millis.parse().ok()?),
                )),
                _ => None,
            };
            // A row was acknowledged before the next was inserted, and the last one before now.
            let (rows, times): (Vec<_>, Vec<_>) = said.lines().filter_map(row).unzip();
            let times = times.into_iter().skip(1).chain([SystemTime::now()]);
            self.acknowledged.lock().unwrap().extend(rows.into_iter().zip(times));
        }
    }

    pub fn load(&self, is_over: &AtomicBool) {
        while !is_over.load(SeqCst) {
            if self.client(&["pgbench", "-nc2", "-R200", "-T20"]).is_err() {
                std::thread::sleep(Duration::from_millis(500));
            }
        }
    }

    pub fn goes_on(&self) {
        let count = || self.acknowledged.lock().unwrap().len();
        let before = count();
        within(Duration::from_secs(300), || check(count() > before, "no row is acknowledged"));
    }

    /// Returns the acknowledged rows that the database lacks.
    pub fn lost_rows(&self) -> BTreeMap<u64, SystemTime> {
        let mut lost = self.acknowledged.lock().unwrap().clone();
        let found = eventually(|| self.query("SELECT n FROM acknowledged"));
        found.lines().for_each(|row| _ = lost.remove(&row.parse().unwrap()));
        lost
    }

    pub fn assert_sound(&self) {
        assert_eq!(eventually(|| self.query(BALANCES_AGREE)), "t");
        self.client(&["pg_amcheck", "--install-missing", "--heapallindexed", "postgres"]).unwrap();
    }
}
