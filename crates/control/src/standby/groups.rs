//! This module finds the volumes that are committed together. It does no I/O.

use holdfast_model::joined;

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
