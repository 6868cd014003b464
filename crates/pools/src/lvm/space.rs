//! Who may have how much of a volume group.

use holdfast_model::{Provisioning, Shape};

use super::layout::Layout;
use super::placing::{self, Placement};
use super::thin::{self, ThinPool};
use super::{LvmPool, names};
use crate::{Capacity, PoolError, PoolSpec, Result, Space, Unsuitable};

pub(super) struct Budget<'a> {
    spec: &'a PoolSpec,
    layout: &'a Layout,
    pub thin: ThinPool,
}

impl<'a> Budget<'a> {
    pub fn of(spec: &'a PoolSpec, layout: &'a Layout) -> Result<Self> {
        Ok(Self { spec, layout, thin: ThinPool::of(layout, spec.overcommit)? })
    }

    pub fn capacity(&self) -> Result<Capacity> {
        let Self { spec, layout, thin } = self;
        let reserve_bytes = spec.reserve.of(layout.total_bytes());
        let whole_extents =
            |bytes: u64| layout.bytes(bytes.checked_div(layout.extent_bytes).unwrap_or(0));
        let open = whole_extents(layout.spendable_bytes().saturating_sub(reserve_bytes));
        let owed_to_thin = thin.claim(0).saturating_sub(thin.size_bytes);
        // A new thin pool's metadata counts twice: once for itself, and once for its repair.
        let founding_cost = thin::founding_cost(layout).saturating_mul(2);
        let for_thin = thin.size_bytes.saturating_add(open).saturating_sub(founding_cost);
        // LVM changes nothing in a group that lacks a disk.
        let missing = layout.missing_disk()?;
        let offer = |bytes: u64, is_closed: bool| {
            if is_closed || missing.is_some() { 0 } else { whole_extents(bytes) }
        };
        let problems = [
            missing.map(|disk| PoolError::disk_missing(layout, disk).to_string()),
            thin.is_running_out().then(|| match thin.has_failed() {
                true => PoolError::ThinPoolStopped(spec.name.clone()).to_string(),
                false => PoolError::ThinPoolFull.to_string(),
            }),
        ];
        Ok(Capacity {
            total_bytes: layout.total_bytes(),
            free_bytes: layout
                .free_bytes()
                .saturating_add(thin.size_bytes.saturating_sub(thin.used_bytes)),
            reserve_bytes,
            available_thick_bytes: offer(open.saturating_sub(owed_to_thin), false),
            available_thin_bytes: offer(
                spec.overcommit.stretch(for_thin.saturating_sub(thin.claim(0))),
                thin.is_running_out(),
            ),
            wiping_bytes: layout.size_of(|name, _| names::is_to_wipe(name)),
            problems: problems.into_iter().flatten().collect(),
        })
    }

    /// The room for volumes of this shape, and the largest of them.
    pub fn room(&self, shape: Shape) -> Result<(u64, u64)> {
        let Self { layout, .. } = self;
        let disks = layout.disks.len();
        let objection = match shape {
            Shape { provisioning: Provisioning::Thin, .. } if shape.names_stripes() => {
                Some(Unsuitable::ThinStripes)
            }
            Shape { stripes: Some(stripes), .. } if stripes as usize > disks => {
                Some(Unsuitable::TooFewDisks { stripes, disks })
            }
            Shape { stripe_bytes: Some(bytes), .. } if bytes > layout.extent_bytes => {
                Some(Unsuitable::WideStripes { extent_bytes: layout.extent_bytes })
            }
            _ => None,
        };
        objection.map_or(Ok(()), Err)?;
        let available = self.capacity()?.available(shape.provisioning);
        let Some(stripes) = shape.stripes else { return Ok((available, available)) };
        let (free, row_bytes) = (layout.free_extents(), layout.bytes(stripes.into()));
        let in_rows = available.saturating_sub(available.checked_rem(row_bytes).unwrap_or(0));
        let within = |extents| layout.bytes(extents).min(in_rows);
        Ok((within(placing::usable(&free, stripes)), within(placing::largest(&free, stripes))))
    }

    pub fn admit(&self, needed_bytes: u64, shape: Shape) -> Result<()> {
        if let Some(disk) = self.layout.missing_disk()? {
            return Err(PoolError::disk_missing(self.layout, disk));
        }
        let (_, available_bytes) = self.room(shape)?;
        if needed_bytes > available_bytes {
            Err(self.no_space(needed_bytes, available_bytes, shape))
        } else {
            Ok(())
        }
    }

    fn no_space(&self, needed_bytes: u64, available_bytes: u64, shape: Shape) -> PoolError {
        PoolError::NoSpace {
            pool: self.spec.name.clone(),
            needed_bytes,
            available_bytes,
            provisioning: shape.provisioning,
        }
    }

    /// Where so many more bytes of a thick volume go, rounded up to no more than `most_bytes`.
    pub fn place(&self, bytes: u64, most_bytes: u64, shape: Shape) -> Result<Placement> {
        self.admit(bytes, shape)?;
        let (layout, (_, largest)) = (self.layout, self.room(shape)?);
        let (free, extents) = (layout.free_extents(), layout.extents(bytes));
        let most_extents = most_bytes.min(largest).checked_div(layout.extent_bytes).unwrap_or(0);
        let placement = match shape.stripes {
            Some(stripes) => placing::exactly(&free, extents, stripes),
            None => placing::widest(&free, extents, most_extents.max(extents)),
        };
        placement.ok_or_else(|| self.no_space(bytes, largest, shape))
    }
}

impl Space for LvmPool {
    fn capacity(&self) -> Result<Capacity> {
        Budget::of(&self.spec, &*self.layout()?)?.capacity()
    }

    fn room(&self, shape: Shape) -> Result<(u64, u64)> {
        Budget::of(&self.spec, &*self.layout()?)?.room(shape)
    }

    fn is_running_out(&self) -> Result<bool> {
        Ok(Budget::of(&self.spec, &*self.layout()?)?.thin.is_running_out())
    }

    fn size_limit(&self) -> Result<u64> {
        Ok(self.layout()?.bytes(u32::MAX.into()))
    }

    fn size_steps(&self, shape: Shape) -> Result<(u64, u64)> {
        let layout = self.layout()?;
        let widest =
            if shape.provisioning == Provisioning::Thin { 1 } else { layout.disks.len() as u64 };
        let stripes = shape.stripes.map(u64::from);
        Ok((layout.bytes(stripes.unwrap_or(1)), layout.bytes(stripes.unwrap_or(widest))))
    }

    fn sector_bytes(&self, has_filesystem: bool, of_source: Option<u32>) -> Result<u32> {
        let own = self.layout()?.sector_bytes;
        if !has_filesystem && of_source.is_some_and(|source| source != own) {
            return Err(Unsuitable::OtherSectors.into());
        }
        Ok(own)
    }
}
