//! This module applies the pools' selectors to each disk. It changes nothing.

use holdfast_host::disk::Disk;

use super::disks::{Machine, Objection, why_unusable};
use super::metadata::GroupMetadata;
use crate::{Location, PoolSpec, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The disk is in this pool already.
    Member(String),
    /// This pool would take the disk.
    Take(String),
    PassOver(Objection),
}

/// Returns a verdict on every whole disk and every member of a pool. A disk that several selectors
/// match goes to the first. `groups` are the groups that exist.
pub(super) fn evaluate(
    specs: &[PoolSpec],
    groups: &[GroupMetadata],
) -> Result<Vec<(Disk, Verdict)>> {
    let machine = Machine::scan()?;
    let mut pools = Vec::new();
    for spec in specs {
        if let Location::Group { name, disks } = &spec.location {
            let group = groups.iter().find(|group| group.name == *name);
            pools.push((&spec.name, disks.as_ref(), group, group.map(|group| group.sector_bytes)));
        }
    }
    let mut verdicts = Vec::new();
    for disk in &machine.disks {
        let has_it = |group: &GroupMetadata| {
            group.disks.iter().any(|member| member.device.as_ref() == Some(&disk.name))
        };
        if let Some((pool, ..)) = pools.iter().find(|(_, _, group, _)| group.is_some_and(has_it)) {
            verdicts.push((disk.clone(), Verdict::Member((*pool).clone())));
            continue;
        }
        if disk.is_partition {
            continue;
        }
        let mut verdict = Verdict::PassOver(Objection::NoSelector);
        for (pool, selector, _, sector_bytes) in &mut pools {
            let Some(selector) = selector else { continue };
            if let Some(objection) = machine.mismatch(disk, selector) {
                verdict = Verdict::PassOver(objection);
                continue;
            }
            verdict = match why_unusable(disk) {
                Some(objection) => Verdict::PassOver(objection),
                None if *sector_bytes.get_or_insert(disk.sector_bytes) == disk.sector_bytes => {
                    Verdict::Take((*pool).clone())
                }
                None => Verdict::PassOver(Objection::OtherSectors(disk.sector_bytes)),
            };
            break;
        }
        verdicts.push((disk.clone(), verdict));
    }
    Ok(verdicts)
}
