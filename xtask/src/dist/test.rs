//! `cargo xtask dist-test`: each way to get Holdfast, from the release build.

use std::process::Command;

use anyhow::Result;

use crate::cluster::with_cluster;
use crate::setup;
use crate::shell::{cargo, fresh_directory, run};

const PARTS: [&str; 4] = ["files", "git", "crates", "arm64"];
const ARM64: &str = "aarch64-unknown-linux-gnu";

pub fn run_parts(parts: &[&str]) -> Result<()> {
    crate::require_known(parts, &PARTS, "the test of the packages has no part")?;
    setup::require_root("dist-test")?;
    for part in PARTS.iter().filter(|part| parts.is_empty() || parts.contains(part)) {
        match *part {
            "files" => install_files(),
            "git" => crate::test(&["--ignored", "packages::"], &[]),
            "crates" => run(cargo("package").args(["--workspace", "--locked", "--allow-dirty"])),
            _ => check_arm64(),
        }?;
    }
    Ok(())
}

fn install_files() -> Result<()> {
    let directory = fresh_directory("dist-test")?;
    super::write(&crate::build_release()?, &directory)?;
    let environment = [("HOLDFAST_TEST_DIST", &*directory.to_string_lossy())];
    crate::test(&["packages::"], &environment)?;
    crate::lab_test("cluster", &["--ignored", "packages::"], &environment, with_cluster)
}

fn check_arm64() -> Result<()> {
    setup::packages(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    run(Command::new("rustup").args(["target", "add", ARM64]))?;
    run(cargo("check").args(["--workspace", "--locked", "--target", ARM64]))
}
