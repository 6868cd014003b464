//! `cargo xtask dist`: the files of a release.

mod debian;
mod files;
pub mod test;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{fresh_directory, output, pack};
use crate::{image, setup};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn write(holdfast: &Path, directory: &Path) -> Result<()> {
    setup::packages(&["binutils", "dpkg-dev", "e2fsprogs", "xfsprogs"])?;
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    let (work, architecture) = (fresh_directory("dist")?, image::architecture()?);
    let folder = format!("holdfast-{VERSION}-linux-{architecture}");
    let names @ [archive, package, chart, container] = &[
        format!("{folder}.tar.gz"),
        format!("holdfast_{VERSION}_{architecture}.deb"),
        format!("holdfast-{VERSION}.tgz"),
        format!("holdfast-{VERSION}-image-{architecture}.tar"),
    ];
    files::install(holdfast, &work.join(&folder))?;
    write_chart(&work.join(&folder).join("share/holdfast/charts"), &directory.join(chart))?;
    pack(&work, &[&folder], &directory.join(archive))?;
    debian::write(&work.join(&folder), &work, &directory.join(package))?;
    image::write(&work.join(&folder).join("bin/holdfast"), VERSION, &directory.join(container))?;
    let sums = output(Command::new("sha256sum").args(names).current_dir(directory))?;
    fs::write(directory.join("SHA256SUMS"), sums + "\n")?;
    println!("Wrote {} and SHA256SUMS to {}.", names.join(", "), directory.display());
    Ok(())
}

/// The packaged chart names the packaged image, and not the one of a checkout.
fn write_chart(charts: &Path, archive: &Path) -> Result<()> {
    let description = fs::read_to_string("charts/holdfast/Chart.yaml")?;
    ensure!(
        description.contains(&format!("\nversion: {VERSION}\nappVersion: {VERSION}\n")),
        "charts/holdfast/Chart.yaml must have the version and the appVersion {VERSION}"
    );
    replace_in(
        &charts.join("holdfast/values.yaml"),
        "  tag: dev\n",
        &format!("  tag: {VERSION}\n"),
    )?;
    pack(charts, &["holdfast"], archive)
}

fn replace_in(file: &Path, old: &str, new: &str) -> Result<()> {
    let text = fs::read_to_string(file)?;
    ensure!(text.contains(old), "{} lacks {old:?}", file.display());
    Ok(fs::write(file, text.replace(old, new))?)
}
