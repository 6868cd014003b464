//! This module implements `holdfast doctor`, and the same examination inside the agent.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdfast_control::report::NodeFinding;
use holdfast_engine::Engine;
use holdfast_host::files;
use holdfast_kubelet::doctor::Doctor;
use holdfast_kubelet::{Cluster, Policy};
use holdfast_kubernetes::DirectCluster;
use holdfast_model::text::duration;
use holdfast_peer::diagnosis::{self, Examiner};
use holdfast_peer::proto::Finding;
use tonic::Status;

use crate::arguments::DoctorFlags;
use crate::config::Config;
use crate::output::{self, Output};
use crate::{Result, commands, serving};

const KUBELET_DIRECTORY: &str = "/var/lib/kubelet";

pub struct Examination {
    /// This is `None` on a node where Holdfast has no pools.
    pub engine: Option<Arc<Engine>>,
    /// This holds kubelet's directory and a client of the cluster, on a node that has a kubelet.
    pub kubelet: Option<(PathBuf, Arc<dyn Cluster>)>,
    pub policy: Policy,
}

impl Examination {
    fn doctor(&self) -> Option<Doctor<'_>> {
        let (root, cluster) = self.kubelet.as_ref()?;
        Some(Doctor { root, cluster: &**cluster, policy: &self.policy })
    }

    async fn examine_once(&self) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        if let Some(doctor) = self.doctor() {
            findings = doctor.examine().await?;
        }
        if let Some(engine) = self.engine.clone() {
            let task = tokio::task::spawn_blocking(move || diagnosis::of_installation(&engine));
            findings.extend(task.await.map_err(holdfast_kubelet::Error::from)??);
        }
        Ok(findings)
    }
}

#[tonic::async_trait]
impl Examiner for Examination {
    async fn examine(&self) -> std::result::Result<Vec<Finding>, Status> {
        diagnosis::lasting(|| self.examine_once())
            .await
            .map_err(|error| Status::internal(error.to_string()))
    }
}

pub fn run(config: Config, flags: DoctorFlags, output: Output) -> Result<()> {
    output.findings(&serving::block_on(examine(config, flags))?)
}

async fn examine(config: Config, flags: DoctorFlags) -> Result<Vec<NodeFinding>> {
    let exists = |path: &Path| files::kind(path).is_ok_and(|kind| kind.is_some());
    let default_root = Some(PathBuf::from(KUBELET_DIRECTORY)).filter(|root| exists(root));
    let root = flags.kubelet_dir.or(config.kubelet_directory.clone()).or(default_root);
    let engine = config.engine(commands::LOCK_TIMEOUT);
    // An agent in a Pod has its own pools and tools, which `kubectl holdfast doctor` examines.
    let has_agent =
        root.as_deref().is_some_and(|root| exists(&holdfast_kubelet::default_endpoint(root)));
    let has_pools = config.has_explicit_pools || (!has_agent && engine.has_ever_had_pools());
    if root.is_none() && !has_pools {
        return Err(holdfast_kubelet::Error::NoDirectory(KUBELET_DIRECTORY.into()).into());
    }
    let mut policy = config.mount_recovery;
    policy.drivers.extend(flags.driver);
    policy.grace_period = flags.grace_period.unwrap_or(policy.grace_period);

    let node = flags.node_id.or(config.node_id);
    let node = node.unwrap_or_else(|| holdfast_host::host_name().to_lowercase());
    let mut cluster = None;
    if let Some(root) = &root {
        let kubeconfigs = ["/etc/kubernetes/kubelet.conf".into(), root.join("kubeconfig")];
        cluster =
            Some(Arc::new(DirectCluster::connect(flags.kubeconfig, &kubeconfigs, node).await?));
    }
    let kubelet = root.zip(cluster.clone().map(|cluster| cluster as _));
    let examination = Examination { engine: has_pools.then(|| engine.into()), kubelet, policy };

    let mut findings = Vec::new();
    if let Some(doctor) = examination.doctor().filter(|_| flags.fix) {
        let announce = |wait| {
            let wait = duration::exact(wait);
            output::remark(&format!("waiting {wait} to see that no Pod wants the orphans"))
        };
        findings = doctor.fix(announce).await?;
    }
    let tried: HashSet<_> = findings.iter().map(Finding::key).collect();
    let lasting = diagnosis::lasting(|| examination.examine_once()).await?;
    findings.extend(lasting.into_iter().filter(|finding| !tried.contains(&finding.key())));
    let wrap = |finding| NodeFinding { finding, ..NodeFinding::default() };
    let mut findings: Vec<_> = findings.into_iter().map(wrap).collect();
    if let Some(cluster) = cluster {
        cluster.name_pods(&mut findings).await;
    }
    Ok(findings)
}
