//! Kubernetes' external storage suite, built from its Go module and run on the lab.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cluster::{self, lab};
use crate::shell::{cargo, run};
use crate::{setup, snapshotter};

/// docs/testing.md gives the reason for each.
const NEVER: &str = "Feature:Windows|any volume data source";
const ONLINE_GROWTH: &str = "default fs.*(while pod is using it|support expansion)";

/// Some of the specs, on a StorageClass that suits them.
struct Run {
    name: &'static str,
    class: &'static str,
    at_once: u8,
    focus: &'static str,
    skip: &'static [&'static str],
    /// A spec that the suite skips is no failure to it, so only this count shows that one has gone.
    passes: u32,
}

const RUNS: [Run; 6] = [
    Run {
        name: "default",
        class: "holdfast",
        at_once: 8,
        focus: "External",
        skip: &["Disruptive|Serial|modify-stress", ONLINE_GROWTH],
        passes: 104,
    },
    Run {
        name: "growth",
        class: "xfs-on-xfs",
        at_once: 6,
        focus: ONLINE_GROWTH,
        skip: &[],
        passes: 2,
    },
    Run {
        name: "immediate",
        class: "immediate",
        at_once: 4,
        focus: "modify-stress",
        skip: &[],
        passes: 4,
    },
    Run {
        name: "moves",
        class: "availability",
        at_once: 6,
        focus: "recreation on different node|immediate-binding",
        skip: &[],
        passes: 11,
    },
    Run {
        name: "stress",
        class: "ext4-on-xfs",
        at_once: 1,
        focus: "volume-stress|snapshottable-stress",
        skip: &[],
        passes: 4,
    },
    Run {
        name: "disruptive",
        class: "holdfast",
        at_once: 1,
        focus: "Disruptive",
        skip: &[],
        passes: 10,
    },
];

/// Returns the directory that has `e2e.test`, `ginkgo` and `agnhost`.
fn build() -> Result<PathBuf> {
    let directory = setup::tools()?.join("external-suite");
    let source = directory.join("source");
    fs::create_dir_all(&source)?;
    run(Command::new("cp").args(["-ru", "tests/external/suite/."]).arg(&source))?;
    let go = |verb: &[&str], outputs: &[&str]| {
        // Without optimization it builds in half the time.
        let flags =
            ["-mod=mod", "-buildvcs=false", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w"];
        let mut command = Command::new(setup::recent_go()?);
        command.args(verb).args(flags).args(outputs).current_dir(&source);
        run(command.env("CGO_ENABLED", "0").env_remove("GOROOT"))
    };
    go(&["test", "-c", "-vet=off"], &["-o", "../e2e.test", "."])?;
    go(&["build"], &["-o", "../", "./agnhost", "github.com/onsi/ginkgo/v2/ginkgo"])?;
    Ok(directory)
}

impl Run {
    fn driver(&self) -> Result<String> {
        let driver =
            fs::read_to_string("tests/external/driver.yaml")?.replace("@CLASS@", self.class);
        if self.class != "availability" {
            return Ok(driver);
        }
        // These volumes can be used on any node.
        let is_kept =
            |line: &&str| !line.contains("TopologyKeys") && !line.contains("singleNodeVolume");
        Ok(driver.lines().filter(is_kept).collect::<Vec<_>>().join("\n"))
    }

    fn perform(&self, directory: &Path) -> Result<()> {
        let Self { name, at_once, focus, passes, .. } = self;
        fs::write(directory.join("driver.yaml"), self.driver()?)?;
        let path = directory.join(format!("{name}.log"));
        let log = File::create(&path)?;
        let mut command = lab();
        command.args(["exec", "control", "env", "--chdir"]).arg(directory);
        command.arg(format!("KUBE_SSH_KEY_PATH=/var/tmp/{}/pki/ssh.pem", cluster::NAME.1));
        command.args([
            "KUBE_SSH_USER=root",
            "./ginkgo",
            "--no-color",
            "-v",
            "--silence-skips",
            "--timeout=60m",
        ]);
        command.args([
            format!("--procs={at_once}"),
            format!("--json-report={name}.json"),
            format!("--focus={focus}"),
        ]);
        command.args(self.skip.iter().chain([&NEVER]).map(|skip| format!("--skip={skip}")));
        command.args(["./e2e.test", "--", "-provider=skeleton", "-storage.testdriver=driver.yaml"]);
        let outcome = run(command.stdout(log.try_clone()?).stderr(log));
        let log = fs::read_to_string(&path)?;
        let summary = log.lines().rfind(|line| line.contains(" Passed | ")).unwrap_or("no summary");
        println!("{name}: {summary}");
        outcome.with_context(|| format!("see {}", path.display()))?;
        ensure!(
            summary.contains(&format!("-- {passes} Passed")),
            "the run {name} should pass {passes} specs"
        );
        Ok(())
    }
}

pub fn test(names: &[&str]) -> Result<()> {
    let known = RUNS.map(|run| run.name);
    crate::require_known(names, &known, "the suite has no run")?;
    setup::require_root("external-test")?;
    run(cargo("test").args(["--workspace", "--locked", "--test", "cluster", "--no-run"]))?;
    let (snapshots, directory) = (snapshotter::start_building()?, build()?);
    fs::copy("tests/external/attributes-class.yaml", directory.join("attributes-class.yaml"))?;
    while !snapshots.join("snapshot-controller").exists() {
        ensure!(!snapshots.join("failed").exists(), "the snapshot-controller did not build");
        std::thread::sleep(Duration::from_secs(1));
    }
    cluster::with_cluster(&crate::stripped_debug_build()?, &|| {
        run(Command::new("tests/external/prepare")
            .arg(&directory)
            .arg(&snapshots)
            .envs([cluster::NAME]))?;
        let chosen = RUNS.iter().filter(|run| names.is_empty() || names.contains(&run.name));
        // A failure in one run does not keep the others from running.
        chosen.map(|run| run.perform(&directory)).fold(Ok(()), Result::and)
    })
}
