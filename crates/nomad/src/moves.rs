//! This module moves an availability volume ahead of its allocation. The command line drives it,
//! since Nomad has no way to hold an allocation back, and only the operator can steer one.

use std::time::{Duration, Instant};

use holdfast_control::migration::{Handover, OwnerEntry, PlannedMove};
use holdfast_model::text::size::rough;
use holdfast_model::{Ownership, VolumeId};
use holdfast_peer::{CallError, Cause};

use crate::cluster::Cluster;
use crate::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// This is enough for an agent to restart.
const PATIENCE: Duration = Duration::from_secs(120);

/// The callback receives the bytes that are left, the total, and a description.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64, &str);

pub struct Move<'a> {
    pub cluster: &'a Cluster,
    pub id: VolumeId,
    pub node: &'a str,
    pub pool: Option<&'a str>,
}

impl Move<'_> {
    async fn entry(&self) -> Result<crate::owner_store::VolumeEntry> {
        let why = "Nomad ties a durability volume to the client that it was created on; clone it \
            to another client, and register the clone in its place";
        let entry =
            self.cluster.entry(self.id).await?.filter(|entry| entry.parameters.is_availability());
        entry.ok_or_else(|| Error::NotMoved(why.to_owned()))
    }

    /// Returns when the volume is on the node. A failure leaves it where it was.
    pub async fn run(&self, progress: Progress<'_>) -> Result<()> {
        let (registry, first) = (&self.cluster.registry, self.entry().await?.ownership());
        let holder = registry.holder_of_pool(first.pool).map_err(CallError::from)?;
        let target = registry.agent(self.node).map_err(CallError::from)?;
        let pool_name = self.pool.or(holder.pool_name(first.pool)).unwrap_or_default();
        let pool = target.pools().find(|pool| target.pool_name(*pool) == Some(pool_name));
        let missing =
            || format!("{} has no pool named {pool_name}; see `holdfast nomad pools`", self.node);
        let pool = pool.ok_or_else(|| Error::NotMoved(missing()))?;
        if let Some(old) =
            [&holder, &target].into_iter().find(|agent| agent.state.moves_at_once == 0)
        {
            return Err(Error::NotMoved(format!(
                "the agent on {} is of an earlier release; upgrade it",
                old.node
            )));
        }
        let mut last_success = Instant::now();
        loop {
            let entry = self.entry().await?;
            let (now, total_bytes): (Ownership, _) = (entry.ownership(), entry.record.size_bytes);
            if now.pool == pool {
                return Ok(self.cluster.reconcile_owner(self.id).await?);
            } else if now.pool != first.pool {
                return Err(Error::NotMoved(
                    "the volume has followed its allocation to another client".into(),
                ));
            }
            let planned = PlannedMove::new(registry, (self.id, entry), (self.node, pool_name));
            match self.step(&planned, &holder.node, total_bytes).await {
                Ok((left_bytes, text)) => {
                    last_success = Instant::now();
                    progress(left_bytes, total_bytes, &text);
                }
                Err(Error::Call(error))
                    if error.is_uncertain() && last_success.elapsed() < PATIENCE =>
                {
                    progress(total_bytes, total_bytes, &error.message);
                    self.cluster.discover().await?;
                }
                Err(error) => {
                    // If this fails too, the controller's sweep calls the move off.
                    let _left_to_the_sweep = planned.call_off().await;
                    return Err(error);
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn step(
        &self,
        planned: &PlannedMove<'_, impl OwnerEntry>,
        from: &str,
        total_bytes: u64,
    ) -> Result<(u64, String)> {
        let mut claimants = self.cluster.nomad.claimants_of(self.id).await?;
        claimants.retain(|one| !one.has_ended());
        let copying = |left: u64| {
            let done = rough(total_bytes.saturating_sub(left));
            (
                left,
                format!("copying from {from} to {}: {done} of {}", self.node, rough(total_bytes)),
            )
        };
        if let Some(other) =
            claimants.iter().find(|one| ![from, self.node].contains(&&*one.node_name))
        {
            return Ok((
                total_bytes,
                format!("an allocation on {} is fetching the volume", other.node_name),
            ));
        }
        let is_in_use = claimants.iter().any(|one| one.node_name == from);
        let lag = planned.copy_ahead(is_in_use).await?;
        if !lag.has_caught_up {
            return Ok(copying(if lag.is_followed { lag.left_bytes } else { total_bytes }));
        }
        if is_in_use {
            return Ok((
                0,
                format!(
                    "the copy has caught up, and keeps up; drain {from} or stop the allocation now"
                ),
            ));
        }
        match planned.hand_over().await? {
            Handover::Copying { left_bytes } => Ok(copying(left_bytes.unwrap_or(0))),
            Handover::Complete(pool) => match planned.swap(pool).await {
                // The successor's mount has swapped first.
                Err(error) if error.cause != Cause::TryAgain => Err(error.into()),
                _ => Ok(copying(0)),
            },
        }
    }
}
