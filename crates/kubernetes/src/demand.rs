//! This module finds the volumes that a node's Pods need. It uses no cache.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use holdfast_control::report::NodeFinding;
use holdfast_kubelet::{Cluster, handle_hash};
use holdfast_peer::CallError;
use holdfast_peer::link::require_node;
use holdfast_peer::proto::workloads_server::Workloads;
use holdfast_peer::proto::{Demand, DemandRequest, DemandedVolume, Empty, NodeNews};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tonic::{Request, Response, Status};

use crate::api;
use crate::error::{Error, Result};
use crate::events::{self, Events};
use crate::facts::bound_volume;
use crate::pods::{claims_of, has_ended, on_node};
use crate::watch::key_of;

const MAX_READS_AT_ONCE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(10);
const WARNINGS: [&str; 3] = ["OrphanedMount", "UnreadableMountRecord", "MountRecoveryFailed"];
const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
const RECOVERED: &str = "MountRecovered";
/// Kubelet knows a static Pod by the UID in this annotation, and not by its mirror Pod's UID.
const STATIC_UID: &str = "kubernetes.io/config.mirror";

fn uid_on_node(pod: &Pod) -> String {
    pod.annotations().get(STATIC_UID).cloned().or(pod.uid()).unwrap_or_default()
}

/// Fails if the node does not exist, so that a wrong name does not pass for a node without Pods.
async fn find_node(client: &Client, name: &str) -> Result<Node> {
    api::find_node(client, name).await?.ok_or_else(|| Error::NoSuchNode(name.to_owned()))
}

async fn read(client: &Client, node: &str, hashes: &[String]) -> Result<Demand> {
    let (mut pods, mut claims) = (Vec::new(), BTreeSet::new());
    let collect = |pod: Pod| {
        if !has_ended(&pod) {
            pods.push(uid_on_node(&pod));
            claims.extend(claims_of(&pod).map(|name| (pod.namespace().unwrap_or_default(), name)));
        }
        None::<()>
    };
    api::list(&api::all(client), on_node(node), collect).await?;
    let reads = stream::iter(claims).map(|(namespace, name)| volume_of(client, namespace, name));
    let volumes: Vec<_> = reads.buffer_unordered(MAX_READS_AT_ONCE).try_collect().await?;
    let mut demand =
        Demand { pods, volumes: volumes.into_iter().flatten().collect(), handles: Vec::new() };
    if !hashes.is_empty() {
        let sought = |volume| {
            Some(csi_volume(volume)?.handle).filter(|handle| hashes.contains(&handle_hash(handle)))
        };
        // Kubelet's own account may not list PVs. A failure is safe, since fewer handles only mean
        // less proof.
        let listed =
            tokio::time::timeout(TIMEOUT.div_f32(2.0), api::list_all(client, sought)).await;
        demand.handles = listed.ok().and_then(Result::ok).unwrap_or_default();
    }
    Ok(demand)
}

async fn volume_of(
    client: &Client,
    namespace: String,
    claim: String,
) -> Result<Option<DemandedVolume>> {
    let claim = Api::namespaced(client.clone(), &namespace).get_opt(&claim).await?;
    let Some(name) = claim.as_ref().and_then(bound_volume) else { return Ok(None) };
    let volume = api::find::<PersistentVolume>(client, name).await?;
    // Only kubelet derives the handle under which a CSI driver serves a PV of an in-tree kind.
    let migrated_to =
        volume.as_ref().and_then(|volume| volume.annotations().get(MIGRATED_TO).cloned());
    let in_tree = |driver| DemandedVolume { name: name.to_owned(), driver, handle: String::new() };
    Ok(volume.and_then(csi_volume).or(migrated_to.map(in_tree)))
}

fn csi_volume(volume: PersistentVolume) -> Option<DemandedVolume> {
    let (name, source) = (volume.name_any(), volume.spec?.csi?);
    Some(DemandedVolume { name, driver: source.driver, handle: source.volume_handle })
}

/// Adds the Pods' names to the findings, if the client may list Pods.
pub(crate) async fn name_pods(
    client: &Client,
    selection: ListParams,
    findings: &mut [NodeFinding],
) {
    if findings.iter().all(|found| found.finding.pod.is_empty()) {
        return;
    }
    let name = |pod: Pod| Some((uid_on_node(&pod), key_of(&pod)));
    let names: HashMap<_, _> =
        api::list(&api::all(client), selection, name).await.into_iter().flatten().collect();
    for found in findings {
        found.pod_name = names.get(&found.finding.pod).cloned().unwrap_or_default();
    }
}

/// The controller serves this to agents, which may not read Pods or write events themselves.
pub(crate) struct NodeService {
    pub client: Client,
    pub events: Events,
}

#[tonic::async_trait]
impl Workloads for NodeService {
    async fn read(&self, request: Request<DemandRequest>) -> tonic::Result<Response<Demand>> {
        let DemandRequest { node, hashes } = request.get_ref();
        require_node(&request, node)?;
        find_node(&self.client, node).await.map_err(CallError::from)?;
        Ok(Response::new(read(&self.client, node, hashes).await.map_err(CallError::from)?))
    }

    async fn tell(&self, request: Request<NodeNews>) -> tonic::Result<Response<Empty>> {
        let NodeNews { node, reason, message } = request.get_ref();
        require_node(&request, node)?;
        let subject = events::node(node);
        match WARNINGS.into_iter().find(|known| known == reason) {
            Some(reason) => self.events.warning(&subject, reason, message),
            None if reason == RECOVERED => self.events.normal(&subject, RECOVERED, message),
            None => {
                return Err(Status::invalid_argument("the controller does not know that reason"));
            }
        }
        Ok(Response::new(Empty {}))
    }
}

/// `holdfast doctor` reaches the API server through this, with a kubeconfig.
pub struct DirectCluster {
    client: Result<Client, String>,
    node: String,
}

impl DirectCluster {
    /// Connects with the given kubeconfig, which must work. If none is given, this tries kubectl's
    /// and then each of `fallbacks`.
    pub async fn connect(
        given: Option<PathBuf>,
        fallbacks: &[PathBuf],
        node: String,
    ) -> Result<Self> {
        let mut connected = api::for_user(given.clone(), None).await;
        if given.is_some() {
            connected = Ok(connected?);
        }
        for file in fallbacks {
            if connected.is_err()
                && let Ok(found) = api::for_user(Some(file.clone()), None).await
            {
                connected = Ok(found);
            }
        }
        let client =
            connected.map_err(|_| "no kubeconfig was found; give one with --kubeconfig".to_owned());
        Ok(Self { client, node })
    }

    pub async fn name_pods(&self, findings: &mut [NodeFinding]) {
        if let Ok(client) = &self.client {
            let _late =
                tokio::time::timeout(TIMEOUT, name_pods(client, on_node(&self.node), findings))
                    .await;
        }
    }

    async fn read(&self, client: &Client, hashes: &[String]) -> Result<Demand> {
        let status = find_node(client, &self.node).await?.status;
        let boot = status.and_then(|status| status.node_info).map(|info| info.boot_id);
        if boot != holdfast_host::boot_id().ok() {
            return Err(Error::OtherMachine(self.node.clone()));
        }
        read(client, &self.node, hashes).await
    }
}

#[tonic::async_trait]
impl Cluster for DirectCluster {
    async fn demand(&self, hashes: Vec<String>) -> Result<Demand, String> {
        let answer = tokio::time::timeout(TIMEOUT, self.read(self.client.as_ref()?, &hashes)).await;
        answer.map_err(|_| "it does not answer".to_owned())?.map_err(|error| error.to_string())
    }
}
