//! The chart's archive and the image, as `cargo xtask dist` writes them.

use crate::lab::{Lab, NODES, ROOT};
use crate::runbooks::{Operator, commands_after};
use crate::workloads::{READ, WRITE};

#[test]
#[ignore = "it needs a release's files; run `cargo xtask dist-test files`"]
fn the_packaged_chart_runs_the_packaged_image_and_mounts_a_volume() {
    let lab = Lab::take_bare();
    let (files, operator) = (std::env::var("HOLDFAST_TEST_DIST").unwrap(), Operator::new(&lab));
    let image = operator.sh(&format!("cp '{files}'/* .; realpath holdfast-*-image-*.tar"));
    lab.run(&format!("load-image {image}"));
    for node in NODES {
        lab.run(&format!("exec {node} ctr -n k8s.io images rm localhost/holdfast:dev"));
    }
    let install =
        include_str!("../../README.md").lines().find(|line| line.starts_with("helm install"));
    operator.sh(&install.unwrap().replace("dist/", ""));
    operator.sh("kubectl apply -f examples/statefulset.yaml");
    let written = lab.shell("database-0", WRITE);
    // These values add the pool that the lab expects when it cleans up.
    operator.sh(&format!("cp '{ROOT}/tests/cluster/values.yaml' your-values.yaml"));
    let upgrade = commands_after(include_str!("../../docs/kubernetes.md"), "## Upgrading");
    operator.sh(&upgrade.replace("dist/", ""));
    lab.run("kubectl delete pod database-0");
    assert_eq!(lab.shell("database-0", READ), written);

    let plugin = "tar -xf holdfast-*-linux-*.tar.gz; PATH=$(realpath holdfast-*/bin):$PATH";
    assert!(
        operator.sh(&format!("{plugin}; kubectl holdfast volumes")).contains("data-database-0")
    );
}
