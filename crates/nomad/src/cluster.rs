//! A [`Cluster`] joins Nomad's API with the registry of the agents that Nomad lists.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdfast_control::AgentRegistry;
use parking_lot::Mutex;

use crate::api::{Node, Nomad};
use crate::error::Result;

/// This is the name of the agents' job, and of their service.
pub const AGENTS: &str = "holdfast-node";

#[derive(Clone)]
pub struct Cluster {
    pub nomad: Nomad,
    pub registry: AgentRegistry,
    /// This maps the name of each node in the registry to its id in Nomad.
    ids: Arc<Mutex<HashMap<String, String>>>,
}

/// Returns the time in Unix seconds.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Cluster {
    pub fn new(nomad: Nomad, registry: AgentRegistry) -> Self {
        Self { nomad, registry, ids: Arc::default() }
    }

    pub fn id_of(&self, node: &str) -> Option<String> {
        self.ids.lock().get(node).cloned()
    }

    /// Updates the registry, and returns all nodes by id. A node that is not ready is left out of
    /// the registry, so that nothing calls it.
    pub async fn discover(&self) -> Result<HashMap<String, Node>> {
        let mut services = self.nomad.services(AGENTS).await?;
        services.sort_by_key(|service| service.create_index);
        let nodes: HashMap<_, _> =
            self.nomad.nodes().await?.into_iter().map(|node| (node.id.clone(), node)).collect();
        let mut agents: HashMap<&String, HashMap<&String, _>> = HashMap::new();
        for service in &services {
            if let Some(node) = nodes.get(&service.node_id).filter(|node| node.is_ready()) {
                agents.entry(&node.name).or_default().insert(&node.id, service.address());
            }
        }
        let mut ids = self.ids.lock();
        let mut earlier = std::mem::take(&mut *ids);
        for (name, clients) in agents {
            match clients.into_iter().collect::<Vec<_>>()[..] {
                [(id, address)] => {
                    earlier.remove(name);
                    ids.insert(name.clone(), id.clone());
                    self.registry.locate(name, address);
                }
                _ => tracing::error!(
                    node = name,
                    "several clients have this name, so none is used; rename them"
                ),
            }
        }
        earlier.keys().for_each(|gone| self.registry.locate(gone, None));
        Ok(nodes)
    }

    /// Discovers the agents, and waits a moment for those that are not connected yet.
    pub async fn connect(&self) -> Result<()> {
        self.discover().await?;
        let mut changes = self.registry.changes();
        let all = async {
            while self.registry.nodes().iter().any(|(_, agent)| agent.is_err()) {
                let _any = changes.recv().await;
            }
        };
        let _timed_out = tokio::time::timeout(Duration::from_secs(4), all).await;
        Ok(())
    }
}
