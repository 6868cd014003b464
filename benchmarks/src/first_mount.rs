//! `volume create --mount` of 1 GiB, beside the five programs that do the same by hand.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::timing::{self, Samples};

const ROUNDS: u64 = 81;

/// The words are split at spaces.
pub fn program(file: &Path, words: &str, directory: &Path) -> Result<String> {
    let ended = Command::new(file).args(words.split(' ')).current_dir(directory).output()?;
    ensure!(ended.status.success(), "{words}: {}", String::from_utf8_lossy(&ended.stderr));
    Ok(String::from_utf8(ended.stdout)?.trim().to_owned())
}

pub fn run(holdfast: &dyn Fn(&str) -> Result<String>, scratch: &Path) -> Result<()> {
    let tool = |name: &str, words: &str| program(name.as_ref(), words, scratch);
    let holdfast = |words: &str| holdfast(&format!("volume {words}"));
    tool("mkdir", "staged bound")?;
    let mut samples = Samples::default();
    for round in 0..ROUNDS {
        // Lets the last teardown settle, and keeps starts from lining up with the timer tick.
        let rest = || {
            std::thread::sleep(Duration::from_micros(round.saturating_add(300).saturating_mul(97)))
        };
        rest();
        let device = samples.time("programs", || -> Result<String> {
            tool("fallocate", "-l 1GiB image")?;
            let device = tool("losetup", "--find --show --direct-io=on image")?;
            tool("mkfs.ext4", &format!("-q {device}"))?;
            tool("mount", &format!("{device} staged"))?;
            tool("mount", "--bind staged bound").map(|_| device)
        })?;
        tool("umount", "bound staged")?;
        tool("losetup", &format!("--detach {device}"))?;
        tool("rm", "image")?;
        tool("sync", "-f .")?;

        for provisioning in ["thick", "thin"] {
            rest();
            let create =
                format!("create v --size 1Gi --mount mounted -p provisioning={provisioning}");
            samples.time(provisioning, || holdfast(&create))?;
            holdfast("unmount v")?;
            holdfast("delete v")?;
        }
    }
    timing::heading("Create and mount 1 GiB of ext4", "5 programs", "holdfast");
    let mut medians = samples.medians();
    let (_, base) = medians.next().context("nothing was measured")?;
    medians.for_each(|(name, measured)| timing::row(name, base, measured, 0.75));
    Ok(())
}
