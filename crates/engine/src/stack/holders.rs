//! This module finds what keeps a volume busy, and describes it so that a person can find it.

use std::fmt;
use std::path::PathBuf;

use holdfast_host::processes::{self, Process};
use holdfast_host::{BlockDevice, disk};

use crate::Result;

const MAX_SHOWN: usize = 6;

/// This line, in the `devices` section of a host's `lvm.conf`, hides volumes from the host's LVM.
pub const LVM_FILTER: &str = r#"global_filter = ["r|^/dev/loop|"]"#;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Holder {
    /// The process has the device open.
    Process(Process),
    /// The device is mounted. `elsewhere` is a process in the mount's namespace, if that is not
    /// ours.
    Mount { path: PathBuf, elsewhere: Option<Process> },
    /// Another device is stacked on the device.
    Device(PathBuf),
    /// A logical volume within the volume is active, and has this device-mapper name.
    LogicalVolume(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holders(Vec<Holder>);

impl Holders {
    /// Returns the mounts of these devices in every visible namespace.
    pub(crate) fn mounts_of(devices: &[BlockDevice]) -> Result<Self> {
        Self::find(devices, false)
    }

    /// Returns the mounts of these devices, and the processes and other devices that have them
    /// open.
    pub(crate) fn of(devices: &[BlockDevice]) -> Result<Self> {
        let mut holders = Self::find(devices, true)?;
        for device in devices {
            for upper in disk::resting_on(device)?.iter().filter(|upper| !devices.contains(upper)) {
                let name = disk::logical_volume_name(upper)?;
                let holder =
                    name.map_or_else(|| Holder::Device(upper.path()), Holder::LogicalVolume);
                if !holders.0.contains(&holder) {
                    holders.0.push(holder);
                }
            }
        }
        Ok(holders)
    }

    /// Returns whether any visible namespace has mounted the device's filesystem.
    pub(crate) fn is_filesystem_mounted(device: &BlockDevice) -> Result<bool> {
        let namespaces = processes::namespaces()?;
        let mut mounts = namespaces.iter().flat_map(|namespace| namespace.table.iter());
        Ok(mounts.any(|mount| mount.device == device.number))
    }

    fn find(devices: &[BlockDevice], with_processes: bool) -> Result<Self> {
        let (mut users, mut mounts) = (Vec::new(), Vec::new());
        for namespace in processes::namespaces()? {
            for device in devices {
                if with_processes {
                    users.extend(namespace.users_of(device).into_iter().map(Holder::Process));
                }
                for mount in namespace.table.iter().filter(|mount| mount.shows(device)) {
                    let elsewhere = if namespace.is_ours { None } else { namespace.member() };
                    mounts.push(Holder::Mount { path: mount.path.clone(), elsewhere });
                }
            }
        }
        users.append(&mut mounts);
        Ok(Self(users))
    }

    pub(crate) fn mounted_here(paths: impl Iterator<Item = PathBuf>) -> Self {
        Self(paths.map(|path| Holder::Mount { path, elsewhere: None }).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn has_mount_at(&self, wanted: &std::path::Path) -> bool {
        self.0.iter().any(|holder| matches!(holder, Holder::Mount { path, .. } if path == wanted))
    }
}

impl fmt::Display for Holders {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.0.is_empty() {
            return formatter.write_str(
                "its holder cannot be seen from here (`fuser -vm` on the host will name it)",
            );
        }
        let name = |Process { pid, command }: &Process| match processes::pod_of(*pid) {
            Some(uid) => {
                let pod = processes::pod_name(&uid).unwrap_or(uid);
                format!("process {pid} ({command:?}) of the Pod {pod:?}")
            }
            None => format!("process {pid} ({command:?})"),
        };
        let describe = |holder: &Holder| match holder {
            Holder::Process(process) => format!("{} has it open", name(process)),
            Holder::Mount { path, elsewhere: None } => format!("it is mounted at {path:?}"),
            Holder::Mount { path, elsewhere: Some(process) } => {
                let fix = match processes::pod_of(process.pid) {
                    Some(_) => {
                        " (if that comes from a hostPath volume, restart the Pod with \
                         mountPropagation: HostToContainer on it)"
                    }
                    None => "",
                };
                let process = name(process);
                format!("it is mounted at {path:?} in the mount namespace of {process}{fix}")
            }
            Holder::Device(path) => format!("the device {path:?} rests on it"),
            Holder::LogicalVolume(name) => format!(
                "the logical volume {name:?} within it is active (remove that with `dmsetup \
                 remove`, and see `holdfast doctor` for how to keep the host from activating it)"
            ),
        };
        let shown: Vec<_> = self.0.iter().take(MAX_SHOWN).map(describe).collect();
        formatter.write_str(&shown.join("; "))?;
        match self.0.len().saturating_sub(MAX_SHOWN) {
            0 => Ok(()),
            more => write!(formatter, "; and {more} more"),
        }
    }
}
