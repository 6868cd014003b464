//! This module makes decisions about mounts from the mount table and the mount state alone.

use std::path::{Path, PathBuf};

use holdfast_host::mount_table::{Mount, MountTable};

use super::options::Options;
use crate::store::{MountEntry, Role};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PathState {
    Free,
    AlreadyMounted,
}

/// Returns the volume's mount at `path`, if it is the top one there and shows the whole volume.
pub(super) fn whole_volume_at<'a>(
    table: &'a MountTable,
    path: &Path,
    is_ours: impl Fn(&Mount) -> bool,
) -> Option<&'a Mount> {
    let is_whole = |mount: &Mount| mount.root == Path::new("/") || mount.device_file().is_some();
    table.layers(path).pop().filter(|top| is_ours(top) && is_whole(top))
}

/// Returns the state of the path of `wanted`. Any other mount there is an error, since mounts are
/// never stacked.
pub(super) fn examine(
    table: &MountTable,
    wanted: &MountEntry,
    options: &Options,
    stored: Option<&MountEntry>,
    is_ours: impl Fn(&Mount) -> bool,
) -> Result<PathState> {
    if table.layers(&wanted.path).is_empty() {
        return Ok(PathState::Free);
    }
    let Some(mount) = whole_volume_at(table, &wanted.path, is_ours) else {
        return Err(Error::PathTaken(wanted.path.clone()));
    };
    let same_terms = stored.is_none_or(|stored| {
        let both_direct =
            matches!((&stored.role, &wanted.role), (Role::Direct { .. }, Role::Direct { .. }));
        stored.options == wanted.options && (both_direct || stored.role == wanted.role)
    });
    if same_terms && options.are_met_by(mount) {
        Ok(PathState::AlreadyMounted)
    } else {
        Err(Error::MountedDifferently(wanted.path.clone()))
    }
}

/// Returns whether mounts with these roles cannot exist together.
pub(super) fn excludes(one: &Role, other: &Role) -> bool {
    let is_exclusive = |role: &Role| matches!(role, Role::Publish { exclusive: true, .. });
    *one != Role::Stage && *other != Role::Stage && (is_exclusive(one) || is_exclusive(other))
}

/// Returns the paths to unmount, in order, to remove `lowest` and every mount on or beneath it.
pub(super) fn unmount_order(table: &MountTable, lowest: &Mount) -> Result<Vec<PathBuf>> {
    let mut tree = Vec::new();
    let mut to_visit = vec![lowest];
    while let Some(mount) = to_visit.pop().filter(|_| tree.len() < table.iter().count()) {
        let mut children: Vec<_> = table.children(mount).collect();
        if !children.is_empty() && has_peer_outside(table, mount, lowest) {
            return Err(Error::EntangledMount(mount.path.clone()));
        }
        // A child with a shorter path may hide its siblings, so it has to go before them.
        children.sort_by_key(|child| child.path.as_os_str().len());
        to_visit.extend(children);
        tree.push(mount.path.clone());
    }
    tree.reverse();
    Ok(tree)
}

/// Returns whether an unmount beneath `mount` would propagate to a place outside the volume.
fn has_peer_outside(table: &MountTable, mount: &Mount, volume: &Mount) -> bool {
    let is_within_volume = |peer: &Mount| {
        std::iter::successors(Some(peer), |child| table.by_id(child.parent))
            .take(table.iter().count())
            .any(|ancestor| ancestor.device == volume.device)
    };
    let is_peer = |other: &&Mount| other.shared.is_some() && other.shared == mount.shared;
    table.iter().filter(is_peer).any(|peer| !is_within_volume(peer))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(lines: &str) -> Result<Vec<PathBuf>> {
        let text = format!(
            "1 0 8:1 / / rw shared:1 - ext4 x rw\n2 1 7:9 / /t rw shared:2 - ext4 x rw\n{lines}"
        );
        let table = MountTable::parse(text.as_bytes()).unwrap();
        unmount_order(&table, table.by_id(2).unwrap())
    }

    #[test]
    fn what_hides_goes_first_and_the_volume_goes_last() {
        let order = order(
            "3 2 0:3 / /t/a/hidden rw - tmpfs x rw\n\
             4 2 0:4 / /t/a rw - tmpfs x rw\n\
             5 4 0:5 / /t/a/deep rw - tmpfs x rw\n\
             6 2 0:6 / /t rw - tmpfs x rw\n",
        );
        assert_eq!(order.unwrap(), ["/t", "/t/a/deep", "/t/a", "/t/a/hidden", "/t"].map(Path::new));
    }

    #[test]
    fn a_recursive_bind_of_the_hosts_mounts_is_not_taken_apart() {
        let bind = "3 2 8:1 /srv /t/srv rw shared:1 - ext4 x rw\n";
        assert!(order(bind).is_ok());
        let with_child = format!("{bind}4 3 0:4 / /t/srv/nfs rw shared:4 - nfs x rw\n");
        assert!(matches!(order(&with_child), Err(Error::EntangledMount(_))));
    }
}
