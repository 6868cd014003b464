//! This module makes a commit count for all of its volumes or for none.
//!
//! The first record that is marked as decided is the commit point. No volume applies a commit until
//! all have that mark, so after a crash a prepared commit counts exactly if another volume has it.

use std::collections::HashMap;

use holdfast_model::{
    Change, Commit, JournalIndex, PendingCommit, Provisioning, StandbyChange, VolumeId,
};

use super::journal;
use crate::store::{Volume, read_record, unavailable};
use crate::{Engine, Error, Result};

impl Volume {
    fn pending(&self) -> Option<PendingCommit> {
        self.record.standby()?.pending.clone()
    }

    fn change_standby(&mut self, change: StandbyChange) -> Result<()> {
        self.commit(Change::Standby(change))
    }

    /// Applies a decided commit.
    pub(super) fn apply_commit(&mut self) -> Result<()> {
        let Some(PendingCommit { index, .. }) = self.pending() else { return Ok(()) };
        match index.map_or(Ok(()), |index| self.apply_journal(index)) {
            Err(
                error
                @ (Error::CopyDiffers | Error::StorageMissing(_) | Error::StorageShort { .. }),
            ) => {
                tracing::error!(volume = %self.id(), %error, "a standby is damaged, and begins anew");
                self.change_standby(StandbyChange::Damaged).and(Err(error))
            }
            applied => applied.and_then(|()| self.change_standby(StandbyChange::Applied)),
        }
    }

    fn apply_journal(&mut self, index: JournalIndex) -> Result<()> {
        let opened =
            self.with_journal(|journal| journal.storage().and_then(|_| journal.open_sink()))?;
        let storage =
            opened.ok_or_else(|| Error::StorageMissing(self.pool().spec().name.clone()))?;
        journal::apply(&storage, index, &self.open_sink()?)?;
        if index.zero_ranges > 0 {
            // Zeroing may have punched holes. The sweep of a promoted volume fills those too.
            if let Err(error) = self.pool().finish_writing(self.id()) {
                tracing::warn!(volume = %self.id(), %error, "part of a standby is not reserved");
            }
        }
        Ok(())
    }
}

/// Fails unless the pools of the thin standbys have room for their journals' blocks. A commit that
/// stops halfway has overwritten a part of the previous one.
pub(super) fn require_room(standbys: &[Volume], indexes: &[Option<JournalIndex>]) -> Result<()> {
    let mut needs = HashMap::<_, u64>::new();
    for (standby, index) in standbys.iter().zip(indexes).filter(|(_, index)| index.is_some()) {
        let (storage, pool) = (standby.storage()?, standby.pool());
        if storage.provisioning != Provisioning::Thin {
            continue;
        }
        let holes = storage.size_bytes.saturating_sub(storage.allocated_bytes.unwrap_or(0));
        let needed_bytes = needs.entry(pool.uuid()).or_default();
        *needed_bytes = needed_bytes.saturating_add(journal::used_bytes(*index).min(holes));
        let available_bytes = pool.capacity()?.free_bytes;
        if *needed_bytes > available_bytes {
            let (pool, provisioning) = (pool.spec().name.clone(), Provisioning::Thin);
            return Err(Error::NoSpace {
                pool,
                needed_bytes: *needed_bytes,
                available_bytes,
                provisioning,
            });
        }
    }
    Ok(())
}

/// Prepares and decides the commit of each standby. Their changes are synced and verified.
pub(super) fn decide(
    standbys: &mut [Volume],
    commits: Vec<(Commit, Option<JournalIndex>)>,
) -> Result<()> {
    for (standby, (commit, index)) in standbys.iter_mut().zip(commits) {
        standby.change_standby(StandbyChange::Prepare(commit, index))?;
    }
    standbys.iter_mut().try_for_each(|standby| standby.change_standby(StandbyChange::Decide))
}

impl Engine {
    /// Finishes or undoes the commit that a crash has left in this node's standby, if there is one.
    pub(crate) fn finish_commit(&self, id: VolumeId) -> Result<()> {
        self.with_reclaim(|| self.try_finish_commit(id))
    }

    fn try_finish_commit(&self, id: VolumeId) -> Result<()> {
        let record = match self.pool_of(id) {
            Err(Error::NotFound(_)) => None,
            pool => read_record(&*pool?, id)?,
        };
        let Some(PendingCommit { commit, .. }) =
            record.and_then(|it| it.standby()?.pending.clone())
        else {
            return Ok(());
        };
        let is_member = |volume: &Volume| {
            volume.pending().is_some_and(|own| {
                (own.commit.id.number, own.commit.instant, &own.commit.members)
                    == (commit.id.number, commit.instant, &commit.members)
            })
        };
        let mut members = Vec::new();
        for id in &commit.members {
            members.extend(self.lock_if_present(*id)?);
        }
        let lacks_some = members.len() < commit.members.len();
        members.retain(is_member);
        let is_decided = |volume: &Volume| volume.pending().is_some_and(|own| own.is_decided);
        let counts = members.iter().any(is_decided);
        // The volume that has decided the commit may be in a pool that cannot be read.
        if lacks_some
            && !counts
            && let Some(failed) = self.pools.open().failed.first()
        {
            return Err(unavailable(failed));
        }
        for member in members.iter_mut().filter(|member| !is_decided(member)) {
            member.change_standby(if counts {
                StandbyChange::Decide
            } else {
                StandbyChange::Abort
            })?;
        }
        members.iter_mut().map(Volume::apply_commit).fold(Ok(()), Result::and)
    }
}
