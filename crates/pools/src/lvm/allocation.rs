//! The logical volumes of an LVM pool's volumes.

use crate::Result;
use std::path::PathBuf;

use holdfast_host::files;
use holdfast_model::{NameKey, Provisioning, VolumeId, VolumeLayout};

use super::metadata::Logical;
use super::space::Budget;
use super::{LvmPool, backlog, group, names, snapshots};
use crate::{Allocator, Storage, Unsuitable};

/// This much of a new volume is zeroed, so that anything written there later can be told.
const HEAD_BYTES: usize = 128 << 10;

impl LvmPool {
    /// While it stands, nobody has had the volume, and reading it tells nothing. A thick one may
    /// hold what an earlier user of the disk left. LVM lists a thin one before its pool has it.
    fn unfinished_mark(&self, id: VolumeId) -> PathBuf {
        self.pending(&format!("{}.new", names::volume(id)))
    }

    fn while_unfinished(&self, id: VolumeId, make: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = self.unfinished_mark(id);
        files::make_mark(&mark)?;
        files::sync(&self.pending(""))?;
        make()?;
        files::remove_file(&mark)?;
        Ok(files::sync(&self.pending(""))?)
    }

    pub(super) fn allocate_thick(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        layout: VolumeLayout,
    ) -> Result<()> {
        self.while_unfinished(id, || {
            self.attempt(|group| {
                let placement = Budget::of(&self.spec, &group.metadata)?.place(
                    size_bytes,
                    limit_bytes,
                    layout,
                )?;
                group.create(&names::volume(id), &placement, layout.stripe_bytes)
            })?;
            self.erase(id)
        })
    }

    fn allocate_thin(&self, id: VolumeId, size_bytes: u64, layout: VolumeLayout) -> Result<()> {
        self.while_unfinished(id, || {
            self.attempt(|group| {
                self.back_thin(group, size_bytes, layout)?;
                group.create_thin(&names::volume(id), size_bytes)
            })
        })
    }
}

impl Allocator for LvmPool {
    fn storage(&self, id: VolumeId) -> Result<Option<Storage>> {
        let Some(Logical { size_bytes, is_thin, .. }) = self.find(&*self.metadata()?, id)? else {
            return Ok(None);
        };
        if !is_thin {
            return Ok(Some(Storage {
                size_bytes,
                allocated_bytes: Some(size_bytes),
                provisioning: Provisioning::Thick,
            }));
        }
        let status = self.mapping(id)?.map(|mapping| mapping.status()).transpose()?.flatten();
        let sectors = status.and_then(|status| status.split(' ').next()?.parse::<u64>().ok());
        let allocated_bytes = sectors.map(|sectors| sectors.saturating_mul(512));
        Ok(Some(Storage { size_bytes, allocated_bytes, provisioning: Provisioning::Thin }))
    }

    fn stored_ids(&self, key: Option<NameKey>) -> Result<Vec<VolumeId>> {
        let metadata = self.metadata()?;
        let ids = metadata.volumes.keys().filter_map(|name| names::id_of(name));
        Ok(ids.filter(|id| key.is_none_or(|key| id.key() == key)).collect())
    }

    fn describe_storage(&self, id: VolumeId) -> Result<String> {
        let path = format!("{}/{}", self.metadata()?.name, names::volume(id));
        Ok(format!("/dev/{path}, which `lvchange -ay -K {path}` activates"))
    }

    fn holds_data(&self, id: VolumeId) -> Result<bool> {
        if self.find(&*self.metadata()?, id)?.is_none()
            || files::kind(&self.unfinished_mark(id))?.is_some()
        {
            return Ok(false);
        }
        Ok(self.bring_up(id)?.0.starts_with_data(HEAD_BYTES)?)
    }

    fn allocate(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        layout: VolumeLayout,
    ) -> Result<u64> {
        match layout.provisioning {
            Provisioning::Thick => self.allocate_thick(id, size_bytes, limit_bytes, layout)?,
            Provisioning::Thin => self.allocate_thin(id, size_bytes, layout)?,
        }
        Ok(self.require(&*self.metadata()?, id)?.size_bytes)
    }

    fn grow(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        layout: VolumeLayout,
    ) -> Result<u64> {
        self.attempt(|group| {
            let (volume, path) =
                (self.require(&group.metadata, id)?, group.path_of(&names::volume(id)));
            snapshots::refuse_if_cut(&group.metadata, id)?;
            let more = size_bytes.saturating_sub(volume.size_bytes);
            // Sizes are given whole, so that a layout that is out of date cannot make it grow twice.
            if more > 0 && volume.is_thin {
                self.back_thin(group, more, layout)?;
                group.change("lvextend", &["--size", &format!("{size_bytes}b"), &path])?;
            } else if more > 0 {
                let most = limit_bytes.saturating_sub(volume.size_bytes);
                let placement =
                    Budget::of(&self.spec, &group.metadata)?.place(more, most, layout)?;
                let extents = group
                    .metadata
                    .extents(volume.size_bytes)
                    .saturating_add(placement.extents)
                    .to_string();
                let stripe_size = layout
                    .stripe_bytes
                    .filter(|_| placement.stripes > 1)
                    .map(|bytes| format!("--stripesize={bytes}b"));
                let words: Vec<_> = [path.as_str(), "--extents", &extents]
                    .into_iter()
                    .chain(stripe_size.as_deref())
                    .collect();
                group.place("lvextend", &words, &placement)?;
            }
            Ok(self.require(&group.metadata, id)?.size_bytes)
        })
    }

    /// LVM grows a volume in one step, and a part that a workload may have seen is never cut off.
    fn undo_growth(&self, _: VolumeId, _: u64) -> Result<()> {
        Ok(())
    }

    fn check_room_to_thicken(&self, id: VolumeId) -> Result<()> {
        if self.require(&*self.metadata()?, id)?.is_thin {
            Err(Unsuitable::ThinToThick.into())
        } else {
            Ok(())
        }
    }

    fn thicken(&self, id: VolumeId) -> Result<()> {
        self.check_room_to_thicken(id)
    }

    fn free(&self, id: VolumeId, is_blank: bool) -> Result<()> {
        let (mut group, name) = (self.group()?, names::volume(id));
        // Its record goes next, so only LVM's own word that there is no storage will do.
        if !group.metadata.volumes.contains_key(&name) {
            group.refresh()?;
        }
        snapshots::end_cut(&mut group, id)?;
        let freed = match group.metadata.volumes.get(&name) {
            None => Ok(()),
            Some(volume) if volume.is_thin => backlog::remove_thin(&mut group, &name),
            Some(_) if is_blank => group.remove(&name),
            Some(_) => group.deactivate(&name).and_then(|()| {
                group.change("lvrename", &[&group.path_of(&name), &names::to_wipe(id)])
            }),
        };
        if group.metadata.volumes.contains_key(&name) || group::was_interrupted(&self.root)? {
            freed?;
        }
        if let Err(error) = backlog::clear(&mut group) {
            tracing::warn!(pool = self.spec.name, %error, "deleted thin volumes still take space");
        }
        Ok(files::remove_file(&self.unfinished_mark(id))?)
    }

    fn rename(&self, id: VolumeId, new: VolumeId) -> Result<()> {
        let (mut group, name) = (self.group()?, names::volume(id));
        group.refresh()?;
        if group.metadata.volumes.contains_key(&name) {
            group.deactivate(&name)?;
            group.change("lvrename", &[&group.path_of(&name), &names::volume(new)])?;
        }
        Ok(())
    }

    fn erase(&self, id: VolumeId) -> Result<()> {
        let (device, volume) = self.bring_up(id)?;
        Ok(if volume.is_thin { device.discard() } else { device.zero(0, HEAD_BYTES as u64) }?)
    }
}
