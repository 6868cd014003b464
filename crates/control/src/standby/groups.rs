//! This module finds the volumes that are committed together. It does no I/O.

use holdfast_model::joined;

use super::Member;

/// Volumes belong together if a workload uses both. Those that none uses stay as they were grouped,
/// so that the last writes of a Pod that restarts or moves have one instant too.
pub(super) fn of(members: Vec<Member>) -> Vec<Vec<Member>> {
    let mut groups = joined(members, |member| match &member.volume.workloads[..] {
        [] => [&member.protection.group, &member.report.id]
            .into_iter()
            .chain(member.committed_with.iter().flatten())
            .filter(|id| !id.is_empty())
            .cloned()
            .collect(),
        workloads => workloads.to_vec(),
    });
    groups.iter_mut().for_each(|group| group.sort_by_key(|member| member.volume.id));
    groups
}

#[cfg(test)]
mod tests {
    use holdfast_model::{Ownership, VolumeId};
    use holdfast_peer::proto::VolumeReport;

    use super::super::{Protected, Protector};
    use super::*;

    fn idle(serial: u32) -> Protected {
        Protected {
            id: VolumeId::of_backup("default", "volume", serial << 8),
            ownership: Ownership::new(uuid::Uuid::max(), 1),
            timeouts: Default::default(),
            size_bytes: 1,
            workloads: Vec::new(),
            must_leave: None,
            is_being_promoted: false,
        }
    }

    fn arrived<'a>(volume: &'a Protected, with: &[&Protected]) -> Member<'a> {
        Member {
            volume,
            ownership: volume.ownership,
            report: VolumeReport { id: volume.id.to_string(), ..Default::default() },
            protection: Default::default(),
            committed_with: Some(with.iter().map(|other| other.id.to_string()).collect()),
        }
    }

    #[test]
    fn volumes_that_have_moved_wait_for_each_other_and_keep_their_group() {
        let [data, log, other] = &[1, 2, 3].map(idle);
        let (protector, first) = (Protector::default(), arrived(data, &[data, log]));
        assert!(protector.waits_for_its_group(&first, &[data.id.to_string()]));
        let both = [data.id.to_string(), log.id.to_string()];
        assert!(!protector.waits_for_its_group(&first, &both));
        assert!(protector.waits_for_its_group(&Member { committed_with: None, ..first }, &both));

        let groups =
            of(vec![arrived(data, &[]), arrived(other, &[other]), arrived(log, &[data, log])]);
        let mut sizes: Vec<_> = groups.iter().map(Vec::len).collect();
        sizes.sort_unstable();
        assert_eq!(sizes, [1, 2]);
    }
}
