//! A Kubernetes cluster whose nodes have Holdfast's image, for as long as a job takes.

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

/// The test of the virtual node is slow, so it runs only for a filter that names it.
pub fn test(filters: &[&str]) -> Result<()> {
    let mut filters = filters.to_vec();
    if filters.iter().any(|filter| filter.contains("virtual_node")) {
        setup::require_root("cluster-test")?;
        setup::virtual_machine()?;
        filters.extend(["--include-ignored", "--skip", "::upgrade_"]);
    }
    if std::env::var("KUBE_LAB_VERSION").is_ok_and(|version| *version < *"1.34") {
        eprintln!(
            "xtask: leaving out the tests of VolumeAttributesClasses, which need Kubernetes 1.34"
        );
        filters.extend(["--skip", "attributes_class"]);
    }
    crate::lab_test("cluster", &filters, &[], with_cluster)
}

pub fn with_cluster(holdfast: &Path, job: &dyn Fn() -> Result<()>) -> Result<()> {
    with_nodes("2", holdfast, job)
}

pub fn with_nodes(count: &str, holdfast: &Path, job: &dyn Fn() -> Result<()>) -> Result<()> {
    setup::lab(lab())?;
    let archive = target_directory()?.join("holdfast-image.tar");
    image::write(holdfast, "dev", &archive)?;
    // In case an earlier run was killed.
    run(lab().arg("down"))?;
    let outcome = run(lab().args(["up", count]))
        .and_then(|()| run(lab().arg("load-image").arg(&archive)))
        .and_then(|()| job());
    outcome.and(run(lab().arg("down")))
}
