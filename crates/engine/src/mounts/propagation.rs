//! This module checks that a mount made by this process will reach the process that asked for it.
//!
//! If it does not, everything reports success and the workload fills the host's root disk.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use holdfast_host::files;
use holdfast_host::mount_table::{Mount, MountTable};
use holdfast_host::processes::{self, View};

use crate::{Engine, Result};

const FIX: &str = "Give Holdfast's container that directory with mountPropagation: Bidirectional \
    (rshared), run `mount --make-rshared` on it on the host, and restart Holdfast";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    ThisProcess,
    Process(u32),
    /// The caller is assumed to be in another mount namespace.
    Unknown,
}

impl Caller {
    pub(super) fn view(self) -> View {
        self.view_by(processes::view_of)
    }

    pub(super) fn view_around(self, paths: &[&Path]) -> View {
        self.view_by(|pid| processes::view_around(pid, paths))
    }

    fn view_by(self, view_of: impl FnOnce(u32) -> View) -> View {
        match self {
            Self::ThisProcess => View::Same,
            Self::Process(pid) => view_of(pid),
            Self::Unknown => View::Hidden,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreachable {
    #[error(
        "mounts under {directory:?} would not reach the workload: the mount at {mount:?} has \
         {propagation} propagation, not shared. {FIX}"
    )]
    NotShared { directory: PathBuf, mount: PathBuf, propagation: &'static str },
    #[error(
        "mounts under {directory:?} would not reach the workload: the mount at {mount:?} is \
         shared, but not with the caller's mount namespace. {FIX}"
    )]
    SharedElsewhere { directory: PathBuf, mount: PathBuf },
    #[error(
        "Holdfast's mounts would not reach the workload: it has a mount namespace of its own, \
         and no mount there has shared propagation with the caller's. Find the directory that \
         the orchestrator mounts volumes in. {FIX}"
    )]
    NothingShared,
    #[error(
        "mounts under {0:?} would not reach the host, where Docker looks for them, so a task could \
         write to the root disk; remove PrivateTmp, ProtectSystem, ProtectHome and the like from \
         Nomad's systemd unit, and restart Nomad"
    )]
    NotOnHost(PathBuf),
}

/// Fails if mounts at these paths would not reach the caller.
pub(super) fn require_reach(caller: Caller, paths: &[&Path]) -> Result<()> {
    let directories = || paths.iter().filter_map(|path| path.parent());
    let near = caller.view_by(|pid| processes::view_above(pid, paths));
    if matches!(near, View::Same) {
        return Ok(());
    }
    let ours = MountTable::above(paths)?;
    let View::Other(theirs) = &near else {
        return Ok(directories().try_for_each(|directory| check(&ours, &near, directory))?);
    };
    if directories().all(|directory| arrives_at_same_path(&ours, theirs, directory)) {
        return Ok(());
    }
    let (ours, view) = (MountTable::read()?, caller.view());
    Ok(directories().try_for_each(|directory| check(&ours, &view, directory))?)
}

/// This is the usual case of [`arrives`], for which the mounts that lead to `directory` are enough.
fn arrives_at_same_path(ours: &MountTable, theirs: &MountTable, directory: &Path) -> bool {
    let place = |mount: &Mount| Some(mount.root.join(directory.strip_prefix(&mount.path).ok()?));
    ours.covering(directory).zip(theirs.covering(directory)).is_some_and(|(source, copy)| {
        let mut groups = copy.shared.iter().chain(&copy.masters);
        groups.any(|group| source.shared == Some(*group)) && place(source) == place(copy)
    })
}

/// Checks that a mount made directly inside `directory` would reach the caller.
fn check(ours: &MountTable, view: &View, directory: &Path) -> std::result::Result<(), Unreachable> {
    if matches!(view, View::Same) {
        return Ok(());
    }
    let Some(covering) = ours.covering(directory) else { return Err(Unreachable::NothingShared) };
    let mount = covering.path.clone();
    if covering.shared.is_none() {
        let propagation = if covering.masters.is_empty() { "private" } else { "slave" };
        return Err(Unreachable::NotShared { directory: directory.into(), mount, propagation });
    }
    if matches!(view, View::Other(theirs) if !arrives(ours, covering, theirs, directory)) {
        return Err(Unreachable::SharedElsewhere { directory: directory.into(), mount });
    }
    Ok(())
}

/// Returns the peer group of `source`, and the groups that pass on what they receive from it.
fn receiving_groups(source: &Mount, tables: [&MountTable; 2]) -> HashSet<u64> {
    let mut groups: HashSet<u64> = source.shared.into_iter().collect();
    loop {
        let next = tables.iter().flat_map(|table| table.iter()).find_map(|mount| {
            let listens = mount.masters.iter().any(|master| groups.contains(master));
            mount.shared.filter(|group| listens && !groups.contains(group))
        });
        let Some(group) = next else { return groups };
        groups.insert(group);
    }
}

/// Returns whether a mount in `directory` propagates to `theirs`. The caller may know the directory
/// by another path, so this compares locations within the filesystem.
fn arrives(ours: &MountTable, source: &Mount, theirs: &MountTable, directory: &Path) -> bool {
    let Ok(inside) = directory.strip_prefix(&source.path) else { return false };
    let place = source.root.join(inside);
    let groups = receiving_groups(source, [ours, theirs]);
    theirs
        .iter()
        .filter(|mount| mount.shared.iter().chain(&mount.masters).any(|g| groups.contains(g)))
        .any(|mount| {
            let rest = place.strip_prefix(&mount.root);
            rest.is_ok_and(|rest| theirs.covering(&mount.path.join(rest)) == Some(mount))
        })
}

/// Checks that a mount at `path` would reach the mount namespace of PID 1.
pub fn require_host_sees(path: &Path) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    let directory = files::canonical(directory)?.unwrap_or_else(|| directory.to_owned());
    let reached = check(&MountTable::read()?, &processes::view_of(1), &directory);
    Ok(reached.map_err(|_| Unreachable::NotOnHost(directory))?)
}

impl Engine {
    /// Checks the configured mount roots or, if there are none, that any mount at all
    /// could reach the caller.
    pub fn check_propagation(&self, caller: Caller) -> Result<()> {
        let view = caller.view();
        if matches!(view, View::Same) {
            return Ok(());
        }
        let table = MountTable::read()?;
        if self.settings.mount_roots.is_empty() {
            let reaches = |mount: &Mount| check(&table, &view, &mount.path).is_ok();
            let any = table.iter().filter(|mount| mount.shared.is_some()).any(reaches);
            return if any { Ok(()) } else { Err(Unreachable::NothingShared.into()) };
        }
        for root in &self.settings.mount_roots {
            let root = files::canonical(root)?.unwrap_or_else(|| root.clone());
            check(&table, &view, &root)?;
            // Kubelet's `pods` and `plugins` may be mounts of their own.
            for mount in table.iter().filter(|mount| mount.path.parent() == Some(&root)) {
                check(&table, &view, &mount.path)?;
            }
        }
        Ok(())
    }

    /// Checks the pools, and as much of mount propagation as can be checked without a caller.
    pub fn check_health(&self) -> Result<()> {
        self.check_pool_health()?;
        if self.settings.mount_roots.is_empty() {
            return Ok(());
        }
        self.check_propagation(Caller::Unknown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is `ID PARENT ROOT PATH PROPAGATION...`.
    fn table(lines: &[&str]) -> MountTable {
        let full = lines.iter().map(|line| {
            let fields: Vec<_> = line.split(' ').collect();
            let [id, parent, root, path, tags @ ..] = &fields[..] else { panic!("{line}") };
            format!("{id} {parent} 8:1 {root} {path} rw {} - ext4 x rw\n", tags.join(" "))
        });
        MountTable::parse(full.collect::<String>().as_bytes()).unwrap()
    }

    fn reaches(ours: &[&str], theirs: &[&str]) -> bool {
        check(&table(ours), &View::Other(table(theirs)), Path::new("/csi/pods/a")).is_ok()
    }

    const CONTAINER: [&str; 2] = ["1 0 / /", "2 1 /var/kubelet /csi shared:5"];

    #[test]
    fn a_peer_or_a_slave_receives_under_any_path() {
        assert!(reaches(&CONTAINER, &["9 0 / / shared:5"]));
        assert!(reaches(&CONTAINER, &["9 0 / / master:5"]));
        assert!(reaches(&CONTAINER, &["8 0 / / master:6", "9 8 /tmp /t shared:6 master:5"]));
    }

    #[test]
    fn another_group_another_place_or_a_hidden_peer_does_not() {
        assert!(!reaches(&CONTAINER, &["9 0 / / shared:6"]));
        assert!(!reaches(&CONTAINER, &["8 0 / /", "9 8 /home /home shared:5"]));
        assert!(!reaches(&CONTAINER, &["8 0 / / shared:5", "9 8 / /var/kubelet/pods shared:7"]));
    }

    #[test]
    fn the_deepest_mount_decides_and_a_slave_does_not_send() {
        let host = ["9 0 / / shared:5"];
        assert!(!reaches(&[CONTAINER[0], CONTAINER[1], "3 2 / /csi/pods"], &host));
        assert!(!reaches(&["1 0 / /", "2 1 /var/kubelet /csi master:5"], &host));
        assert!(!reaches(&["1 0 / /", "2 1 /var/kubelet /csi shared:6 master:5"], &host));
    }

    #[test]
    fn only_a_receiver_of_the_same_directory_needs_no_whole_table() {
        let ours = table(&["1 0 / /", "2 1 /k /k shared:5"]);
        let arrives = |theirs| arrives_at_same_path(&ours, &table(theirs), Path::new("/k/pods"));
        assert!(arrives(&["9 0 / / shared:5"]) && arrives(&["9 0 / / master:5"]));
        assert!(!arrives(&["9 0 / / shared:6"]) && !arrives(&["9 0 / /"]));
        assert!(!arrives(&["8 0 / /", "9 8 /other /k shared:5"]));
    }

    #[test]
    fn an_unseen_caller_needs_shared_and_one_in_our_namespace_needs_nothing() {
        let directory = Path::new("/csi");
        assert!(check(&table(&CONTAINER), &View::Hidden, directory).is_ok());
        assert!(check(&table(&["1 0 / /"]), &View::Hidden, directory).is_err());
        assert!(check(&table(&["1 0 / /"]), &View::Same, directory).is_ok());
    }
}
