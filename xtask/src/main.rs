//! `cargo xtask`: commands that install what they need, and then do their job.

mod bench;
mod cluster;
mod dist;
mod external;
mod fuzz;
mod image;
mod nomad;
mod setup;
mod shell;
mod snapshotter;
mod soak;
mod upgrade;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};

use crate::shell::{cargo, run};

const USAGE: &str = "\
usage: cargo xtask COMMAND

  quickstart                 build Holdfast, and mount a volume at /mnt/data
  test [FILTER]...           check the code and run the tests; with filters, only those tests
  test --no-run              only check the code, and build the tests and their tools
  cluster-test [FILTER]...   run the tests that need a Kubernetes cluster
  nomad-test [FILTER]...     run the tests that need a Nomad cluster
  external-test [RUN]...     run Kubernetes' external storage suite, or only those runs of it
  upgrade-test [PART]...     upgrade from the first release: node, cluster and nomad, or only those
  soak [--seed N] [PART]...  the fault campaign: parsers, node, power-cuts, copies, groups, moves, standbys, backups, encryption and cluster, or only those
  image --output FILE        write a container image archive
  dist --output DIR          write a release's files: an archive, a Debian package, the chart and the image
       [--binary FILE]       put this binary into them, instead of building one
  dist-test [PART]...        install each of those, and build in other ways: files, git, crates and arm64, or only those
  bench [PART]               measure speed against its targets: node, commits, tracking, moves, standbys, backups, encryption, lvm and cluster, or one";

const SCRIPTS: [&str; 11] = [
    ".ci/run",
    "tests/external/prepare",
    "tests/lab/instrument",
    "tests/lab/kube-lab",
    "tests/lab/load-programs",
    "tests/lab/machines.sh",
    "tests/lab/nomad-lab",
    "tests/lab/node-init",
    "tests/lab/virtual-init",
    "tests/lab/virtual-node.sh",
    "tests/lab/vm-run",
];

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
    let started_in = std::env::current_dir()?;
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    std::env::set_current_dir(&checkout).context("cannot enter the checkout")?;
    let words: Vec<String> = std::env::args().skip(1).collect();
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["quickstart"] => quickstart(),
        ["test", filters @ ..] => test(filters, &[]),
        ["cluster-test", filters @ ..] => cluster::test(filters),
        ["nomad-test", filters @ ..] => lab_test("nomad", filters, &[], nomad::with_cluster),
        ["external-test", runs @ ..] => external::test(runs),
        ["upgrade-test", parts @ ..] => upgrade::test(parts),
        ["soak", "--seed", seed, parts @ ..] => soak::run_parts(seed, parts),
        ["soak", parts @ ..] => soak::run_parts("1", parts),
        ["image", "--output", file] => image(&started_in.join(file)),
        ["dist", "--output", directory] => {
            dist::write(&build_release()?, &started_in.join(directory))
        }
        ["dist", "--output", directory, "--binary", file] => {
            dist::write(&started_in.join(file), &started_in.join(directory))
        }
        ["dist-test", parts @ ..] => dist::test::run_parts(parts),
        ["bench"] => bench::measure(&bench::PARTS),
        ["bench", part] if bench::PARTS.contains(part) => bench::measure(&[part]),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("{USAGE}"),
    }
}

/// Fails if a name is not known, with a message that begins with `complaint`.
fn require_known(names: &[&str], known: &[&str], complaint: &str) -> Result<()> {
    match names.iter().find(|name| !known.contains(name)) {
        Some(other) => bail!("{complaint} {other:?}; name some of {}", known.join(", ")),
        None => Ok(()),
    }
}

/// Gives the binary, with the filesystem tools that it runs installed.
fn build_release() -> Result<PathBuf> {
    setup::packages(&["e2fsprogs", "xfsprogs"])?;
    run(cargo("build").args(["--release", "--locked"]))?;
    Ok(shell::target_directory()?.join("release/holdfast"))
}

fn quickstart() -> Result<()> {
    setup::require_root("quickstart")?;
    run(Command::new(build_release()?).args([
        "volume",
        "create",
        "data",
        "--size",
        "1Gi",
        "--mount",
        "/mnt/data",
    ]))
}

fn lint() -> Result<()> {
    setup::rust_component("fmt", "rustfmt")?;
    setup::rust_component("clippy", "clippy")?;
    run(cargo("fmt").args(["--all", "--check"]))?;
    run(cargo("clippy")
        .args(["--workspace", "--locked", "--all-targets", "--test", "cluster", "--test", "nomad"])
        .args(["--", "-D", "warnings"]))?;
    run(cargo("package").args([
        "--workspace",
        "--locked",
        "--allow-dirty",
        "--no-verify",
        "--quiet",
    ]))?;
    run(Command::new("shellcheck").args(SCRIPTS))
}

fn test(filters: &[&str], environment: &[(&str, &str)]) -> Result<()> {
    setup::require_root("test")?;
    setup::packages(&[
        "e2fsprogs",
        "xfsprogs",
        "util-linux",
        "mount",
        "iproute2",
        "shellcheck",
        "sqlite3",
        "fio",
        "binutils",
        "dpkg-dev",
        "ca-certificates",
    ])?;
    let tests = || {
        let mut command = cargo("test");
        command.args(["--workspace", "--locked"]);
        command
    };
    let only_builds = filters == ["--no-run"];
    let (csi, postgresql, backups) = thread::scope(|scope| {
        let tools = scope.spawn(|| -> Result<_> {
            setup::virtual_machine()?;
            image::mapper_tools()?;
            Ok((setup::csi_tools()?, setup::postgresql()?, setup::backup_tools()?))
        });
        if only_builds || filters.is_empty() {
            lint()?;
        }
        run(tests().arg("--no-run"))?;
        tools.join().map_err(|_| anyhow!("installing the tests' tools ended in a panic"))?
    })?;
    if only_builds {
        return Ok(());
    }
    // One more than the cores, since many tests wait for the kernel.
    let at_once = thread::available_parallelism()?.saturating_add(1).to_string();
    run(tests()
        .env("RUST_TEST_THREADS", std::env::var("RUST_TEST_THREADS").unwrap_or(at_once))
        .args(["--no-fail-fast", "--"])
        .args(filters)
        .envs(environment.iter().copied())
        .envs(backups)
        .env("HOLDFAST_TEST_POSTGRESQL", postgresql)
        .env("HOLDFAST_TEST_XTASK", std::env::current_exe()?)
        .env("HOLDFAST_TEST_CSI_SANITY", csi.sanity)
        .env("HOLDFAST_TEST_CSI_SPEC", csi.specification))
}

fn image(archive: &Path) -> Result<()> {
    image::write(&build_release()?, "dev", archive)
}

/// The labs take the tests' own build of the binary, since a release build would add minutes.
fn stripped_debug_build() -> Result<PathBuf> {
    setup::packages(&["e2fsprogs", "xfsprogs", "binutils", "procps"])?;
    let built = shell::target_directory()?.join("debug/holdfast");
    let stripped = built.with_extension("stripped");
    run(Command::new("strip").arg(&built).arg("-o").arg(&stripped))?;
    Ok(stripped)
}

/// `with_lab` runs a job on a cluster that has the binary.
fn lab_test(
    suite: &str,
    filters: &[&str],
    environment: &[(&str, &str)],
    with_lab: fn(&Path, &dyn Fn() -> Result<()>) -> Result<()>,
) -> Result<()> {
    setup::require_root(&format!("{suite}-test"))?;
    let tests = || {
        let mut command = cargo("test");
        command
            .args(["--workspace", "--locked", "--test", suite])
            .envs([cluster::NAME, nomad::NAME])
            .envs(environment.iter().copied());
        command
    };
    run(tests().arg("--no-run"))?;
    let stripped = stripped_debug_build()?;
    let mut provided = setup::backup_tools()?.to_vec();
    if suite == "cluster" {
        run(cargo("build").args(["--locked", "-p", "holdfast-test-support", "--bins"]))?;
        let writer = shell::target_directory()?.join("debug/ring-writer");
        provided.push(("HOLDFAST_TEST_RING_WRITER", writer));
        provided.push(("HOLDFAST_TEST_POSTGRESQL", setup::postgresql()?));
        provided.push(("HOLDFAST_TEST_SNAPSHOTTER", snapshotter::start_building()?));
        provided.push((
            "HOLDFAST_TEST_PROMETHEUS",
            setup::from_conda_forge("prometheus", "prometheus")?,
        ));
    }
    with_lab(&stripped, &|| {
        run(tests().envs(provided.clone()).args(["--", "--test-threads=1"]).args(filters))
    })
}
