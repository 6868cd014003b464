//! This module makes and removes mounts.
//!
//! A mount is built detached, where nobody sees it and a crash takes it away, and is
//! attached only when it is complete. Flags set after attaching would miss the copies
//! that propagation has made in other namespaces.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use holdfast_model::Filesystem;
use linux_raw_sys::general as abi;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::thread::LinkNameSpaceType;

use crate::step::{BUSY_TIMEOUT, poll, step, unless};
use crate::{BlockDevice, DeviceNumber, HostError, Result, sys};

/// A flag is a setting of one mount that is either on or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flag {
    ReadOnly,
    NoSetuid,
    NoDevices,
    NoExec,
    NoDirectoryAtime,
    NoSymlinks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atime {
    Never,
    Relative,
    Strict,
}

/// These are changes to one mount. A setting that is not named stays as the mount's source has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub flags: std::collections::BTreeMap<Flag, bool>,
    pub atime: Option<Atime>,
}

/// This option applies to the filesystem as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilesystemOption {
    pub key: String,
    pub value: Option<String>,
}

#[derive(Debug)]
pub struct DetachedMount {
    handle: OwnedFd,
    source: PathBuf,
}

impl DetachedMount {
    pub fn of_device(
        device: &BlockDevice,
        filesystem: Filesystem,
        options: &[FilesystemOption],
    ) -> Result<Self> {
        let source = device.path();
        // Copies of a volume share its UUID, and XFS would mount only one of them on a node.
        let always = if filesystem == Filesystem::Xfs { &["nouuid"][..] } else { &[] };
        let context = step("prepare to mount", &source, || {
            let context = rustix::mount::fsopen(filesystem.name(), FsOpenFlags::FSOPEN_CLOEXEC)
                .map_err(|errno| match errno {
                    Errno::NODEV => io::Error::other(format!(
                        "the kernel has no {filesystem}; load its module with `modprobe {filesystem}`"
                    )),
                    errno => errno.into(),
                })?;
            rustix::mount::fsconfig_set_string(&context, "source", &source)?;
            always.iter().try_for_each(|key| rustix::mount::fsconfig_set_flag(&context, *key))?;
            Ok(context)
        })?;
        let refused = |option: String, errno: Errno| HostError::MountOptionRefused {
            option,
            filesystem: filesystem.name(),
            reason: kernel_message(&context).unwrap_or_else(|| errno.to_string()),
        };
        for FilesystemOption { key, value } in options {
            match value {
                Some(value) => rustix::mount::fsconfig_set_string(&context, key, value),
                None => rustix::mount::fsconfig_set_flag(&context, key),
            }
            .map_err(|errno| refused(key.clone(), errno))?;
        }
        // The kernel validates some options only together, or only against the disk.
        let (needed, suspects): (Vec<_>, Vec<_>) =
            options.iter().cloned().partition(|option| matches!(&*option.key, "ro" | "norecovery"));
        let suspect = if suspects.is_empty() { &[][..] } else { &[Errno::INVAL] };
        let handle = step("mount", &source, || {
            let created = unless(suspect, rustix::mount::fsconfig_create(&context))?;
            let flags = FsMountFlags::FSMOUNT_CLOEXEC;
            let mount = |()| rustix::mount::fsmount(&context, flags, MountAttrFlags::empty());
            Ok(created.map(mount).transpose()?)
        })?;
        if let Some(handle) = handle {
            return Ok(Self { handle, source });
        }
        // A damaged filesystem gives the same error, but also without the options.
        Self::of_device(device, filesystem, &needed)?;
        let keys: Vec<_> = suspects.iter().map(|option| &*option.key).collect();
        Err(refused(keys.join(","), Errno::INVAL))
    }

    /// Binds `source`, without the mounts beneath it.
    pub fn bind(source: &Path) -> Result<Self> {
        let handle = step("bind", source, || clone_mount(source))?;
        Ok(Self { handle, source: source.to_owned() })
    }

    /// Works like [`Self::bind`], but in the mount namespace of another process.
    pub fn bind_for(pid: u32, source: &Path) -> Result<Self> {
        let handle = step("bind", source, || in_namespace_of(pid, || clone_mount(source)))?;
        Ok(Self { handle, source: source.to_owned() })
    }

    pub(crate) fn source(&self) -> &Path {
        &self.source
    }

    /// Returns a path by which another process can reach this mount.
    pub fn link(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.handle.as_raw_fd()).into()
    }

    /// Returns the device whose filesystem, or whose device file, this mount really shows.
    pub fn device(&self) -> Result<DeviceNumber> {
        let stat = step("look at", &self.source, || Ok(rustix::fs::fstat(&self.handle)?))?;
        let is_device = FileType::from_raw_mode(stat.st_mode) == FileType::BlockDevice;
        Ok(DeviceNumber::from_raw(if is_device { stat.st_rdev } else { stat.st_dev }))
    }

    pub(crate) fn with_root<T>(
        &self,
        action: &'static str,
        call: impl FnOnce(&File) -> io::Result<T>,
    ) -> Result<T> {
        step(action, &self.source, || {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            call(&rustix::fs::openat(&self.handle, ".", flags, Mode::empty())?.into())
        })
    }

    /// Sets the attributes, and makes the mount private. What a workload mounts inside its volume
    /// then reaches neither the staging path nor other workloads.
    pub fn set(&self, attributes: &Attributes) -> Result<()> {
        let (mut set, mut clear) = (0, 0);
        for (flag, on) in &attributes.flags {
            *(if *on { &mut set } else { &mut clear }) |= match flag {
                Flag::ReadOnly => abi::MOUNT_ATTR_RDONLY,
                Flag::NoSetuid => abi::MOUNT_ATTR_NOSUID,
                Flag::NoDevices => abi::MOUNT_ATTR_NODEV,
                Flag::NoExec => abi::MOUNT_ATTR_NOEXEC,
                Flag::NoDirectoryAtime => abi::MOUNT_ATTR_NODIRATIME,
                Flag::NoSymlinks => abi::MOUNT_ATTR_NOSYMFOLLOW,
            };
        }
        if let Some(atime) = attributes.atime {
            clear |= abi::MOUNT_ATTR__ATIME;
            set |= match atime {
                Atime::Never => abi::MOUNT_ATTR_NOATIME,
                Atime::Relative => abi::MOUNT_ATTR_RELATIME,
                Atime::Strict => abi::MOUNT_ATTR_STRICTATIME,
            };
        }
        let change = abi::mount_attr {
            attr_set: set.into(),
            attr_clr: clear.into(),
            propagation: abi::MS_PRIVATE.into(),
            userns_fd: 0,
        };
        step("set the mount flags (which needs Linux 5.14) of", &self.source, || {
            sys::set_mount_attributes(self.handle.as_fd(), &change)
        })
    }

    pub fn attach(self, target: &Path) -> Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        step("mount at", target, || {
            Ok(rustix::mount::move_mount(&self.handle, "", CWD, target, flags)?)
        })
    }
}

fn clone_mount(source: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    Ok(rustix::mount::open_tree(CWD, source, flags)?)
}

pub(crate) fn in_namespace_of<T: Send>(
    pid: u32,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    sys::in_namespace(&File::open(format!("/proc/{pid}/ns/mnt"))?, LinkNameSpaceType::Mount, work)
}

/// Returns what the kernel logged about a failed mount, without the severity prefix.
fn kernel_message(context: &OwnedFd) -> Option<String> {
    let mut buffer = [0; 512];
    let count = rustix::io::read(context, &mut buffer).ok()?;
    Some(String::from_utf8_lossy(buffer.get(2..count)?).trim().to_owned())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Unmounted {
    Yes,
    Busy,
}

/// Removes the top mount at `path`. It never unmounts lazily, since that would only hide a user.
pub fn unmount(path: &Path) -> Result<Unmounted> {
    step("unmount", path, || unmount_with_retries(path))
}

/// Works like [`unmount`], but in the mount namespace of another process.
pub fn unmount_for(pid: u32, path: &Path) -> Result<Unmounted> {
    step("unmount", path, || in_namespace_of(pid, || unmount_with_retries(path)))
}

/// Works like [`unmount_for`], but only if the path leads to this device's filesystem there. It may
/// not, since a process's mount table gives paths from its own root, and omits what covers a mount.
pub fn unmount_copy_for(pid: u32, path: &Path, device: DeviceNumber) -> Result<Unmounted> {
    step("unmount", path, || {
        in_namespace_of(pid, || {
            let is_the_copy = rustix::fs::lstat(path)?.st_dev == device.raw();
            if is_the_copy { unmount_with_retries(path) } else { Ok(Unmounted::Busy) }
        })
    })
}

fn unmount_with_retries(path: &Path) -> io::Result<Unmounted> {
    let attempt = || unless(&[Errno::BUSY], rustix::mount::unmount(path, UnmountFlags::NOFOLLOW));
    Ok(if poll(BUSY_TIMEOUT, attempt)?.is_some() { Unmounted::Yes } else { Unmounted::Busy })
}
