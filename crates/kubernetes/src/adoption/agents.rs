//! This module runs the command line in the agents' Pods. Unlike the controller's report, that
//! reveals the claims' names, and only to a user who may already do anything with the volumes.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use holdfast_model::parameters::workload;
use holdfast_model::{Ownership, VolumeId};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, ListParams};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};
use uuid::Uuid;

use super::ClaimName;
use crate::api;
use crate::error::{Error, Result};
use crate::names::AGENT_PODS;
use crate::overview::Overview;
use crate::pods::is_running;

const MAX_ASKED_AT_ONCE: usize = 16;
const MAX_ANSWER_BYTES: u64 = 256 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub(super) struct Agent {
    pub node: String,
    pub is_running: bool,
    namespace: String,
    pod: String,
}

/// This is a row of `holdfast volume list`, for a volume whose record can be read.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct VolumeCopy {
    #[serde(skip)]
    pub agent: Agent,
    pub id: VolumeId,
    pub name: String,
    pub pool: String,
    pub pool_uuid: Uuid,
    pub state: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub size_bytes: u64,
    pub epoch: u64,
    pub provisional: bool,
    pub quarantined_until: Option<String>,
    pub quarantine_reason: Option<String>,
    parameters: BTreeMap<String, String>,
    pub workload: BTreeMap<String, String>,
}

#[derive(Default)]
pub(super) struct Inventory {
    pub copies: Vec<VolumeCopy>,
    /// These nodes gave no answer or an incomplete one. Each comes with the reason.
    pub silent: Vec<(String, String)>,
}

/// Returns one agent of each wanted node.
pub(super) async fn agents(
    cluster: &Overview,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<Agent>> {
    let namespace = cluster.home().await?;
    let agent = |pod: Pod| {
        let (name, is_running) = (pod.name_any(), is_running(&pod));
        let node = pod.spec?.node_name.filter(|node| is_wanted(node))?;
        Some(Agent { node, is_running, namespace: namespace.clone(), pod: name })
    };
    let pods = Api::namespaced(cluster.0.clone(), &namespace);
    let mut pods = api::list(&pods, ListParams::default().labels(AGENT_PODS), agent).await?;
    // If a node has two Pods, the one that is not terminating sorts last and wins.
    pods.sort_by_key(|agent| agent.is_running);
    let agents: BTreeMap<_, _> =
        pods.into_iter().map(|agent| (agent.node.clone(), agent)).collect();
    Ok(agents.into_values().collect())
}

impl Inventory {
    pub async fn take(cluster: &Overview, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let agents = agents(cluster, is_wanted).await?;
        let list = async |agent: Agent| (agent.run(cluster, &["volume", "list"]).await, agent);
        let mut answers = stream::iter(agents).map(list).buffered(MAX_ASKED_AT_ONCE);
        let mut inventory = Self::default();
        while let Some((answer, agent)) = answers.next().await {
            let mut complain = |why| inventory.silent.push((agent.node.clone(), why));
            let volumes: Vec<serde_json::Value> =
                answer.map_err(|error| complain(error.to_string())).unwrap_or_default();
            for volume in volumes {
                match VolumeCopy::deserialize(&volume) {
                    Ok(copy) => inventory.copies.push(VolumeCopy { agent: agent.clone(), ..copy }),
                    Err(_) => complain(format!("{}: {}", volume["id"], volume["problems"])),
                }
            }
        }
        Ok(inventory)
    }
}

/// Derives a name for a PV from a volume's id.
pub(super) fn derived_name(id: &str) -> String {
    format!("holdfast-{}", id.rsplit_once('-').map_or(id, |(start, _)| start))
}

impl VolumeCopy {
    pub fn claim(&self) -> Option<ClaimName> {
        let part = |key| self.workload.get(key).cloned();
        Some(ClaimName { namespace: part(workload::NAMESPACE)?, name: part(workload::CLAIM)? })
    }

    /// Returns the parameters, including `fsType` and `pool`, which a record stores separately.
    pub fn parameters(&self) -> BTreeMap<String, String> {
        let mut parameters = self.parameters.clone();
        // An earlier release cannot read a PV that names this parameter.
        parameters.retain(|key, value| (key.as_str(), value.as_str()) != ("onDrain", "stay"));
        if self.kind != "block" {
            parameters.insert("fsType".to_owned(), self.kind.clone());
        }
        parameters.insert("pool".to_owned(), self.pool.clone());
        parameters
    }

    /// Returns the ownership that makes this copy the current one.
    pub fn ownership(&self) -> Ownership {
        Ownership::new(self.pool_uuid, self.epoch)
    }

    pub fn is_ephemeral(&self) -> bool {
        self.workload.contains_key(workload::POD)
    }

    pub fn is_availability(&self) -> bool {
        self.parameters.get("failoverMode").is_some_and(|mode| mode == "availability")
    }

    /// Returns the name that the PV had, if it is valid. Kubelet knows the mounts of running Pods
    /// by that name.
    pub fn volume_name(&self) -> String {
        if crate::names::is_name(&self.name) {
            return self.name.clone();
        }
        derived_name(&self.id.to_string())
    }

    /// Destroys the copy. The node refuses if the copy has left quarantine meanwhile.
    pub async fn end_quarantine(&self, cluster: &Overview) -> Result<()> {
        let args = ["volume", "delete", "--end-quarantine", &self.id.to_string()];
        self.agent.run::<serde::de::IgnoredAny>(cluster, &args).await.map(drop)
    }

    /// Takes the copy out of quarantine, and stores the claim in its record for the next adoption.
    pub async fn undelete(
        &self,
        cluster: &Overview,
        name: Option<&str>,
        claim: &ClaimName,
    ) -> Result<Self> {
        let (id, claim) = (self.id.to_string(), format!("--claim={claim}"));
        let name = name.map(|name| format!("--as={name}"));
        let args = ["volume", "undelete", &id, &claim].into_iter().chain(name.as_deref());
        let copy = self.agent.run(cluster, &args.collect::<Vec<_>>()).await?;
        Ok(Self { agent: self.agent.clone(), ..copy })
    }
}

impl Agent {
    pub async fn run<T: DeserializeOwned>(&self, cluster: &Overview, args: &[&str]) -> Result<T> {
        let failed = |why: String| Error::Command { node: self.node.clone(), why };
        let pods = Api::<Pod>::namespaced(cluster.0.clone(), &self.namespace);
        let command = [&["holdfast", "--output=json"], args].concat();
        let call = async {
            let how = AttachParams::default().container("holdfast");
            let mut process = pods.exec(&self.pod, command, &how).await?;
            let (stdout, stderr) = tokio::join!(read(process.stdout()), read(process.stderr()));
            let exit = process.take_status();
            match async { exit?.await }.await {
                Some(exit) if exit.status.as_deref() == Some("Success") => {
                    Ok(serde_json::from_slice(&stdout)?)
                }
                _ if !stderr.is_empty() => {
                    Err(failed(String::from_utf8_lossy(&stderr).trim().to_owned()))
                }
                exit => {
                    Err(failed(exit.and_then(|exit| exit.message).unwrap_or("it broke off".into())))
                }
            }
        };
        let answer = tokio::time::timeout(CALL_TIMEOUT, call).await;
        answer.map_err(|_| failed("it does not end".into()))?
    }
}

/// Reads all output. A failed read needs no report, because truncated output is invalid JSON or
/// comes without a successful exit status.
async fn read(output: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(output) = output {
        let _cut_short = output.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes).await;
    }
    bytes
}
