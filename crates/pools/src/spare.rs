//! A pool sets space and inodes aside, so that records can be written on a full filesystem.

use std::path::{Path, PathBuf};

use holdfast_host::{files, image};

use crate::Result;

const BYTES: u64 = 4 << 20;
const STEP_BYTES: u64 = 32 << 10;
const INODES: usize = 4;

fn inode_files(root: &Path) -> impl DoubleEndedIterator<Item = PathBuf> {
    (1..=INODES).map(|number| root.join(format!("spare-inode-{number}")))
}

/// Restores the spare space and inodes that have been spent, if the filesystem has them free.
pub(crate) fn keep(root: &Path) {
    let keep_bytes = || {
        let spare = root.join("spare");
        match image::inspect(&spare)? {
            Some(found) if found.length >= BYTES => Ok(()),
            Some(_) => image::reserve(&spare, BYTES),
            None => image::create(&spare).and_then(|()| image::reserve(&spare, BYTES)),
        }
    };
    // The last file is made last and spent first, so it stands for all of them.
    let keep_inodes = || match inode_files(root).next_back().map(|last| files::kind(&last)) {
        Some(Ok(Some(_))) => Ok(()),
        _ => inode_files(root).try_for_each(|file| files::make_marker(&file)),
    };
    if let Err(error) = keep_bytes().and(keep_inodes()) {
        tracing::debug!(%error, "no space is set aside for records");
    }
}

/// Releases spare space or a spare inode, whichever has run out, and returns whether there was any.
/// It releases little, since whoever filled the disk may take the rest. `may_take_inode` is only
/// for a write that frees an inode again, or that cannot go elsewhere.
pub(crate) fn spend(root: &Path, may_take_inode: bool) -> Result<bool> {
    let usage = files::usage(root)?;
    if usage.total_inodes > 0 && usage.available_inodes == 0 {
        for file in inode_files(root).rev().filter(|_| may_take_inode) {
            if files::kind(&file)?.is_some() {
                return Ok(files::remove_file(&file).map(|()| true)?);
            }
        }
        // XFS makes new inodes out of free bytes.
        if usage.available_bytes > BYTES {
            return Ok(false);
        }
    }
    let spare = root.join("spare");
    let length = image::inspect(&spare)?.map_or(0, |spare| spare.length);
    if length > 0 {
        image::set_length(&spare, length.saturating_sub(STEP_BYTES))?;
    }
    Ok(length > 0)
}
