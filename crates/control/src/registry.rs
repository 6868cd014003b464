//! The registry tracks the agents that the orchestrator runs, and the pools that each last
//! reported.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_model::VolumeId;
use holdfast_peer::link::{self, Identity, LinkError, Peer};
use holdfast_peer::proto::Empty;
use holdfast_peer::proto::agent_client::AgentClient as AgentStub;
use holdfast_peer::{CallError, Cause};
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::timeout;
use uuid::Uuid;

use crate::AgentClient;

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// If two agents had the same pool and one disconnects, it may only be restarting, so the other is
/// not trusted for this long.
const DUPLICATE_GRACE_PERIOD: Duration = Duration::from_secs(300);
const FIRST_STATE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unroutable {
    #[error("no agent runs on {0}; check the node selectors and tolerations of Holdfast's agents")]
    NoAgent(String),
    #[error("the agent on {node} cannot be reached ({why}); check the node and the agent's log")]
    Unreachable { node: String, why: String },
    #[error("no agent that can be reached has the pool {0}; bring back its node or its disks")]
    NoPool(Uuid),
    #[error(
        "{one} and {other} both have the pool {pool}, so one has a copy of the other's disk; remove the copy"
    )]
    Twice { pool: Uuid, one: String, other: String },
}

impl From<Unroutable> for CallError {
    fn from(error: Unroutable) -> Self {
        Cause::NoAnswer.error(error)
    }
}

/// This maps a pool to two nodes that both had it, and the time at which that was last seen.
type Duplicates = BTreeMap<Uuid, ([String; 2], Instant)>;

struct Entry {
    address: SocketAddr,
    /// This is the connected agent, or the reason that it cannot be reached.
    agent: Result<AgentClient, String>,
    /// Dropping the task closes the connection.
    _task: JoinSet<Infallible>,
}

#[derive(Clone)]
pub struct AgentRegistry {
    entries: Arc<Mutex<BTreeMap<String, Entry>>>,
    duplicates: Arc<Mutex<Duplicates>>,
    changes: broadcast::Sender<String>,
    identity: Identity,
}

impl AgentRegistry {
    pub fn new(identity: Identity) -> Self {
        Self {
            entries: Arc::default(),
            duplicates: Arc::default(),
            changes: broadcast::Sender::new(4096),
            identity,
        }
    }

    /// Records where a node's agent listens, or that the node has none.
    pub fn locate(&self, node: &str, address: Option<SocketAddr>) {
        let mut entries = self.entries.lock();
        if entries.get(node).map(|entry| entry.address) == address {
            return;
        }
        entries.remove(node);
        if let Some(address) = address {
            let mut task = JoinSet::new();
            task.spawn(self.clone().maintain_connection(node.to_owned(), address));
            let agent = Err("not connected yet".to_owned());
            entries.insert(node.to_owned(), Entry { address, agent, _task: task });
        }
        let _no_receivers = self.changes.send(node.to_owned());
    }

    /// Subscribes to the names of nodes whose agent has come, gone or reported a new state.
    pub fn changes(&self) -> broadcast::Receiver<String> {
        self.changes.subscribe()
    }

    pub fn agent(&self, node: &str) -> Result<AgentClient, Unroutable> {
        let found = self.entries.lock().get(node).map(|entry| entry.agent(node));
        found.unwrap_or_else(|| Err(Unroutable::NoAgent(node.to_owned())))
    }

    /// Returns every node that has an agent, connected or not.
    pub fn nodes(&self) -> Vec<(String, Result<AgentClient, Unroutable>)> {
        self.entries.lock().iter().map(|(node, entry)| (node.clone(), entry.agent(node))).collect()
    }

    /// Returns the connected agents.
    pub fn agents(&self) -> Vec<AgentClient> {
        let entries = self.entries.lock();
        entries.values().filter_map(|entry| entry.agent.as_ref().ok().cloned()).collect()
    }

    pub fn holder_of_pool(&self, pool: Uuid) -> Result<AgentClient, Unroutable> {
        let entries = self.entries.lock();
        let agents = entries.values().filter_map(|entry| entry.agent.as_ref().ok());
        let mut holders = agents.filter(|agent| agent.has_pool(pool));
        let mut duplicates = self.duplicates.lock();
        match (holders.next(), holders.next()) {
            (Some(one), Some(other)) => {
                duplicates.insert(pool, ([one.node.clone(), other.node.clone()], Instant::now()));
            }
            (Some(only), None) => {
                let is_away = |node| entries.get(node).is_none_or(|entry| entry.agent.is_err());
                let may_return = duplicates.get(&pool).is_some_and(|(nodes, seen)| {
                    seen.elapsed() < DUPLICATE_GRACE_PERIOD && nodes.iter().any(is_away)
                });
                if !may_return {
                    duplicates.remove(&pool);
                    return Ok(only.clone());
                }
            }
            (None, _) => return Err(Unroutable::NoPool(pool)),
        }
        let [one, other] =
            duplicates.get(&pool).map(|(nodes, _)| nodes.clone()).unwrap_or_default();
        Err(Unroutable::Twice { pool, one, other })
    }

    /// Returns the agent that has the volume's first pool. Any other node would answer that the
    /// volume is already gone.
    pub fn holder(&self, volume: VolumeId) -> Result<AgentClient, Unroutable> {
        self.holder_of_pool(volume.first_pool())
    }

    async fn maintain_connection(self, node: String, address: SocketAddr) -> Infallible {
        self.identity.ready().await;
        loop {
            let Err(error) = self.watch_agent(&node, address).await;
            self.record(&node, address, Err(error.to_string()));
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn watch_agent(&self, node: &str, address: SocketAddr) -> Result<Infallible, LinkError> {
        let channel = link::dial(address, Peer::Node(node), &*self.identity.current()?).await?;
        let mut client = AgentStub::new(channel.clone());
        let timed_out = |_| Cause::NoAnswer.error("it does not answer");
        let states =
            timeout(FIRST_STATE_TIMEOUT, client.watch(Empty {})).await.map_err(timed_out)?;
        let mut states = states.map_err(CallError::from)?.into_inner();
        while let Some(state) = states.message().await.map_err(CallError::from)? {
            let agent = AgentClient::new(node, address, state, channel.clone());
            self.record(node, address, Ok(agent));
        }
        Err(Cause::NoAnswer.error("it has stopped").into())
    }

    fn record(&self, node: &str, address: SocketAddr, agent: Result<AgentClient, String>) {
        let mut entries = self.entries.lock();
        let Some(entry) = entries.get_mut(node).filter(|entry| entry.address == address) else {
            return;
        };
        match (&entry.agent, &agent) {
            (Err(before), Err(now)) if before == now => return,
            (_, Err(error)) => tracing::warn!(node, error, "an agent cannot be reached"),
            (Err(_), Ok(_)) => tracing::info!(node, "connected to an agent"),
            (Ok(_), Ok(_)) => {}
        }
        entry.agent = agent;
        let _no_receivers = self.changes.send(node.to_owned());
    }
}

impl Entry {
    fn agent(&self, node: &str) -> Result<AgentClient, Unroutable> {
        self.agent.clone().map_err(|why| Unroutable::Unreachable { node: node.to_owned(), why })
    }
}
