//! This module decides which copy of a volume is the current one.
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
    /// This pool became the owner at this epoch. An older copy in it is not the volume.
    pub since: u64,
    pub epoch: u64,
    /// The owner commits to a standby in this pool.
    pub standby: Option<Uuid>,
    /// This pool keeps the previous standby until the new one has had a commit.
    pub former_standby: Option<Uuid>,
}

/// An incoming replica is the target of a move. Its record has the epoch at which it would become
/// current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IncomingReplica {
    /// This number distinguishes the replica from one that was begun again under the same id.
    pub attempt: u32,
    /// This many bytes from the start are on disk and verified.
    pub copied_bytes: u64,
    /// This is the source's size, 0 for an empty volume that replaces a lost one, or
    /// [`Self::OPEN_ENDED`].
    pub total_bytes: u64,
}

impl IncomingReplica {
    /// A replica has this total while it follows a source that is still in use. What it holds is
    /// of no one instant, so only the copy that created it may go on with it. No release takes it
    /// for a partial copy of a sealed source, since no source has this size.
    pub const OPEN_ENDED: u64 = u64::MAX;

    pub fn is_open_ended(self) -> bool {
        self.total_bytes == Self::OPEN_ENDED
    }

    /// A complete replica is never changed or replaced, since a swap to it may be under way.
    pub fn is_complete(self) -> bool {
        self.copied_bytes >= self.total_bytes
    }

    /// Returns whether this replica is kept when one of `total_bytes` is requested.
    pub fn serves_for(self, total_bytes: u64) -> bool {
        self.is_complete() || (self.total_bytes == total_bytes && !self.is_open_ended())
    }

    pub fn is_empty(self) -> bool {
        self.total_bytes == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaRole {
    /// The copy is the volume, and takes on the ownership's epoch. That ends a seal.
    Current,
    /// The copy is the volume, and a move may be reading it.
    Sealed,
    /// The copy becomes the volume if the next swap names its pool.
    Awaited(IncomingReplica),
    /// The copy is a standby, and takes on the ownership's epoch.
    Standby,
    /// The volume has just moved from this copy to its standby, and the two change roles.
    BecomesStandby,
    /// The copy is not the volume, and never will be again.
    Superseded,
    /// The copy is superseded, and holds nothing that was ever the whole volume.
    Worthless,
    /// The ownership is older than the copy.
    Unknown,
}

impl Ownership {
    pub fn first(id: VolumeId) -> Self {
        Self::new(id.first_pool(), 1)
    }

    /// Returns the ownership of a pool that has become the owner at this epoch, with no standby.
    pub fn new(pool: Uuid, epoch: u64) -> Self {
        Self { pool, since: epoch, epoch, standby: None, former_standby: None }
    }

    pub fn standbys(self) -> impl Iterator<Item = Uuid> {
        self.standby.into_iter().chain(self.former_standby)
    }

    pub fn has_standby_in(self, pool: Uuid) -> bool {
        self.standbys().any(|listed| listed == pool)
    }

    /// Returns the next epoch, with these standbys. A standby is given up only in this way, since
    /// a swap to it may be under way at the present epoch.
    #[must_use]
    pub fn with_standbys(self, standby: Option<Uuid>, former: Option<Uuid>) -> Self {
        Self { standby, former_standby: former.filter(|_| former != standby), ..self.renewed() }
    }

    #[must_use]
    pub fn without_standby_in(self, pool: Uuid) -> Self {
        let unless_there = |listed: Option<Uuid>| listed.filter(|listed| *listed != pool);
        self.with_standbys(unless_there(self.standby), unless_there(self.former_standby))
    }

    /// Returns the same owner at the next epoch. No move that has begun can then finish.
    #[must_use]
    pub fn renewed(self) -> Self {
        Self { epoch: self.epoch.saturating_add(1), ..self }
    }

    /// Returns the ownership after a move. If that went to the standby, the old copy takes its
    /// place.
    #[must_use]
    pub fn moved_to(self, pool: Uuid) -> Self {
        Self {
            standby: if self.standby == Some(pool) { Some(self.pool) } else { self.standby },
            former_standby: self.former_standby.filter(|former| *former != pool),
            ..self.replaced_by(pool)
        }
    }

    /// Returns the ownership after the owner was lost. Every other copy may then hold writes that
    /// the new owner lacks, so none stays a standby.
    #[must_use]
    pub fn replaced_by(self, pool: Uuid) -> Self {
        Self::new(pool, self.renewed().epoch)
    }

    /// Returns the role of the copy in `pool` that has this epoch and state.
    pub fn replica_role(self, pool: Uuid, epoch: u64, state: &State) -> ReplicaRole {
        let is_current = pool == self.pool && epoch >= self.since;
        let is_from_before_swap = epoch.checked_add(1) == Some(self.since);
        match *state {
            State::Incoming(incoming) if epoch == self.renewed().epoch => {
                ReplicaRole::Awaited(incoming)
            }
            _ if epoch > self.epoch => ReplicaRole::Unknown,
            State::Standby(_) if pool != self.pool && self.has_standby_in(pool) => {
                ReplicaRole::Standby
            }
            State::Standby(ref standby) if standby.latest().is_none() => ReplicaRole::Worthless,
            State::Standby(_) if pool == self.pool && is_from_before_swap => ReplicaRole::Current,
            State::Standby(_) => ReplicaRole::Superseded,
            // Only the swap of a move can have named this pool at the epoch of that swap.
            State::Sealed
                if is_from_before_swap
                    && self.epoch == self.since
                    && self.standby == Some(pool) =>
            {
                ReplicaRole::BecomesStandby
            }
            State::Incoming(incoming) if !incoming.is_complete() => ReplicaRole::Worthless,
            State::Incoming(incoming) if incoming.is_empty() && !is_current => {
                ReplicaRole::Worthless
            }
            _ if !is_current => ReplicaRole::Superseded,
            State::Sealed if epoch == self.epoch => ReplicaRole::Sealed,
            _ => ReplicaRole::Current,
        }
    }

    /// Returns whether the copy may be sealed. At any other epoch, nothing would end the move.
    pub fn may_seal(self, pool: Uuid, epoch: u64, state: &State) -> bool {
        pool == self.pool && epoch == self.epoch && matches!(state, State::Ready | State::Sealed)
    }
}

/// Returns whether a copy may be mounted, given the epoch that was just confirmed to its node.
pub fn may_mount(epoch: u64, state: &State, confirmed: Option<u64>) -> bool {
    *state == State::Ready && confirmed == Some(epoch)
}

impl fmt::Display for Ownership {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "pool={},since={},epoch={}", self.pool, self.since, self.epoch)?;
        self.standby.iter().try_for_each(|pool| write!(formatter, ",standby={pool}"))?;
        self.former_standby.iter().try_for_each(|pool| write!(formatter, ",former={pool}"))
    }
}

/// Takes an optional pool off the end of an ownership.
fn without_last<'a>(text: &'a str, key: &str) -> Option<(&'a str, Option<Uuid>)> {
    match text.split_once(key) {
        Some((rest, pool)) => Some((rest, Some(pool.parse().ok()?))),
        None => Some((text, None)),
    }
}

impl FromStr for Ownership {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let read = || {
            let (text, former_standby) = without_last(text, ",former=")?;
            let (text, standby) = without_last(text, ",standby=")?;
            let (pool, rest) = text.strip_prefix("pool=")?.split_once(",since=")?;
            let (since, epoch) = rest.split_once(",epoch=")?;
            let (since, epoch) = (since.parse().ok()?, epoch.parse().ok()?);
            Some(Self { pool: pool.parse().ok()?, since, epoch, standby, former_standby })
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

    const WITH_STANDBYS: &str = "pool=5f0c1b9e-7d2a-4c58-b3e6-1a7f9d04c2e8,since=1,epoch=3,\
        standby=00000000-0000-0000-0000-000000000001,former=00000000-0000-0000-0000-000000000002";

    #[test]
    fn the_old_copy_becomes_the_standby_after_a_move_and_never_after_a_promotion() {
        let before: Ownership = WITH_STANDBYS.parse().unwrap();
        assert_eq!(before.to_string(), WITH_STANDBYS);
        let (old, standby) = (before.pool, Uuid::from_u128(1));
        let role = |now: Ownership| now.replica_role(old, before.epoch, &State::Sealed);
        assert_eq!(role(before.moved_to(standby)), ReplicaRole::BecomesStandby);
        assert_eq!(role(before.moved_to(Uuid::from_u128(2))), ReplicaRole::Superseded);
        let promoted = before.replaced_by(standby);
        assert_eq!(role(promoted), ReplicaRole::Superseded);
        assert_eq!(role(promoted.with_standbys(Some(old), None)), ReplicaRole::Superseded);
    }

    #[test]
    fn promise_5_a_standby_without_a_commit_is_never_current() {
        let before: Ownership = WITH_STANDBYS.parse().unwrap();
        let (pool, empty) = (Uuid::from_u128(1), State::Standby(Default::default()));
        assert_eq!(before.replica_role(pool, 2, &empty), ReplicaRole::Standby);
        assert_eq!(before.replaced_by(pool).replica_role(pool, 3, &empty), ReplicaRole::Worthless);
    }

    #[test]
    fn fuzzed_owners_are_refused_or_read_back_the_same() {
        holdfast_test_support::fuzz_text(
            &["pool=5f0c1b9e-7d2a-4c58-b3e6-1a7f9d04c2e8,since=1,epoch=2", WITH_STANDBYS],
            |text| {
                let read = text.parse::<Ownership>();
                read.inspect(|owner| assert_eq!(owner.to_string().parse().ok(), Some(*owner)))
                    .is_ok()
            },
        );
    }
}
