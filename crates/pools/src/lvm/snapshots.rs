//! This module takes LVM snapshots. Device-mapper briefly freezes a mounted filesystem for each.
//!
//! A thin snapshot is a volume in its own right. A thick one ends with its origin and slows its
//! writes, so it is only temporary, and lasts while it is copied.

use holdfast_host::{BlockDevice, mapper};
use holdfast_model::{Provisioning, VolumeId, VolumeLayout};

use super::group::{Group, ON_DEMAND};
use super::metadata::GroupMetadata;
use super::space::Budget;
use super::{LvmPool, names};
use crate::{Allocator, Capture, PoolError, Result, Snapshotter};

/// Chunks are large enough that their table takes a small part of the space.
const CHUNK: &str = "--chunksize=64k";

pub(super) fn is_being_copied(metadata: &GroupMetadata, id: VolumeId) -> bool {
    metadata.volumes.keys().any(|name| names::is_snapshot_of(name, id))
}

pub(super) fn refuse_if_being_copied(metadata: &GroupMetadata, id: VolumeId) -> Result<()> {
    if is_being_copied(metadata, id) { Err(PoolError::BeingCopied) } else { Ok(()) }
}

/// Removes the temporary snapshot of `reader`. It holds the origin's data, so it is wiped like a
/// deleted volume.
pub(super) fn remove_temporary(group: &mut Group, reader: VolumeId) -> Result<()> {
    let Some((name, snapshot)) =
        group.metadata.volumes.iter().find(|(name, _)| names::is_snapshot_for(name, reader))
    else {
        return Ok(());
    };
    let (name, path) = (name.clone(), group.path_of(name));
    if snapshot.has_origin {
        group.change("lvconvert", &["--splitsnapshot", "--yes", &path])?;
    }
    group.deactivate(&name)?;
    group.change("lvrename", &[&path, &names::to_wipe(reader)])
}

impl Snapshotter for LvmPool {
    fn can_share(&self, source: VolumeId, layout: Option<VolumeLayout>) -> Result<bool> {
        let is_thin = |layout: VolumeLayout| {
            layout.provisioning == Provisioning::Thin && !layout.names_stripes()
        };
        Ok(self.require(&*self.metadata()?, source)?.is_thin && layout.is_none_or(is_thin))
    }

    fn prepare_capture(
        &self,
        source: VolumeId,
        new: VolumeId,
        volume: Option<(u64, VolumeLayout)>,
    ) -> Result<Capture<'_>> {
        let (size_bytes, layout) = volume.unwrap_or_default();
        let take = move || {
            self.with_group(|group| {
                let source_bytes = self.require(&group.metadata, source)?.size_bytes;
                let thin = VolumeLayout { provisioning: Provisioning::Thin, ..Default::default() };
                self.reserve_thin(group, size_bytes.max(source_bytes), thin)?;
                let (origin, name) = (group.path_of(&names::volume(source)), names::volume(new));
                let args = ["--snapshot", &origin, "--name", &name];
                group.change("lvcreate", &[&args, &ON_DEMAND[..]].concat())
            })
        };
        Ok(Capture {
            needs_freeze: false,
            take: Box::new(take),
            finish: Box::new(move || self.grow(new, size_bytes, size_bytes, layout)),
        })
    }

    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()> {
        let size_bytes = self.require(&*self.metadata()?, source)?.size_bytes;
        self.allocate_thick(new, size_bytes, size_bytes, VolumeLayout::default())
    }

    fn allocate_foreign_snapshot(&self, new: VolumeId, size_bytes: u64) -> Result<()> {
        self.allocate_thick(new, size_bytes, u64::MAX, VolumeLayout::default())
    }

    fn has_temporary_snapshots(&self) -> bool {
        true
    }

    fn take_temporary_snapshot(&self, source: VolumeId, reader: VolumeId) -> Result<BlockDevice> {
        mapper::load("snapshot")?;
        let name = names::snapshot(source, reader);
        self.with_group(|group| {
            refuse_if_being_copied(&group.metadata, source)?;
            // The snapshot has space for every chunk and its table entry, so it cannot overflow.
            let size_bytes = self.require(&group.metadata, source)?.size_bytes;
            let bytes = size_bytes.saturating_add(size_bytes >> 10).saturating_add(1 << 20);
            let linear = VolumeLayout { stripes: Some(1), ..VolumeLayout::default() };
            let placement =
                Budget::of(&self.spec, &group.metadata)?.place(bytes, u64::MAX, linear)?;
            let (origin, extents) =
                (group.path_of(&names::volume(source)), placement.extents.to_string());
            let args = ["--snapshot", &origin, "--name", &name, "--extents", &extents, CHUNK];
            group.place("lvcreate", &[&args, &ON_DEMAND[3..]].concat(), &placement)?;
            group.refresh()?;
            group.activate(&name)
        })
    }
}
