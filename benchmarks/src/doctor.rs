//! One look of `doctor` at 500 volumes with 5,000 mounts, beside one at a tenth of that. Every
//! volume is an orphan whose Pods' records are lost, which is the most work.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use holdfast_kubelet::doctor::Doctor;
use holdfast_kubelet::{Cluster, Policy, handle_hash};
use holdfast_peer::proto::Demand;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

use crate::timing::{self, Samples};

const PODS_OF_EACH: usize = 9;
const ROUNDS: usize = 7;

struct NoPods;

#[tonic::async_trait]
impl Cluster for NoPods {
    async fn demand(&self, _: Vec<String>) -> Result<Demand, String> {
        Ok(Demand::default())
    }
}

fn new_filesystem(path: &Path) -> Result<()> {
    fs::create_dir_all(path)?;
    Ok(mount("bench", path, "tmpfs", MountFlags::empty(), None)?)
}

fn add_volume(root: &Path, handle: &str) -> Result<()> {
    let stage = root.join("plugins/kubernetes.io/csi/bench").join(handle_hash(handle));
    new_filesystem(&stage.join("globalmount"))?;
    let record = serde_json::json!({"driverName": "bench", "volumeHandle": handle});
    fs::write(stage.join("vol_data.json"), record.to_string())?;
    for pod in 0..PODS_OF_EACH {
        let target = root.join(format!("pods/{handle}-{pod}/volumes/kubernetes.io~csi/pv/mount"));
        fs::create_dir_all(&target)?;
        mount_bind(stage.join("globalmount"), target)?;
    }
    Ok(())
}

fn milliseconds(root: &Path, volumes: usize) -> Result<f64> {
    new_filesystem(root)?;
    (0..volumes).try_for_each(|number| add_volume(root, &number.to_string()))?;
    // As a driver's container has.
    let mut copy = Command::new("unshare").args(["--mount", "sleep", "600"]).spawn()?;
    let (runtime, policy, mut samples) =
        (tokio::runtime::Runtime::new()?, Policy::default(), Samples::default());
    let doctor = Doctor { root, cluster: &NoPods, policy: &policy };
    for _ in 0..ROUNDS {
        let findings = samples.time("look", || runtime.block_on(doctor.examine()))?;
        ensure!(findings.iter().filter(|one| one.kind == "orphaned-stage").count() == volumes);
    }
    copy.kill()?;
    copy.wait()?;
    unmount(root, UnmountFlags::DETACH)?;
    Ok(samples.medians().map(|(_, median)| median).sum())
}

pub fn run(scratch: &Path) -> Result<()> {
    let root = scratch.join("kubelet");
    let (few, many) = (milliseconds(&root, 50)?, milliseconds(&root, 500)?);
    timing::heading("Examining a node", "50 volumes", "500 volumes");
    timing::row("one look", few, many, 15.0);
    Ok(())
}
