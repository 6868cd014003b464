//! This module finds the addresses of the agents. An address proves nothing, so the certificate
//! must name the node too.

use std::convert::Infallible;
use std::net::SocketAddr;

use holdfast_control::AgentRegistry;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher;
use kube::{Api, Client};

use crate::names::{AGENT_PODS, PEER_PORT};
use crate::watch::Cache;

#[derive(PartialEq)]
struct AgentPod {
    node: String,
    address: SocketAddr,
    is_ending: bool,
    created: Timestamp,
}

impl AgentPod {
    fn of(pod: Pod) -> Option<Self> {
        let spec = pod.spec?;
        let mut ports =
            spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
        let port = ports.find(|port| port.name.as_deref() == Some(PEER_PORT))?.container_port;
        Some(Self {
            address: SocketAddr::new(pod.status?.pod_ip?.parse().ok()?, port.try_into().ok()?),
            node: spec.node_name?,
            is_ending: pod.metadata.deletion_timestamp.is_some(),
            created: pod.metadata.creation_timestamp?.0,
        })
    }
}

#[derive(Default)]
pub struct AgentPods(Cache<AgentPod>);

impl AgentPods {
    pub async fn filled(&self) {
        self.0.filled().await;
    }

    pub async fn follow(&self, client: Client, registry: &AgentRegistry) -> Infallible {
        let locate = |_: &str, changed: &AgentPod| {
            let pods = self.0.select(|pod| pod.node == changed.node);
            let newest =
                pods.iter().map(|(_, pod)| pod).max_by_key(|pod| (!pod.is_ending, pod.created));
            registry.locate(&changed.node, newest.map(|pod| pod.address));
        };
        let selection = watcher::Config::default().labels(AGENT_PODS);
        self.0.follow(Api::default_namespaced(client), selection, AgentPod::of, locate).await
    }
}
