//! Snapshots and clones of a mounted volume under a writer, at 1 GiB and at 100 GiB.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use holdfast_engine::parameters::Parameters;
use holdfast_engine::{
    Caller, CreateRequest, Deletion, Engine, MountRequest, SizeRange, Source, WantedAccess,
};

use crate::timing::{self, Samples, median};

const ROUNDS: usize = 11;
const DATA_BYTES: usize = 64 << 20;
const TARGET: f64 = 1.5;
/// A freeze waits out three RCU grace periods, but skips them just after a thaw.
const BETWEEN_FREEZES: Duration = Duration::from_millis(300);

/// The longest of the synced writes that it makes while `work` runs, in milliseconds.
fn longest_write(file: &File, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let is_done = AtomicBool::new(false);
    let write = || {
        let mut longest: f64 = 0.0;
        while !is_done.load(Ordering::Relaxed) {
            let began = Instant::now();
            file.write_all_at(&[1; 4096], 0).and_then(|()| file.sync_data())?;
            longest = longest.max(began.elapsed().as_secs_f64() * 1000.0);
        }
        Ok(longest)
    };
    std::thread::scope(|scope| {
        let (writer, worked) = (scope.spawn(write), work());
        is_done.store(true, Ordering::Relaxed);
        worked.and(writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The medians of a snapshot, a clone, and the writer's stall.
fn measure(
    engine: &Engine,
    path: &Path,
    parameters: &Parameters,
    gibibytes: u64,
) -> Result<Vec<(&'static str, f64)>> {
    let request = |name: &str, source| CreateRequest {
        name: name.into(),
        size: SizeRange { required: gibibytes.checked_mul(1 << 30), limit: None },
        access: WantedAccess::Filesystem(None),
        parameters: parameters.clone(),
        source,
    };
    let mount = MountRequest {
        path: path.to_owned(),
        options: Vec::new(),
        read_only: false,
        caller: Caller::ThisProcess,
        confirmed_epoch: None,
    };
    let id = engine.create_mounted(&request("source", None), &mount)?.record().id;
    let (file, mut samples, mut stalls) =
        (File::create(path.join("data"))?, Samples::default(), Vec::new());
    file.write_all_at(&vec![1; DATA_BYTES], 0).and_then(|()| file.sync_all())?;
    for _ in 0..ROUNDS {
        std::thread::sleep(BETWEEN_FREEZES);
        let take = || samples.time("snapshot", || engine.snapshot(id, "s", &|_, _| {})).map(drop);
        stalls.push(longest_write(&file, take)?);
        engine.delete_snapshot(engine.resolve_snapshot("s")?)?;
        std::thread::sleep(BETWEEN_FREEZES);
        let clone =
            samples.time("clone", || engine.create(&request("clone", Some(Source::Volume(id)))))?;
        engine.delete(clone.record().id, &Deletion::Purge)?;
    }
    drop(file);
    engine.unmount(id, None)?;
    engine.delete(id, &Deletion::Purge)?;
    Ok(samples.medians().chain([("the writer's stall", median(stalls))]).collect())
}

pub fn compare_sizes(
    title: &str,
    engine: &Engine,
    scratch: &Path,
    parameter: (&str, &str),
) -> Result<()> {
    let (path, parameters) = (scratch.join("source"), Parameters::parse([parameter])?);
    let small = measure(engine, &path, &parameters, 1)?;
    let large = measure(engine, &path, &parameters, 100)?;
    timing::heading(title, "1 GiB", "100 GiB");
    for ((name, base), (_, measured)) in small.into_iter().zip(large) {
        timing::row(name, base, measured, TARGET);
    }
    Ok(())
}

pub fn run(scratch: &Path) -> Result<()> {
    let sh = |script| {
        ensure!(
            Command::new("sh").args(["-ec", script]).current_dir(scratch).status()?.success(),
            "`{script}` failed"
        );
        Ok(())
    };
    sh(
        "truncate -s 400G xfs.img; mkfs.xfs -q xfs.img; mkdir xfs; mount $(losetup -f --show --direct-io xfs.img) xfs; losetup -d $(findmnt -no SOURCE xfs)",
    )?;
    let engine = crate::scale::engine_in(&scratch.join("xfs"))?;
    for filesystem in ["ext4", "xfs"] {
        let title = format!("Reflinks of a thick {filesystem} volume that holds 64 MiB");
        compare_sizes(&title, &engine, scratch, ("fsType", filesystem))?;
    }
    sh("umount xfs; rm xfs.img")
}
