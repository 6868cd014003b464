//! fio on an encrypted raw volume, beside the same on plain `cryptsetup` with each set of its flags.
//! All are logical volumes on one disk of a virtual machine.

use std::path::Path;

use anyhow::Result;

use crate::data_path::{JOBS, operations_a_second};
use crate::first_mount::program;
use crate::timing::median;

const ROUNDS: usize = 5;
const TARGET: f64 = 0.95;
const FLAGS: [&str; 4] = [
    "",
    "--perf-no_read_workqueue",
    "--perf-no_write_workqueue",
    "--perf-no_read_workqueue --perf-no_write_workqueue",
];

pub fn run(holdfast: &Path) -> Result<()> {
    let scratch = Path::new("/run/bench");
    std::fs::create_dir_all(scratch)?;
    std::fs::write(scratch.join("key"), "passphrase")?;
    let tool =
        |words: &str| program("env".as_ref(), &format!("DM_DISABLE_UDEV=1 {words}"), scratch);
    tool("vgcreate pool /dev/vda")?;
    let create = "--config /dev/null --pool default=lvm:pool --state-dir state volume create v \
                  --size 256Mi --block -p encryption=luks --passphrase-file key --mount v";
    program(holdfast, create, scratch)?;
    let mut devices = vec!["v".to_owned()];
    for (number, flags) in FLAGS.iter().enumerate() {
        let (lower, cheap) = (format!("/dev/pool/lower{number}"), "--pbkdf-force-iterations 1000");
        tool(&format!("lvcreate --yes --name lower{number} --size 272M pool"))?;
        tool(&format!("cryptsetup luksFormat -q --pbkdf pbkdf2 {cheap} {lower} key"))?;
        tool(format!("cryptsetup open --key-file key {lower} plain{number} {flags}").trim_end())?;
        devices.push(format!("/dev/mapper/plain{number}"));
    }
    println!("\nEncrypted I/O\n{:<22}{:>12}{:>8}  best flags", "", "best, IOPS", "ratio");
    for (name, job) in JOBS {
        let mut rates = <[Vec<f64>; FLAGS.len() + 1]>::default();
        for _ in 0..ROUNDS {
            for (device, rates) in devices.iter().zip(&mut rates) {
                let job = format!("{job} --filename={device} --time_based --runtime=1s");
                rates.push(operations_a_second(scratch, &job)?);
            }
        }
        let [ours, theirs @ ..] = rates.map(median);
        let best = theirs.into_iter().zip(FLAGS).max_by(|one, other| one.0.total_cmp(&other.0));
        let (best, flags) = best.unwrap_or_default();
        let verdict = if ours / best < TARGET { " (MISSED)" } else { "" };
        println!("{name:<22}{best:>12.0}{:>8.2}  {flags}{verdict}", ours / best);
    }
    Ok(())
}
