//! The sweep reconciles every node's copies with the owner records. A node that has been away
//! thereby gives up what it no longer owns.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use holdfast_control::AgentClient;
use holdfast_control::migration::{self, OwnerEntry};
use holdfast_control::tombstones::{self, Tombstones};
use holdfast_model::VolumeId;
use holdfast_peer::proto::VolumeReport;
use uuid::Uuid;

use crate::api::Version;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::liveness::POOL_LOCATIONS;
use crate::owner_store::{OWNER_RECORDS, TOMBSTONES, VolumeEntry};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

type Versions = HashMap<String, Version>;

pub struct Sweeper {
    cluster: Cluster,
    stalled_after: Duration,
    /// This caches the entries, so that unchanged ones are not read again.
    entries: HashMap<String, VolumeEntry>,
}

impl Sweeper {
    pub fn new(cluster: Cluster, stalled_after: Duration) -> Self {
        Self { cluster, stalled_after, entries: HashMap::new() }
    }

    fn pools(&self) -> HashSet<Uuid> {
        self.cluster.registry.agents().iter().flat_map(AgentClient::pools).collect()
    }

    /// Sweeps periodically, and at once when a pool appears or disappears.
    pub async fn run(mut self) -> Infallible {
        loop {
            let pools = self.pools();
            let pause = match self.sweep().await {
                Ok(()) => SWEEP_INTERVAL,
                Err(error) => {
                    tracing::warn!(%error, "not all copies are settled yet");
                    RETRY_AFTER
                }
            };
            let since = Instant::now();
            while since.elapsed() < pause && self.pools() == pools {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    async fn sweep(&mut self) -> Result<()> {
        let nomad = self.cluster.nomad.clone();
        // Tombstones are listed first, since a volume's tombstone is written before its owner
        // record is removed.
        let tombstones = nomad.versions(TOMBSTONES).await?;
        let records = nomad.versions(OWNER_RECORDS).await?;
        self.entries.retain(|id, entry| records.get(id) == Some(&entry.version));
        let agents = self.cluster.registry.agents();
        let connected: HashSet<Uuid> = agents.iter().flat_map(AgentClient::pools).collect();
        let mut pools = connected.clone();
        let locations = nomad.versions(POOL_LOCATIONS).await?;
        pools.extend(locations.keys().filter_map(|pool| pool.parse::<Uuid>().ok()));
        let mut outcome = Ok(());
        for pool in &pools {
            outcome = outcome.and(self.cluster.silence(*pool).await.map(drop));
        }
        for agent in &agents {
            outcome = outcome.and(self.sweep_node(agent, &records, &tombstones).await);
        }
        outcome?;
        if pools != connected {
            return Ok(());
        }
        // Every known pool has been swept, so no node needs the tombstones any more.
        for (id, version) in &tombstones {
            if !records.contains_key(id) && !self.cluster.is_referenced(id).await? {
                nomad.remove(&format!("{TOMBSTONES}/{id}"), *version).await?;
            }
        }
        Ok(())
    }

    async fn sweep_node(
        &mut self,
        agent: &AgentClient,
        records: &Versions,
        tombstones: &Versions,
    ) -> Result<()> {
        let mut outcome = Ok(());
        if !tombstones.is_empty() {
            let has_tombstone = |id: VolumeId| tombstones.contains_key(&id.to_string());
            let snapshots = tombstones::delete_snapshots(agent, has_tombstone).await;
            let groups =
                tombstones::delete_groups(agent, |id, _| tombstones.contains_key(id)).await;
            outcome = snapshots.and(groups).map_err(Into::into);
        }
        for copy in agent.inventory(false).await?.iter().filter(|copy| copy.is_a_copy()) {
            if records.contains_key(&copy.id) {
                outcome = outcome.and(self.reconcile(agent, copy).await);
            } else if tombstones.contains_key(&copy.id) {
                outcome =
                    outcome.and(self.cluster.discard_if_deleted(agent, &copy.id).await.map(drop));
            }
        }
        outcome
    }

    async fn reconcile(&mut self, agent: &AgentClient, copy: &VolumeReport) -> Result<()> {
        let is_reconciled = |entry: &VolumeEntry| {
            migration::is_reconciled(agent, copy, entry.ownership(), &entry.timeouts())
        };
        let Some(id) = VolumeId::parse(&copy.id) else { return Ok(()) };
        if self.entries.get(&copy.id).is_some_and(is_reconciled) {
            return Ok(());
        }
        let Some(entry) = self.cluster.entry(id).await? else { return Ok(()) };
        if !is_reconciled(&entry) {
            let desired = (id, entry.ownership(), &entry.timeouts());
            let swap = |next| entry.swap(next);
            migration::reconcile_copy(agent, copy, desired, self.stalled_after, swap).await?;
        }
        self.entries.insert(copy.id.clone(), entry);
        Ok(())
    }
}
