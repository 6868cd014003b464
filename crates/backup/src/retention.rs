//! This module chooses the scheduled backups to delete. It does no I/O.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use holdfast_model::parameters::{Key, Parameters};
use holdfast_model::{Backup, BackupKind, BackupVolume, VolumeId};

/// A number that cannot be read keeps everything.
fn keep(volume: &BackupVolume) -> usize {
    let given = volume.parameters.get_key_value(&Key::BackupKeep.to_string());
    let keep = Parameters::parse(given).ok().and_then(|it| it.backup_keep().try_into().ok());
    keep.unwrap_or(usize::MAX)
}

/// Backups take each other's place only if they agree in this. Those of a volume that has restarted
/// empty, or has gone to another namespace, must not replace the ones from before.
fn lineage(volume: &BackupVolume) -> (VolumeId, SystemTime, Option<&str>) {
    (volume.id, volume.created_at, volume.namespace())
}

/// Returns the scheduled backups that share a volume with `newest`, and are not among the last
/// `backupKeep` of any of their volumes. A deleted volume gets no later backups, so it keeps its own.
pub fn surplus(all: &[&Backup], newest: VolumeId) -> Vec<VolumeId> {
    let scheduled = || all.iter().filter(|backup| backup.kind == BackupKind::Scheduled);
    let Some(newest) = scheduled().find(|backup| backup.id == newest) else { return Vec::new() };
    let mut histories = HashMap::<_, Vec<_>>::new();
    for backup in scheduled() {
        backup.volumes.iter().for_each(|volume| {
            histories.entry(lineage(volume)).or_default().push((backup, volume))
        });
    }
    let mut kept = HashSet::from([newest.id]);
    for history in histories.values_mut() {
        // A node that has lost the volume may still make backups of its old copy.
        history.sort_by_key(|(backup, volume)| Reverse((volume.epoch, backup.instant)));
        let count = history.first().map_or(0, |(_, volume)| keep(volume));
        kept.extend(history.iter().take(count).map(|(backup, _)| backup.id));
    }
    let shares_a_volume = |backup: &Backup| {
        backup
            .volumes
            .iter()
            .any(|one| newest.volumes.iter().any(|other| lineage(other) == lineage(one)))
    };
    let surplus =
        scheduled().filter(|backup| shares_a_volume(backup) && !kept.contains(&backup.id));
    surplus.map(|backup| backup.id).collect()
}

#[cfg(test)]
mod tests {
    use holdfast_model::stored::manifest;
    use holdfast_model::text::time::from_unix_millis;

    use super::*;

    /// Each backup is given as its volumes, by their positions in the sample, and its epoch.
    fn surplus_of(history: &[(&[usize], u64)], change: impl Fn(&mut [Backup])) -> Vec<String> {
        let sample = include_bytes!("../../model/golden/format-1/manifest.json");
        let sample = manifest::decode("r", sample).unwrap();
        let parameters = [("backupKeep".to_owned(), "2".to_owned())];
        let backup = |(number, (volumes, epoch)): (u64, &(&[usize], u64))| Backup {
            id: VolumeId::of_backup("r", &number.to_string(), 0),
            name: number.to_string(),
            kind: BackupKind::Scheduled,
            instant: from_unix_millis(number),
            volumes: volumes
                .iter()
                .map(|at| BackupVolume {
                    epoch: *epoch,
                    parameters: parameters.clone().into(),
                    ..sample.volumes[*at].clone()
                })
                .collect(),
            ..sample.clone()
        };
        let mut all: Vec<_> = (0..).zip(history).map(backup).collect();
        change(&mut all);
        let ids = surplus(&all.iter().collect::<Vec<_>>(), all.last().unwrap().id);
        all.into_iter().filter(|one| ids.contains(&one.id)).map(|one| one.name).collect()
    }

    #[test]
    fn only_what_no_volume_needs_is_thinned_out() {
        let (one, other, both) = ((&[0][..], 1), (&[1][..], 1), (&[0, 1][..], 1));
        assert_eq!(surplus_of(&[one; 4], |_| {}), ["0", "1"]);
        assert_eq!(surplus_of(&[one; 4], |all| all[0].kind = BackupKind::Single), ["1"]);
        // The second volume has been deleted, and the third backup is of another one.
        assert_eq!(surplus_of(&[both, both, both, one, one, one], |_| {}), ["0", "3"]);
        assert!(surplus_of(&[other, other, other, one], |_| {}).is_empty());
        // The last is from a former owner, whose clock may also be ahead.
        assert_eq!(surplus_of(&[(&[0], 2), (&[0], 2), one, one], |_| {}), ["2"]);
        let unknown = |all: &mut [Backup]| {
            all[3].volumes[0].parameters.values_mut().for_each(|it| it.push('w'))
        };
        assert!(surplus_of(&[one; 4], unknown).is_empty());
    }

    #[test]
    fn the_backups_from_before_an_empty_restart_or_from_another_namespace_stay() {
        let history = [(&[0][..], 1), (&[0], 2), (&[0], 2), (&[0], 2)];
        let emptied = |all: &mut [Backup]| all[0].volumes[0].created_at = SystemTime::UNIX_EPOCH;
        assert_eq!(surplus_of(&history, emptied), ["1"]);
        assert_eq!(surplus_of(&history, |all| all[0].volumes[0].workload.clear()), ["1"]);
    }
}
