//! Who uses each of many mounts, found in one pass over the node.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use holdfast_host::mount_table::{Index, Mount};
use holdfast_host::processes::{self, Process};
use holdfast_host::{DeviceNumber, files};

use crate::reconstruction::{Place, place};
use crate::scene::Scene;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Hold {
    Open,
    Mount(PathBuf),
    /// A copy of the host's mount that its unmount would not take along.
    PrivateCopy(PathBuf),
    /// Elsewhere in the host's namespace.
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

/// The subjects, by what their mounts show.
#[derive(Default)]
struct Subjects<'a> {
    by_place: HashMap<Place<'a>, Vec<usize>>,
    by_raw_device: HashMap<DeviceNumber, Vec<usize>>,
    /// Each mount's parent, by the mount's place.
    originals: HashMap<Place<'a>, Vec<(&'a Mount, Option<&'a Mount>)>>,
}

impl Subjects<'_> {
    fn shown_by(&self, mount: &Mount) -> impl Iterator<Item = usize> {
        mount
            .root
            .ancestors()
            .filter_map(|root| self.by_place.get(&(mount.device, root)))
            .flatten()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
    }
}

/// Each subject is the mount points of one thing in the host's table. Those mounts, and the copies
/// that come and go with them, hold nothing.
pub fn find(
    scene: &Scene,
    host: &Index,
    root: &Path,
    subjects: &[Vec<PathBuf>],
) -> Vec<Vec<Holder>> {
    let mut known = Subjects::default();
    for (subject, paths) in subjects.iter().enumerate() {
        for mount in paths.iter().flat_map(|path| host.at(path)) {
            known.by_place.entry(place(mount)).or_default().push(subject);
            known.originals.entry(place(mount)).or_default().push((mount, host.parent(mount)));
            if let Some(device) =
                mount.device_file().and_then(|_| files::block_device_at(&mount.path).ok()?)
            {
                known.by_raw_device.entry(device).or_default().push(subject);
            }
        }
    }
    let (mut holders, mut seen) = (vec![Vec::new(); subjects.len()], HashSet::new());
    let mut add = |subject: usize, pid: u32, pod: Option<&str>, hold: Hold| {
        if let Some(list) =
            holders.get_mut(subject).filter(|_| seen.insert((subject, pid, hold.clone())))
        {
            list.push(Holder {
                process: processes::describe(pid),
                pod: pod.map(str::to_owned),
                hold,
            });
        }
    };
    for namespace in scene.namespaces.iter().filter(|_| !known.by_place.is_empty()) {
        let (index, pod) = (namespace.table.index(), scene.pods.of_namespace(namespace));
        let Some(&member) = namespace.pids.first() else { continue };
        for mount in namespace.table.iter() {
            for subject in known.shown_by(mount) {
                let originals = known.originals.get(&place(mount)).map_or(&[][..], Vec::as_slice);
                let original = originals.iter().find(|(original, _)| {
                    mount.path == original.path
                        || original
                            .path
                            .strip_prefix(root)
                            .is_ok_and(|rest| is_copy_of(mount, rest))
                });
                let hold = match original {
                    Some(_) if namespace.pids.contains(&1) => continue,
                    Some((_, parent)) if follows(index.parent(mount), *parent) => continue,
                    Some(_) => Hold::PrivateCopy,
                    None if namespace.pids.contains(&1) => Hold::HostMount,
                    // The host's other mounts, again.
                    None if pod.is_none()
                        && host.at(&mount.path).any(|same| place(same) == place(mount)) =>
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
            for subject in known.shown_by(opened.mount).chain(raw.into_iter().flatten().copied()) {
                add(subject, opened.pid, scene.pods.of(opened.pid), Hold::Open);
            }
        }
    }
    holders
}

/// A container may have kubelet's `pods` or `plugins` under any name, but not what lies in them.
fn is_copy_of(mount: &Mount, in_kubelet: &Path) -> bool {
    let skipped = if in_kubelet.starts_with(crate::directories::GLOBAL) { 3 } else { 1 };
    mount.path.ends_with(in_kubelet.iter().skip(skipped).collect::<PathBuf>())
}

/// Whether what is unmounted under `theirs` on the host goes from under `ours` too.
fn follows(ours: Option<&Mount>, theirs: Option<&Mount>) -> bool {
    let (Some(ours), Some(group)) = (ours, theirs.and_then(|parent| parent.shared)) else {
        return false;
    };
    // A slave may receive through a chain that no one table shows.
    ours.shared == Some(group) || !ours.masters.is_empty()
}
