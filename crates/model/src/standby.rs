//! A standby is a copy on another node that always shows one instant of its volume.
//!
//! The changes of a commit go to the standby's journal first. The commit is then prepared in the
//! record of each volume that shares its instant, decided in each, and only then applied to any.

use std::time::SystemTime;

use uuid::Uuid;

use crate::{IncomingReplica, ReplicaStatus, VolumeId};

const USUAL_JOURNAL_BYTES: std::ops::RangeInclusive<u64> = 64 << 20..=8 << 30;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standby {
    /// The storage shows this commit. Without one, it holds nothing of use.
    pub commit: Option<Commit>,
    pub pending: Option<PendingCommit>,
}

/// A commit id tells a source whether its tracked changes are all that a standby lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommitId {
    /// A series begins with each commit that has compared or copied the whole volume.
    pub series: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub id: CommitId,
    /// The commit has all that was written before this time, by the source's clock.
    pub instant: SystemTime,
    /// The source had this size.
    pub size_bytes: u64,
    /// These volumes were committed together. They are in order, and include this one.
    pub members: Vec<VolumeId>,
    /// The source was sealed at this epoch, so the commit has all of it until the next one.
    pub sealed_at: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingCommit {
    pub commit: Commit,
    /// There is none if nothing has changed, or if a first commit was written in place.
    pub index: Option<JournalIndex>,
    /// The commit counts if any of its members has this mark.
    pub is_decided: bool,
}

/// This locates and checks the index, which follows the blocks in a journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JournalIndex {
    pub slots: u64,
    pub zero_ranges: u64,
    pub checksum: u32,
}

#[derive(Clone, Debug)]
pub enum StandbyChange {
    Prepare(Commit, Option<JournalIndex>),
    Decide,
    Abort,
    Applied,
    /// A decided commit cannot be applied, so the storage may show parts of two instants.
    Damaged,
}

impl Standby {
    /// Returns `None` if the change is illegal.
    pub(crate) fn apply(&self, change: &StandbyChange) -> Option<Self> {
        let with = |pending| Self { commit: self.commit.clone(), pending };
        let Some(pending) = self.pending.clone() else {
            let StandbyChange::Prepare(commit, index) = change.clone() else { return None };
            let has_base = index.is_none() || self.commit.is_some();
            return has_base
                .then(|| with(Some(PendingCommit { commit, index, is_decided: false })));
        };
        match (change, pending.is_decided) {
            (StandbyChange::Decide, false) => {
                Some(with(Some(PendingCommit { is_decided: true, ..pending })))
            }
            (StandbyChange::Abort, false) => Some(with(None)),
            (StandbyChange::Applied, true) => {
                Some(Self { commit: Some(pending.commit), pending: None })
            }
            (StandbyChange::Damaged, true) => Some(Self::default()),
            _ => None,
        }
    }

    /// Returns the commit that the storage shows, or will show once its journal is applied.
    pub fn latest(&self) -> Option<&Commit> {
        let decided = self.pending.as_ref().filter(|pending| pending.is_decided);
        decided.map(|pending| &pending.commit).or(self.commit.as_ref())
    }

    /// Returns whether the storage shows one instant as it is.
    pub fn is_whole(&self) -> bool {
        self.commit.is_some() && self.pending.is_none()
    }

    /// A standby that has all of a sealed source is the complete replica of a move.
    pub fn status<D>(&self, pool: Uuid, epoch: u64) -> ReplicaStatus<D> {
        match &self.commit {
            Some(Commit { sealed_at, size_bytes, .. }) if *sealed_at == Some(epoch) => {
                let (copied_bytes, total_bytes) = (*size_bytes, *size_bytes);
                ReplicaStatus::Incoming(
                    pool,
                    IncomingReplica { attempt: 0, copied_bytes, total_bytes },
                )
            }
            commit => ReplicaStatus::Standby(pool, commit.as_ref().map(|commit| commit.instant)),
        }
    }
}

/// Returns the size that the journal of such a volume begins with.
pub fn usual_journal_bytes(size_bytes: u64) -> u64 {
    let usual = (size_bytes / 8).clamp(*USUAL_JOURNAL_BYTES.start(), *USUAL_JOURNAL_BYTES.end());
    usual.min(max_journal_bytes(size_bytes))
}

/// A journal holds each block at most once, and an index of them.
pub fn max_journal_bytes(size_bytes: u64) -> u64 {
    size_bytes.saturating_add(size_bytes / 1024).saturating_add(1 << 20)
}
