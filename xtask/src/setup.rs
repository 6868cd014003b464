//! Installing what the commands need, on Debian. What is there already is left alone.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{cargo, output, run, target_directory};

const CSI_SANITY: &str = "github.com/kubernetes-csi/csi-test/v5/cmd/csi-sanity@v5.6.0";
const CSI_SPECIFICATION: &str = "github.com/container-storage-interface/spec@v1.12.0";
/// The oldest Go that builds the tools.
const OLDEST_GO_MINOR: u32 = 25;

pub fn require_root(command: &str) -> Result<()> {
    ensure!(
        output(Command::new("id").arg("-u"))? == "0",
        "`{command}` needs root, to install packages, attach loop devices and mount them. Run:\n  \
         sudo env \"PATH=$PATH:/usr/sbin\" \"HOME=$HOME\" cargo xtask {command}"
    );
    ensure!(
        Path::new("/dev/loop-control").exists(),
        "`{command}` needs loop devices: run `modprobe loop`, or use a privileged container"
    );
    Ok(())
}

fn apt(verb: &str) -> Command {
    let mut command = Command::new("apt-get");
    command.args(["-q", "-o", "DPkg::Lock::Timeout=300", verb]);
    command.env("DEBIAN_FRONTEND", "noninteractive");
    command
}

/// One unreachable source fails an update, but the install that follows may not need it.
fn update_package_lists() {
    if let Err(error) = run(&mut apt("update")) {
        eprintln!("xtask: going on although {error}");
    }
}

pub fn packages(names: &[&str]) -> Result<()> {
    let is_installed = |name: &&str| {
        let status = output(Command::new("dpkg-query").args(["-Wf", "${db:Status-Status}", name]));
        status.is_ok_and(|status| status == "installed")
    };
    let missing: Vec<_> = names.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    update_package_lists();
    run(apt("install").args(["-y", "--no-install-recommends"]).args(&missing))
        .with_context(|| format!("cannot install the Debian packages {}", missing.join(", ")))
}

/// Gives a directory with the files of these packages, and of those that they need and this
/// machine lacks. Installing LVM would have it scan the machine's disks.
pub fn unpacked(names: &[&str]) -> Result<PathBuf> {
    let root = target_directory()?.join("unpacked");
    if names.iter().all(|name| root.join("usr/share/doc").join(name).exists()) {
        return Ok(root);
    }
    let work = target_directory()?.join("unpacking");
    run(Command::new("rm").arg("-rf").args([&work, &root]))?;
    // Older packages have `/sbin` and `/lib`.
    for part in ["sbin", "lib"] {
        std::fs::create_dir_all(work.join("root/usr").join(part))?;
        std::os::unix::fs::symlink(Path::new("usr").join(part), work.join("root").join(part))?;
    }
    update_package_lists();
    let plan = output(apt("install").args(["--simulate", "--no-install-recommends"]).args(names))?;
    let needed = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    output(apt("download").args(names).args(needed).current_dir(&work))?;
    let unpack = "for file in *.deb; do dpkg-deb --fsys-tarfile \"$file\" | tar -x --keep-directory-symlink -C root; done";
    output(Command::new("bash").args(["-eo", "pipefail", "-c", unpack]).current_dir(&work))?;
    std::fs::rename(work.join("root"), &root)?;
    std::fs::remove_dir_all(work)?;
    Ok(root)
}

pub fn rust_component(verb: &str, component: &str) -> Result<()> {
    if output(cargo(verb).arg("--version")).is_ok() {
        return Ok(());
    }
    run(Command::new("rustup").args(["component", "add", component]))
}

pub fn virtual_machine() -> Result<()> {
    let machine = || Command::new("tests/lab/vm-run");
    if output(machine().args(["--timeout", "120", "--", "mkfs.xfs", "-V"])).is_ok() {
        return Ok(());
    }
    update_package_lists();
    run(machine().arg("install"))
}

pub fn lab(mut script: Command) -> Result<()> {
    output(Command::new("micromamba").arg("--version"))
        .context("the cluster's programs come from conda-forge; install micromamba")?;
    run(script.arg("install"))
}

pub struct CsiTools {
    pub sanity: PathBuf,
    /// The directory that has `csi.proto`.
    pub specification: PathBuf,
}

pub fn tools() -> Result<PathBuf> {
    let tools = target_directory()?.join("tools");
    std::fs::create_dir_all(&tools)?;
    Ok(tools)
}

pub fn csi_tools() -> Result<CsiTools> {
    let (tools, go) = (tools()?, recent_go()?);
    // Go does nothing if the program is up to date.
    run(Command::new(&go).args(["install", CSI_SANITY]).env("GOBIN", &tools).env_remove("GOROOT"))?;
    Ok(CsiTools {
        sanity: tools.join("csi-sanity"),
        specification: module(&go, CSI_SPECIFICATION)?,
    })
}

/// Gives the directory that has PostgreSQL's `bin`. Debian's package would start a server.
pub fn postgresql() -> Result<PathBuf> {
    let server = from_conda_forge("postgres", "postgresql>=15")
        .context("the tests' PostgreSQL comes from conda-forge; install micromamba")?;
    Ok(server.ancestors().nth(2).context("PostgreSQL has no directory")?.into())
}

/// Gives restic and an S3 server, each with the variable by which the tests find it.
pub fn backup_tools() -> Result<[(&'static str, PathBuf); 2]> {
    Ok([
        ("HOLDFAST_TEST_RESTIC", from_conda_forge("restic", "restic>=0.17")?),
        ("HOLDFAST_TEST_S3_SERVER", from_conda_forge("minio", "minio-server")?),
    ])
}

/// Downloads a Go module, checked against Go's checksum database, and gives its directory.
pub fn module(go: &Path, name: &str) -> Result<PathBuf> {
    let report = output(Command::new(go).args(["mod", "download", "-json", name]))?;
    let directory = report.lines().find_map(|line| line.trim().strip_prefix("\"Dir\": \""));
    Ok(directory.context("go named no directory")?.trim_end_matches([',', '"']).into())
}

pub fn recent_go() -> Result<PathBuf> {
    let minor = || -> Option<u32> {
        let version = output(Command::new("go").args(["env", "GOVERSION"])).ok()?;
        version
            .strip_prefix("go1.")?
            .split(|letter: char| !letter.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    if minor().is_some_and(|minor| minor >= OLDEST_GO_MINOR) {
        return Ok("go".into());
    }
    from_conda_forge("go", &format!("go-nocgo>=1.{OLDEST_GO_MINOR}")).with_context(|| {
        format!("the tests need Go 1.{OLDEST_GO_MINOR}; install it, or micromamba")
    })
}

/// Gives the program, from a package that Debian lacks or has too old.
pub fn from_conda_forge(program: &str, package: &str) -> Result<PathBuf> {
    let prefix = tools()?.join(format!("conda-{program}"));
    let path = prefix.join("bin").join(program);
    if !path.exists() {
        run(Command::new("micromamba")
            .args(["create", "-q", "-y", "-c", "conda-forge", package, "-p"])
            .arg(prefix))?;
    }
    Ok(path)
}
