//! This module finds the parts of its device that a filesystem does not use.

use std::ops::Range;

use crate::Result;
use crate::mount::DetachedMount;
use crate::sys::{self, MappedExtent};

const HAS_SPECIAL_OWNER: u32 = 0x10;
const IS_LAST: u32 = 0x20;
const OWNER_IS_FREE_SPACE: u64 = 1;

/// Returns the free ranges of at least `min_bytes`, in order.
pub fn free_ranges(mount: &DetachedMount, min_bytes: u64) -> Result<Vec<Range<u64>>> {
    mount.with_root("map the free space of", |root| {
        let (mut free, mut after) = (Vec::new(), MappedExtent::default());
        loop {
            let extents = sys::map_extents(root, after)?;
            let is_free = |extent: &&MappedExtent| {
                extent.flags & HAS_SPECIAL_OWNER != 0
                    && extent.owner == OWNER_IS_FREE_SPACE
                    && extent.length >= min_bytes
            };
            for extent in extents.iter().filter(is_free) {
                free.push(extent.start..extent.start.saturating_add(extent.length));
            }
            match extents.last() {
                Some(last) if last.flags & IS_LAST == 0 && last.start > after.start => {
                    after = *last
                }
                _ => return Ok(free),
            }
        }
    })
}
