//! Running other programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

pub fn cargo(verb: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.arg(verb);
    // What `cargo run` says of this package would make build scripts run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let name = describe(command);
    eprintln!("$ {name}");
    let status = command.status().with_context(|| format!("cannot run `{name}`"))?;
    ensure!(status.success(), "`{name}` failed ({status})");
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let name = describe(command);
    let ended =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run `{name}`"))?;
    ensure!(ended.status.success(), "`{name}` failed: {}", String::from_utf8_lossy(&ended.stderr));
    Ok(String::from_utf8_lossy(&ended.stdout).trim().to_owned())
}

/// This program is `debug/xtask` in it.
pub fn target_directory() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    Ok(program.ancestors().nth(2).context("xtask is not in a target directory")?.to_owned())
}

/// Returns an empty directory of this name in the target directory.
pub fn fresh_directory(name: &str) -> Result<PathBuf> {
    let directory = target_directory()?.join(name);
    if directory.exists() {
        std::fs::remove_dir_all(&directory)?;
    }
    std::fs::create_dir_all(&directory)?;
    Ok(directory)
}

/// Writes a tar archive, which is compressed if its name says so.
pub fn pack(directory: &Path, members: &[&str], archive: &Path) -> Result<()> {
    let same_every_time =
        ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--mode=u=rwX,go=rX"];
    let mut tar = Command::new("tar");
    tar.args(same_every_time).arg("-caf").arg(archive).arg("-C").arg(directory).args(members);
    output(&mut tar).map(drop)
}
