//! A group snapshot is a set of snapshots of one instant. It has no record of its own: each
//! member's record describes the whole group.

use std::collections::BTreeSet;

use crate::text::MAX_NAME_BYTES;
use crate::{NameKey, VolumeId};

/// All members are frozen together, so a larger group would stall its workload for too long.
pub const MAX_GROUP_MEMBERS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// The id has the leader's key and pool, so it leads to the leader without a search.
    pub id: VolumeId,
    pub name: String,
    /// These are the ids of all members in ascending order, which is the order in which to lock
    /// them. The first is the leader, whose state is the state of the group.
    pub members: Vec<VolumeId>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadGroup {
    #[error("a group snapshot needs at least one volume; name one")]
    Empty,
    #[error("a group snapshot has at most {MAX_GROUP_MEMBERS} volumes, not {0}; split the group")]
    TooLarge(usize),
    #[error("the volume {0:?} is in the group twice; name each volume once")]
    Twice(String),
}

impl Group {
    pub fn new(name: &str, mut members: Vec<VolumeId>) -> Result<Self, BadGroup> {
        members.sort();
        let leader = members.first().ok_or(BadGroup::Empty)?;
        let id = VolumeId::new(leader.key(), leader.first_pool());
        Ok(Self { id, name: name.to_owned(), members })
    }

    pub fn leader(&self) -> Option<VolumeId> {
        self.members.first().copied()
    }

    pub fn check_size(count: usize) -> Result<(), BadGroup> {
        match count {
            0 => Err(BadGroup::Empty),
            1..=MAX_GROUP_MEMBERS => Ok(()),
            _ => Err(BadGroup::TooLarge(count)),
        }
    }

    /// Returns the volumes in ascending order, if they can form a group.
    pub fn sort_sources(mut sources: Vec<VolumeId>) -> Result<Vec<VolumeId>, BadGroup> {
        Self::check_size(sources.len())?;
        sources.sort();
        match sources.iter().zip(sources.iter().skip(1)).find(|(one, next)| one == next) {
            Some((twice, _)) => Err(BadGroup::Twice(twice.to_string())),
            None => Ok(sources),
        }
    }

    /// Returns `GROUP-VOLUME`. If that is too long for a name, its end is replaced by a digest of
    /// all of it.
    pub fn member_name(group: &str, volume: &str) -> String {
        let whole = format!("{group}-{volume}");
        if whole.len() <= MAX_NAME_BYTES {
            return whole;
        }
        let digest = format!("-{}", NameKey::of(&whole));
        let end = whole.floor_char_boundary(MAX_NAME_BYTES.saturating_sub(digest.len()));
        format!("{}{digest}", &whole[..end])
    }
}

/// Groups the items that share a key, directly or through others.
pub fn joined<T>(items: Vec<T>, keys_of: impl Fn(&T) -> Vec<String>) -> Vec<Vec<T>> {
    let mut groups: Vec<(BTreeSet<String>, Vec<T>)> = Vec::new();
    for item in items {
        let (mut keys, mut together) = (BTreeSet::from_iter(keys_of(&item)), vec![item]);
        let own = keys.clone();
        for (more_keys, more) in groups.extract_if(.., |(other, _)| !other.is_disjoint(&own)) {
            keys.extend(more_keys);
            together.extend(more);
        }
        groups.push((keys, together));
    }
    groups.into_iter().map(|(_, together)| together).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::check_volume_name;

    #[test]
    fn members_of_long_names_have_valid_names_that_differ() {
        assert_eq!(Group::member_name("nightly", "wal"), "nightly-wal");
        assert_eq!(Group::member_name(&"g".repeat(126), "v").len(), 128);
        for group in ["g".repeat(127), "é".repeat(64), "g".repeat(110) + "\u{1f600}\u{1f600}"] {
            let names = ["volume-one", "volume-two"].map(|one| Group::member_name(&group, one));
            assert!(names.iter().all(|name| check_volume_name(name).is_ok()), "{names:?}");
            assert_ne!(names[0], names[1]);
        }
    }

    #[test]
    fn volumes_that_share_a_workload_are_joined_whatever_their_order() {
        let mut volumes = vec!["a", "b", "ab", "c", "", "", "bd"];
        for _ in 0..volumes.len() {
            volumes.rotate_left(1);
            let mut groups =
                joined(volumes.clone(), |users| users.chars().map(String::from).collect());
            groups.iter_mut().for_each(|group| group.sort_unstable());
            groups.sort();
            assert_eq!(groups, [vec![""], vec![""], vec!["a", "ab", "b", "bd"], vec!["c"]]);
        }
    }
}
