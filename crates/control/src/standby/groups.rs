//! This module finds the volumes that are committed together. It does no I/O.

use std::collections::BTreeSet;

use super::Member;

/// Volumes belong together if a workload uses both. Those that none uses stay as they were grouped,
/// so that the last writes of a Pod that restarts have one instant too.
pub(super) fn of(members: Vec<Member>) -> Vec<Vec<Member>> {
    let mut groups = joined(members, |member| match &member.volume.workloads[..] {
        [] if member.protection.group.is_empty() => Vec::new(),
        [] => vec![member.protection.group.clone()],
        workloads => workloads.to_vec(),
    });
    groups.iter_mut().for_each(|group| group.sort_by_key(|member| member.volume.id));
    groups
}

/// Groups the items that share a key, directly or through others.
fn joined<T>(items: Vec<T>, keys_of: impl Fn(&T) -> Vec<String>) -> Vec<Vec<T>> {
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
