//! The Debian package. It has no scripts, so installing or removing it touches no pool.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{VERSION, replace_in};
use crate::image::architecture;
use crate::shell::output;

pub fn write(prefix: &Path, work: &Path, package: &Path) -> Result<()> {
    let (root, usr) = (work.join("package"), work.join("package/usr"));
    fs::create_dir_all(root.join("DEBIAN"))?;
    output(Command::new("cp").arg("-r").arg(prefix).arg(&usr))?;
    fs::rename(usr.join("share/zsh/site-functions"), usr.join("share/zsh/vendor-completions"))?;
    output(Command::new("gzip").arg("-9nr").arg(usr.join("share/man")))?;
    for job in ["controller", "node"] {
        let file = usr.join(format!("share/holdfast/deploy/nomad/{job}.nomad.hcl"));
        replace_in(&file, "/usr/local/bin/", "/usr/bin/")?;
    }
    let (architecture, libraries) =
        (architecture()?, libraries_of(&usr.join("bin/holdfast"), work)?);
    // LVM is only suggested, since installing it has it scan the machine's disks.
    let control = format!(
        "Package: holdfast\nVersion: {VERSION}\nArchitecture: {architecture}\n\
         Maintainer: The Holdfast authors\nSection: admin\nPriority: optional\n\
         Depends: {libraries}, e2fsprogs\nRecommends: xfsprogs\n\
         Suggests: cryptsetup-bin, lvm2, thin-provisioning-tools\n\
         Description: persistent volumes on the disks inside each node\n \
         Holdfast is a CSI driver for Kubernetes and Nomad, and a command line.\n"
    );
    fs::write(root.join("DEBIAN/control"), control)?;
    output(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;
    let mut build = Command::new("dpkg-deb");
    output(build.args(["--root-owner-group", "-Zgzip", "--build"]).arg(root).arg(package)).map(drop)
}

/// Returns the packages, with their least versions, whose libraries the binary needs.
fn libraries_of(holdfast: &Path, work: &Path) -> Result<String> {
    // The tool refuses to run without this file.
    fs::create_dir_all(work.join("debian"))?;
    fs::write(work.join("debian/control"), "")?;
    let line = output(Command::new("dpkg-shlibdeps").arg("-O").arg(holdfast).current_dir(work))?;
    Ok(line.trim_start_matches("shlibs:Depends=").to_owned())
}
