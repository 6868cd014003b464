//! This module tracks which volumes need fencing, and when their owner was last confirmed.
//!
//! A mounted volume with `fenceAfter` may be written for that long after the controller last
//! confirmed its owner. That time is stored outside the pool, so neither a restart of the agent nor
//! a pool that cannot be read extends it.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_model::versioned::{self, Versioned};
use holdfast_model::{State, VolumeId};
use holdfast_pools::devices::DeviceSet;
use holdfast_pools::{NodeFile, OpenPools, PoolError};
use serde::{Deserialize, Serialize};

use crate::{Engine, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: VolumeId,
    /// The orchestrator keeps the ownership under this name.
    pub name: String,
    pub fence_after: Duration,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct StoredLease {
    name: String,
    fence_after_seconds: u64,
    boot_id: String,
    confirmed_at_uptime_millis: u64,
}

impl Versioned for StoredLease {}

impl Engine {
    /// Returns the leases that are in force. A stored or `known` lease ends only on proof: either
    /// the record needs no lease, or the volume has no device.
    pub fn leases(&self, known: Vec<Lease>) -> Vec<Lease> {
        let mut leases: BTreeMap<_, _> = known.into_iter().map(|lease| (lease.id, lease)).collect();
        for id in self.leased_volumes() {
            if let Some(StoredLease { name, fence_after_seconds, .. }) = self.stored_lease(id) {
                let fence_after = Duration::from_secs(fence_after_seconds);
                leases.entry(id).or_insert(Lease { id, name, fence_after });
            }
        }
        // Pools are listed one at a time, so that one that fails hides no other pool's volumes.
        let list = |pool| {
            let one = OpenPools { available: vec![pool], failed: Vec::new() };
            warn_or_default(Self::list_in(&one, None, usize::MAX, |_| true)).volumes
        };
        for volume in self.pools.open().available.into_iter().flat_map(list) {
            let (id, Some(record)) = (volume.id, volume.record) else { continue };
            let may_be_active = volume.device.is_some() || !volume.problems.is_empty();
            let is_guarded = may_be_active && record.is_tracked && record.state == State::Ready;
            match record.parameters.fence_after().filter(|_| is_guarded) {
                Some(fence_after) => {
                    leases.insert(id, Lease { id, name: record.name, fence_after })
                }
                None => leases.remove(&id),
            };
        }
        leases.retain(|id, _| !DeviceSet::of(*id).is_ok_and(|devices| devices.is_empty()));
        leases.into_values().collect()
    }

    /// Fences the volumes whose stored lease has expired. The agent calls this at its start, which
    /// a slow pool can delay.
    pub fn fence_overdue(&self) {
        if self.leased_volumes().is_empty() {
            return;
        }
        for Lease { id, fence_after, .. } in self.leases(Vec::new()) {
            if self.lease_age(id) >= Some(fence_after)
                && let Err(error) = self.fence(id)
            {
                tracing::warn!(volume = %id, %error, "a fence was not set");
            }
        }
    }

    /// Returns the volumes that have a stored lease, in force or not.
    pub fn leased_volumes(&self) -> Vec<VolumeId> {
        warn_or_default(self.pools.node_files().ids(NodeFile::Lease).map_err(Into::into))
    }

    /// Returns the time since the last confirmation that was stored.
    pub fn lease_age(&self, id: VolumeId) -> Option<Duration> {
        let confirmed_at = Duration::from_millis(self.stored_lease(id)?.confirmed_at_uptime_millis);
        Some(holdfast_host::uptime().saturating_sub(confirmed_at))
    }

    /// Stores that the owner was confirmed `age` ago.
    pub fn renew_lease(&self, lease: &Lease, age: Duration) -> Result<()> {
        let confirmed_at = holdfast_host::uptime().saturating_sub(age);
        let stored = StoredLease {
            name: lease.name.clone(),
            fence_after_seconds: lease.fence_after.as_secs(),
            boot_id: holdfast_host::boot_id()?,
            confirmed_at_uptime_millis: confirmed_at.as_millis().try_into().unwrap_or(0),
        };
        let files = self.pools.node_files();
        let path = files.path(lease.id, NodeFile::Lease);
        let bytes =
            versioned::encode(&stored).map_err(|error| PoolError::unreadable(error, &path))?;
        Ok(files.write(lease.id, NodeFile::Lease, &bytes)?)
    }

    /// Lifts the fence of a volume that needs no lease any more, and forgets the lease.
    pub fn end_lease(&self, id: VolumeId) -> Result<()> {
        self.unfence(id)?;
        Ok(self.pools.node_files().remove(id, NodeFile::Lease)?)
    }

    /// Returns the lease if it is from this boot. No mount outlasts a reboot, so no lease does.
    fn stored_lease(&self, id: VolumeId) -> Option<StoredLease> {
        let bytes = self.pools.node_files().read(id, NodeFile::Lease).ok()??;
        let stored: StoredLease = versioned::decode(&bytes).ok()?;
        (stored.boot_id == holdfast_host::boot_id().ok()?).then_some(stored)
    }
}

fn warn_or_default<T: Default>(outcome: Result<T>) -> T {
    let warn = |error: &_| tracing::warn!(%error, "the volumes that need fencing cannot be listed");
    outcome.inspect_err(warn).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../../golden/format-1/lease.json");
        let lease: StoredLease = versioned::decode(sample).unwrap();
        assert_eq!((lease.fence_after_seconds, lease.confirmed_at_uptime_millis), (30, 86_400_000));
        assert_eq!(versioned::encode(&lease).unwrap(), sample);
    }
}
