//! This module formats and grows XFS. Mounting replays its log, and nothing here repairs it.

use std::fs::File;
use std::io;
use std::time::Duration;

use holdfast_model::Filesystem;
use rustix::io::Errno;

use super::{Superblock, Target, Unwritten};
use crate::program::Program;
use crate::{HostError, Lock, Result, sys};

pub(crate) const MKFS: Program = Program {
    name: "mkfs.xfs",
    package: "xfsprogs",
    timeout: Duration::from_secs(600),
    good_statuses: &[0],
    environment: &[],
    outlives_container: false,
};

/// These options turn off features that newer tools enable and Linux 5.14 lacks. The newest is
/// last. A tool that does not know an option refuses it before it writes anything.
const TOO_NEW: [[&str; 2]; 4] =
    [["-i", "nrext64=0"], ["-i", "exchange=0"], ["-n", "parent=0"], ["-m", "metadir=0"]];

pub(super) fn make(target: &Target, lock: &Lock) -> Result<()> {
    // 4 KiB sectors mount on a disk of either sector size.
    let always = ["-q", "-K", "-s", "size=4096", "-m", "bigtime=1,inobtcount=1,reflink=1,rmapbt=0"];
    // Data that an earlier user left on the disk may look like a filesystem.
    let force = if target.unwritten == Unwritten::Zeros { &[][..] } else { &["-f"] };
    let mut known = &TOO_NEW[..];
    loop {
        let outcome =
            MKFS.run(&[&always[..], force, known.as_flattened()].concat(), &target.path, lock);
        match (&outcome, known.split_last()) {
            (Err(HostError::ProgramFailed { output, .. }), Some((_, older)))
                if output.contains("unknown option") =>
            {
                known = older;
            }
            _ => return outcome,
        }
    }
}

pub(super) fn recognise(start: &[u8]) -> Option<Superblock> {
    let superblock = Superblock { filesystem: Filesystem::Xfs, has_errors: false };
    start.starts_with(b"XFSB").then_some(superblock)
}

pub(super) fn grow(root: &File, bytes: u64) -> io::Result<()> {
    let geometry = sys::xfs_geometry(root)?;
    let blocks = bytes.checked_div(geometry.block_bytes.into()).ok_or(Errno::INVAL)?;
    if blocks <= geometry.data_blocks {
        return Ok(());
    }
    sys::grow_xfs(root, blocks, geometry.inode_percent)
}
