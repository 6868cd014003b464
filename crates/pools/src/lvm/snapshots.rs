//! LVM's snapshots. Device-mapper freezes a mounted filesystem for the instant that each takes.
//!
//! A thin one is a volume in its own right. A thick one ends with its origin and slows its
//! writes, so it is only a *cut*: a still view that lasts while it is copied.

use holdfast_host::{BlockDevice, mapper};
use holdfast_model::{Provisioning, VolumeId, VolumeLayout};

use super::group::{Group, ON_DEMAND};
use super::metadata::GroupMetadata;
use super::space::Budget;
use super::{LvmPool, names};
use crate::{Allocator, Capture, PoolError, Result, Snapshotter};

/// Large enough that the table of chunks is a small part of the space.
const CHUNK: &str = "--chunksize=64k";

pub(super) fn is_cut(metadata: &GroupMetadata, id: VolumeId) -> bool {
    metadata.volumes.keys().any(|name| names::is_cut_of(name, id))
}

pub(super) fn refuse_if_cut(metadata: &GroupMetadata, id: VolumeId) -> Result<()> {
    if is_cut(metadata, id) { Err(PoolError::BeingCopied) } else { Ok(()) }
}

/// Its space holds what the origin held, so it is wiped like a deleted volume's.
pub(super) fn end_cut(group: &mut Group, reader: VolumeId) -> Result<()> {
    let Some((name, cut)) =
        group.metadata.volumes.iter().find(|(name, _)| names::is_cut_for(name, reader))
    else {
        return Ok(());
    };
    let (name, path) = (name.clone(), group.path_of(name));
    if cut.has_origin {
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
            self.attempt(|group| {
                let least = self.require(&group.metadata, source)?.size_bytes;
                self.back_thin(
                    group,
                    size_bytes.max(least),
                    VolumeLayout { provisioning: Provisioning::Thin, ..VolumeLayout::default() },
                )?;
                let (origin, name) = (group.path_of(&names::volume(source)), names::volume(new));
                group.change(
                    "lvcreate",
                    &[&["--snapshot", &origin, "--name", &name], &ON_DEMAND[..]].concat(),
                )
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

    fn has_temporary_snapshots(&self) -> bool {
        true
    }

    fn take_temporary_snapshot(&self, source: VolumeId, reader: VolumeId) -> Result<BlockDevice> {
        mapper::load("snapshot")?;
        let name = names::cut(source, reader);
        self.attempt(|group| {
            refuse_if_cut(&group.metadata, source)?;
            // Room for every chunk and its entry in the table, so it cannot overflow.
            let size_bytes = self.require(&group.metadata, source)?.size_bytes;
            let bytes = size_bytes.saturating_add(size_bytes >> 10).saturating_add(1 << 20);
            let linear = VolumeLayout { stripes: Some(1), ..VolumeLayout::default() };
            let placement =
                Budget::of(&self.spec, &group.metadata)?.place(bytes, u64::MAX, linear)?;
            let (origin, extents) =
                (group.path_of(&names::volume(source)), placement.extents.to_string());
            let words = ["--snapshot", &origin, "--name", &name, "--extents", &extents, CHUNK];
            group.place("lvcreate", &[&words, &ON_DEMAND[3..]].concat(), &placement)?;
            group.refresh()?;
            group.activate(&name)
        })
    }
}
