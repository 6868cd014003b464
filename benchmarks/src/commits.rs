//! What a database feels: appends that are each synced, and `pgbench`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::FILE_POOL;
use crate::first_mount::program;
use crate::timing::median;

const ROUNDS: usize = 5;
const APPEND_FOR: Duration = Duration::from_millis(1500);
/// PostgreSQL refuses to run as root, and its socket is the only way to it.
const AS_NOBODY: &str =
    "--reuid=65534 --regid=65534 --clear-groups env TZ=GMT PGUSER=bench PGDATABASE=postgres";

/// Adds up one column of the first line of each file of this name in the folders of a directory.
fn sum(folders: &str, name: &str, column: usize) -> Result<f64> {
    let mut total = 0.0;
    for folder in fs::read_dir(folders)? {
        let path = folder?.path();
        // Loop and mapper devices pass their requests on to the disks, which have counted them.
        if !path.canonicalize()?.starts_with("/sys/devices/virtual") {
            let text = fs::read_to_string(path.join(name))?;
            total += text
                .split_whitespace()
                .nth(column)
                .context("a count is missing")?
                .parse::<f64>()?;
        }
    }
    Ok(total)
}

/// Returns the disks' writes, their flushes, and the commits of all ext4 journals.
fn counters() -> Result<[f64; 3]> {
    Ok([
        sum("/sys/block", "stat", 4)?,
        sum("/sys/block", "stat", 15)?,
        sum("/proc/fs/jbd2", "info", 0)?,
    ])
}

/// Returns the appends in a second, and then each of the counters for one append.
fn append(file: &Path) -> Result<[f64; 4]> {
    let (mut file, mut count) = (File::create_new(file)?, 0.0);
    let (before, began) = (counters()?, Instant::now());
    while began.elapsed() < APPEND_FOR {
        file.write_all(&[7; 4096]).and_then(|()| file.sync_data())?;
        count += 1.0;
    }
    let (rate, after) = (count / began.elapsed().as_secs_f64(), counters()?);
    let [writes, flushes, commits] = [0, 1, 2].map(|which| (after[which] - before[which]) / count);
    Ok([rate, writes, flushes, commits])
}

fn postgresql(scratch: &Path, place: &str, words: &str) -> Result<String> {
    let home = scratch.join(place).join("pg").display().to_string();
    let words = format!("{AS_NOBODY} PGDATA={home} PGHOST={home} postgresql/bin/{words}");
    program("setpriv".as_ref(), &words, scratch)
}

fn start_server(scratch: &Path, place: &str) -> Result<()> {
    program("install".as_ref(), &format!("-d -o 65534 {place}/pg"), scratch)?;
    postgresql(scratch, place, "initdb --no-sync -U bench -A trust")?;
    let home = scratch.join(place).join("pg");
    let settings =
        format!("listen_addresses = ''\nunix_socket_directories = '{}'\n", home.display());
    File::options()
        .append(true)
        .open(home.join("postgresql.conf"))?
        .write_all(settings.as_bytes())?;
    postgresql(scratch, place, &format!("pg_ctl start -t 600 -l {place}/pg/log"))?;
    postgresql(scratch, place, "pgbench -iqs 4").map(drop)
}

fn transactions_a_second(scratch: &Path, place: &str, clients: u8) -> Result<f64> {
    let report = postgresql(scratch, place, &format!("pgbench -n -M prepared -T 3 -c {clients}"))?;
    let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
    Ok(rate.context("pgbench gave no rate")?.parse()?)
}

/// The places are directories in `scratch`, of which the first is the baseline.
fn compare(scratch: &Path, places: &[&str], prefix: &Path) -> Result<()> {
    let tool = |name: &str, words: &str| program(name.as_ref(), words, scratch);
    tool("chmod", "755 .")?;
    std::os::unix::fs::symlink(prefix, scratch.join("prefix"))?;
    // The user may not be able to reach the programs where they are.
    tool("mount", "--mkdir --bind -o ro prefix postgresql")?;
    let mut samples = vec![<[Vec<f64>; 6]>::default(); places.len()];
    tool("sync", "-f .")?;
    // Each round has a new file, so that it meets blocks that were never written.
    for round in 0..ROUNDS {
        for (place, samples) in places.iter().zip(&mut samples) {
            let figures = append(&scratch.join(format!("{place}/log{round}")))?;
            samples.iter_mut().zip(figures).for_each(|(all, figure)| all.push(figure));
        }
    }
    places.iter().try_for_each(|place| start_server(scratch, place))?;
    tool("sync", "--")?;
    for _ in 0..ROUNDS {
        for (place, [.., one, four]) in places.iter().zip(&mut samples) {
            one.push(transactions_a_second(scratch, place, 1)?);
            four.push(transactions_a_second(scratch, place, 4)?);
        }
    }
    places.iter().try_for_each(|place| postgresql(scratch, place, "pg_ctl stop").map(drop))?;
    tool("umount", "postgresql")?;

    println!("\nCommits; the target for appends in a file pool is 0.5");
    println!(
        "{:<8}{:>16}{:>8}{:>8}{:>16}{:>18}{:>18}",
        "",
        "appends, ratio",
        "writes",
        "flushes",
        "journal commits",
        "pgbench, 1 client",
        "4 clients"
    );
    let medians: Vec<_> = samples.into_iter().map(|all| all.map(median)).collect();
    let base = medians.first().context("nothing was measured")?;
    for (place, figures @ [_, writes, flushes, commits, ..]) in places.iter().zip(&medians) {
        let [appends, one, four] =
            [0, 4, 5].map(|at| format!("{:.0}, {:.2}", figures[at], figures[at] / base[at]));
        println!(
            "{place:<8}{appends:>16}{writes:>8.1}{flushes:>8.1}{commits:>16.1}{one:>18}{four:>18}"
        );
    }
    Ok(())
}

pub fn in_a_file_pool(holdfast: &Path, scratch: &Path, prefix: &Path) -> Result<()> {
    let volume =
        |words: &str| program(holdfast, &format!("{FILE_POOL} volume {words}"), scratch).map(drop);
    fs::create_dir(scratch.join("bare"))?;
    volume("create thick --size 2Gi --mount thick")?;
    volume("create thin --size 2Gi --mount thin -p provisioning=thin")?;
    compare(scratch, &["bare", "thick", "thin"], prefix)?;
    ["unmount thick", "unmount thin", "delete thick", "delete thin"]
        .into_iter()
        .try_for_each(volume)
}

/// This runs in a virtual machine with three blank disks, so that both kinds of pool have the same.
pub fn in_both_pools(holdfast: &Path, prefix: &Path) -> Result<()> {
    let scratch = Path::new("/run/bench");
    fs::create_dir_all(scratch)?;
    let tool = |name: &str, words: &str| program(name.as_ref(), words, scratch);
    tool("vgcreate", "pool /dev/vda")?;
    tool("mkfs.ext4", "-q -E lazy_itable_init=0 /dev/vdc")?;
    tool("mount", "--mkdir /dev/vdc bare")?;
    let settings =
        "--config /dev/null --pool default=lvm:pool --pool file=file:bare/pool --state-dir state";
    for (name, parameter) in
        [("file", "pool=file"), ("lvm", "stripes=1"), ("lvm-thin", "provisioning=thin")]
    {
        let create =
            format!("{settings} volume create {name} --size 1Gi --mount {name} -p {parameter}");
        program(holdfast, &create, scratch)?;
    }
    compare(scratch, &["bare", "file", "lvm", "lvm-thin"], prefix)
}
