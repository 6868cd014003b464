//! This loop looks after the standbys of every client's volumes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use holdfast_control::migration::OwnerEntry;
use holdfast_control::standby::{Candidate, Orchestrator, Protected, Protector, StandbyEvent};
use holdfast_model::{Ownership, VolumeId};
use holdfast_peer::{CallResult, Cause};

use crate::api::{Allocation, Job, Node};
use crate::cluster::Cluster;
use crate::error::Result;
use crate::owner_store::{OWNER_RECORDS, VolumeEntry};

const PASS_INTERVAL: Duration = Duration::from_secs(5);

pub struct Standbys {
    cluster: Cluster,
    protector: Protector,
    /// These caches spare the reads of what has not changed. Each volume's claimants have the modify
    /// index at which they were read.
    entries: HashMap<String, VolumeEntry>,
    claimants: HashMap<String, (u64, Vec<Allocation>)>,
    nodes: Vec<String>,
}

fn is_protected(entry: &VolumeEntry) -> bool {
    entry.parameters.standby_every().is_some() || entry.ownership().standbys().next().is_some()
}

impl Standbys {
    pub fn new(cluster: Cluster) -> Self {
        let (protector, entries, claimants, nodes) = Default::default();
        Self { cluster, protector, entries, claimants, nodes }
    }

    pub async fn run(mut self) -> Infallible {
        loop {
            tokio::time::sleep(PASS_INTERVAL).await;
            if let Err(error) = self.pass().await {
                tracing::warn!(%error, "not all standbys are in order yet");
            }
        }
    }

    async fn refresh(&mut self) -> Result<()> {
        let versions = self.cluster.nomad.versions(OWNER_RECORDS).await?;
        self.entries.retain(|id, entry| versions.get(id) == Some(&entry.version));
        for name in versions.into_keys() {
            if let Some(id) = VolumeId::parse(&name).filter(|_| !self.entries.contains_key(&name)) {
                // A record that cannot be read is reported by whatever needs its volume.
                let entry = self.cluster.entry(id).await;
                match entry {
                    Err(crate::Error::BadVariable(..)) => {}
                    entry => self.entries.extend(entry?.map(|entry| (name, entry))),
                }
            }
        }
        if !self.entries.values().any(is_protected) {
            return Ok(());
        }
        let mut earlier = std::mem::take(&mut self.claimants);
        for volume in self.cluster.nomad.volumes().await? {
            if !self.entries.get(&volume.handle).is_some_and(is_protected) {
                continue;
            }
            let claimants = match earlier.remove(&volume.handle) {
                Some((index, claimants)) if index == volume.modify_index => claimants,
                _ => self.cluster.nomad.claimants(&volume).await?,
            };
            self.claimants.insert(volume.handle, (volume.modify_index, claimants));
        }
        Ok(())
    }

    fn claimants_of(&self, id: VolumeId) -> impl Iterator<Item = &Allocation> {
        self.claimants.get(&id.to_string()).into_iter().flat_map(|(_, claimants)| claimants)
    }

    async fn pass(&mut self) -> Result<()> {
        self.refresh().await?;
        let agents = self.cluster.registry.agents();
        let nodes: Vec<_> = agents.iter().map(|agent| agent.node.clone()).collect();
        if std::mem::replace(&mut self.nodes, nodes) != self.nodes {
            self.protector.reconsider();
        }
        let protected = |entry: &VolumeEntry| Protected {
            id: entry.id,
            ownership: entry.ownership(),
            timeouts: entry.timeouts(),
            size_bytes: entry.record.size_bytes,
            workloads: self.claimants_of(entry.id).map(|one| one.id.clone()).collect(),
            must_leave: None,
            is_being_promoted: false,
        };
        let passes = agents.iter().filter(|agent| agent.state.knows_standbys).map(async |owner| {
            let is_here = |entry: &&VolumeEntry| {
                is_protected(entry) && owner.has_pool(entry.ownership().pool)
            };
            let volumes: Vec<_> = self.entries.values().filter(is_here).map(protected).collect();
            if volumes.is_empty() {
                return Ok(());
            }
            let pass = Pass { standbys: self, node: &owner.node };
            self.protector.protect((&self.cluster.registry, &pass), owner, &volumes).await
        });
        Ok(futures_util::future::join_all(passes).await.into_iter().collect::<CallResult<()>>()?)
    }
}

struct Pass<'a> {
    standbys: &'a Standbys,
    node: &'a str,
}

/// Returns why the job cannot run on the node. Its constraints are not evaluated.
fn misfit(job: &Job, node: &Node) -> Option<String> {
    let matches =
        |pattern: &String| glob::Pattern::new(pattern).is_ok_and(|it| it.matches(&node.datacenter));
    if job.datacenters.as_ref().is_some_and(|all| !all.is_empty() && !all.iter().any(matches)) {
        return Some(format!("the job {} does not run in its datacenter", job.id));
    }
    let is_in_pool = ["", "all", &node.node_pool].contains(&job.node_pool.as_str());
    (!is_in_pool).then(|| format!("the job {} runs in another node pool", job.id))
}

impl Orchestrator for Pass<'_> {
    async fn swap(&self, id: VolumeId, from: Ownership, next: Ownership) -> CallResult<()> {
        let cluster = &self.standbys.cluster;
        let entry = cluster.entry(id).await?.filter(|entry| entry.ownership() == from);
        let entry = entry
            .ok_or_else(|| Cause::TryAgain.error("the volume's owner has changed meanwhile"))?;
        // This stores the standby's location, so that its node is known if it is lost later.
        if let Some(pool) = next.standby.filter(|_| next.standby != from.standby) {
            cluster.silence(pool).await?;
        }
        Ok(entry.change(|record| record.owner = next.to_string()).await?)
    }

    async fn candidates(
        &self,
        volumes: &[&Protected],
    ) -> CallResult<HashMap<String, std::result::Result<Candidate, String>>> {
        let (nomad, mut jobs) = (&self.standbys.cluster.nomad, Vec::new());
        // Unlike a whole job, its entry in the list has no secrets.
        let listed = nomad.jobs().await?;
        for user in volumes.iter().flat_map(|volume| self.standbys.claimants_of(volume.id)) {
            let is_it = |job: &&Job| job.namespace == user.namespace && job.id == user.job_id;
            // Nomad leaves out the namespaces that a token may not list.
            jobs.push(listed.iter().find(is_it).ok_or_else(|| {
                Cause::Denied
                    .error("the controller cannot list its job; apply the policies in deploy/nomad")
            })?);
        }
        let mut nodes = nomad.nodes().await?;
        nodes.retain(Node::is_ready);
        let own = nodes.iter().find(|node| node.name == self.node).map(|node| &node.datacenter);
        let judge = |node: &Node| match jobs.iter().find_map(|job| misfit(job, node)) {
            _ if node.scheduling_eligibility == "ineligible" => Err("it is ineligible".to_owned()),
            None => Ok(Candidate { is_in_other_zone: Some(&node.datacenter) != own }),
            Some(why) => Err(why),
        };
        Ok(nodes.iter().map(|node| (node.name.clone(), judge(node))).collect())
    }

    async fn emit(&self, id: VolumeId, event: StandbyEvent) {
        match event {
            StandbyEvent::Placed { node } => {
                tracing::info!(volume = %id, node, "its standby is being made")
            }
            // This repeats with every pass, and the volume's health has it too.
            StandbyEvent::Unprotected { why } => {
                tracing::debug!(volume = %id, why, "it is unprotected")
            }
            StandbyEvent::TurnedOff => {
                tracing::info!(volume = %id, "standbyEvery is off, so its standby is deleted")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_standby_goes_only_to_a_datacenter_and_a_node_pool_of_its_job() {
        let node = Node { datacenter: "eu-1".into(), node_pool: "fast".into(), ..Node::default() };
        let fits = |datacenters, pool| {
            let job = json!({"ID": "db", "Namespace": "n", "Type": "service", "Stop": false, "Datacenters": datacenters, "NodePool": pool});
            misfit(&serde_json::from_value(job).unwrap(), &node).is_none()
        };
        assert!(fits(json!(["us-1", "eu-*"]), "fast") && fits(json!(null), "all"));
        assert!(!fits(json!(["us-*"]), "fast") && !fits(json!(["*"]), "default"));
    }
}
