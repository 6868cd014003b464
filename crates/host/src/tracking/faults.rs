//! This module makes another process's tracking miss writes, for tests.

use std::{fs, io};

use super::bitmap::Bitmaps;
use crate::sys::bpf;

/// Runs `work` while the programs of the process `pid` neither mark nor count. With `is_for_good`
/// they never do so again. Returns how many watches were affected.
pub fn blind(pid: u32, is_for_good: bool, work: impl FnOnce()) -> io::Result<usize> {
    let mut removed = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
        let text = fs::read_to_string(entry?.path()).unwrap_or_default();
        let id = text.lines().find_map(|line| line.strip_prefix("map_id:")?.trim().parse().ok());
        let Some(Ok(bitmaps)) = id.map(bpf::open_map).transpose()?.map(Bitmaps::of) else {
            continue;
        };
        if let Some(key) = bitmaps.keys()?.pop()
            && let Some(bitmap) = bitmaps.get(key)?
        {
            bitmaps.remove(key)?;
            removed.push((bitmaps, key, bitmap));
        }
    }
    work();
    for (bitmaps, key, bitmap) in removed.iter().filter(|_| !is_for_good) {
        bitmaps.insert(*key, bitmap)?;
    }
    Ok(removed.len())
}
