//! A Kubernetes cluster of two nodes that have Holdfast's image, for as long as a job takes.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::{run, target_directory};
use crate::{image, setup};

/// Makes `kube-lab`, here or in a child process, act on this cluster.
pub const NAME: (&str, &str) = ("KUBE_LAB_NAME", "holdfast-lab");

pub fn lab() -> Command {
    let mut command = Command::new("tests/lab/kube-lab");
    // So that the tests of lost nodes wait half as long, and many claims are bound in good time.
    let flags = "--node-monitor-grace-period=25s --kube-api-qps=500 --kube-api-burst=500";
    let strict = concat!(
        "--admission-control-config-file=",
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/cluster/admission-control.yaml"
    );
    command.envs([NAME, ("KUBE_LAB_CONTROLLER_ARGS", flags), ("KUBE_LAB_APISERVER_ARGS", strict)]);
    command
}

pub fn with_cluster(holdfast: &Path, job: &dyn Fn() -> Result<()>) -> Result<()> {
    setup::lab(lab())?;
    let archive = target_directory()?.join("holdfast-image.tar");
    image::write(holdfast, &archive)?;
    // In case an earlier run was killed.
    run(lab().arg("down"))?;
    let outcome = run(lab().args(["up", "2"]))
        .and_then(|()| run(lab().arg("load-image").arg(&archive)))
        .and_then(|()| job());
    outcome.and(run(lab().arg("down")))
}
