//! This module finds who uses each of many mounts, in one pass over the node.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use holdfast_host::mount_table::{Index, Mount};
use holdfast_host::processes::{self, Process};
use holdfast_host::{DeviceNumber, files};

use crate::namespaces::Namespaces;
use crate::reconstruction::{MountSource, mount_source};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Hold {
    Open,
    Mount(PathBuf),
    /// The holder has a copy of the host's mount, which an unmount on the host would not remove.
    PrivateCopy(PathBuf),
    /// The volume is also mounted at another path in the host's namespace.
    HostMount(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub process: Process,
    pub pod: Option<String>,
    pub hold: Hold,
}

impl fmt::Display for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Process { pid, command } = &self.process;
        let pod = self
            .pod
            .as_ref()
            .map_or("outside any Pod".to_owned(), |uid| format!("of the Pod {uid}"));
        let who = format!("process {pid} ({command:?}) {pod}");
        match &self.hold {
            Hold::Open => write!(formatter, "{who} has it open"),
            Hold::Mount(path) => write!(formatter, "{who} has it mounted at {path:?}"),
            Hold::PrivateCopy(path) => {
                write!(formatter, "{who} has a private copy of its mount at {path:?}")
            }
            Hold::HostMount(path) => write!(formatter, "the host also has it mounted at {path:?}"),
        }
    }
}

/// `Subjects` indexes the subjects of a search by the sources of their mounts.
#[derive(Default)]
struct Subjects<'a> {
    by_source: HashMap<MountSource<'a>, Vec<usize>>,
    by_raw_device: HashMap<DeviceNumber, Vec<usize>>,
    /// These are the subjects' own mounts on the host, each with its parent.
    originals: HashMap<MountSource<'a>, Vec<(&'a Mount, Option<&'a Mount>)>>,
}

impl Subjects<'_> {
    fn exposed_by(&self, mount: &Mount) -> Vec<usize> {
        let roots = mount.root.ancestors();
        let found = roots.filter_map(|root| self.by_source.get(&(mount.device, root)));
        found.flatten().copied().collect()
    }
}

/// Returns the holders of each subject. A subject is the mount points of one volume or path in the
/// host's table. Those mounts, and the copies that propagation removes with them, do not count as
/// holders.
pub fn find(
    namespaces: &Namespaces,
    host: &Index,
    root: &Path,
    subjects: &[Vec<PathBuf>],
) -> Vec<Vec<Holder>> {
    let mut known = Subjects::default();
    for (subject, paths) in subjects.iter().enumerate() {
        for mount in paths.iter().flat_map(|path| host.at(path)) {
            let source = mount_source(mount);
            known.by_source.entry(source).or_default().push(subject);
            known.originals.entry(source).or_default().push((mount, host.parent(mount)));
            if let Some(device) =
                mount.device_file().and_then(|_| files::block_device_at(&mount.path).ok()?)
            {
                known.by_raw_device.entry(device).or_default().push(subject);
            }
        }
    }
    let (mut holders, mut seen) = (vec![Vec::new(); subjects.len()], HashSet::new());
    let mut add = |subject: usize, pid: u32, pod: Option<&str>, hold: Hold| {
        if seen.insert((subject, pid, hold.clone()))
            && let Some(list) = holders.get_mut(subject)
        {
            let (process, pod) = (processes::describe(pid), pod.map(str::to_owned));
            list.push(Holder { process, pod, hold });
        }
    };
    for namespace in namespaces.all.iter().filter(|_| !known.by_source.is_empty()) {
        let (index, pod) = (namespace.table.index(), namespaces.pods.of_namespace(namespace));
        let Some(&member) = namespace.pids.first() else { continue };
        for mount in namespace.table.iter() {
            let source = mount_source(mount);
            for subject in known.exposed_by(mount) {
                let originals = known.originals.get(&source).map_or(&[][..], Vec::as_slice);
                let original = originals.iter().find(|(original, _)| {
                    let relative = original.path.strip_prefix(root);
                    mount.path == original.path
                        || relative.is_ok_and(|rest| is_copy_of(mount, rest))
                });
                let hold = match original {
                    Some(_) if namespace.pids.contains(&1) => continue,
                    Some((_, parent)) if receives_propagation(index.parent(mount), *parent) => {
                        continue;
                    }
                    Some(_) => Hold::PrivateCopy,
                    None if namespace.pids.contains(&1) => Hold::HostMount,
                    // This is only a copy of one of the host's other mounts.
                    None if pod.is_none()
                        && host.at(&mount.path).any(|same| mount_source(same) == source) =>
                    {
                        continue;
                    }
                    None => Hold::Mount,
                };
                add(subject, member, pod, hold(mount.path.clone()));
            }
        }
        for opened in namespace.opened(&index).filter(|opened| opened.pid != std::process::id()) {
            let raw = opened.raw_device.and_then(|device| known.by_raw_device.get(&device));
            for &subject in known.exposed_by(opened.mount).iter().chain(raw.into_iter().flatten()) {
                add(subject, opened.pid, namespaces.pods.of(opened.pid), Hold::Open);
            }
        }
    }
    holders
}

/// Returns whether the mount's path ends in `in_kubelet`, less its top directories. A container may
/// mount kubelet's `pods` or `plugins` under any name, but the names below them are fixed.
fn is_copy_of(mount: &Mount, in_kubelet: &Path) -> bool {
    let skipped = if in_kubelet.starts_with(crate::directories::GLOBAL) { 3 } else { 1 };
    mount.path.ends_with(in_kubelet.iter().skip(skipped).collect::<PathBuf>())
}

/// Returns whether an unmount under `theirs` on the host propagates to `ours`.
fn receives_propagation(ours: Option<&Mount>, theirs: Option<&Mount>) -> bool {
    let (Some(ours), Some(group)) = (ours, theirs.and_then(|parent| parent.shared)) else {
        return false;
    };
    // A slave may receive propagation through a chain that no single table shows.
    ours.shared == Some(group) || !ours.masters.is_empty()
}
