//! Variables as the ledger of owners.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_control::Member;
use holdfast_control::liveness::Liveness;
use holdfast_control::migration::{Entry, Ledger, Lookup, News};
use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_model::parameters::Parameters;
use holdfast_model::versioned::{FormatError, Versioned};
use holdfast_model::{CreateRequest, Description, Ownership, SizeRange, VolumeId, WantedAccess};
use holdfast_peer::{CallResult, Cause};
use serde::{Deserialize, Serialize};

use crate::api::{Stored, Version};
use crate::cluster::{Cluster, now};
use crate::error::{Error, Result};

pub const TENURES: &str = "volumes";
pub const DEBTS: &str = "deleted";

/// An availability volume's owner, and what to make in its place if that is lost.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Tenure {
    pub name: String,
    pub owner: String,
    pub size_bytes: u64,
    pub block: bool,
    pub parameters: BTreeMap<String, String>,
    /// When it last restarted empty, in Unix seconds.
    pub emptied_at: Option<u64>,
}

impl Versioned for Tenure {}

pub struct VolumeEntry {
    cluster: Cluster,
    pub id: VolumeId,
    pub tenure: Tenure,
    pub parameters: Parameters,
    pub version: Version,
    ownership: Ownership,
    is_emptied: AtomicBool,
}

impl Cluster {
    /// `None` for a volume that never moves.
    pub async fn entry(&self, id: VolumeId) -> Result<Option<VolumeEntry>> {
        let name = format!("{TENURES}/{id}");
        let Some(Stored { document: tenure, version }) = self.nomad.read::<Tenure>(&name).await?
        else {
            return Ok(None);
        };
        let damaged = |why: String| Error::BadVariable(name.clone(), FormatError::Damaged(why));
        Ok(Some(VolumeEntry {
            cluster: self.clone(),
            id,
            ownership: tenure.owner.parse().map_err(|bad| damaged(format!("{bad}")))?,
            parameters: Parameters::parse(&tenure.parameters)
                .map_err(|bad| damaged(bad.to_string()))?,
            tenure,
            version,
            is_emptied: false.into(),
        }))
    }

    async fn tombstone(&self, id: &str) -> Result<Option<Tombstone>> {
        Ok(self.nomad.read(&format!("{DEBTS}/{id}")).await?.map(|stored| stored.document))
    }

    /// Quarantines the node's copy if the volume was deleted without it, and returns whether it was.
    pub async fn discard_if_deleted(&self, member: &Member, id: &str) -> Result<bool> {
        let Some(tombstone) = self.tombstone(id).await? else { return Ok(false) };
        Ok(self.discard_copy(member, id, tombstone).await?)
    }
}

#[tonic::async_trait]
impl Tombstones for Cluster {
    async fn record(&self, id: &str, tombstone: Tombstone) -> CallResult<()> {
        Ok(self.nomad.write_once(&format!("{DEBTS}/{id}"), &tombstone).await?)
    }

    async fn is_referenced(&self, id: &str) -> CallResult<bool> {
        let Some(id) = VolumeId::parse(id) else { return Ok(false) };
        Ok(!self.nomad.volumes_of(id).await?.is_empty())
    }
}

impl VolumeEntry {
    /// Fails if the entry has changed since it was read.
    pub async fn change(&self, change: impl FnOnce(&mut Tenure)) -> Result<()> {
        let mut next = self.tenure.clone();
        change(&mut next);
        self.cluster.nomad.write(&format!("{TENURES}/{}", self.id), &next, self.version).await
    }

    pub async fn remove(&self) -> Result<()> {
        self.cluster.nomad.remove(&format!("{TENURES}/{}", self.id), self.version).await
    }
}

#[tonic::async_trait]
impl Ledger for Cluster {
    type Entry = VolumeEntry;

    async fn read(&self, _: &str, id: VolumeId) -> CallResult<Lookup<VolumeEntry>> {
        Ok(match self.entry(id).await? {
            Some(entry) => Lookup::Found(entry),
            None if self.tombstone(&id.to_string()).await?.is_some() => {
                Lookup::Deleted("the volume has been deleted; create a new one".to_owned())
            }
            None => Lookup::Missing(format!(
                "the variable holdfast/{TENURES}/{id}, which records the volume's owner, is gone; restore it"
            )),
        })
    }
}

#[tonic::async_trait]
impl Entry for VolumeEntry {
    fn ownership(&self) -> Ownership {
        self.ownership
    }

    fn timeouts(&self) -> Parameters {
        self.parameters.timeouts()
    }

    fn replacement(&self) -> CallResult<Description> {
        let request = CreateRequest {
            name: self.tenure.name.clone(),
            size: SizeRange { required: Some(self.tenure.size_bytes), limit: None },
            access: if self.tenure.block {
                WantedAccess::Block
            } else {
                WantedAccess::Filesystem(None)
            },
            parameters: self.parameters.clone(),
            source: None,
        };
        Ok(Description::of_empty(self.id, &request))
    }

    async fn swap(&self, next: Ownership) -> CallResult<()> {
        // So that the new owner's node is known, whenever it goes.
        self.cluster.silence(next.pool).await?;
        let emptied_at =
            self.is_emptied.load(Ordering::Relaxed).then(now).or(self.tenure.emptied_at);
        Ok(self
            .change(|tenure| (tenure.owner, tenure.emptied_at) = (next.to_string(), emptied_at))
            .await?)
    }

    async fn authorize(&self, node: &str) -> CallResult<()> {
        let claimants = self.cluster.nomad.claimants_of(self.id).await?;
        if claimants
            .iter()
            .any(|one| one.node_name == node && one.desired_status == "run" && !one.has_ended())
        {
            return Ok(());
        }
        Err(Cause::Denied.error(format!("no allocation on {node} has claimed the volume")))
    }

    async fn liveness(&self) -> CallResult<Liveness> {
        Ok(self.cluster.liveness(self.ownership.pool, self.parameters.lost_after()).await?)
    }

    async fn tell(&self, node: &str, news: News) -> CallResult<()> {
        let name = &self.tenure.name;
        match news {
            News::Copying { from, arrival } => {
                tracing::debug!(name, from, node, copied_bytes = arrival.copied_bytes, "copying")
            }
            News::Moved => tracing::info!(name, node, "the volume has moved, with its data"),
            News::Emptied => {
                tracing::warn!(name, node, "the volume's node is lost, so it restarts empty");
                self.is_emptied.store(true, Ordering::Relaxed);
            }
            News::Refused(why) => tracing::warn!(
                name,
                node,
                why,
                "the node cannot take the volume, which stays where it is"
            ),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use holdfast_control::tombstones::Tombstone;
    use holdfast_model::versioned::{decode, encode};

    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let (tenure, debt) = (
            include_bytes!("../golden/format-1/volume.json"),
            include_bytes!("../golden/format-1/deleted.json"),
        );
        assert_eq!(encode(&decode::<Tenure>(tenure).unwrap()).unwrap(), tenure);
        assert_eq!(encode(&decode::<Tombstone>(debt).unwrap()).unwrap(), debt);
    }
}
