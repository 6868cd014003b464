//! LVM's snapshots. Device-mapper freezes a mounted filesystem for the instant that each takes.
//!
//! A thin one is a volume in its own right. A thick one ends with its origin and slows its
//! writes, so it is only a *cut*: a still view that lasts while it is copied.

use holdfast_host::{BlockDevice, mapper};
use holdfast_model::{Provisioning, Shape, VolumeId};

use super::group::{Group, ON_DEMAND};
use super::layout::Layout;
use super::space::Budget;
use super::{LvmPool, names};
use crate::{Allocator, Capture, PoolError, Result, Snapshotter};

/// Large enough that the table of chunks is a small part of the space.
const CHUNK: &str = "--chunksize=64k";

pub(super) fn is_cut(layout: &Layout, id: VolumeId) -> bool {
    layout.volumes.keys().any(|name| names::is_cut_of(name, id))
}

pub(super) fn refuse_if_cut(layout: &Layout, id: VolumeId) -> Result<()> {
    if is_cut(layout, id) { Err(PoolError::BeingCopied) } else { Ok(()) }
}

/// Its space holds what the origin held, so it is wiped like a deleted volume's.
pub(super) fn end_cut(group: &mut Group, reader: VolumeId) -> Result<()> {
    let Some((name, cut)) =
        group.layout.volumes.iter().find(|(name, _)| names::is_cut_for(name, reader))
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
    fn can_share(&self, source: VolumeId, shape: Option<Shape>) -> Result<bool> {
        let is_thin =
            |shape: Shape| shape.provisioning == Provisioning::Thin && !shape.names_stripes();
        Ok(self.require(&*self.layout()?, source)?.is_thin && shape.is_none_or(is_thin))
    }

    fn prepare_capture(
        &self,
        source: VolumeId,
        new: VolumeId,
        volume: Option<(u64, Shape)>,
    ) -> Result<Capture<'_>> {
        let (size_bytes, shape) = volume.unwrap_or_default();
        let take = move || {
            self.attempt(|group| {
                let least = self.require(&group.layout, source)?.size_bytes;
                self.back_thin(
                    group,
                    size_bytes.max(least),
                    Shape { provisioning: Provisioning::Thin, ..Shape::default() },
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
            finish: Box::new(move || self.grow(new, size_bytes, size_bytes, shape)),
        })
    }

    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()> {
        let size_bytes = self.require(&*self.layout()?, source)?.size_bytes;
        self.allocate_thick(new, size_bytes, size_bytes, Shape::default())
    }

    fn can_cut(&self) -> bool {
        true
    }

    fn cut(&self, source: VolumeId, reader: VolumeId) -> Result<BlockDevice> {
        mapper::load("snapshot")?;
        let name = names::cut(source, reader);
        self.attempt(|group| {
            refuse_if_cut(&group.layout, source)?;
            // Room for every chunk and its entry in the table, so it cannot overflow.
            let size_bytes = self.require(&group.layout, source)?.size_bytes;
            let bytes = size_bytes.saturating_add(size_bytes >> 10).saturating_add(1 << 20);
            let linear = Shape { stripes: Some(1), ..Shape::default() };
            let placement =
                Budget::of(&self.spec, &group.layout)?.place(bytes, u64::MAX, linear)?;
            let (origin, extents) =
                (group.path_of(&names::volume(source)), placement.extents.to_string());
            let words = ["--snapshot", &origin, "--name", &name, "--extents", &extents, CHUNK];
            group.place("lvcreate", &[&words, &ON_DEMAND[3..]].concat(), &placement)?;
            group.refresh()?;
            group.activate(&name)
        })
    }
}
