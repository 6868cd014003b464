//! This module promotes a volume's standby for the command line.

use std::time::SystemTime;

use holdfast_control::migration::{self, OwnerEntry, Promotion};
use holdfast_model::VolumeId;
use holdfast_model::text::time::from_unix_millis;

use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::owner_store::VolumeEntry;

/// These standbys share an instant, and are promoted together.
pub struct Promotable {
    pub node: String,
    /// This is the earliest of their instants.
    pub instant: SystemTime,
    /// They were committed separately, the last of them at this time.
    pub latest: Option<SystemTime>,
    /// These were committed with them, but their client is ready or their standby is elsewhere.
    pub left_behind: Vec<String>,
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

    /// Returns the instant, the node and the members of the volume's newest standby.
    async fn newest_standby(
        &self,
        entry: &VolumeEntry,
    ) -> Result<Option<(u64, String, Vec<String>)>> {
        let mut newest = None;
        for pool in entry.ownership().standbys() {
            let Ok(agent) = self.registry.holder_of_pool(pool) else { continue };
            let standby = agent.copy_of(entry.id).await?.standby.unwrap_or_default();
            newest =
                newest.max(standby.instant.map(|instant| (instant, agent.node, standby.members)));
        }
        Ok(newest)
    }

    pub(crate) async fn promotable(&self, id: VolumeId) -> Result<Promotable> {
        let newest = self.newest_standby(&self.stranded(id).await?).await?;
        let why = "no standby that can be reached has had a commit; bring back either client";
        let (instant, node, members) = newest.ok_or_else(|| Error::NotPromoted(why.to_owned()))?;
        let (mut volumes, mut left_behind) = (Vec::new(), Vec::new());
        let (mut earliest, mut latest) = (instant, instant);
        for id in members.iter().filter_map(|member| VolumeId::parse(member)) {
            let Some(entry) = self.entry(id).await? else { continue };
            let pool = entry.ownership().pool;
            // An earlier attempt has promoted it.
            if self.registry.holder_of_pool(pool).is_ok_and(|owner| owner.node == node) {
                continue;
            }
            let is_lost = self.silence(pool).await?.is_some();
            match self.newest_standby(&entry).await? {
                Some((at, place, _)) if is_lost && place == node => {
                    (earliest, latest) = (earliest.min(at), latest.max(at));
                    let is_durability = !entry.parameters.is_availability();
                    volumes.push(PromotedVolume { id, name: entry.record.name, is_durability });
                }
                _ => left_behind.push(entry.record.name),
            }
        }
        let latest = (latest != earliest).then(|| from_unix_millis(latest));
        Ok(Promotable { node, instant: from_unix_millis(earliest), latest, left_behind, volumes })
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
            self.reconcile_owner(id).await?;
        }
        Ok(())
    }
}
