//! A real PostgreSQL under load, with its data on one volume and its WAL on another.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use holdfast_test_support::{chance, size};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// Frequent checkpoints recycle the WAL, so volumes of different instants would not recover.
const SETTINGS: [&str; 7] = [
    "listen_addresses=",
    "dynamic_shared_memory_type=sysv",
    "shared_buffers=16MB",
    "min_wal_size=2MB",
    "max_wal_size=4MB",
    "checkpoint_completion_target=0.1",
    "log_checkpoints=on",
];

/// Each transaction of pgbench adds one amount to all four tables.
const BALANCES_AGREE: &str = "SELECT count(DISTINCT total) = 1 FROM (
    SELECT sum(abalance) AS total FROM pgbench_accounts
    UNION ALL SELECT sum(tbalance) FROM pgbench_tellers
    UNION ALL SELECT sum(bbalance) FROM pgbench_branches
    UNION ALL SELECT coalesce(sum(delta), 0) FROM pgbench_history) AS totals";

/// A server's volumes are mounted at `NAME-data` and `NAME-wal`, and its socket is in `NAME`.
struct Server<'a> {
    node: &'a Node,
    name: &'static str,
}

impl Server<'_> {
    fn directory(&self, volume: &str) -> PathBuf {
        self.node.path(&format!("{}-{volume}/files", self.name))
    }

    /// Each program has a network of its own, so the socket is the only way to the server.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--net", "--ipc", "setpriv", "--clear-groups"]);
        command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
        command.arg(self.node.path("postgresql/bin").join(program)).current_dir(self.node.path(""));
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("PGHOST", self.node.path(self.name)).env("PGDATA", self.directory("data"));
        command.envs([("PGUSER", "test"), ("PGDATABASE", "postgres"), ("TZ", "GMT")]);
        command
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.node.path(&format!("{}.log", self.name))).unwrap_or_default()
    }

    #[track_caller]
    fn run(&self, program: &str, arguments: &[&str]) -> String {
        let output = self.command(program).args(arguments).output().unwrap();
        let [said, errors] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(output.status.success(), "{program}: {said}{errors}\n{}", self.log());
        said.trim().to_owned()
    }

    #[track_caller]
    fn query(&self, sql: &str) -> String {
        self.run("psql", &["-XAtc", sql])
    }

    fn start(&self) -> Background {
        let sockets = self.node.path(self.name);
        sh(&format!("install -d -o {NOBODY} \"$1\""), &[&sockets]);
        let mut command = self.command("postgres");
        command.arg("-k").arg(sockets).args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        let log = std::fs::File::create(self.node.path(&format!("{}.log", self.name))).unwrap();
        let mut process = Background(command.stderr(log).spawn().unwrap());
        wait_until("PostgreSQL has started", || {
            assert!(process.0.try_wait().unwrap().is_none(), "it has ended:\n{}", self.log());
            std::thread::sleep(Duration::from_millis(20));
            self.log().contains("ready to accept connections")
        });
        process
    }

    fn stop_and_delete(&self, mut process: Background) {
        kill_process(Pid::from_child(&process.0), Signal::INT).unwrap();
        assert!(process.0.wait().unwrap().success(), "{}", self.log());
        for volume in ["data", "wal"] {
            self.node.run(&format!("volume unmount {}-{volume}", self.name));
            self.node.run(&format!("volume delete {}-{volume}", self.name));
        }
    }
}

#[derive(Default)]
struct Rows {
    acknowledged: AtomicU64,
    longest_commit_ms: AtomicU64,
    is_done: AtomicBool,
}

impl Rows {
    /// Commits one numbered row after another, and counts those that the server has acknowledged.
    fn write(&self, server: &Server) {
        let mut psql = server.command("psql");
        psql.args(["-XAtq", "-vON_ERROR_STOP=1"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut psql = Background(psql.spawn().unwrap());
        let mut input = psql.0.stdin.take().unwrap();
        let mut answers = BufReader::new(psql.0.stdout.take().unwrap()).lines();
        for row in (1..).take_while(|_| !self.is_done.load(SeqCst)) {
            let began = Instant::now();
            writeln!(input, "INSERT INTO acknowledged VALUES ({row}) RETURNING n;").unwrap();
            assert_eq!(answers.next().unwrap().unwrap(), row.to_string());
            self.acknowledged.store(row, SeqCst);
            self.longest_commit_ms
                .fetch_max(began.elapsed().as_millis().try_into().unwrap(), SeqCst);
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Restores both members of the group `g`, and checks the database that they hold.
fn assert_restores_whole(node: &Node, rows: u64) {
    let copy = Server { node, name: "copy" };
    for volume in ["data", "wal"] {
        node.run(&format!(
            "volume create copy-{volume} --from g-live-{volume} --mount copy-{volume}"
        ));
    }
    // The link and the lock file are those of the live server.
    let relink = "ln -sfT \"$2\" \"$1/pg_wal\"; rm \"$1/postmaster.pid\"";
    sh(relink, &[&copy.directory("data"), &copy.directory("wal")]);
    let process = copy.start();
    assert!(copy.log().contains("automatic recovery in progress"), "{}", copy.log());
    copy.run("pg_amcheck", &["--heapallindexed", "--parent-check"]);
    let kept = copy.query(&format!("SELECT count(*) FROM acknowledged WHERE n <= {rows}"));
    assert_eq!((kept, copy.query(BALANCES_AGREE)), (rows.to_string(), "t".to_owned()));
    copy.stop_and_delete(process);
}

fn snapshot_and_restore(node: &Node, rows: &Rows, pgbench: &mut Background) {
    let mut chance = chance(0);
    for round in 1..=size(2, 20) {
        let earlier = rows.acknowledged.load(SeqCst);
        std::thread::sleep(Duration::from_millis(chance.u64(300..1500)));
        wait_until("there are new rows", || rows.acknowledged.load(SeqCst) > earlier + 10);
        rows.longest_commit_ms.store(0, SeqCst);
        let (acknowledged, began) = (rows.acknowledged.load(SeqCst), Instant::now());
        node.run("snapshot create-group g live-data live-wal");
        let (took, later) = (began.elapsed(), rows.acknowledged.load(SeqCst));
        wait_until("the writer goes on", || rows.acknowledged.load(SeqCst) > later + 1);
        let longest = rows.longest_commit_ms.load(SeqCst);
        println!(
            "group {round}: {acknowledged} rows, taken in {took:.1?}, longest commit {longest} ms"
        );
        assert_restores_whole(node, acknowledged);
        node.run("snapshot delete-group g");
        assert!(pgbench.0.try_wait().unwrap().is_none(), "pgbench has ended");
    }
}

#[test]
fn postgresql_under_pgbench_restores_whole_from_every_group_snapshot() {
    isolated(|node| {
        let programs = std::env::var_os("HOLDFAST_TEST_POSTGRESQL");
        let programs = programs.expect("`cargo xtask test` provides PostgreSQL");
        // The checkout may be where only root can read it.
        let share = "chmod 755 \"$1\"; mkdir \"$1/postgresql\"; mount --bind -o ro \"$2\" \"$1/postgresql\"";
        sh(share, &[&node.path(""), Path::new(&programs)]);
        node.give_pool_a_disk("ext4", "8G");
        for volume in ["live-data", "live-wal"] {
            node.run(&format!(
                "volume create {volume} --size 512Mi -p uid={NOBODY} --mount {volume}"
            ));
        }
        let live = Server { node, name: "live" };
        let wal = format!("--waldir={}", live.directory("wal").display());
        live.run(
            "initdb",
            &[
                "-Utest",
                "-Atrust",
                "--no-locale",
                "--data-checksums",
                "--wal-segsize=1",
                "--no-sync",
                &wal,
            ],
        );
        sh("sync -f \"$1\" \"$2\"", &[&live.directory("data"), &live.directory("wal")]);
        let process = live.start();
        live.query("CREATE EXTENSION amcheck; CREATE TABLE acknowledged (n bigint PRIMARY KEY)");
        live.run("pgbench", &["--initialize", &format!("--scale={}", size(1, 10))]);

        let mut pgbench = live.command("pgbench");
        pgbench.args(["--no-vacuum", "--client=4", "--time=7200"]).stdout(Stdio::null());
        let (mut pgbench, rows) = (Background(pgbench.spawn().unwrap()), Rows::default());
        let began = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(|| rows.write(&live));
            let rounds = scope.spawn(|| snapshot_and_restore(node, &rows, &mut pgbench)).join();
            rows.is_done.store(true, SeqCst);
            rounds.unwrap();
        });
        drop(pgbench);
        let transactions = live.query("SELECT count(*) FROM pgbench_history");
        let checkpoints = live.log().matches("checkpoint complete").count();
        println!(
            "{transactions} transactions and {checkpoints} checkpoints in {:.0?}",
            began.elapsed()
        );
        assert!(transactions != "0");
        live.stop_and_delete(process);
        assert_eq!(node.volume_files(), [] as [String; 0]);
    });
}
