//! This module asks the kernel for the few mounts that lead to a path. Reading the whole table takes
//! longer with each mount on the node.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use linux_raw_sys::general as abi;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use rustix::io::Errno;

use super::{Mount, MountTable};
use crate::DeviceNumber;
use crate::step::unless;
use crate::sys::mounts::{self, MountStatus};

const BASICS: u32 =
    abi::STATMOUNT_SB_BASIC | abi::STATMOUNT_MNT_BASIC | abi::STATMOUNT_PROPAGATE_FROM;
const STRINGS: u32 = abi::STATMOUNT_MNT_ROOT
    | abi::STATMOUNT_MNT_POINT
    | abi::STATMOUNT_FS_TYPE
    | abi::STATMOUNT_MNT_OPTS;

/// Returns the mounts that lead to these paths, or `None` if the whole table is needed. That is so
/// on an older kernel, after any error, and for a path that has more than one mount on or beneath it.
pub(crate) fn around(paths: &[&Path]) -> Option<MountTable> {
    routes(paths, |path| directory_mount(path).and_then(|id| Some(mount_id(path)?.unwrap_or(id))))
}

/// Works like [`around`], but stops at the directories that hold the paths. That spares the search
/// for what lies beneath a mount, for which the kernel visits every mount.
pub(crate) fn above(paths: &[&Path]) -> Option<MountTable> {
    routes(paths, directory_mount)
}

fn routes(paths: &[&Path], last_mount: fn(&Path) -> Option<u64>) -> Option<MountTable> {
    let mut table = MountTable::default();
    for path in paths {
        let mut id = last_mount(path)?;
        let (mut mount, mut parent) = describe(id)?;
        if !path.starts_with(&mount.path)
            || (mount.path == *path && mounts::has_descendants(id).ok()?)
        {
            return None;
        }
        while table.by_id(mount.id).is_none() {
            let is_root = mount.path == Path::new("/");
            table.mounts.push(mount);
            if is_root {
                break;
            }
            id = parent;
            (mount, parent) = describe(id).filter(|(above, _)| above.path != *path)?;
        }
    }
    Some(table)
}

/// Returns the unique id of the mount that the directory of `path` lies in, or would if it existed.
fn directory_mount(path: &Path) -> Option<u64> {
    for directory in path.ancestors().skip(1) {
        let Some(id) = mount_id(directory)? else { continue };
        // The table knows no links. A directory that is a mount point is not entered, since its
        // filesystem may hang.
        if std::fs::canonicalize(directory).ok()? != directory
            || mount_id(directory.parent()?)? != Some(id)
        {
            return None;
        }
        return Some(id);
    }
    None
}

/// The inner option is `None` if the path does not exist.
fn mount_id(path: &Path) -> Option<Option<u64>> {
    // With these flags NFS and FUSE do not ask their servers.
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let wanted = StatxFlags::from_bits_retain(abi::STATX_MNT_ID_UNIQUE);
    match unless(&[Errno::NOENT], rustix::fs::statx(CWD, path, flags, wanted)).ok()? {
        Some(found) => (found.stx_mask & wanted.bits() != 0).then_some(Some(found.stx_mnt_id)),
        // A filesystem that is mounted there can give this error too, but not for such an open.
        None => {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let opened = rustix::fs::open(path, flags, Mode::empty());
            matches!(opened, Err(Errno::NOENT)).then_some(None)
        }
    }
}

/// Returns the mount as the table would show it, and the unique id of its parent.
fn describe(unique_id: u64) -> Option<(Mount, u64)> {
    let status = mounts::status(unique_id, BASICS | STRINGS).ok()?;
    let fields = status.has(BASICS).then_some(&status.fields)?;
    let path = |mask, offset| {
        let bytes = status.string(mask, offset).filter(|bytes| !bytes.is_empty())?;
        Some(OsStr::from_bytes(bytes.strip_suffix(b"//deleted").unwrap_or(bytes)).into())
    };
    let mut masters = vec![fields.mnt_master, fields.propagate_from];
    masters.retain(|group| *group != 0);
    masters.dedup();
    let filesystem = status.string(abi::STATMOUNT_FS_TYPE, fields.fs_type)?;
    let mount = Mount {
        id: fields.mnt_id_old.into(),
        parent: fields.mnt_parent_id_old.into(),
        device: DeviceNumber { major: fields.sb_dev_major, minor: fields.sb_dev_minor },
        root: path(abi::STATMOUNT_MNT_ROOT, fields.mnt_root)?,
        path: path(abi::STATMOUNT_MNT_POINT, fields.mnt_point)?,
        flags: flags(fields.mnt_attr),
        shared: Some(fields.mnt_peer_group).filter(|group| *group != 0),
        masters,
        filesystem: String::from_utf8_lossy(filesystem).into_owned(),
        filesystem_options: filesystem_options(&status),
    };
    Some((mount, fields.mnt_parent_id))
}

fn flags(attributes: u64) -> String {
    let has = |flag: u32| attributes & u64::from(flag) != 0;
    let words = [
        ("ro", has(abi::MOUNT_ATTR_RDONLY)),
        ("rw", !has(abi::MOUNT_ATTR_RDONLY)),
        ("nosuid", has(abi::MOUNT_ATTR_NOSUID)),
        ("nodev", has(abi::MOUNT_ATTR_NODEV)),
        ("noexec", has(abi::MOUNT_ATTR_NOEXEC)),
        ("noatime", has(abi::MOUNT_ATTR_NOATIME)),
        ("nodiratime", has(abi::MOUNT_ATTR_NODIRATIME)),
        ("relatime", !has(abi::MOUNT_ATTR__ATIME)),
        ("nosymfollow", has(abi::MOUNT_ATTR_NOSYMFOLLOW)),
        ("idmapped", has(abi::MOUNT_ATTR_IDMAP)),
    ];
    words
        .into_iter()
        .filter_map(|(word, is_on)| is_on.then_some(word))
        .collect::<Vec<_>>()
        .join(",")
}

/// Kernels before 6.11 give only whether the filesystem is read-only. Those show in no other
/// option that a filesystem has stopped.
fn filesystem_options(status: &MountStatus) -> String {
    let access = if status.fields.sb_flags & abi::MS_RDONLY == 0 { "rw" } else { "ro" };
    match status.string(abi::STATMOUNT_MNT_OPTS, status.fields.mnt_opts) {
        None | Some([]) => access.to_owned(),
        Some(own) => format!("{access},{}", String::from_utf8_lossy(own)),
    }
}
