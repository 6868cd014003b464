//! `cargo xtask bench`: each part of the benchmarks, in the namespaces, machine or lab that it needs.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::cluster::{self, with_cluster};
use crate::setup;
use crate::shell::{self, cargo, run};

pub const PARTS: [&str; 9] =
    ["node", "commits", "tracking", "moves", "standbys", "backups", "encryption", "lvm", "cluster"];

const FIO: [&str; 2] = ["localhost/fio:lab", "/usr/bin/fio"];

fn load_programs() -> Command {
    let mut command = Command::new("tests/lab/load-programs");
    command.envs([cluster::NAME]);
    command
}

pub fn measure(parts: &[&str]) -> Result<()> {
    setup::require_root("bench")?;
    setup::packages(&["e2fsprogs", "xfsprogs", "util-linux", "mount", "fio"])?;
    run(cargo("build").args([
        "--release",
        "--locked",
        "-p",
        "holdfast",
        "-p",
        "holdfast-benchmarks",
    ]))?;
    let built = shell::target_directory()?.join("release");
    let (benchmarks, holdfast) = (built.join("holdfast-benchmarks"), built.join("holdfast"));
    let apart = ["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"];
    if parts.contains(&"tracking") {
        run(Command::new("unshare").args(apart).arg(&benchmarks).arg("tracking"))?;
    }
    if parts.contains(&"node") {
        run(Command::new("unshare").args(apart).arg(&benchmarks).arg("node").arg(&holdfast))?;
    }
    if parts.contains(&"backups") {
        setup::packages(&["time"])?;
        let [(_, restic), _] = setup::backup_tools()?;
        let mut command = Command::new("unshare");
        run(command
            .args(apart)
            .arg("--net")
            .arg(&benchmarks)
            .arg("backups")
            .arg(&holdfast)
            .arg(restic))?;
    }
    let in_machine = |part: &str, more: &[&Path]| -> Result<()> {
        setup::virtual_machine()?;
        let disks = ["a", "b", "c"].map(|name| built.join(format!("bench-disk-{name}")));
        run(Command::new("truncate").args(["-s", "0"]).args(&disks))?;
        run(Command::new("truncate").args(["-s", "4G"]).args(&disks))?;
        let mut machine = Command::new("tests/lab/vm-run");
        machine.args(disks.iter().flat_map(|disk| ["--disk".as_ref(), disk.as_os_str()]));
        run(machine
            .args(["--timeout", "2400", "--"])
            .arg(&benchmarks)
            .arg(part)
            .arg(&holdfast)
            .args(more))?;
        Ok(disks.iter().try_for_each(std::fs::remove_file)?)
    };
    if parts.contains(&"commits") {
        let prefix = setup::postgresql()?.canonicalize()?;
        run(Command::new("unshare")
            .args(apart)
            .arg("--ipc")
            .arg(&benchmarks)
            .arg("commits")
            .args([&holdfast, &prefix]))?;
        in_machine("lvm-commits", &[&prefix])?;
    }
    for part in ["encryption", "lvm"].into_iter().filter(|part| parts.contains(part)) {
        in_machine(part, &[])?;
    }
    let in_cluster = |part: &[&str], flags: &str| {
        let install = "helm install holdfast charts/holdfast -n holdfast --create-namespace --wait";
        let words = install.split(' ').chain(flags.split_whitespace());
        run(cluster::lab().args(["exec", "control"]).args(words))?;
        run(cluster::lab().args(["exec", "control"]).arg(&benchmarks).args(part))
    };
    if parts.contains(&"moves") {
        run(Command::new("unshare").args(apart).arg(&benchmarks).arg("copy"))?;
        with_cluster(&holdfast, &|| {
            run(load_programs().args(FIO))?;
            in_cluster(&["pauses"], "--set pools.default.keepMovedFor=0")
        })?;
    }
    if parts.contains(&"standbys") {
        let prefix = setup::postgresql()?.canonicalize()?;
        let files = "bin lib share bin/postgres bin/initdb bin/pgbench".split(' ');
        with_cluster(&holdfast, &|| {
            run(load_programs().args(FIO))?;
            run(load_programs()
                .arg("localhost/postgres:lab")
                .args(files.clone().map(|part| prefix.join(part))))?;
            in_cluster(&["standbys", &prefix.to_string_lossy()], "")
        })?;
    }
    if parts.contains(&"cluster") {
        with_cluster(&holdfast, &|| in_cluster(&["cluster"], ""))?;
    }
    Ok(())
}
