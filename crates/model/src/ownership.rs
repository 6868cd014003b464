//! Which copy of an availability volume is the current one. All of it is pure.
//!
//! The orchestrator keeps one [`Ownership`] for the volume, and changes it only by
//! compare-and-swap, each time to a higher epoch. A copy is judged by that alone. An ownership
//! that is out of date never misjudges a copy: at worst it is too old to judge it.

use std::fmt;
use std::str::FromStr;

use uuid::Uuid;

use super::State;
use crate::VolumeId;
use crate::text::BadValue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ownership {
    pub pool: Uuid,
    /// The epoch at which this pool became the owner. An older copy in it is not the volume.
    pub since: u64,
    pub epoch: u64,
}

/// A copy on its way in. It has the epoch at which it would become the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IncomingReplica {
    /// Tells it from one that was begun anew under the same id.
    pub attempt: u32,
    /// So much of the start is on disk and verified.
    pub copied_bytes: u64,
    /// The source's size, or 0 for an empty volume in place of a lost one.
    pub total_bytes: u64,
}

impl IncomingReplica {
    /// From then on it is never changed or replaced, since a swap may be on its way.
    pub fn is_complete(self) -> bool {
        self.copied_bytes >= self.total_bytes
    }

    /// Whether it stays when one of this size is asked for.
    pub fn serves_for(self, total_bytes: u64) -> bool {
        self.is_complete() || self.total_bytes == total_bytes
    }

    pub fn is_empty(self) -> bool {
        self.total_bytes == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaRole {
    /// It is the volume, and takes on the ownership's epoch. That ends a seal.
    Current,
    /// It is the volume, and may be being copied.
    Sealed,
    /// It becomes the volume if the next swap names its pool.
    Awaited(IncomingReplica),
    /// It is not the volume, and never will be again.
    Superseded,
    /// As `Superseded`, and it holds nothing that was ever the whole volume.
    Worthless,
    /// The ownership is older than the copy.
    Unknown,
}

impl Ownership {
    pub fn first(id: VolumeId) -> Self {
        Self { pool: id.first_pool(), since: 1, epoch: 1 }
    }

    /// The same owner. No move that has begun can then finish.
    #[must_use]
    pub fn renewed(self) -> Self {
        Self { epoch: self.epoch.saturating_add(1), ..self }
    }

    #[must_use]
    pub fn moved_to(self, pool: Uuid) -> Self {
        let epoch = self.renewed().epoch;
        Self { pool, since: epoch, epoch }
    }

    /// Of the copy in `pool` that has this epoch and state.
    pub fn replica_role(self, pool: Uuid, epoch: u64, state: &State) -> ReplicaRole {
        let is_current = pool == self.pool && epoch >= self.since;
        match *state {
            State::Incoming(incoming) if epoch == self.renewed().epoch => {
                ReplicaRole::Awaited(incoming)
            }
            _ if epoch > self.epoch => ReplicaRole::Unknown,
            State::Incoming(incoming) if !incoming.is_complete() => ReplicaRole::Worthless,
            State::Incoming(incoming) if incoming.is_empty() && !is_current => {
                ReplicaRole::Worthless
            }
            _ if !is_current => ReplicaRole::Superseded,
            State::Sealed if epoch == self.epoch => ReplicaRole::Sealed,
            _ => ReplicaRole::Current,
        }
    }

    /// Whether that copy may be sealed. At any other epoch, nothing would end the seal's move.
    pub fn may_seal(self, pool: Uuid, epoch: u64, state: &State) -> bool {
        (pool, epoch) == (self.pool, self.epoch) && matches!(state, State::Ready | State::Sealed)
    }
}

/// Whether a copy may be mounted, given the epoch that was just confirmed to its node.
pub fn may_mount(epoch: u64, state: &State, confirmed: Option<u64>) -> bool {
    *state == State::Ready && confirmed == Some(epoch)
}

impl fmt::Display for Ownership {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "pool={},since={},epoch={}", self.pool, self.since, self.epoch)
    }
}

impl FromStr for Ownership {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let read = || {
            let (pool, rest) = text.strip_prefix("pool=")?.split_once(",since=")?;
            let (since, epoch) = rest.split_once(",epoch=")?;
            Some(Self {
                pool: pool.parse().ok()?,
                since: since.parse().ok()?,
                epoch: epoch.parse().ok()?,
            })
        };
        read().ok_or_else(|| BadValue::new(text, "an owner, as pool=UUID,since=N,epoch=N"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_copy_does_not_become_current_when_ownership_returns_to_its_pool() {
        let text = "pool=5f0c1b9e-7d2a-4c58-b3e6-1a7f9d04c2e8,since=1,epoch=2";
        let here: Ownership = text.parse().unwrap();
        assert_eq!(here.to_string(), text);
        let back = here.moved_to(Uuid::nil()).moved_to(here.pool);
        assert_eq!(here.replica_role(here.pool, 1, &State::Sealed), ReplicaRole::Current);
        assert_eq!(back.replica_role(here.pool, 2, &State::Ready), ReplicaRole::Superseded);
        assert_eq!(here.replica_role(here.pool, back.epoch, &State::Ready), ReplicaRole::Unknown);
    }

    #[test]
    fn fuzzed_owners_are_refused_or_read_back_the_same() {
        holdfast_test_support::fuzz_text(
            &["pool=5f0c1b9e-7d2a-4c58-b3e6-1a7f9d04c2e8,since=1,epoch=2"],
            |text| {
                let read = text.parse::<Ownership>();
                read.inspect(|owner| assert_eq!(owner.to_string().parse().ok(), Some(*owner)))
                    .is_ok()
            },
        );
    }
}
