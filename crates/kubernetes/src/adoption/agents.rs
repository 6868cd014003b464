//! The command line in the agents' Pods. Unlike the controller's report, it tells the claims' names,
//! and only to somebody who may already do anything with the volumes.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use holdfast_model::VolumeId;
use holdfast_model::parameters::workload;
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
const CALL_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub(super) struct Agent {
    pub node: String,
    namespace: String,
    pod: String,
}

/// What `holdfast volume list` says of a volume whose record can be read.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Copy {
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
pub(super) struct Survey {
    pub copies: Vec<Copy>,
    /// The nodes whose answer is missing or not whole, and why.
    pub silent: Vec<(String, String)>,
}

impl Survey {
    pub async fn take(cluster: &Overview, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let namespace = cluster.home().await?;
        let agent = |pod: Pod| {
            let (name, is_running) = (pod.name_any(), is_running(&pod));
            let node = pod.spec?.node_name.filter(|node| is_wanted(node))?;
            Some((
                node.clone(),
                is_running,
                Agent { node, namespace: namespace.clone(), pod: name },
            ))
        };
        let pods = Api::namespaced(cluster.0.clone(), &namespace);
        let mut pods = api::list(&pods, ListParams::default().labels(AGENT_PODS), agent).await?;
        // Of two on a node, the one that is not ending.
        pods.sort_by_key(|(_, is_running, _)| *is_running);
        let agents: BTreeMap<_, _> =
            pods.into_iter().map(|(node, _, agent)| (node, agent)).collect();
        let list = async |agent: Agent| (agent.run(cluster, &["volume", "list"]).await, agent);
        let mut answers = stream::iter(agents.into_values()).map(list).buffered(MAX_ASKED_AT_ONCE);
        let mut survey = Self::default();
        while let Some((answer, agent)) = answers.next().await {
            let mut complain = |why| survey.silent.push((agent.node.clone(), why));
            let volumes: Vec<serde_json::Value> =
                answer.map_err(|error| complain(error.to_string())).unwrap_or_default();
            for volume in volumes {
                match Copy::deserialize(&volume) {
                    Ok(copy) => survey.copies.push(Copy { agent: agent.clone(), ..copy }),
                    Err(_) => complain(format!("{}: {}", volume["id"], volume["problems"])),
                }
            }
        }
        Ok(survey)
    }
}

/// A name for a PV, from a volume's id.
pub(super) fn spare_name(id: &str) -> String {
    format!("holdfast-{}", id.rsplit_once('-').map_or(id, |(start, _)| start))
}

impl Copy {
    pub fn claim(&self) -> Option<ClaimName> {
        let part = |key| self.workload.get(key).cloned();
        Some(ClaimName { namespace: part(workload::NAMESPACE)?, name: part(workload::CLAIM)? })
    }

    /// With the two that a record holds in other ways.
    pub fn parameters(&self) -> BTreeMap<String, String> {
        let kind = (self.kind != "block").then(|| ("fsType".to_owned(), self.kind.clone()));
        self.parameters
            .clone()
            .into_iter()
            .chain(kind)
            .chain([("pool".to_owned(), self.pool.clone())])
            .collect()
    }

    pub fn is_ephemeral(&self) -> bool {
        self.workload.contains_key(workload::POD)
    }

    pub fn is_availability(&self) -> bool {
        self.parameters.get("failoverMode").is_some_and(|mode| mode == "availability")
    }

    /// That which its PV had, by which kubelet knows the mounts of Pods that still run.
    pub fn volume_name(&self) -> String {
        if crate::names::is_name(&self.name) {
            return self.name.clone();
        }
        spare_name(&self.id.to_string())
    }

    /// The node refuses if the copy has left quarantine meanwhile.
    pub async fn end_quarantine(&self, cluster: &Overview) -> Result<()> {
        let words = ["volume", "delete", "--end-quarantine", &self.id.to_string()];
        self.agent.run::<serde::de::IgnoredAny>(cluster, &words).await.map(drop)
    }

    /// Also notes the claim in the volume's record, for the next adoption.
    pub async fn undelete(
        &self,
        cluster: &Overview,
        name: Option<&str>,
        claim: &ClaimName,
    ) -> Result<Self> {
        let (id, claim) = (self.id.to_string(), format!("--claim={claim}"));
        let name = name.map(|name| format!("--as={name}"));
        let words = ["volume", "undelete", &id, &claim].into_iter().chain(name.as_deref());
        let copy = self.agent.run(cluster, &words.collect::<Vec<_>>()).await?;
        Ok(Self { agent: self.agent.clone(), ..copy })
    }
}

impl Agent {
    async fn run<T: DeserializeOwned>(&self, cluster: &Overview, words: &[&str]) -> Result<T> {
        let failed = |why: String| Error::Command { node: self.node.clone(), why };
        let pods = Api::<Pod>::namespaced(cluster.0.clone(), &self.namespace);
        let command = [&["holdfast", "--output=json"], words].concat();
        let call = async {
            let how = AttachParams::default().container("holdfast");
            let mut process = pods.exec(&self.pod, command, &how).await?;
            let (printed, complaint) = tokio::join!(read(process.stdout()), read(process.stderr()));
            let ending = process.take_status();
            match async { ending?.await }.await {
                Some(ending) if ending.status.as_deref() == Some("Success") => {
                    Ok(serde_json::from_slice(&printed)?)
                }
                _ if !complaint.is_empty() => {
                    Err(failed(String::from_utf8_lossy(&complaint).trim().to_owned()))
                }
                ending => Err(failed(
                    ending.and_then(|ending| ending.message).unwrap_or("it broke off".into()),
                )),
            }
        };
        tokio::time::timeout(CALL_LIMIT, call)
            .await
            .map_err(|_| failed("it does not end".into()))?
    }
}

/// What is cut short is no JSON, or has no good ending, so a failed read needs no report.
async fn read(output: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(output) = output {
        let _cut_short = output.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes).await;
    }
    bytes
}
