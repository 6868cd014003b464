//! This is the stored form of a standby's state.

use serde::{Deserialize, Serialize};

use super::{damaged, time};
use crate::versioned::FormatError;
use crate::{Commit, CommitId, JournalIndex, PendingCommit, Standby, VolumeId};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoredStandby {
    #[serde(skip_serializing_if = "Option::is_none")]
    commit: Option<StoredCommit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pending: Option<Box<StoredPending>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct StoredCommit {
    series: u64,
    number: u64,
    instant: String,
    size_bytes: u64,
    members: Vec<VolumeId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sealed_at: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredPending {
    commit: StoredCommit,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<StoredIndex>,
    decided: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct StoredIndex {
    slots: u64,
    zero_ranges: u64,
    checksum: u32,
}

impl From<&Commit> for StoredCommit {
    fn from(commit: &Commit) -> Self {
        let Commit { id: CommitId { series, number }, instant, size_bytes, members, sealed_at } =
            commit.clone();
        Self { series, number, instant: time(instant), size_bytes, members, sealed_at }
    }
}

impl From<&Standby> for StoredStandby {
    fn from(standby: &Standby) -> Self {
        let pending = |pending: &PendingCommit| {
            Box::new(StoredPending {
                commit: (&pending.commit).into(),
                index: pending.index.map(|JournalIndex { slots, zero_ranges, checksum }| {
                    StoredIndex { slots, zero_ranges, checksum }
                }),
                decided: pending.is_decided,
            })
        };
        Self {
            commit: standby.commit.as_ref().map(Into::into),
            pending: standby.pending.as_ref().map(pending),
        }
    }
}

impl StoredCommit {
    fn decode(self, id: VolumeId) -> Result<Commit, FormatError> {
        let Self { series, number, instant, size_bytes, members, sealed_at } = self;
        if !members.contains(&id) || !members.is_sorted_by(|one, next| one < next) {
            return Err(damaged("the members of its commit omit it, or are out of order"));
        }
        let instant = humantime::parse_rfc3339(&instant).map_err(damaged)?;
        Ok(Commit { id: CommitId { series, number }, instant, size_bytes, members, sealed_at })
    }
}

impl StoredStandby {
    pub fn decode(self, id: VolumeId) -> Result<Standby, FormatError> {
        let pending = |pending: Box<StoredPending>| {
            Ok::<_, FormatError>(PendingCommit {
                commit: pending.commit.decode(id)?,
                index: pending.index.map(|StoredIndex { slots, zero_ranges, checksum }| {
                    JournalIndex { slots, zero_ranges, checksum }
                }),
                is_decided: pending.decided,
            })
        };
        Ok(Standby {
            commit: self.commit.map(|commit| commit.decode(id)).transpose()?,
            pending: self.pending.map(pending).transpose()?,
        })
    }
}
