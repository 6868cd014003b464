//! This module accounts for the space of a volume group.

use holdfast_model::{Provisioning, VolumeLayout};

use super::metadata::GroupMetadata;
use super::placement::{self, Placement};
use super::thin::{self, ThinPool};
use super::{LvmPool, names};
use crate::{Capacity, PoolError, PoolSpec, Result, Space, Unsuitable};

pub(super) struct Budget<'a> {
    spec: &'a PoolSpec,
    metadata: &'a GroupMetadata,
    pub thin: ThinPool,
}

impl<'a> Budget<'a> {
    pub fn of(spec: &'a PoolSpec, metadata: &'a GroupMetadata) -> Result<Self> {
        Ok(Self { spec, metadata, thin: ThinPool::of(metadata, spec.overcommit)? })
    }

    pub fn capacity(&self) -> Result<Capacity> {
        let Self { spec, metadata, thin } = self;
        let reserve_bytes = spec.reserve.of(metadata.total_bytes());
        let whole_extents =
            |bytes: u64| metadata.bytes(bytes.checked_div(metadata.extent_bytes).unwrap_or(0));
        let open = whole_extents(metadata.spendable_bytes().saturating_sub(reserve_bytes));
        let owed_to_thin = thin.claim(0).saturating_sub(thin.size_bytes);
        // A new thin pool's metadata counts twice: once for itself, and once for its repair.
        let creation_cost = thin::creation_cost(metadata).saturating_mul(2);
        let for_thin = thin.size_bytes.saturating_add(open).saturating_sub(creation_cost);
        // LVM changes nothing in a group that lacks a disk.
        let missing = metadata.missing_disk()?;
        let offer = |bytes: u64, is_closed: bool| {
            if is_closed || missing.is_some() { 0 } else { whole_extents(bytes) }
        };
        let problems = [
            missing.as_ref().map(PoolError::to_string),
            thin.is_running_out().then(|| match thin.has_failed() {
                true => PoolError::ThinPoolStopped(spec.name.clone()).to_string(),
                false => PoolError::ThinPoolFull.to_string(),
            }),
        ];
        Ok(Capacity {
            total_bytes: metadata.total_bytes(),
            free_bytes: metadata
                .free_bytes()
                .saturating_add(thin.size_bytes.saturating_sub(thin.used_bytes)),
            reserve_bytes,
            available_thick_bytes: offer(open.saturating_sub(owed_to_thin), false),
            available_thin_bytes: offer(
                spec.overcommit.thin_capacity(for_thin.saturating_sub(thin.claim(0))),
                thin.is_running_out(),
            ),
            wiping_bytes: metadata.size_of(|name, _| names::is_to_wipe(name)),
            problems: problems.into_iter().flatten().collect(),
        })
    }

    /// Returns the capacity for volumes of this layout, and the size of the largest one.
    pub fn capacity_for(&self, layout: VolumeLayout) -> Result<(u64, u64)> {
        let Self { metadata, .. } = self;
        let disks = metadata.disks.len();
        if layout.provisioning == Provisioning::Thin && layout.names_stripes() {
            return Err(Unsuitable::ThinStripes.into());
        }
        if let Some(stripes) = layout.stripes.filter(|stripes| *stripes as usize > disks) {
            return Err(Unsuitable::TooFewDisks { stripes, disks }.into());
        }
        if layout.stripe_bytes.is_some_and(|bytes| bytes > metadata.extent_bytes) {
            return Err(Unsuitable::WideStripes { extent_bytes: metadata.extent_bytes }.into());
        }
        let available = self.capacity()?.available(layout.provisioning);
        let Some(stripes) = layout.stripes else { return Ok((available, available)) };
        let (free, row_bytes) = (metadata.free_extents(), metadata.bytes(stripes.into()));
        let in_rows = available.saturating_sub(available.checked_rem(row_bytes).unwrap_or(0));
        let within = |extents| metadata.bytes(extents).min(in_rows);
        Ok((within(placement::usable(&free, stripes)), within(placement::largest(&free, stripes))))
    }

    pub fn admit(&self, needed_bytes: u64, layout: VolumeLayout) -> Result<()> {
        self.metadata.require_all_disks()?;
        let (_, available_bytes) = self.capacity_for(layout)?;
        if needed_bytes > available_bytes {
            return Err(self.no_space(needed_bytes, available_bytes, layout));
        }
        Ok(())
    }

    fn no_space(&self, needed_bytes: u64, available_bytes: u64, layout: VolumeLayout) -> PoolError {
        let (pool, provisioning) = (self.spec.name.clone(), layout.provisioning);
        PoolError::NoSpace { pool, needed_bytes, available_bytes, provisioning }
    }

    /// Places `bytes` more of a thick volume, rounded up to no more than `max_bytes`.
    pub fn place(&self, bytes: u64, max_bytes: u64, layout: VolumeLayout) -> Result<Placement> {
        self.admit(bytes, layout)?;
        let (metadata, (_, largest)) = (self.metadata, self.capacity_for(layout)?);
        let (free, extents) = (metadata.free_extents(), metadata.extents(bytes));
        let max_extents = max_bytes.min(largest).checked_div(metadata.extent_bytes).unwrap_or(0);
        let placement = match layout.stripes {
            Some(stripes) => placement::exactly(&free, extents, stripes),
            None => placement::widest(&free, extents, max_extents.max(extents)),
        };
        placement.ok_or_else(|| self.no_space(bytes, largest, layout))
    }
}

impl Space for LvmPool {
    fn capacity(&self) -> Result<Capacity> {
        Budget::of(&self.spec, &*self.metadata()?)?.capacity()
    }

    fn capacity_for(&self, layout: VolumeLayout) -> Result<(u64, u64)> {
        Budget::of(&self.spec, &*self.metadata()?)?.capacity_for(layout)
    }

    fn is_running_out(&self) -> Result<bool> {
        Ok(Budget::of(&self.spec, &*self.metadata()?)?.thin.is_running_out())
    }

    fn size_limit(&self) -> Result<u64> {
        Ok(self.metadata()?.bytes(u32::MAX.into()))
    }

    fn size_steps(&self, layout: VolumeLayout) -> Result<(u64, u64)> {
        let metadata = self.metadata()?;
        let widest =
            if layout.provisioning == Provisioning::Thin { 1 } else { metadata.disks.len() as u64 };
        let stripes = layout.stripes.map(u64::from);
        Ok((metadata.bytes(stripes.unwrap_or(1)), metadata.bytes(stripes.unwrap_or(widest))))
    }

    fn sector_bytes(&self, has_filesystem: bool, of_source: Option<u32>) -> Result<u32> {
        let own = self.metadata()?.sector_bytes;
        if !has_filesystem && of_source.is_some_and(|source| source != own) {
            return Err(Unsuitable::OtherSectors.into());
        }
        Ok(own)
    }
}
