//! What other processes see and hold, as far as `/proc` shows them.
//!
//! Processes come and go, so one that cannot be read is passed over.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::mount_table::{Mount, MountTable};
use crate::step::step;
use crate::{BlockDevice, DeviceNumber, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub command: String,
}

/// A mount namespace, with the processes in it.
#[derive(Debug)]
pub struct Namespace {
    pub is_ours: bool,
    pub table: MountTable,
    pids: Vec<u32>,
}

/// Another process's mounts, compared with ours.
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

fn describe(pid: u32) -> Process {
    let command = fs::read(directory(pid).join("comm")).unwrap_or_default();
    Process { pid, command: String::from_utf8_lossy(&command).trim_end().to_owned() }
}

pub fn view_of(pid: u32) -> View {
    let Some(theirs) = namespace_of(&directory(pid)) else { return View::Hidden };
    if Some(theirs) == namespace_of(Path::new("/proc/self")) {
        return View::Same;
    }
    MountTable::read_from(&directory(pid).join("mountinfo")).map_or(View::Hidden, View::Other)
}

/// Every mount namespace that has a process which we can see, ours first.
pub fn namespaces() -> Result<Vec<Namespace>> {
    let root = Path::new("/proc");
    let mut members: HashMap<PathBuf, Vec<u32>> = HashMap::new();
    step("list the processes in", root, || {
        for entry in fs::read_dir(root)? {
            let pid = entry?.file_name().to_str().and_then(|name| name.parse().ok());
            if let Some((pid, namespace)) =
                pid.and_then(|pid| Some((pid, namespace_of(&directory(pid))?)))
            {
                members.entry(namespace).or_default().push(pid);
            }
        }
        Ok(())
    })?;
    let pids = namespace_of(&root.join("self")).and_then(|ours| members.remove(&ours));
    let ours =
        Namespace { is_ours: true, table: MountTable::read()?, pids: pids.unwrap_or_default() };
    let others = members.into_values().filter_map(|pids| {
        let read = |pid: &u32| MountTable::read_from(&directory(*pid).join("mountinfo")).ok();
        Some(Namespace { is_ours: false, table: pids.iter().find_map(read)?, pids })
    });
    Ok([ours].into_iter().chain(others).collect())
}

impl Namespace {
    /// A process by which a person can find this namespace.
    pub fn member(&self) -> Option<Process> {
        self.pids.first().copied().map(describe)
    }

    /// The processes that have the device, or anything on its filesystem, open.
    pub fn users_of(&self, device: &BlockDevice) -> Vec<Process> {
        let uses = |pid: &u32| self.uses(&directory(*pid), device);
        self.pids.iter().copied().filter(uses).map(describe).collect()
    }

    /// Goes by names and mount ids, since asking a dead network filesystem would hang.
    fn uses(&self, process: &Path, device: &BlockDevice) -> bool {
        let stands_on_it = ["cwd", "root", "exe"].iter().any(|link| {
            let path = fs::read_link(process.join(link)).unwrap_or_default();
            self.table.covering(&path).is_some_and(|mount| mount.device == device.number)
        });
        let is_the_device = |descriptor: &Path| {
            fs::metadata(descriptor).is_ok_and(|file| {
                file.file_type().is_block_device()
                    && DeviceNumber::from_raw(file.rdev()) == device.number
            })
        };
        let mut descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        stands_on_it
            || descriptors.any(|descriptor| {
                let info = process.join("fdinfo").join(descriptor.file_name());
                self.mount_of(&info).is_some_and(|mount| {
                    mount.device == device.number
                        || (mount.may_hold_devices() && is_the_device(&descriptor.path()))
                })
            })
    }

    fn mount_of(&self, descriptor_info: &Path) -> Option<&Mount> {
        let info = fs::read_to_string(descriptor_info).ok()?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?;
        self.table.by_id(id.trim().parse().ok()?)
    }
}
