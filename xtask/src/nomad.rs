//! A Nomad cluster of two clients that have Holdfast's binary, for as long as a job takes.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::setup;
use crate::shell::run;

/// Makes `nomad-lab`, here or in a child process, act on this cluster.
pub const NAME: (&str, &str) = ("NOMAD_LAB_NAME", "holdfast-nomad");

fn lab() -> Command {
    let mut command = Command::new("tests/lab/nomad-lab");
    command.envs([NAME]);
    command
}

pub fn with_cluster(holdfast: &Path, job: &dyn Fn() -> Result<()>) -> Result<()> {
    setup::lab(lab())?;
    // In case an earlier run was killed.
    run(lab().arg("down"))?;
    let outcome = run(lab().arg("up").arg(holdfast)).and_then(|()| job());
    outcome.and(run(lab().arg("down")))
}
