//! fio in a file on a volume, beside the same on a filesystem with nothing under it but the disk.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::first_mount::program;
use crate::timing::median;

const ROUNDS: usize = 3;
pub const JOBS: [(&str, &str); 5] = [
    ("4K random reads", "--rw=randread --bs=4k --iodepth=32"),
    ("4K random writes", "--rw=randwrite --bs=4k --iodepth=32"),
    ("4K writes with fsync", "--rw=randwrite --bs=4k --fsync=1"),
    ("1M reads in order", "--rw=read --bs=1m --iodepth=4"),
    ("1M writes in order", "--rw=write --bs=1m --iodepth=4"),
];

pub fn operations_a_second(directory: &Path, job: &str) -> Result<f64> {
    let common = "--name=job --size=256m --direct=1 --ioengine=libaio --output-format=json";
    let report: Value =
        serde_json::from_str(&program("fio".as_ref(), &format!("{common} {job}"), directory)?)?;
    let rate = |way: &str| report["jobs"][0][way]["iops"].as_f64().context("fio gave no rate");
    Ok(rate("read")? + rate("write")?)
}

/// `holdfast` runs the command line in `scratch`, where `bare` is the directory to compare with.
pub fn run(
    title: &str,
    scratch: &Path,
    holdfast: &dyn Fn(&str) -> Result<String>,
    thick: &str,
) -> Result<()> {
    let places = ["bare", "thick", "thin"].map(|name| scratch.join(name));
    holdfast(&format!("volume create thick --size 1Gi --mount thick -p {thick}"))?;
    holdfast("volume create thin --size 1Gi --mount thin -p provisioning=thin")?;
    for place in &places {
        operations_a_second(place, "--rw=write --bs=1m --end_fsync=1")?;
    }
    println!("\n{title}\n{:<22}{:>12}{:>8}{:>8}", "", "bare, IOPS", "thick", "thin");
    for (name, job) in JOBS {
        let mut rates = <[Vec<f64>; 3]>::default();
        for _ in 0..ROUNDS {
            for (place, rates) in places.iter().zip(&mut rates) {
                rates.push(operations_a_second(
                    place,
                    &format!("{job} --time_based --runtime=1500ms"),
                )?);
            }
        }
        let [bare, thick, thin] = rates.map(median);
        println!("{name:<22}{bare:>12.0}{:>8.2}{:>8.2}", thick / bare, thin / bare);
    }
    let ending = ["unmount thick", "unmount thin", "delete thick", "delete thin"];
    ending.into_iter().try_for_each(|words| holdfast(&format!("volume {words}")).map(drop))
}
