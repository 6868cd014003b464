//! This module finds the parts of a volume that a copy can skip, where no holes show them.

use std::ops::Range;

use holdfast_host::filesystem;
use holdfast_host::mount::{DetachedMount, FilesystemOption};
use holdfast_model::{Access, Contents};

use crate::Result;
use crate::stack::filesystems;
use crate::store::Volume;

/// Smaller gaps cost less to read than to remember.
const MIN_GAP_BYTES: u64 = 1 << 20;

impl Volume {
    /// Returns the unused ranges in order. There are none unless the volume is blank, or its
    /// filesystem is known to be sound and cleanly unmounted.
    pub(crate) fn unused_ranges(&self) -> Result<Vec<Range<u64>>> {
        if !self.pool().needs_device_for_io() {
            return Ok(Vec::new());
        }
        // A blank volume shows only what earlier users of the disk left. If its start has data that
        // the record does not know of, the copy keeps that, and refuses to mount as the source
        // would.
        if let Contents::Blank { format_begun } = self.record.contents
            && (format_begun || !self.pool().holds_data(self.id())?)
        {
            return Ok(vec![0..self.record.size_bytes; 1]);
        }
        self.free_space(4096)
    }

    /// Returns what the filesystem does not use, in order and in whole multiples of `step`. If it is
    /// mounted, that holds only for what is not written from now on.
    pub(crate) fn free_space(&self, step: u64) -> Result<Vec<Range<u64>>> {
        let (Access::Filesystem(kind), Contents::Filesystem { .. }) =
            (self.record.access, self.record.contents)
        else {
            return Ok(Vec::new());
        };
        let (stack, header_bytes) = (self.open_stack()?, self.record.parameters.header_bytes());
        // Only an unlocked volume shows its filesystem, which must lie where the record says.
        if self.is_encrypted()
            && stack.top.size()?.checked_add(header_bytes) != Some(stack.base.size()?)
        {
            return Ok(Vec::new());
        }
        if filesystem::probe(&stack.top)?
            .is_none_or(|found| found.filesystem != kind || found.has_errors)
        {
            return Ok(Vec::new());
        }
        let map = |mount: &DetachedMount| filesystem::free_ranges(mount, MIN_GAP_BYTES);
        let free = match filesystems::mounted(&stack.top, Some(kind))? {
            // Its log may not have been replayed, and the map would then be out of date.
            Some(mount) if filesystem::is_read_only(&mount)? => Ok(Vec::new()),
            // XFS may show an extent as free for the moment in which it changes its owner.
            Some(mount) => map(&mount).and_then(|first| {
                filesystem::sync(&mount)?;
                Ok(common(&first, &map(&mount)?))
            }),
            // On a read-only device nothing can change the source of a copy, and the kernel refuses
            // a filesystem whose log has yet to be replayed: its map would be out of date.
            None => {
                let view = stack.read_only_view(self.record.sector_bytes)?;
                let read_only = [FilesystemOption { key: "ro".into(), value: None }];
                let free =
                    DetachedMount::of_device(&view, kind, &read_only).and_then(|mount| map(&mount));
                stack.detach_idle_views()?;
                free
            }
        };
        let free = free.unwrap_or_else(|error| {
            tracing::info!(volume = %self.id(), %error, "its free space is unknown, so all of it is read");
            Vec::new()
        });
        let inner = |gap: Range<u64>| {
            let gap = gap.start.checked_add(header_bytes)?..gap.end.checked_add(header_bytes)?;
            let end = gap.end.checked_sub(gap.end.checked_rem(step)?)?;
            Some(gap.start.checked_next_multiple_of(step)?..end).filter(|gap| !gap.is_empty())
        };
        Ok(free.into_iter().filter_map(inner).collect())
    }
}

/// Returns what two ordered lists of ranges both cover.
fn common(one: &[Range<u64>], other: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut both = Vec::new();
    for range in one {
        let rest = other.iter().skip(other.partition_point(|gap| gap.end <= range.start));
        let overlapping = rest.take_while(|gap| gap.start < range.end);
        both.extend(overlapping.map(|gap| gap.start.max(range.start)..gap.end.min(range.end)));
    }
    both
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_both_maps_show_as_free_is_free() {
        let both = super::common(&[0..10, 20..30, 40..50], &[5..22, 24..26, 30..40, 45..60]);
        assert_eq!(both, [5..10, 20..22, 24..26, 45..50]);
    }
}
