//! `cargo xtask`: commands that install what they need, and then do their job.

mod setup;
mod shell;

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};

use crate::shell::{cargo, run};

const USAGE: &str = "\
usage: cargo xtask COMMAND

  quickstart         build Holdfast, and mount a volume at /mnt/data
  test [FILTER]...   check the code and run the tests; with filters, only the tests they match
  bench              measure Holdfast against its speed targets";

const SCRIPTS: [&str; 2] = [".ci/run", "tests/lab/vm-run"];

fn main() -> ExitCode {
    match dispatch() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch() -> Result<()> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    std::env::set_current_dir(&checkout).context("cannot enter the checkout")?;
    let words: Vec<String> = std::env::args().skip(1).collect();
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["quickstart"] => quickstart(),
        ["test", filters @ ..] => test(filters),
        ["bench"] => bench(),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("{USAGE}"),
    }
}

fn quickstart() -> Result<()> {
    setup::require_root("quickstart")?;
    setup::packages(&["e2fsprogs", "xfsprogs"])?;
    run(cargo("build").args(["--release", "--locked"]))?;
    run(Command::new(shell::target_directory()?.join("release/holdfast")).args([
        "volume",
        "create",
        "data",
        "--size",
        "1Gi",
        "--mount",
        "/mnt/data",
    ]))
}

fn test(filters: &[&str]) -> Result<()> {
    setup::require_root("test")?;
    setup::packages(&["e2fsprogs", "xfsprogs", "util-linux", "mount", "iproute2", "shellcheck"])?;
    if filters.is_empty() {
        setup::rust_component("fmt", "rustfmt")?;
        setup::rust_component("clippy", "clippy")?;
        run(cargo("fmt").args(["--all", "--check"]))?;
        run(cargo("clippy").args([
            "--workspace",
            "--all-targets",
            "--locked",
            "--",
            "-D",
            "warnings",
        ]))?;
        run(Command::new("shellcheck").args(SCRIPTS))?;
    }
    let csi = setup::csi_tools()?;
    setup::virtual_machine()?;
    run(cargo("test")
        .args(["--workspace", "--locked", "--no-fail-fast", "--"])
        .args(filters)
        .env("HOLDFAST_TEST_CSI_SANITY", csi.sanity)
        .env("HOLDFAST_TEST_CSI_SPEC", csi.specification))
}

fn bench() -> Result<()> {
    setup::require_root("bench")?;
    setup::packages(&["e2fsprogs", "util-linux", "mount"])?;
    run(cargo("build").args([
        "--release",
        "--locked",
        "-p",
        "holdfast",
        "-p",
        "holdfast-benchmarks",
    ]))?;
    let built = shell::target_directory()?.join("release");
    run(Command::new("unshare")
        .arg("--mount")
        .args([built.join("holdfast-benchmarks"), built.join("holdfast")]))
}
