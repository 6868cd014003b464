//! This module creates, grows and removes the logical volumes of an LVM pool.

use std::path::PathBuf;

use holdfast_host::files;
use holdfast_model::{NameKey, Provisioning, VolumeId, VolumeLayout};

use super::metadata::LogicalVolume;
use super::space::Budget;
use super::{LvmPool, backlog, group, names, snapshots};
use crate::{Allocator, Result, Storage, Unsuitable};

/// This much of a new volume is zeroed, so that anything written there later can be detected.
const HEAD_BYTES: usize = 128 << 10;

impl LvmPool {
    /// While this marker exists, the volume has never been used, and its contents mean nothing. A
    /// thick one may hold an earlier user's data, and LVM lists a thin one before its pool has it.
    fn unfinished_marker(&self, id: VolumeId) -> PathBuf {
        self.pending(&format!("{}.new", names::volume(id)))
    }

    fn while_unfinished(&self, id: VolumeId, make: impl FnOnce() -> Result<()>) -> Result<()> {
        let marker = self.unfinished_marker(id);
        files::make_marker(&marker)?;
        files::sync(&self.pending(""))?;
        make()?;
        files::remove_file(&marker)?;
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
            self.with_group(|group| {
                let budget = Budget::of(&self.spec, &group.metadata)?;
                let placement = budget.place(size_bytes, limit_bytes, layout)?;
                group.create(&names::volume(id), &placement, layout.stripe_bytes)
            })?;
            self.erase(id)
        })
    }

    fn allocate_thin(&self, id: VolumeId, size_bytes: u64, layout: VolumeLayout) -> Result<()> {
        self.while_unfinished(id, || {
            self.with_group(|group| {
                self.reserve_thin(group, size_bytes, layout)?;
                group.create_thin(&names::volume(id), size_bytes)
            })
        })
    }
}

impl Allocator for LvmPool {
    fn storage(&self, id: VolumeId) -> Result<Option<Storage>> {
        let Some(LogicalVolume { size_bytes, is_thin, .. }) = self.find(&*self.metadata()?, id)?
        else {
            return Ok(None);
        };
        if !is_thin {
            let (allocated_bytes, provisioning) = (Some(size_bytes), Provisioning::Thick);
            return Ok(Some(Storage { size_bytes, allocated_bytes, provisioning }));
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
            || files::kind(&self.unfinished_marker(id))?.is_some()
        {
            return Ok(false);
        }
        Ok(self.ensure_active(id)?.0.starts_with_data(HEAD_BYTES)?)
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
        self.with_group(|group| {
            let volume = self.require(&group.metadata, id)?;
            let path = group.path_of(&names::volume(id));
            snapshots::refuse_if_being_copied(&group.metadata, id)?;
            let more = size_bytes.saturating_sub(volume.size_bytes);
            // Sizes are absolute, so that stale metadata cannot make the volume grow twice.
            if more > 0 && volume.is_thin {
                self.reserve_thin(group, more, layout)?;
                group.change("lvextend", &["--size", &format!("{size_bytes}b"), &path])?;
            } else if more > 0 {
                let max = limit_bytes.saturating_sub(volume.size_bytes);
                let placement =
                    Budget::of(&self.spec, &group.metadata)?.place(more, max, layout)?;
                let current = group.metadata.extents(volume.size_bytes);
                let extents = current.saturating_add(placement.extents).to_string();
                let stripe_size = placement.stripe_size_option(layout.stripe_bytes);
                let mut args = vec![path.as_str(), "--extents", &extents];
                args.extend(stripe_size.as_deref());
                group.place("lvextend", &args, &placement)?;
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
            return Err(Unsuitable::ThinToThick.into());
        }
        Ok(())
    }

    fn thicken(&self, id: VolumeId) -> Result<()> {
        self.check_room_to_thicken(id)
    }

    fn free(&self, id: VolumeId, is_blank: bool) -> Result<()> {
        let (mut group, name) = (self.group()?, names::volume(id));
        // The record is removed next, so only LVM itself may say that there is no storage.
        if !group.metadata.volumes.contains_key(&name) {
            group.refresh()?;
        }
        snapshots::remove_temporary(&mut group, id)?;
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
        Ok(files::remove_file(&self.unfinished_marker(id))?)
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
        let (device, volume) = self.ensure_active(id)?;
        Ok(if volume.is_thin { device.discard() } else { device.zero(0, HEAD_BYTES as u64) }?)
    }
}
