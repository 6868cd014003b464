//! What every kind of pool can do.

use std::time::Duration;

use holdfast_host::BlockDevice;
use holdfast_host::filesystem::Target;
use holdfast_model::{NameKey, Provisioning, VolumeId, VolumeLayout};
use uuid::Uuid;

use crate::{PoolSpec, Records, Result};

/// A volume's storage as it is now, whatever its record says.
#[derive(Clone, Debug)]
pub struct Storage {
    pub size_bytes: u64,
    /// Unknown for a thin logical volume that is not active.
    pub allocated_bytes: Option<u64>,
    pub provisioning: Provisioning,
}

impl Storage {
    pub fn unallocated_bytes(&self) -> u64 {
        self.allocated_bytes.map_or(0, |allocated| self.size_bytes.saturating_sub(allocated))
    }
}

#[derive(Clone, Debug)]
pub struct Capacity {
    pub total_bytes: u64,
    /// Not yet written by anybody, the reserve included.
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    pub available_thick_bytes: u64,
    pub available_thin_bytes: u64,
    /// Of deleted volumes, and free once it has been zeroed.
    pub wiping_bytes: u64,
    /// What ails a pool that can still be read.
    pub problems: Vec<String>,
}

impl Capacity {
    pub fn available(&self, provisioning: Provisioning) -> u64 {
        match provisioning {
            Provisioning::Thick => self.available_thick_bytes,
            Provisioning::Thin => self.available_thin_bytes,
        }
    }
}

/// New storage that is ready to share the blocks of its source. The step that fixes the instant
/// stands apart, so that a caller can take several while their sources are frozen together.
pub struct Capture<'a> {
    /// It is false if the pool freezes the source's filesystem itself.
    pub needs_freeze: bool,
    pub take: Box<dyn FnOnce() -> Result<()> + 'a>,
    /// Makes the storage durable, and returns its size.
    pub finish: Box<dyn FnOnce() -> Result<u64> + 'a>,
}

/// Each change can be repeated, and is on disk when it returns. The caller holds the
/// volume's lock, from [`Records::lock`].
pub trait Pool: Space + Allocator + Attacher + Snapshotter + Maintainer + Send + Sync {
    fn spec(&self) -> &PoolSpec;
    fn uuid(&self) -> Uuid;
    fn records(&self) -> &Records;
}

/// How much a pool can hold, and in what sizes.
pub trait Space {
    fn capacity(&self) -> Result<Capacity>;

    /// The room for volumes of this shape, and the largest of them.
    fn capacity_for(&self, layout: VolumeLayout) -> Result<(u64, u64)>;

    /// Whether so little is left that thin volumes are at risk.
    fn is_running_out(&self) -> Result<bool>;

    /// The limit on one volume's size, whatever room there is.
    fn size_limit(&self) -> Result<u64>;

    /// What such a volume's size is a multiple of: in any case, and if it may be rounded up
    /// freely. Fails for a shape that this kind of pool never has.
    fn size_steps(&self, layout: VolumeLayout) -> Result<(u64, u64)>;

    /// The sector size for a new volume. It must keep that size for life. `of_source` is that of
    /// the volume that it is a copy of.
    fn sector_bytes(&self, has_filesystem: bool, of_source: Option<u32>) -> Result<u32>;

    /// Whether a thick volume shares blocks that there may be no room to overwrite.
    fn lacks_room_to_overwrite(&self, _: VolumeId, _: &Storage) -> Result<bool> {
        Ok(false)
    }
}

/// Making, growing and destroying a volume's storage.
pub trait Allocator {
    /// `None` if the volume has no storage here.
    fn storage(&self, id: VolumeId) -> Result<Option<Storage>>;

    /// Every volume that has storage here or, given a key, only those with that key.
    fn stored_ids(&self, key: Option<NameKey>) -> Result<Vec<VolumeId>>;

    /// Tells a person where the volume's bytes are, for a tool such as `e2fsck`.
    fn describe_storage(&self, id: VolumeId) -> Result<String>;

    /// Whether anything has been written to it since it was allocated or erased.
    fn holds_data(&self, id: VolumeId) -> Result<bool>;

    /// Makes storage that shows nothing of an earlier volume, and gives its size, which may be
    /// rounded up as far as `limit_bytes`. It may leave the volume active.
    fn allocate(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        layout: VolumeLayout,
    ) -> Result<u64>;

    /// As [`Self::allocate`]. Never shrinks, and never makes storage that is missing.
    fn grow(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        layout: VolumeLayout,
    ) -> Result<u64>;

    /// Gives up what a growth that failed has left past `size_bytes`, if that is empty.
    fn undo_growth(&self, id: VolumeId, size_bytes: u64) -> Result<()>;

    /// Fails as [`Self::thicken`] would for lack of room, and changes nothing.
    fn check_room_to_thicken(&self, id: VolumeId) -> Result<()>;

    fn thicken(&self, id: VolumeId) -> Result<()>;

    /// Destroys the storage. The caller has deactivated it. `is_blank` says that no workload
    /// has had it.
    fn free(&self, id: VolumeId, is_blank: bool) -> Result<()>;

    /// Gives an inactive volume's storage, if it has any, to an id that has none.
    fn rename(&self, id: VolumeId, new: VolumeId) -> Result<()>;

    /// Makes an unused volume as it was when it was allocated.
    fn erase(&self, id: VolumeId) -> Result<()>;
}

/// Reaching a volume's storage, through a block device or directly.
pub trait Attacher {
    /// Whether the storage can be read and written only through the volume's device. Otherwise it
    /// is reached directly, shows its holes, and must have no device while it is written.
    fn needs_device_for_io(&self) -> bool;
    /// Whether the volume's I/O passes the host's page cache by, or will once it is active.
    fn has_direct_io(&self, _: VolumeId, _sector_bytes: u32) -> Result<bool> {
        Ok(true)
    }

    /// Returns where an unused volume can be read or written whole. [`Self::finish_writing`] follows a write.
    fn data_path(&self, id: VolumeId) -> Result<Target>;

    fn finish_writing(&self, id: VolumeId) -> Result<()>;

    /// Starts the slow part of [`Self::activate`]. It may run beside the calls above.
    fn prepare_to_activate(&self, _: VolumeId, _: Provisioning) -> Result<()> {
        Ok(())
    }

    /// Gives the volume's one device, at the size of its storage, making it if need be.
    fn activate(&self, id: VolumeId, sector_bytes: u32) -> Result<BlockDevice>;

    /// The volume's device, if it is active.
    fn device(&self, id: VolumeId) -> Result<Option<BlockDevice>>;

    /// Removes the volume's devices, or fails if one is in use.
    fn deactivate(&self, id: VolumeId) -> Result<()>;

    /// Fails if a device that is not the volume's own shows the volume's storage.
    fn refuse_foreign_devices(&self, id: VolumeId) -> Result<()>;
}

/// Capturing a volume as it is at one instant.
pub trait Snapshotter {
    /// Whether a volume of this shape, or else a snapshot, can share the blocks of `source`.
    fn can_share(&self, source: VolumeId, layout: Option<VolumeLayout>) -> Result<bool>;

    /// Prepares that storage. `volume` has the size and shape of a volume; without it, the storage
    /// is a snapshot's.
    fn prepare_capture(
        &self,
        source: VolumeId,
        new: VolumeId,
        volume: Option<(u64, VolumeLayout)>,
    ) -> Result<Capture<'_>>;

    /// Makes storage for a snapshot that will be filled by a copy.
    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()>;

    /// Fails if a copy is reading a snapshot that is about to be freed, unless freeing it would.
    fn refuse_if_being_read(&self, _: VolumeId) -> Result<()> {
        Ok(())
    }
    /// Whether the pool has [`Self::cut`].
    fn has_temporary_snapshots(&self) -> bool {
        false
    }
    /// Shows a volume as it is now while it changes on, until `reader` is freed. Meanwhile the
    /// volume stays active, and cannot be grown or given up.
    fn take_temporary_snapshot(&self, _source: VolumeId, _reader: VolumeId) -> Result<BlockDevice> {
        Err(crate::Unsuitable::NoCuts.into())
    }
}

/// The work that a pool needs apart from any call. A pool that needs none takes the defaults.
pub trait Maintainer {
    /// Does what must not wait, such as extending a thin pool. It is cheap when nothing is due.
    fn maintain(&self) -> Result<()> {
        Ok(())
    }

    /// Rebuilds a thin pool's metadata. None of its volumes may be active.
    fn repair(&self) -> Result<()> {
        Err(crate::Unsuitable::NoThinPool.into())
    }

    /// Zeroes the space of deleted volumes for about so long, and tells whether some is now free.
    fn wipe(&self, _: Duration) -> Result<bool> {
        Ok(false)
    }
}
