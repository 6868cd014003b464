//! What tracking costs a writer, and how long a snapshot in rounds stalls one.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use holdfast_engine::{Deletion, Engine, Error};
use holdfast_host::files;
use holdfast_host::tracking::{Audit, Watch};
use holdfast_model::parameters::Parameters;
use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::data_path::operations_a_second;
use crate::first_mount::program;
use crate::snapshots::mounted_source;
use crate::timing::{self, median};

const FIO_ROUNDS: usize = 41;
const SNAPSHOT_ROUNDS: usize = 5;

/// Each round measures with and without tracking, in alternating order.
fn cost_of_tracking(engine: &Engine, path: &Path) -> Result<()> {
    let id = mounted_source(engine, path, &Parameters::default(), 1)?;
    let device = engine.status(id)?.device.context("the volume has no device")?;
    let device = files::block_device_at(&device)?.context("that is no block device")?;
    operations_a_second(path, "--rw=write --bs=1m --end_fsync=1")?;
    let rate = || {
        operations_a_second(
            path,
            "--rw=randwrite --bs=4k --iodepth=32 --time_based --runtime=500ms",
        )
    };
    let tracked_rate = || {
        let (watch, patience) = (Watch::start(device)?, Duration::from_secs(5));
        watch.set_baseline(patience)?;
        let rate = rate()?;
        ensure!(matches!(watch.audit(patience)?, Audit::Settled(1..)), "tracking missed writes");
        Ok(rate)
    };
    let (mut rates, mut ratios) = (Vec::new(), Vec::new());
    for round in 0..FIO_ROUNDS {
        let first = round.is_multiple_of(2).then(rate).transpose()?;
        let tracked = tracked_rate()?;
        let plain = first.map_or_else(rate, Ok)?;
        rates.push(plain);
        ratios.push(tracked / plain);
    }
    let (rate, ratio) = (median(rates), median(ratios));
    let verdict = if ratio >= 0.97 { "met" } else { "MISSED" };
    println!(
        "\n4K random writes at {rate:.0} IOPS keep {ratio:.3} of that with tracking (target 0.97): {verdict}"
    );
    engine.unmount(id, None)?;
    Ok(engine.delete(id, &Deletion::Purge).map(drop)?)
}

/// Returns the longest write in milliseconds, among 1,000 a second while `work` runs.
fn longest_write(path: &Path, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let job = "--name=w --filename=data --thread --rw=randwrite --bs=4k --direct=1 --rate_iops=1000 \
        --refill_buffers --time_based --runtime=1h --output-format=json --output=../report";
    let mut fio = Command::new("fio").args(job.split_whitespace()).current_dir(path).spawn()?;
    std::thread::sleep(Duration::from_secs(1));
    let worked = work();
    rustix::process::kill_process(Pid::from_child(&fio), Signal::INT)?;
    fio.wait()?;
    let report = std::fs::read_to_string(path.join("../report"))?;
    let report: Value = serde_json::from_str(report.trim_start_matches(|letter| letter != '{'))?;
    let longest = report["jobs"][0]["write"]["lat_ns"]["max"].as_f64();
    worked.and(longest.map(|nanoseconds| nanoseconds / 1e6).context("fio gave no latency"))
}

/// Returns the median and the longest of the stalls.
fn stalls(engine: &Engine, path: &Path, gibibytes: u64) -> Result<(f64, f64)> {
    let id = mounted_source(engine, path, &Parameters::default(), 12)?;
    let fill = format!(
        "--name=fill --filename=data --size={gibibytes}g --rw=write --bs=1m --direct=1 --end_fsync=1"
    );
    program("fio".as_ref(), &fill, path)?;
    let (mut stalls, mut times) = (Vec::new(), Vec::new());
    for _ in 0..SNAPSHOT_ROUNDS {
        stalls.push(longest_write(path, || {
            let began = Instant::now();
            match engine.snapshot(id, "s", &|_, _| {}) {
                Ok(_) => times.push(began.elapsed().as_secs_f64()),
                Err(error @ Error::CannotCopyInUse(_)) => println!("MISSED: {error}"),
                Err(error) => return Err(error.into()),
            }
            Ok(())
        })?);
        if let Ok(snapshot) = engine.resolve_snapshot("s") {
            engine.delete_snapshot(snapshot)?;
        }
    }
    engine.unmount(id, None)?;
    engine.delete(id, &Deletion::Purge)?;
    ensure!(!times.is_empty(), "the writer has outrun every snapshot");
    println!("A snapshot of {gibibytes} GiB of data takes {:.1} s.", median(times));
    Ok((median(stalls.clone()), stalls.into_iter().fold(0.0, f64::max)))
}

pub fn run(scratch: &Path) -> Result<()> {
    let (engine, path) = (crate::scale::engine_in(scratch)?, scratch.join("source"));
    ensure!(!holdfast_host::reflink::is_supported_in(scratch)?, "/var/tmp must have no reflinks");
    cost_of_tracking(&engine, &path)?;
    let (small, large) = (stalls(&engine, &path, 1)?, stalls(&engine, &path, 10)?);
    timing::limit_heading("The longest stall of 1,000 random writes a second, in any snapshot");
    timing::limit_row("1 GiB of data", small.1, 500.0, "ms");
    timing::limit_row("10 GiB of data", large.1, 500.0, "ms");
    timing::heading("The same in the median snapshot", "1 GiB", "10 GiB");
    timing::row("the writer's stall", small.0, large.0, 1.5);
    Ok(())
}
