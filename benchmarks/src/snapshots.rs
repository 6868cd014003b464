//! Snapshots and clones of a mounted volume under a writer, at 1 GiB and at 100 GiB.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use holdfast_engine::{Deletion, Engine, MountRequest};
use holdfast_model::parameters::Parameters;
use holdfast_model::{CreateRequest, SizeRange, Source, VolumeId, WantedAccess};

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

fn request(
    name: &str,
    parameters: &Parameters,
    gibibytes: u64,
    source: Option<Source>,
) -> CreateRequest {
    CreateRequest {
        name: name.into(),
        size: SizeRange { required: gibibytes.checked_mul(1 << 30), limit: None },
        access: WantedAccess::Filesystem(None),
        parameters: parameters.clone(),
        source,
    }
}

pub fn mounted_source(
    engine: &Engine,
    path: &Path,
    parameters: &Parameters,
    gibibytes: u64,
) -> Result<VolumeId> {
    let mount = MountRequest::at(path.to_owned());
    Ok(engine.create_mounted(&request("source", parameters, gibibytes, None), &mount)?.record().id)
}

/// Compares the writer's stall with that of one reflink of the same file, which is what a
/// snapshot would cost if it did all its work in the freeze.
fn after_random_writes(engine: &Engine, scratch: &Path) -> Result<()> {
    let (path, parameters) = (scratch.join("source"), Parameters::default());
    let id = mounted_source(engine, &path, &parameters, 1)?;
    let (file, mut reflinks, mut stalls) =
        (File::create(path.join("data"))?, Vec::new(), Vec::new());
    for round in 0..5 {
        sh(
            scratch,
            &format!(
                "fio --name=random --filename=source/random --size=900M --io_size=200000k --bs=4k --rw=randwrite \
             --direct=1 --ioengine=libaio --iodepth=32 --randseed={round} --output=/dev/null"
            ),
        )?;
        stalls
            .push(longest_write(&file, || Ok(engine.snapshot(id, "s", &|_, _| {}).map(drop)?))?);
        engine.delete_snapshot(engine.resolve_snapshot("s")?)?;
        let reflink = format!("cp --reflink $(find xfs -name {id}.img) xfs/reflink");
        reflinks.push(longest_write(&file, || sh(scratch, &reflink))?);
        sh(scratch, "rm xfs/reflink")?;
    }
    drop(file);
    engine.unmount(id, None)?;
    engine.delete(id, &Deletion::Purge)?;
    timing::heading(
        "A 1 GiB volume after each 50,000 random writes of 4 KiB",
        "one reflink",
        "snapshot",
    );
    timing::row("the writer's stall", median(reflinks), median(stalls), 0.5);
    Ok(())
}

fn sh(directory: &Path, script: &str) -> Result<()> {
    let status = Command::new("sh").args(["-ec", script]).current_dir(directory).status()?;
    ensure!(status.success(), "`{script}` failed");
    Ok(())
}

/// The medians of a snapshot, a clone, and the writer's stall.
fn measure(
    engine: &Engine,
    path: &Path,
    parameters: &Parameters,
    gibibytes: u64,
) -> Result<Vec<(&'static str, f64)>> {
    let request = |name: &str, source| request(name, parameters, gibibytes, source);
    let id = mounted_source(engine, path, parameters, gibibytes)?;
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
    sh(
        scratch,
        "truncate -s 400G xfs.img; mkfs.xfs -q xfs.img; mkdir xfs; mount $(losetup -f --show --direct-io xfs.img) xfs; losetup -d $(findmnt -no SOURCE xfs)",
    )?;
    let engine = crate::scale::engine_in(&scratch.join("xfs"))?;
    for filesystem in ["ext4", "xfs"] {
        let title = format!("Reflinks of a thick {filesystem} volume that holds 64 MiB");
        compare_sizes(&title, &engine, scratch, ("fsType", filesystem))?;
    }
    after_random_writes(&engine, scratch)?;
    sh(scratch, "umount xfs; rm xfs.img")
}
