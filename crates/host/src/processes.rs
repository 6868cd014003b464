//! This module reads from `/proc` which mounts other processes see, and which files they have open.
//!
//! Processes come and go, so one that cannot be read is skipped.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::mount::in_namespace_of;
use crate::mount_table::{Index, Mount, MountTable, lookup};
use crate::{BlockDevice, DeviceNumber, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub command: String,
}

/// This is a mount namespace, with the processes in it.
#[derive(Debug)]
pub struct Namespace {
    pub is_ours: bool,
    pub table: MountTable,
    pub pids: Vec<u32>,
}

/// A view compares another process's mounts with ours.
#[derive(Debug)]
pub enum View {
    Same,
    Other(MountTable),
    /// The process is in a PID namespace that ours does not contain, or has ended.
    Hidden,
}

fn directory(pid: u32) -> PathBuf {
    Path::new("/proc").join(pid.to_string())
}

fn namespace_of(process: &Path) -> Option<PathBuf> {
    fs::read_link(process.join("ns/mnt")).ok()
}

/// Returns a name that only processes which see the same process ids share.
pub fn id_space() -> Option<String> {
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", crate::boot_id().ok()?, namespace.display()))
}

pub fn has_ended(pid: u32) -> bool {
    let pid = i32::try_from(pid).ok().and_then(rustix::process::Pid::from_raw);
    pid.is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
}

pub fn describe(pid: u32) -> Process {
    let command = fs::read(directory(pid).join("comm")).unwrap_or_default();
    Process { pid, command: String::from_utf8_lossy(&command).trim_end().to_owned() }
}

pub fn view_of(pid: u32) -> View {
    view_by(pid, || None)
}

/// Works like [`view_of`], with a table as from [`MountTable::around`].
pub fn view_around(pid: u32, paths: &[&Path]) -> View {
    view_by(pid, || look_up_for(pid, || lookup::around(paths)))
}

/// Works like [`view_of`], with a table as from [`MountTable::above`].
pub fn view_above(pid: u32, paths: &[&Path]) -> View {
    view_by(pid, || look_up_for(pid, || lookup::above(paths)))
}

fn look_up_for(
    pid: u32,
    look_up: impl FnOnce() -> Option<MountTable> + Send,
) -> Option<MountTable> {
    // A process with a root of its own knows its namespace's mounts by other paths.
    let has_the_root = fs::read_link(directory(pid).join("root")).ok()? == Path::new("/");
    in_namespace_of(pid, || Ok(look_up())).ok()?.filter(|_| has_the_root)
}

fn view_by(pid: u32, look_up: impl FnOnce() -> Option<MountTable>) -> View {
    let Some(theirs) = namespace_of(&directory(pid)) else { return View::Hidden };
    if Some(theirs) == namespace_of(Path::new("/proc/self")) {
        return View::Same;
    }
    let read = || MountTable::read_from(&directory(pid).join("mountinfo")).ok();
    look_up().or_else(read).map_or(View::Hidden, View::Other)
}

pub fn all() -> Result<Vec<u32>> {
    crate::files::list_parsed(Path::new("/proc"), |name| name.parse().ok())
}

/// Returns the UID of the Kubernetes Pod that the process belongs to.
pub fn pod_of(pid: u32) -> Option<String> {
    pod_in(&String::from_utf8_lossy(&fs::read(directory(pid).join("cgroup")).ok()?))
}

/// Kubelet names a Pod's cgroup after its UID, in a spelling that depends on the cgroup driver.
fn pod_in(cgroups: &str) -> Option<String> {
    cgroups.rsplit(['/', '\n']).find_map(|part| {
        let (_, uid) = part.trim_end_matches(".slice").rsplit_once("pod")?;
        let uid = uid.split([':', '.']).next()?.replace('_', "-");
        let is_uid =
            uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_uid.then_some(uid)
    })
}

/// Returns the Pod's `NAMESPACE/NAME`, from the directory that kubelet keeps its logs in.
pub fn pod_name(uid: &str) -> Option<String> {
    fs::read_dir("/proc/1/root/var/log/pods").ok()?.flatten().find_map(|entry| {
        let name = entry.file_name();
        let (namespace, rest) = name.to_str()?.split_once('_')?;
        Some(format!("{namespace}/{}", rest.strip_suffix(uid)?.strip_suffix('_')?))
    })
}

/// Returns every mount namespace that has a visible process, ours first.
pub fn namespaces() -> Result<Vec<Namespace>> {
    let mut members: HashMap<PathBuf, Vec<u32>> = HashMap::new();
    for pid in all()? {
        if let Some(namespace) = namespace_of(&directory(pid)) {
            members.entry(namespace).or_default().push(pid);
        }
    }
    let pids = namespace_of(Path::new("/proc/self")).and_then(|ours| members.remove(&ours));
    let ours =
        Namespace { is_ours: true, table: MountTable::read()?, pids: pids.unwrap_or_default() };
    let others = members.into_values().filter_map(|pids| {
        let read = |pid: &u32| MountTable::read_from(&directory(*pid).join("mountinfo")).ok();
        Some(Namespace { is_ours: false, table: pids.iter().find_map(read)?, pids })
    });
    Ok([ours].into_iter().chain(others).collect())
}

impl Namespace {
    /// Returns a process by which an operator can find this namespace.
    pub fn member(&self) -> Option<Process> {
        self.pids.first().copied().map(describe)
    }

    /// Returns the processes that have the device, or anything on its filesystem, open.
    pub fn users_of(&self, device: &BlockDevice) -> Vec<Process> {
        let is_it = |opened: &Opened| {
            opened.mount.device == device.number || opened.raw_device == Some(device.number)
        };
        let mut pids: Vec<_> =
            self.opened(&self.table.index()).filter(is_it).map(|opened| opened.pid).collect();
        pids.dedup();
        pids.into_iter().map(describe).collect()
    }

    /// Returns the open files, working directories, roots and executables of the namespace's
    /// processes, grouped by process. `mounts` is the index of its table.
    pub fn opened<'a>(&self, mounts: &Index<'a>) -> impl Iterator<Item = Opened<'a>> {
        self.pids.iter().flat_map(|pid| opened_by(*pid, mounts))
    }
}

pub struct Opened<'a> {
    pub pid: u32,
    pub mount: &'a Mount,
    /// This is set if the file is a block device.
    pub raw_device: Option<DeviceNumber>,
}

/// Uses only paths and mount ids, since a `stat` on a dead network filesystem would hang.
fn opened_by<'a>(pid: u32, mounts: &Index<'a>) -> Vec<Opened<'a>> {
    let process = directory(pid);
    let linked = ["cwd", "root", "exe"].iter().filter_map(|link| {
        let mount = mounts.covering(&fs::read_link(process.join(link)).ok()?)?;
        Some(Opened { pid, mount, raw_device: None })
    });
    let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    let files = descriptors.filter_map(|descriptor| {
        // Most descriptors are sockets and pipes.
        fs::read_link(descriptor.path()).ok().filter(|target| target.is_absolute())?;
        let info = fs::read_to_string(process.join("fdinfo").join(descriptor.file_name())).ok()?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?;
        let mount = mounts.by_id(id.trim().parse().ok()?)?;
        let file = mount.may_hold_devices().then(|| fs::metadata(descriptor.path()).ok()).flatten();
        let device = file.filter(|file| file.file_type().is_block_device());
        let raw_device = device.map(|file| DeviceNumber::from_raw(file.rdev()));
        Some(Opened { pid, mount, raw_device })
    });
    linked.chain(files).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver() {
        let uid = "0f8fad5b-d9cb-469f-a165-70867728950e";
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for cgroups in [
            format!("3:cpu:/kubepods/pod{uid}/abc\n0::/\n"),
            format!("0::/../../kubepods-burstable.slice/{slice}/cri-containerd-abc.scope\n"),
            format!("0::/system.slice/containerd.service/{slice}:cri-containerd:abc\n"),
        ] {
            assert_eq!(pod_in(&cgroups).as_deref(), Some(uid), "{cgroups}");
        }
        assert_eq!(pod_in("0::/kubepods.slice/podman.service\n"), None);
    }
}
