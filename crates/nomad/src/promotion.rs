//! This module promotes a volume's standby for the command line.

use std::time::SystemTime;

use holdfast_control::migration::{self, OwnerEntry, Promotion};
use holdfast_model::VolumeId;
use holdfast_model::text::time::from_unix_millis;
use holdfast_peer::CallError;

use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::owner_store::VolumeEntry;

/// These standbys share an instant, and are promoted together.
pub struct Promotable {
    pub node: String,
    pub instant: SystemTime,
    pub volumes: Vec<PromotedVolume>,
}

pub struct PromotedVolume {
    pub id: VolumeId,
    pub name: String,
    /// Nomad ties such a volume to its client, so it is deregistered, and must be created again.
    pub is_durability: bool,
}

impl Cluster {
    /// Returns the volume's owner record, if it has a standby and its node is silent.
    async fn stranded(&self, id: VolumeId) -> Result<VolumeEntry> {
        let refuse = |why: &str| Error::NotPromoted(format!("the volume {id} {why}"));
        let entry = self.entry(id).await?.filter(|entry| entry.ownership().standbys().count() > 0);
        let entry =
            entry.ok_or_else(|| refuse("has no standby; `holdfast nomad volumes` says more"))?;
        match self.silence(entry.ownership().pool).await? {
            Some(_) => Ok(entry),
            None => Err(refuse("is on a client that is ready, so it needs no standby now")),
        }
    }

    pub(crate) async fn promotable(&self, id: VolumeId) -> Result<Promotable> {
        let mut newest = None;
        for pool in self.stranded(id).await?.ownership().standbys() {
            let Ok(agent) = self.registry.holder_of_pool(pool) else { continue };
            let standby = agent.copy_of(id).await?.standby.unwrap_or_default();
            newest =
                newest.max(standby.instant.map(|instant| (instant, agent.node, standby.members)));
        }
        let why = "no standby that can be reached has had a commit; bring back either client";
        let (instant, node, members) = newest.ok_or_else(|| Error::NotPromoted(why.to_owned()))?;
        let mut volumes = Vec::new();
        for id in members.iter().filter_map(|member| VolumeId::parse(member)) {
            match self.stranded(id).await {
                // An earlier attempt has promoted it, or it has been deleted.
                Err(Error::NotPromoted(_)) => {}
                entry => {
                    let VolumeEntry { record, parameters, .. } = entry?;
                    let is_durability = !parameters.is_availability();
                    volumes.push(PromotedVolume { id, name: record.name, is_durability });
                }
            }
        }
        Ok(Promotable { node, instant: from_unix_millis(instant), volumes })
    }

    /// All volumes are checked before any is promoted, since the others must then follow.
    pub(crate) async fn promote(&self, Promotable { volumes, .. }: &Promotable) -> Result<()> {
        let mut entries = Vec::new();
        for volume in volumes {
            entries.push(self.stranded(volume.id).await?);
        }
        // An allocation on the old client would mount the old copy without asking.
        for volume in volumes.iter().filter(|volume| volume.is_durability) {
            for registered in self.nomad.volumes_of(volume.id).await? {
                self.nomad.deregister(&registered).await?;
            }
        }
        for entry in entries {
            let id = entry.id;
            match migration::promote(&self.registry, id, entry).await? {
                Promotion::Done => {}
                Promotion::Waiting(why) => return Err(Error::NotPromoted(why)),
                Promotion::NoStandby => {
                    return Err(Error::NotPromoted(format!("{id} has lost its standby")));
                }
            }
            if let Some(entry) = self.entry(id).await? {
                let owner = self
                    .registry
                    .holder_of_pool(entry.ownership().pool)
                    .map_err(CallError::from)?;
                owner.reconcile(id, entry.ownership(), &entry.timeouts()).await?;
            }
        }
        Ok(())
    }
}
