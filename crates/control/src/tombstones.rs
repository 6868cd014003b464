//! Tombstones record the deletes that a node has missed.
//!
//! A copy that the orchestrator does not know may belong to a deleted volume, or to one whose
//! record was lost. Only a tombstone tells the first from the second.

use std::collections::BTreeMap;

use holdfast_csi::v1::ListSnapshotsRequest;
use holdfast_model::VolumeId;
use holdfast_model::versioned::Versioned;
use holdfast_peer::{CallResult, Cause};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::AgentClient;

/// A tombstone marks a volume or a snapshot that was deleted while a node that may have a copy was
/// away.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Tombstone {
    /// This is the pool that has carried out the delete, if one has.
    pub deleted_in: Option<Uuid>,
}

impl Versioned for Tombstone {}

/// An orchestrator stores tombstones here.
#[tonic::async_trait]
pub trait Tombstones: Sync {
    async fn record(&self, id: &str, tombstone: Tombstone) -> CallResult<()>;
    /// Returns whether the orchestrator still has a volume with this id, by a fresh read. Its
    /// delete may have failed in the end, or it may have been restored.
    async fn is_referenced(&self, id: &str) -> CallResult<bool>;

    /// Deletes a volume on its owner, which is given with its pool. Without an owner, the tombstone
    /// defers the delete until the owner returns. It is written after the delete, since a volume
    /// whose delete fails may be kept.
    async fn delete_volume(
        &self,
        id: &str,
        owner: Option<(&AgentClient, Uuid)>,
        may_have_copies: bool,
    ) -> CallResult<()> {
        if let Some((agent, _)) = owner {
            agent.delete(id).await?;
        }
        if owner.is_none() || may_have_copies {
            self.record(id, Tombstone { deleted_in: owner.map(|(_, pool)| pool) }).await?;
        }
        Ok(())
    }

    /// Quarantines a node's copy of a deleted volume, and returns whether it did.
    async fn discard_copy(
        &self,
        agent: &AgentClient,
        id: &str,
        tombstone: Tombstone,
    ) -> CallResult<bool> {
        // A volume in the pool that carried out the delete has been undeleted on purpose.
        if tombstone.deleted_in.is_some_and(|pool| agent.has_pool(pool))
            || self.is_referenced(id).await?
        {
            return Ok(false);
        }
        tracing::info!(
            volume = id,
            node = agent.node,
            "a deleted volume's copy goes into quarantine"
        );
        agent.discard(id).await.map(|()| true)
    }
}

/// Deletes each of the node's snapshots that has a tombstone. A member of a group stays, since it
/// goes only with its group.
pub async fn delete_snapshots(
    agent: &AgentClient,
    has_tombstone: impl Fn(VolumeId) -> bool,
) -> CallResult<()> {
    let (mut request, mut outcome) = (ListSnapshotsRequest::default(), Ok(()));
    loop {
        let page = agent.answer(agent.csi().list_snapshots(request.clone())).await?;
        for snapshot in page.entries.into_iter().filter_map(|entry| entry.snapshot) {
            let (id, is_member) = (snapshot.snapshot_id, !snapshot.group_snapshot_id.is_empty());
            if !is_member && VolumeId::parse(&id).is_some_and(&has_tombstone) {
                outcome = outcome.and(agent.delete_snapshot(&id).await);
            }
        }
        if page.next_token.is_empty() {
            return outcome;
        }
        request.starting_token = page.next_token;
    }
}

/// Deletes each of the node's group snapshots that has a tombstone, by its id or by its name.
pub async fn delete_groups(
    agent: &AgentClient,
    has_tombstone: impl Fn(&str, &str) -> bool,
) -> CallResult<()> {
    let snapshots = match agent.snapshots().await {
        // An agent that cannot list its snapshots is too old to have groups.
        Err(error) if error.cause == Cause::Unsupported => return Ok(()),
        listed => listed?,
    };
    let members = snapshots.into_iter().filter(|snapshot| !snapshot.group_id.is_empty());
    let groups: BTreeMap<_, _> = members.map(|one| (one.group_id, one.group_name)).collect();
    let mut outcome = Ok(());
    for (id, name) in &groups {
        if has_tombstone(id, name) {
            outcome = outcome.and(agent.delete_group(id, Vec::new()).await);
        }
    }
    outcome
}
