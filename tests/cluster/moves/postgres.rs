//! A real PostgreSQL under pgbench goes round three nodes, on two durability claims.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use serde_json::json;

use super::faults::{End, Fault, STEPS, move_with_faults};
use super::wait_until_settled;
use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;
use crate::soak::SetOnDrop;
use crate::waiting::within;
use crate::workloads::*;

const IMAGE: &str = "localhost/postgres:lab";
const NODES: [&str; 3] = ["node1", "node2", "node3"];
const CLAIM: &str = "data-pg-0";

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

struct Database<'a> {
    lab: &'a Lab,
    prefix: String,
    acknowledged: Mutex<BTreeSet<u64>>,
}

impl<'a> Database<'a> {
    fn start(lab: &'a Lab) -> Self {
        let prefix =
            std::env::var("HOLDFAST_TEST_POSTGRESQL").expect("run `cargo xtask soak moves`");
        let prefix = Path::new(&prefix).canonicalize().unwrap().to_str().unwrap().to_owned();
        let files = ["bin", "lib", "share", "bin/postgres", "bin/initdb"]
            .map(|part| format!("{prefix}/{part}"));
        let mut load = Command::new(format!("{}/tests/lab/load-programs", crate::lab::ROOT));
        assert!(load.arg(IMAGE).args(files).status().unwrap().success());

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
            claim("data", "holdfast", "384Mi"),
            claim("wal", "holdfast", "320Mi"),
            block_claim("raw", "16Mi"),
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
        let database = Self { lab, prefix, acknowledged: Mutex::default() };
        eventually(|| database.query("CREATE TABLE acknowledged (n bigint)"));
        database.client(&["pgbench", "-iqs", "5"]).unwrap();
        database
    }

    fn client(&self, words: &[&str]) -> Result<String, String> {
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

    fn query(&self, sql: &str) -> Result<String, String> {
        self.client(&["psql", "-XAtqc", sql])
    }

    /// Commits batches of rows one by one, and notes each that the server has acknowledged.
    fn write(&self, is_over: &AtomicBool) {
        for batch in (0_u64..).take_while(|_| !is_over.load(SeqCst)) {
            let insert = |row| {
                format!(
                    "-cINSERT INTO acknowledged VALUES ({}) RETURNING 'row ' || n",
                    batch * 200 + row
                )
            };
            let commands: Vec<_> =
                (0..200).flat_map(|row| [insert(row), "-cSELECT pg_sleep(0.01)".into()]).collect();
            let words: Vec<_> =
                ["psql", "-XAtq"].into_iter().chain(commands.iter().map(String::as_str)).collect();
            let (Ok(said) | Err(said)) =
                self.client(&words).inspect_err(|_| std::thread::sleep(Duration::from_millis(500)));
            let digits = |line: &str| {
                line.strip_prefix("row ")?
                    .split(|c: char| !c.is_ascii_digit())
                    .next()?
                    .parse::<u64>()
                    .ok()
            };
            self.acknowledged.lock().unwrap().extend(said.lines().filter_map(digits));
        }
    }

    fn load(&self, is_over: &AtomicBool) {
        while !is_over.load(SeqCst) {
            if self.client(&["pgbench", "-nc2", "-R200", "-T20"]).is_err() {
                std::thread::sleep(Duration::from_millis(500));
            }
        }
    }

    fn has_every_row_on(&self, node: &str) {
        runs_on(self.lab, "pg", node);
        let count = || self.acknowledged.lock().unwrap().len();
        let before = count();
        within(Duration::from_secs(300), || check(count() > before, "no row is acknowledged"));
        let acknowledged = self.acknowledged.lock().unwrap().clone();
        let found = eventually(|| self.query("SELECT n FROM acknowledged"));
        let found: BTreeSet<u64> = found.lines().map(|row| row.parse().unwrap()).collect();
        assert_eq!(acknowledged.difference(&found).next(), None, "a row is lost on {node}");
    }
}

#[test]
#[ignore = "it is long, and needs three nodes; `cargo xtask soak moves` runs it"]
fn postgresql_goes_round_three_nodes_with_every_acknowledged_row_through_kills_and_power_cuts() {
    let lab = Lab::take();
    lab.helm_upgrade(&["--set", "pools.default.keepMovedFor=0"]);
    let (database, is_over, began) =
        (Database::start(&lab), AtomicBool::new(false), Instant::now());
    let mut ways = (0..).map(|hop| [NODES[hop % 3], NODES[(hop + 1) % 3]]);
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| database.write(&is_over));
        scope.spawn(|| database.load(&is_over));
        for [_, target] in ways.by_ref().take(30) {
            lab.plugin(&format!("move {CLAIM} --to {target}")).unwrap();
            database.has_every_row_on(target);
        }
        println!("30 moves took {} s", began.elapsed().as_secs());
        let all = STEPS.map(|(name, ..)| name);
        let ends = [End::Source, End::Target];
        let kills = [Fault::KillControllers].into_iter().chain(ends.map(Fault::KillAgent));
        let cuts = ends.map(|end| (Fault::CutPower(end), &["stop", "swap", "create"][..]));
        for ((fault, steps), way) in kills.map(|fault| (fault, &all[..])).chain(cuts).zip(ways) {
            move_with_faults(&lab, CLAIM, way, fault, steps);
            database.has_every_row_on(way[1]);
        }
    });
    wait_until_settled(&lab);
    assert_eq!(database.query(BALANCES_AGREE).unwrap(), "t");
    database.client(&["pg_amcheck", "--install-missing", "--heapallindexed", "postgres"]).unwrap();
    let transactions = database.query("SELECT count(*) FROM pgbench_history").unwrap();
    let (rows, node) =
        (database.acknowledged.lock().unwrap().len(), lab.volume_of(CLAIM)["node"].take());
    println!(
        "{rows} acknowledged rows and {transactions} transactions of pgbench are on {}",
        text(&node)
    );
}
