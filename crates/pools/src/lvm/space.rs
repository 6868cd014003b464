//! Who may have how much of a volume group.

use holdfast_model::{Provisioning, VolumeLayout};

use super::metadata::GroupMetadata;
use super::placing::{self, Placement};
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
        let founding_cost = thin::founding_cost(metadata).saturating_mul(2);
        let for_thin = thin.size_bytes.saturating_add(open).saturating_sub(founding_cost);
        // LVM changes nothing in a group that lacks a disk.
        let missing = metadata.missing_disk()?;
        let offer = |bytes: u64, is_closed: bool| {
            if is_closed || missing.is_some() { 0 } else { whole_extents(bytes) }
        };
        let problems = [
            missing.map(|disk| PoolError::disk_missing(metadata, disk).to_string()),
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
                spec.overcommit.stretch(for_thin.saturating_sub(thin.claim(0))),
                thin.is_running_out(),
            ),
            wiping_bytes: metadata.size_of(|name, _| names::is_to_wipe(name)),
            problems: problems.into_iter().flatten().collect(),
        })
    }

    /// The room for volumes of this shape, and the largest of them.
    pub fn capacity_for(&self, layout: VolumeLayout) -> Result<(u64, u64)> {
        let Self { metadata, .. } = self;
        let disks = metadata.disks.len();
        let objection = match layout {
            VolumeLayout { provisioning: Provisioning::Thin, .. } if layout.names_stripes() => {
                Some(Unsuitable::ThinStripes)
            }
            VolumeLayout { stripes: Some(stripes), .. } if stripes as usize > disks => {
                Some(Unsuitable::TooFewDisks { stripes, disks })
            }
            VolumeLayout { stripe_bytes: Some(bytes), .. } if bytes > metadata.extent_bytes => {
                Some(Unsuitable::WideStripes { extent_bytes: metadata.extent_bytes })
            }
            _ => None,
        };
        objection.map_or(Ok(()), Err)?;
        let available = self.capacity()?.available(layout.provisioning);
        let Some(stripes) = layout.stripes else { return Ok((available, available)) };
        let (free, row_bytes) = (metadata.free_extents(), metadata.bytes(stripes.into()));
        let in_rows = available.saturating_sub(available.checked_rem(row_bytes).unwrap_or(0));
        let within = |extents| metadata.bytes(extents).min(in_rows);
        Ok((within(placing::usable(&free, stripes)), within(placing::largest(&free, stripes))))
    }

    pub fn admit(&self, needed_bytes: u64, layout: VolumeLayout) -> Result<()> {
        if let Some(disk) = self.metadata.missing_disk()? {
            return Err(PoolError::disk_missing(self.metadata, disk));
        }
        let (_, available_bytes) = self.capacity_for(layout)?;
        if needed_bytes > available_bytes {
            Err(self.no_space(needed_bytes, available_bytes, layout))
        } else {
            Ok(())
        }
    }

    fn no_space(&self, needed_bytes: u64, available_bytes: u64, layout: VolumeLayout) -> PoolError {
        PoolError::NoSpace {
            pool: self.spec.name.clone(),
            needed_bytes,
            available_bytes,
            provisioning: layout.provisioning,
        }
    }

    /// Where so many more bytes of a thick volume go, rounded up to no more than `most_bytes`.
    pub fn place(&self, bytes: u64, most_bytes: u64, layout: VolumeLayout) -> Result<Placement> {
        self.admit(bytes, layout)?;
        let (metadata, (_, largest)) = (self.metadata, self.capacity_for(layout)?);
        let (free, extents) = (metadata.free_extents(), metadata.extents(bytes));
        let most_extents = most_bytes.min(largest).checked_div(metadata.extent_bytes).unwrap_or(0);
        let placement = match layout.stripes {
            Some(stripes) => placing::exactly(&free, extents, stripes),
            None => placing::widest(&free, extents, most_extents.max(extents)),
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
