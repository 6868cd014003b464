//! A container image, made from this machine's own programs without a container engine.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::setup;
use crate::shell::{fresh_directory, output, pack};

const REPOSITORY: &str = "localhost/holdfast";
const TOOLS: [&str; 5] = ["mkfs.ext4", "e2fsck", "resize2fs", "mkfs.xfs", "blkid"];
const MAPPER_TOOLS: [&str; 5] = ["lvm", "thin_check", "thin_dump", "thin_repair", "cryptsetup"];

/// Returns this machine's architecture, as images and Debian name it.
pub fn architecture() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("Holdfast is not packaged for {other}"),
    }
}

/// Writes an archive that `docker load`, `ctr images import` and the like accept.
pub fn write(holdfast: &Path, tag: &str, archive: &Path) -> Result<()> {
    let (work, architecture) = (fresh_directory("image")?, architecture()?);
    fill(&work.join("root"), holdfast)?;
    pack(&work.join("root"), &["."], &work.join("layer.tar"))?;
    let sum = output(Command::new("sha256sum").arg("layer.tar").current_dir(&work))?;
    let digest = sum.split(' ').next().unwrap_or_default();
    let config = format!(
        r#"{{"os": "linux", "architecture": "{architecture}",
            "config": {{"Entrypoint": ["/usr/bin/holdfast"], "Env": ["PATH=/usr/sbin:/usr/bin"]}},
            "rootfs": {{"type": "layers", "diff_ids": ["sha256:{digest}"]}}}}"#
    );
    fs::write(work.join("config.json"), config)?;
    let manifest = format!(
        r#"[{{"Config": "config.json", "RepoTags": ["{REPOSITORY}:{tag}"], "Layers": ["layer.tar"]}}]"#
    );
    fs::write(work.join("manifest.json"), manifest)?;
    pack(&work, &["manifest.json", "config.json", "layer.tar"], archive)?;
    println!("Wrote {REPOSITORY}:{tag} to {}.", archive.display());
    Ok(())
}

/// Returns the directory into which the packages of `MAPPER_TOOLS` are unpacked.
pub fn mapper_tools() -> Result<PathBuf> {
    setup::unpacked(&["lvm2", "thin-provisioning-tools", "cryptsetup-bin"])
}

fn fill(root: &Path, holdfast: &Path) -> Result<()> {
    let copy = |from: &Path, to: &Path| -> Result<()> {
        let to = root.join(to.strip_prefix("/")?);
        to.parent().map(fs::create_dir_all).transpose()?;
        fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
    };
    copy(holdfast, "/usr/bin/holdfast".as_ref())?;
    copy("LICENSE".as_ref(), "/usr/share/doc/holdfast/copyright".as_ref())?;
    let lvm = mapper_tools()?;
    let mut files = libraries_of(holdfast, &lvm)?;
    let installed = TOOLS.map(|name| Path::new("/usr/sbin").join(name));
    for tool in
        installed.into_iter().chain(MAPPER_TOOLS.map(|name| lvm.join("usr/sbin").join(name)))
    {
        files.extend(libraries_of(&tool, &lvm)?);
        files.insert(tool);
    }
    for file in &files {
        if let Ok(inside) = file.strip_prefix(&lvm) {
            copy(file, &Path::new("/").join(inside))?;
            continue;
        }
        copy(file, file)?;
        let licence = Path::new("/usr/share/doc").join(package_of(file)?).join("copyright");
        copy(&licence, &licence)?;
    }
    for package in fs::read_dir(lvm.join("usr/share/doc"))? {
        let licence = package?.path().join("copyright");
        if licence.exists() {
            copy(&licence, &Path::new("/").join(licence.strip_prefix(&lvm)?))?;
        }
    }
    add_authorities(root)?;
    let licence = Path::new("/usr/share/doc/ca-certificates/copyright");
    copy(licence, licence)?;
    // The filesystem tools look there for what is mounted.
    Ok(std::os::unix::fs::symlink("/proc/self/mounts", root.join("etc/mtab"))?)
}

/// Backups to S3 need the public authorities. This machine's own bundle may have private ones too.
fn add_authorities(root: &Path) -> Result<()> {
    setup::packages(&["ca-certificates"])?;
    let files = fs::read_dir("/usr/share/ca-certificates/mozilla")?.map(|file| Ok(file?.path()));
    let certificates = files.collect::<Result<BTreeSet<_>>>()?.into_iter().map(fs::read);
    let (bundle, directory) =
        (certificates.collect::<Result<Vec<_>, _>>()?, root.join("etc/ssl/certs"));
    fs::create_dir_all(&directory)?;
    Ok(fs::write(directory.join("ca-certificates.crt"), bundle.join(&b'\n'))?)
}

/// Those in `unpacked`, or else those of this machine.
fn libraries_of(program: &Path, unpacked: &Path) -> Result<BTreeSet<PathBuf>> {
    let directory = unpacked.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let listing = output(Command::new("ldd").arg(program).env("LD_LIBRARY_PATH", directory))?;
    ensure!(!listing.contains("not found"), "{} lacks a library: {listing}", program.display());
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}

fn package_of(file: &Path) -> Result<String> {
    // Debian lists a file with or without `/usr`, depending on its release.
    let real = fs::canonicalize(file)?;
    let without_usr = Path::new("/").join(real.strip_prefix("/usr").unwrap_or(&real));
    let owner = |path: &Path| output(Command::new("dpkg-query").arg("-S").arg(path));
    let owners = owner(&real).or_else(|_| owner(&without_usr))?;
    let line = owners.lines().rfind(|line| !line.starts_with("diversion")).unwrap_or_default();
    Ok(line.split(':').next().unwrap_or_default().to_owned())
}
