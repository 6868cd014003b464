//! Every node's copies, held against the ledger. It is how a node that has been away gives up
//! what it no longer owns.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use holdfast_control::Member;
use holdfast_control::migration::{self, Entry};
use holdfast_control::tombstones::{self, Tombstones};
use holdfast_model::VolumeId;
use holdfast_peer::proto::VolumeReport;
use uuid::Uuid;

use crate::api::Version;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::liveness::HOMES;
use crate::owner_store::{DEBTS, TENURES, VolumeEntry};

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
        self.cluster.directory.members().iter().flat_map(Member::pools).collect()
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
        let (debts, tenures) = (nomad.versions(DEBTS).await?, nomad.versions(TENURES).await?);
        self.entries.retain(|id, entry| tenures.get(id) == Some(&entry.version));
        let members = self.cluster.directory.members();
        let here: HashSet<Uuid> = members.iter().flat_map(Member::pools).collect();
        let mut pools = here.clone();
        pools.extend(
            nomad.versions(HOMES).await?.keys().filter_map(|pool| pool.parse::<Uuid>().ok()),
        );
        let mut outcome = Ok(());
        for pool in &pools {
            outcome = outcome.and(self.cluster.silence(*pool).await.map(drop));
        }
        for member in &members {
            outcome = outcome.and(self.sweep_node(member, &tenures, &debts).await);
        }
        outcome?;
        // Every pool has been seen, so nothing is owed any more.
        for (id, version) in
            debts.iter().filter(|(id, _)| pools == here && !tenures.contains_key(*id))
        {
            if !self.cluster.is_referenced(id).await? {
                nomad.remove(&format!("{DEBTS}/{id}"), *version).await?;
            }
        }
        Ok(())
    }

    async fn sweep_node(
        &mut self,
        member: &Member,
        tenures: &Versions,
        debts: &Versions,
    ) -> Result<()> {
        let mut outcome = Ok(());
        if !debts.is_empty() {
            let has_tombstone = |id: VolumeId| debts.contains_key(&id.to_string());
            outcome = tombstones::delete_snapshots(member, has_tombstone).await.map_err(Into::into);
        }
        for copy in member.inventory(false).await?.iter().filter(|copy| copy.is_a_copy()) {
            if tenures.contains_key(&copy.id) {
                outcome = outcome.and(self.settle(member, copy).await);
            } else if debts.contains_key(&copy.id) {
                outcome =
                    outcome.and(self.cluster.discard_if_deleted(member, &copy.id).await.map(drop));
            }
        }
        outcome
    }

    async fn settle(&mut self, member: &Member, copy: &VolumeReport) -> Result<()> {
        let is_settled = |entry: &VolumeEntry| {
            migration::is_settled(member, copy, entry.ownership(), &entry.timeouts())
        };
        let Some(id) = VolumeId::parse(&copy.id)
            .filter(|_| !self.entries.get(&copy.id).is_some_and(is_settled))
        else {
            return Ok(());
        };
        let Some(entry) = self.cluster.entry(id).await? else { return Ok(()) };
        if !is_settled(&entry) {
            let standing = (id, entry.ownership(), &entry.timeouts());
            migration::settle_copy(member, copy, standing, self.stalled_after, |next| {
                entry.swap(next)
            })
            .await?;
        }
        self.entries.insert(copy.id.clone(), entry);
        Ok(())
    }
}
