//! This module formats, checks and grows ext4.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use holdfast_model::Filesystem;
use rustix::fs::AtFlags;
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::{Superblock, Target, Unwritten};
use crate::mount::DetachedMount;
use crate::program::{MemoryFile, Program};
use crate::step::{step, unless};
use crate::{BlockDevice, HostError, Lock, Result, sys};

/// All features are listed, so that newer tools cannot turn on one that an older kernel lacks.
const FEATURES: &str = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,\
    flex_bg,sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";

pub(crate) const MKFS: Program = Program {
    name: "mkfs.ext4",
    package: "e2fsprogs",
    timeout: Duration::from_secs(600),
    good_statuses: &[0],
    environment: &[("MKE2FS_CONFIG", "/dev/null")],
    outlives_container: false,
};
/// Killing `e2fsck` or `resize2fs` in mid-write does harm, so their timeout catches only a true
/// hang. They can also need far more memory than the agent's container has.
pub(crate) const FSCK: Program = Program {
    outlives_container: true,
    name: "e2fsck",
    timeout: Duration::from_secs(24 * 3600),
    // Statuses 1 and 2 mean that it repaired something.
    good_statuses: &[0, 1, 2],
    ..MKFS
};
pub(crate) const RESIZE: Program = Program { name: "resize2fs", good_statuses: &[0], ..FSCK };

pub(super) fn make(target: &Target, bytes_per_inode: Option<u64>, lock: &Lock) -> Result<()> {
    let ratio = bytes_per_inode.unwrap_or(16 << 10).to_string();
    let run = |extended: &str| {
        let layout = ["-b", "4096", "-I", "256", "-i", &ratio, "-m", "0", "-O", FEATURES];
        let behaviour = ["-q", "-F", "-e", "remount-ro", "-E", extended];
        MKFS.run(&[&layout[..], &behaviour[..]].concat(), &target.path, lock)
    };
    match target.unwritten {
        Unwritten::Anything => return run("nodiscard,lazy_itable_init=1"),
        Unwritten::Noise => return run("nodiscard,lazy_itable_init=1,lazy_journal_init=1"),
        Unwritten::Zeros => {}
    }
    match run("nodiscard,assume_storage_prezeroed=1") {
        // e2fsprogs before 1.47 refuses that option, before it writes anything. The inode tables
        // are not left to the kernel, whose zeroing can punch holes.
        Err(HostError::ProgramFailed { output, .. }) if output.contains("Bad option") => {
            run("nodiscard,lazy_itable_init=0,lazy_journal_init=1")
        }
        outcome => outcome,
    }
}

pub(super) fn recognise(start: &[u8; 2048]) -> Option<Superblock> {
    const MAGIC: usize = 1024 + 0x38;
    const STATE: usize = 1024 + 0x3a;
    const STATE_HAS_ERRORS: u8 = 2;
    start[MAGIC..].starts_with(&[0x53, 0xef]).then_some(Superblock {
        filesystem: Filesystem::Ext4,
        has_errors: start[STATE] & STATE_HAS_ERRORS != 0,
    })
}

pub(super) fn can_grow_mounted() -> bool {
    rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE))
}

pub(super) fn grow(root: &File, bytes: u64) -> io::Result<()> {
    let block_bytes = rustix::fs::fstatvfs(root)?.f_bsize;
    sys::grow_ext4(root, bytes.checked_div(block_bytes).ok_or(Errno::INVAL)?)
}

/// Repairs what can be repaired without losing data, and fails on any other damage.
pub fn check(device: &BlockDevice, lock: &Lock) -> Result<()> {
    // Making lost+found would fail the check of a sound filesystem that is full.
    const SETTINGS: &[u8] = b"[problems]\n0x030004 = {\nforce_no = true\nno_ok = true\n}\n";
    let settings = step("configure the check of", &device.path(), || MemoryFile::with(SETTINGS))?;
    let path = settings.path();
    let fsck = Program { environment: &[("E2FSCK_CONFIG", &path)], ..FSCK };
    fsck.run(&["-f", "-p"], &device.path(), lock)
}

/// Grows a filesystem that has just been checked to the size of its device.
pub fn grow_unmounted(device: &BlockDevice, lock: &Lock) -> Result<()> {
    RESIZE.run(&[], &device.path(), lock)?;
    crate::files::sync(&device.path())
}

/// Removes `lost+found` if it is empty, since databases refuse to start in a directory that has it.
pub fn remove_empty_lost_and_found(mount: &DetachedMount) -> Result<()> {
    mount.with_root("remove lost+found from", |root| {
        let removed = rustix::fs::unlinkat(root, "lost+found", AtFlags::REMOVEDIR);
        unless(&[Errno::NOENT, Errno::NOTEMPTY, Errno::NOTDIR, Errno::PERM], removed).map(drop)
    })
}

/// Returns how many errors the kernel has met in a mounted filesystem since its last check.
pub fn error_count(device: &BlockDevice) -> Result<u64> {
    let path = Path::new("/sys/fs/ext4").join(&device.name).join("errors_count");
    step("read", &path, || {
        let text = unless(&[Errno::NOENT], std::fs::read_to_string(&path))?;
        text.map_or(Ok(0), |text| text.trim().parse().map_err(io::Error::other))
    })
}
