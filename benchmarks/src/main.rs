//! Run by `cargo xtask bench`: `node BINARY`, `commits BINARY POSTGRESQL`, `backups BINARY RESTIC`, `tracking` and `copy`
//! in namespaces of their own, `lvm BINARY`, `lvm-commits BINARY POSTGRESQL` and `encryption BINARY` in a virtual machine,
//! and `cluster`, `pauses` and `standbys POSTGRESQL` on a lab's network.

mod backups;
mod cluster;
mod commits;
mod copy;
mod data_path;
mod doctor;
mod encryption;
mod first_mount;
mod live_copies;
mod lvm;
mod many_claims;
mod pauses;
mod scale;
mod snapshots;
mod standbys;
mod timing;

use std::path::Path;

use anyhow::{Context, Result, bail};

/// The settings for a pool in the working directory.
const FILE_POOL: &str = "--config /dev/null --pool default=file:pool --state-dir state --reserve 0";

fn main() -> Result<()> {
    match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [part, holdfast] if part == "node" => {
            in_scratch(|scratch| on_one_node(holdfast.as_ref(), scratch))
        }
        [part, holdfast, restic] if part == "backups" => {
            in_scratch(|scratch| backups::run(holdfast.as_ref(), restic.as_ref(), scratch))
        }
        [part, holdfast, postgresql] if part == "commits" => in_scratch(|scratch| {
            commits::in_a_file_pool(holdfast.as_ref(), scratch, postgresql.as_ref())
        }),
        [part, holdfast, postgresql] if part == "lvm-commits" => {
            commits::in_both_pools(holdfast.as_ref(), postgresql.as_ref())
        }
        [part] if part == "tracking" => in_scratch(live_copies::run),
        [part, holdfast] if part == "lvm" => lvm::run(holdfast.as_ref()),
        [part, holdfast] if part == "encryption" => encryption::run(holdfast.as_ref()),
        [part] if part == "cluster" => tokio::runtime::Runtime::new()?.block_on(cluster::run()),
        [part] if part == "copy" => in_scratch(copy::run),
        [part] if part == "pauses" => tokio::runtime::Runtime::new()?.block_on(pauses::run()),
        [part, postgresql] if part == "standbys" => {
            tokio::runtime::Runtime::new()?.block_on(standbys::run(&postgresql.to_string_lossy()))
        }
        _ => bail!("run `cargo xtask bench`"),
    }
}

fn in_scratch(run: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("holdfast-bench-").tempdir_in("/var/tmp")?;
    // After a failure something may still be mounted there, so it is kept.
    let scratch = scratch.keep();
    run(&scratch)
        .with_context(|| format!("the benchmark's files are left in {}", scratch.display()))?;
    Ok(std::fs::remove_dir_all(scratch)?)
}

fn on_one_node(holdfast: &Path, scratch: &Path) -> Result<()> {
    let command =
        |words: &str| first_mount::program(holdfast, &format!("{FILE_POOL} {words}"), scratch);
    first_mount::run(&command, scratch)?;
    std::fs::create_dir(scratch.join("bare"))?;
    data_path::run("I/O in a file pool", scratch, &command, "provisioning=thick")?;
    doctor::run(scratch)?;
    snapshots::run(scratch)?;
    scale::run(holdfast, scratch)
}
