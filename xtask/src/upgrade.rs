//! Upgrades from the first release, which is built from its commit.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{cargo, run, target_directory};
use crate::{cluster, image, lab_test, nomad, setup};

const FIRST_RELEASE: &str = "2183ab8";
const BINARY: &str = "holdfast.stripped";
const PARTS: [&str; 3] = ["node", "cluster", "nomad"];
const FILTERS: [&str; 3] = ["--ignored", "--nocapture", "::upgrade_"];

/// The release's files, with its binary among them.
fn checkout() -> Result<PathBuf> {
    Ok(target_directory()?.join("released/source"))
}

fn build(checkout: &Path) -> Result<()> {
    let (archive, target) = (checkout.with_extension("tar"), checkout.with_file_name("target"));
    fs::create_dir_all(checkout)?;
    run(Command::new("git").args(["archive", FIRST_RELEASE, "-o"]).arg(&archive))
        .context("the upgrade test needs a clone with its history")?;
    run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(checkout))?;
    run(cargo("build").args(["--locked", "--target-dir"]).arg(&target).current_dir(checkout))?;
    setup::packages(&["binutils"])?;
    run(Command::new("strip")
        .arg(target.join("debug/holdfast"))
        .arg("-o")
        .arg(checkout.join(BINARY)))
}

fn with_both_images(holdfast: &Path, job: &dyn Fn() -> Result<()>) -> Result<()> {
    let archive = checkout()?.with_file_name("image.tar");
    image::write(&checkout()?.join(BINARY), "released", &archive)?;
    cluster::with_cluster(holdfast, &|| {
        run(cluster::lab().arg("load-image").arg(&archive)).and_then(|()| job())
    })
}

pub fn test(parts: &[&str]) -> Result<()> {
    crate::require_known(parts, &PARTS, "the upgrade test has no part")?;
    setup::require_root("upgrade-test")?;
    let released = checkout()?;
    if !released.join(BINARY).exists() {
        build(&released)?;
    }
    let environment = [("HOLDFAST_TEST_RELEASED", &*released.to_string_lossy())];
    for part in PARTS.iter().filter(|part| parts.is_empty() || parts.contains(part)) {
        match *part {
            "node" => crate::test(&FILTERS, &environment),
            "cluster" => lab_test("cluster", &FILTERS, &environment, with_both_images),
            _ => lab_test("nomad", &FILTERS, &environment, |_, job| {
                nomad::with_cluster(&checkout()?.join(BINARY), job)
            }),
        }?;
    }
    Ok(())
}
