//! Kubernetes' snapshot-controller and its CRDs, built from their Go modules.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::setup::{module, recent_go, tools};
use crate::shell::output;

const MODULE: &str = "github.com/kubernetes-csi/external-snapshotter/v8";
const CLIENT: &str = "github.com/kubernetes-csi/external-snapshotter/client/v8";
const VERSION: &str = "v8.4.0";

/// Gives the directory where the program, or a file named `failed`, will appear. The build takes
/// minutes, so it runs beside the tests that do not need it.
pub fn start_building() -> Result<PathBuf> {
    let directory = tools()?.join(format!("snapshotter-{VERSION}"));
    if !directory.join("snapshot-controller").exists() {
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir(&directory)?;
        let (go, home) = (recent_go()?, directory.clone());
        std::thread::spawn(move || {
            build(&go, &home).or_else(|error| {
                eprintln!("xtask: {error:#}");
                fs::write(home.join("failed"), "")
            })
        });
    }
    Ok(directory)
}

fn build(go: &Path, directory: &Path) -> Result<()> {
    let (source, client) = (directory.join("source"), format!("{CLIENT}@{VERSION}"));
    let copy = |from: PathBuf, to: &Path| {
        output(Command::new("cp").args(["-r", "--no-preserve=mode"]).arg(from).arg(to))
    };
    copy(module(go, &client)?.join("config/crd"), &directory.join("crd"))?;
    copy(module(go, &format!("{MODULE}@{VERSION}"))?, &source)?;
    let in_source = |words: &[&str]| {
        output(
            Command::new("nice")
                .args(["-n", "19"])
                .arg(go)
                .args(words)
                .current_dir(&source)
                .env_remove("GOROOT"),
        )
    };
    // The module expects its client in a folder that is published apart.
    in_source(&["mod", "edit", "-dropreplace", CLIENT, "-require", &client])?;
    in_source(&[
        "build",
        "-mod=mod",
        "-buildvcs=false",
        "-gcflags=all=-N -l -dwarf=false",
        "-ldflags=-s -w",
        "./cmd/snapshot-controller",
    ])?;
    Ok(fs::rename(source.join("snapshot-controller"), directory.join("snapshot-controller"))?)
}
