//! Run by `cargo xtask bench`, in a mount namespace of its own. Each figure is a ratio of two
//! medians from the same run.

mod first_mount;
mod scale;
mod timing;

use std::path::PathBuf;

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let holdfast = PathBuf::from(std::env::args_os().nth(1).context("name the holdfast binary")?);
    let scratch = tempfile::Builder::new().prefix("holdfast-bench-").tempdir_in("/var/tmp")?;
    // After a failure something may still be mounted there, so it is kept.
    let scratch = scratch.keep();
    first_mount::run(&holdfast, &scratch)
        .and_then(|()| scale::run(&scratch))
        .with_context(|| format!("the benchmark's files are left in {}", scratch.display()))?;
    Ok(std::fs::remove_dir_all(scratch)?)
}
