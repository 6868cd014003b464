//! Every node's copies, held against the ledger. It is how a node that has been away gives up
//! what it no longer owns.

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
use crate::liveness::HOMES;
use crate::owner_store::{OWNER_RECORDS, TOMBSTONES, VolumeEntry};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(500);

type Versions = HashMap<String, Version>;

pub struct Sweeper {
    cluster: Cluster,
    stalled_after: Duration,
    /// So that entries that have not changed are not read again.
    entries: HashMap<String, VolumeEntry>,
}

impl Sweeper {
    pub fn new(cluster: Cluster, stalled_after: Duration) -> Self {
        Self { cluster, stalled_after, entries: HashMap::new() }
    }

    fn pools(&self) -> HashSet<Uuid> {
        self.cluster.registry.agents().iter().flat_map(AgentClient::pools).collect()
    }

    /// At once when a pool comes or goes.
    pub async fn run(mut self) -> Infallible {
        loop {
            let pools = self.pools();
            let swept = self
                .sweep()
                .await
                .inspect_err(|error| tracing::warn!(%error, "not all copies are settled yet"));
            let (since, pause) =
                (Instant::now(), if swept.is_ok() { SWEEP_EVERY } else { RETRY_AFTER });
            while since.elapsed() < pause && self.pools() == pools {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
    }

    async fn sweep(&mut self) -> Result<()> {
        let nomad = self.cluster.nomad.clone();
        // Debts first: a volume's is written before its entry goes.
        let (tombstones, records) =
            (nomad.versions(TOMBSTONES).await?, nomad.versions(OWNER_RECORDS).await?);
        self.entries.retain(|id, entry| records.get(id) == Some(&entry.version));
        let agents = self.cluster.registry.agents();
        let here: HashSet<Uuid> = agents.iter().flat_map(AgentClient::pools).collect();
        let mut pools = here.clone();
        pools.extend(
            nomad.versions(HOMES).await?.keys().filter_map(|pool| pool.parse::<Uuid>().ok()),
        );
        let mut outcome = Ok(());
        for pool in &pools {
            outcome = outcome.and(self.cluster.silence(*pool).await.map(drop));
        }
        for agent in &agents {
            outcome = outcome.and(self.sweep_node(agent, &records, &tombstones).await);
        }
        outcome?;
        // Every pool has been seen, so nothing is owed any more.
        for (id, version) in
            tombstones.iter().filter(|(id, _)| pools == here && !records.contains_key(*id))
        {
            if !self.cluster.is_referenced(id).await? {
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
            outcome = tombstones::delete_snapshots(agent, has_tombstone).await.map_err(Into::into);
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
        let Some(id) = VolumeId::parse(&copy.id)
            .filter(|_| !self.entries.get(&copy.id).is_some_and(is_reconciled))
        else {
            return Ok(());
        };
        let Some(entry) = self.cluster.entry(id).await? else { return Ok(()) };
        if !is_reconciled(&entry) {
            let replica_role = (id, entry.ownership(), &entry.timeouts());
            migration::reconcile_copy(agent, copy, replica_role, self.stalled_after, |next| {
                entry.swap(next)
            })
            .await?;
        }
        self.entries.insert(copy.id.clone(), entry);
        Ok(())
    }
}
