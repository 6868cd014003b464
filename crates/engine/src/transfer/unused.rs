//! This module finds the parts of a logical volume that a copy can skip. In a file, the holes show
//! them.

use std::ops::Range;

use holdfast_host::filesystem;
use holdfast_host::mount::{DetachedMount, FilesystemOption};
use holdfast_model::{Access, Contents};

use crate::Result;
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
        let (Access::Filesystem(kind), Contents::Filesystem { .. }) =
            (self.record.access, self.record.contents)
        else {
            return Ok(Vec::new());
        };
        let stack = self.open_stack()?;
        if filesystem::probe(&stack.top)?
            .is_none_or(|found| found.filesystem != kind || found.has_errors)
        {
            return Ok(Vec::new());
        }
        // On a read-only device nothing can change the source of a copy, and the kernel refuses a
        // filesystem whose log has yet to be replayed: its map would be out of date.
        let view = stack.read_only_view(self.record.sector_bytes)?;
        let read_only = [FilesystemOption { key: "ro".into(), value: None }];
        let free = DetachedMount::of_device(&view, kind, &read_only)
            .and_then(|mount| filesystem::free_ranges(&mount, MIN_GAP_BYTES));
        stack.detach_idle_views()?;
        Ok(free.unwrap_or_else(|error| {
            tracing::info!(volume = %self.id(), %error, "its free space is unknown, so all of it is read");
            Vec::new()
        }))
    }
}
