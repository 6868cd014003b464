//! This module gathers every node's pools and volumes, for `kubectl holdfast` and `holdfast nomad`.
//! Each end may be of another release, so fields are only ever added.

mod backups;
mod rows;
mod space;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

pub use self::backups::{BackupRow, LastBackup};
pub use self::rows::{PoolRow, SnapshotRow, StandbyRow, VolumeRow, join};
pub use self::space::SpaceRow;
use crate::{AgentClient, AgentRegistry, Unroutable};
use holdfast_peer::proto::{Finding, Pool, VolumeReport};

pub const REPORT_PATH: &str = "/v1/report";
pub const FINDINGS_PATH: &str = "/v1/findings";
const MAX_CONCURRENT_CALLS: usize = 64;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeReport {
    pub name: String,
    /// This says why the node's volumes are not listed.
    pub problem: Option<String>,
    pub pools: Vec<Pool>,
    pub volumes: Vec<VolumeReport>,
    /// This is `None` if the snapshots are unknown, as with an agent or a controller of an earlier
    /// release.
    pub snapshots: Option<Vec<VolumeReport>>,
}

/// Returns a report for each node. It omits the names that users chose, since the caller is not
/// authenticated.
pub async fn gather(registry: &AgentRegistry) -> Vec<NodeReport> {
    let reports = stream::iter(registry.nodes()).map(|(name, agent)| node_report(name, agent));
    reports.buffered(MAX_CONCURRENT_CALLS).collect().await
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFinding {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node: String,
    #[serde(flatten)]
    pub finding: Finding,
    /// This is the Pod's `NAMESPACE/NAME`, if the reader is allowed to know it.
    #[serde(rename = "podName", skip_serializing_if = "String::is_empty")]
    pub pod_name: String,
}

pub async fn findings(registry: &AgentRegistry) -> Vec<NodeFinding> {
    let examine = async |(node, agent): (String, Result<AgentClient, Unroutable>)| {
        let findings = async { agent?.examine().await }.await.unwrap_or_else(|error| {
            let remedy = "run `holdfast doctor` on that node";
            vec![Finding::new("not-examined", &node, &error.message, remedy)]
        });
        let on_node =
            move |finding| NodeFinding { node: node.clone(), finding, pod_name: String::new() };
        stream::iter(findings).map(on_node)
    };
    let nodes = stream::iter(registry.nodes());
    nodes.map(examine).buffered(MAX_CONCURRENT_CALLS).flatten().collect().await
}

fn without_names(volume: VolumeReport) -> VolumeReport {
    let (name, group_name, claim_namespace, claim_name) = Default::default();
    VolumeReport { name, group_name, claim_namespace, claim_name, ..volume }
}

async fn node_report(name: String, agent: Result<AgentClient, Unroutable>) -> NodeReport {
    let mut report = NodeReport { name, ..NodeReport::default() };
    let volumes = async {
        let agent = agent?;
        report.pools.clone_from(&agent.state.pools);
        let snapshots = agent.snapshots().await.ok();
        report.snapshots = snapshots.map(|all| all.into_iter().map(without_names).collect());
        agent.inventory(true).await
    };
    match volumes.await {
        Ok(volumes) => report.volumes = volumes.into_iter().map(without_names).collect(),
        Err(error) => report.problem = Some(error.to_string()),
    }
    report
}
