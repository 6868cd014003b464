//! The agents that the orchestrator runs, and what each has last said of its pools.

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
/// That one of two agents with the same pool restarts does not make the other the true one.
const TWIN_MAY_RETURN_FOR: Duration = Duration::from_secs(300);
const FIRST_STATE_LIMIT: Duration = Duration::from_secs(30);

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

/// By pool: two nodes that both had it, and when that was last seen.
type Twins = BTreeMap<Uuid, ([String; 2], Instant)>;

struct Entry {
    address: SocketAddr,
    /// Or else why not.
    agent: Result<AgentClient, String>,
    /// Dropping it ends the connection.
    _task: JoinSet<Infallible>,
}

#[derive(Clone)]
pub struct AgentRegistry {
    entries: Arc<Mutex<BTreeMap<String, Entry>>>,
    twins: Arc<Mutex<Twins>>,
    changes: broadcast::Sender<String>,
    identity: Identity,
}

impl AgentRegistry {
    pub fn new(identity: Identity) -> Self {
        Self {
            entries: Arc::default(),
            twins: Arc::default(),
            changes: broadcast::Sender::new(4096),
            identity,
        }
    }

    /// Says where a node's agent listens, or that it has none.
    pub fn locate(&self, node: &str, address: Option<SocketAddr>) {
        let mut entries = self.entries.lock();
        if entries.get(node).map(|entry| entry.address) == address {
            return;
        }
        entries.remove(node);
        if let Some(address) = address {
            let mut task = JoinSet::new();
            task.spawn(self.clone().follow(node.to_owned(), address));
            let agent = Err("not connected yet".to_owned());
            entries.insert(node.to_owned(), Entry { address, agent, _task: task });
        }
        let _unheard = self.changes.send(node.to_owned());
    }

    /// The nodes whose agent has come, gone or reported a new state.
    pub fn changes(&self) -> broadcast::Receiver<String> {
        self.changes.subscribe()
    }

    pub fn agent(&self, node: &str) -> Result<AgentClient, Unroutable> {
        let found = self.entries.lock().get(node).map(|entry| entry.agent(node));
        found.unwrap_or_else(|| Err(Unroutable::NoAgent(node.to_owned())))
    }

    /// Every node that has an agent, connected or not.
    pub fn nodes(&self) -> Vec<(String, Result<AgentClient, Unroutable>)> {
        self.entries.lock().iter().map(|(node, entry)| (node.clone(), entry.agent(node))).collect()
    }

    /// The connected agents.
    pub fn agents(&self) -> Vec<AgentClient> {
        self.entries
            .lock()
            .values()
            .filter_map(|entry| entry.agent.as_ref().ok().cloned())
            .collect()
    }

    pub fn holder_of_pool(&self, pool: Uuid) -> Result<AgentClient, Unroutable> {
        let entries = self.entries.lock();
        let agents = entries.values().filter_map(|entry| entry.agent.as_ref().ok());
        let mut holders = agents.filter(|agent| agent.has_pool(pool));
        let mut twins = self.twins.lock();
        match (holders.next(), holders.next()) {
            (Some(one), Some(other)) => {
                twins.insert(pool, ([one.node.clone(), other.node.clone()], Instant::now()));
            }
            (Some(only), None) => {
                let is_doubtful = |(nodes, seen): &([String; 2], Instant)| {
                    seen.elapsed() < TWIN_MAY_RETURN_FOR
                        && nodes
                            .iter()
                            .any(|node| entries.get(node).is_none_or(|entry| entry.agent.is_err()))
                };
                if !twins.get(&pool).is_some_and(is_doubtful) {
                    twins.remove(&pool);
                    return Ok(only.clone());
                }
            }
            (None, _) => return Err(Unroutable::NoPool(pool)),
        }
        let [one, other] = twins.get(&pool).map(|(nodes, _)| nodes.clone()).unwrap_or_default();
        Err(Unroutable::Twice { pool, one, other })
    }

    /// Only this node's word counts: any other would say that the volume is already gone.
    pub fn holder(&self, volume: VolumeId) -> Result<AgentClient, Unroutable> {
        self.holder_of_pool(volume.first_pool())
    }

    async fn follow(self, node: String, address: SocketAddr) -> Infallible {
        self.identity.ready().await;
        loop {
            let Err(error) = self.listen(&node, address).await;
            self.record(&node, address, Err(error.to_string()));
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn listen(&self, node: &str, address: SocketAddr) -> Result<Infallible, LinkError> {
        let channel = link::dial(address, Peer::Node(node), &*self.identity.current()?).await?;
        let mut client = AgentStub::new(channel.clone());
        let silent = |_| Cause::NoAnswer.error("it does not answer");
        let states = timeout(FIRST_STATE_LIMIT, client.watch(Empty {})).await.map_err(silent)?;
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
        let _unheard = self.changes.send(node.to_owned());
    }
}

impl Entry {
    fn agent(&self, node: &str) -> Result<AgentClient, Unroutable> {
        self.agent.clone().map_err(|why| Unroutable::Unreachable { node: node.to_owned(), why })
    }
}
