//! The files that the archive and the Debian package share, laid out as under `/usr/local`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{cargo, output};

const COMPLETIONS: [(&str, &str, &str); 3] = [
    ("bash", "share/bash-completion/completions", "holdfast"),
    ("zsh", "share/zsh/site-functions", "_holdfast"),
    ("fish", "share/fish/vendor_completions.d", "holdfast.fish"),
];

pub fn install(built: &Path, prefix: &Path) -> Result<()> {
    let folder = |name: &str| fs::create_dir_all(prefix.join(name)).map(|()| prefix.join(name));
    let holdfast = folder("bin")?.join("holdfast");
    output(Command::new("strip").arg(built).arg("-o").arg(&holdfast))?;
    std::os::unix::fs::symlink("holdfast", holdfast.with_file_name("kubectl-holdfast"))?;
    for (shell, directory, name) in COMPLETIONS {
        let script = output(Command::new(&holdfast).args(["completions", shell]))?;
        fs::write(folder(directory)?.join(name), script + "\n")?;
    }
    output(Command::new(&holdfast).arg("man-pages").arg(folder("share/man/man1")?))?;
    let shared =
        ["-rL", "charts", "deploy", "docs", "examples", "CONTRIBUTING.md", "LICENSE", "README.md"];
    output(Command::new("cp").args(shared).arg(folder("share/holdfast")?))?;
    let documents = folder("share/doc/holdfast")?;
    fs::copy("LICENSE", documents.join("copyright"))?;
    Ok(fs::write(documents.join("third-party-licenses"), third_party_licenses()?)?)
}

/// Returns the terms of each crate that is linked into the binary, with the notices that it ships.
fn third_party_licenses() -> Result<Vec<u8>> {
    let tree = ["--locked", "-p", "holdfast", "-e", "normal,no-proc-macro", "--prefix", "none"];
    let linked = output(cargo("tree").args(tree).arg("--no-dedupe"))?;
    let linked: BTreeSet<_> = linked.lines().collect();
    let all = ["--locked", "--format-version=1", "--filter-platform=host-tuple"];
    let all: Value = serde_json::from_str(&output(cargo("metadata").args(all))?)?;
    let mut notices = Vec::new();
    for package in all["packages"].as_array().context("cargo has listed no packages")? {
        let text = |key: &str| package[key].as_str().unwrap_or_default();
        let name = format!("{} v{}", text("name"), text("version"));
        if !linked.contains(&*name) {
            continue;
        }
        notices.extend(format!("\n==== {name}: {}\n\n", text("license")).bytes());
        let files = fs::read_dir(Path::new(text("manifest_path")).with_file_name(""))?;
        for file in files.map(|file| Ok(file?.path())).collect::<Result<BTreeSet<_>>>()? {
            let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
            if file.is_file() && ["LICEN", "NOTICE", "COPY"].iter().any(|it| name.starts_with(it)) {
                notices.extend(fs::read(file)?);
            }
        }
    }
    Ok(notices)
}
