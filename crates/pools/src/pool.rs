//! These traits say what every kind of pool can do.

use std::time::Duration;

use holdfast_host::BlockDevice;
use holdfast_host::filesystem::Target;
use holdfast_model::{NameKey, Provisioning, VolumeId, VolumeLayout};
use uuid::Uuid;

use crate::{PoolSpec, Records, Result};

/// This describes a volume's storage as it is now, whatever its record says.
#[derive(Clone, Debug)]
pub struct Storage {
    pub size_bytes: u64,
    /// This is unknown for a thin logical volume that is not active.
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
    /// Nobody has written this space yet. It includes the reserve.
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    pub available_thick_bytes: u64,
    pub available_thin_bytes: u64,
    /// This space belongs to deleted volumes, and becomes free once it has been zeroed.
    pub wiping_bytes: u64,
    /// These are the problems of a pool that can still be read.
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

/// A capture is new storage that is ready to share the blocks of its source. Taking it is a
/// separate step, so that a caller can take several while their sources are frozen together.
pub struct Capture<'a> {
    /// This is false if the pool suspends the source's device itself. That freezes a filesystem on
    /// the device. One above an encryption layer is captured as a power cut would leave it.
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

/// This trait says how much a pool can hold, and in what sizes.
pub trait Space {
    fn capacity(&self) -> Result<Capacity>;

    /// Returns the capacity for volumes of this layout, and the size of the largest one.
    fn capacity_for(&self, layout: VolumeLayout) -> Result<(u64, u64)>;

    /// Returns whether so little space is left that thin volumes are at risk.
    fn is_running_out(&self) -> Result<bool>;

    /// Returns the limit on one volume's size, however much space is free.
    fn size_limit(&self) -> Result<u64>;

    /// Returns the step that a volume's size must be a multiple of, and the step to prefer if it
    /// may be rounded up freely. It fails for a layout that this kind of pool never has.
    fn size_steps(&self, layout: VolumeLayout) -> Result<(u64, u64)>;

    /// Returns the sector size for a new volume, which keeps it for life. `of_source` is the sector
    /// size of the volume that it is a copy of.
    fn sector_bytes(&self, has_filesystem: bool, of_source: Option<u32>) -> Result<u32>;

    /// Returns whether a thick volume shares blocks that there may be no space to overwrite.
    fn lacks_room_to_overwrite(&self, _: VolumeId, _: &Storage) -> Result<bool> {
        Ok(false)
    }
}

/// An allocator creates, grows and destroys a volume's storage.
pub trait Allocator {
    /// Returns `None` if the volume has no storage here.
    fn storage(&self, id: VolumeId) -> Result<Option<Storage>>;

    /// Returns every volume that has storage here or, given a key, only those with that key.
    fn stored_ids(&self, key: Option<NameKey>) -> Result<Vec<VolumeId>>;

    /// Tells an operator where the volume's bytes are, for a tool such as `e2fsck`.
    fn describe_storage(&self, id: VolumeId) -> Result<String>;

    /// Returns whether anything has been written to the volume since it was allocated or erased.
    fn holds_data(&self, id: VolumeId) -> Result<bool>;

    /// Creates storage that shows nothing of an earlier volume, and returns its size, which may be
    /// rounded up as far as `limit_bytes`. It may leave the volume active.
    fn allocate(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        layout: VolumeLayout,
    ) -> Result<u64>;

    /// Grows the storage, and rounds like [`Self::allocate`]. It never shrinks storage or creates
    /// it.
    fn grow(
        &self,
        id: VolumeId,
        size_bytes: u64,
        limit_bytes: u64,
        layout: VolumeLayout,
    ) -> Result<u64>;

    /// Frees what a failed growth has left past `size_bytes`, if that is empty.
    fn undo_growth(&self, id: VolumeId, size_bytes: u64) -> Result<()>;

    /// Fails as [`Self::thicken`] would for lack of space, and changes nothing.
    fn check_room_to_thicken(&self, id: VolumeId) -> Result<()>;

    fn thicken(&self, id: VolumeId) -> Result<()>;

    /// Destroys the storage. The caller has deactivated it. `is_blank` says that no workload
    /// has had it.
    fn free(&self, id: VolumeId, is_blank: bool) -> Result<()>;

    /// Gives an inactive volume's storage, if it has any, to an id that has none.
    fn rename(&self, id: VolumeId, new: VolumeId) -> Result<()>;

    /// Resets an unused volume to its state just after allocation.
    fn erase(&self, id: VolumeId) -> Result<()>;
}

/// An attacher gives access to a volume's storage, through a block device or directly.
pub trait Attacher {
    /// Returns whether the storage can be read and written only through the volume's device. If
    /// not, it is reached directly, shows its holes, and must have no device while it is written.
    fn needs_device_for_io(&self) -> bool;

    /// Returns whether the volume's I/O bypasses the host's page cache, or will once it is active.
    fn has_direct_io(&self, _: VolumeId, _sector_bytes: u32) -> Result<bool> {
        Ok(true)
    }

    /// Returns where an unused volume can be read or written whole. The caller calls
    /// [`Self::finish_writing`] after it has written there.
    fn data_path(&self, id: VolumeId) -> Result<Target>;

    fn finish_writing(&self, id: VolumeId) -> Result<()>;

    /// Starts the slow part of [`Self::activate`]. It may run beside the calls above.
    fn prepare_to_activate(&self, _: VolumeId, _: Provisioning) -> Result<()> {
        Ok(())
    }

    /// Returns the volume's only device, at the size of its storage, and creates it if necessary.
    fn activate(&self, id: VolumeId, sector_bytes: u32) -> Result<BlockDevice>;

    /// Returns the volume's device, if it is active.
    fn device(&self, id: VolumeId) -> Result<Option<BlockDevice>>;

    /// Removes the volume's devices, or fails if one is in use.
    fn deactivate(&self, id: VolumeId) -> Result<()>;

    /// Fails if a device that is not the volume's own shows the volume's storage.
    fn refuse_foreign_devices(&self, id: VolumeId) -> Result<()>;
}

/// A snapshotter captures a volume as it is at one instant.
pub trait Snapshotter {
    /// Returns whether a volume of this layout, or else a snapshot, can share the blocks of
    /// `source`.
    fn can_share(&self, source: VolumeId, layout: Option<VolumeLayout>) -> Result<bool>;

    /// Prepares storage that will share the blocks of `source`. `volume` has the size and the
    /// layout of a new volume. Without it, the storage is a snapshot's.
    fn prepare_capture(
        &self,
        source: VolumeId,
        new: VolumeId,
        volume: Option<(u64, VolumeLayout)>,
    ) -> Result<Capture<'_>>;

    /// Returns whether the pool supports [`Self::prepare_recapture`].
    fn can_recapture(&self) -> bool {
        false
    }

    /// Prepares to bring a snapshot that shares the blocks of `source` up to date. Unlike first
    /// captures, several may be prepared at once, and they are taken during the caller's freeze.
    fn prepare_recapture(&self, _source: VolumeId, _snapshot: VolumeId) -> Result<Capture<'_>> {
        Err(crate::Unsuitable::NoRecapture.into())
    }

    /// Makes storage for a snapshot that will be filled by a copy.
    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()>;

    /// Does the same for a snapshot that comes from another node. Where space is taken only as it
    /// is written, the caller watches the pool's capacity.
    fn allocate_foreign_snapshot(&self, new: VolumeId, size_bytes: u64) -> Result<()>;

    /// Fails if a copy is reading a snapshot that is about to be freed. A pool whose
    /// [`Allocator::free`] fails in that case needs no check.
    fn refuse_if_being_read(&self, _: VolumeId) -> Result<()> {
        Ok(())
    }

    /// Returns whether the pool supports [`Self::take_temporary_snapshot`].
    fn has_temporary_snapshots(&self) -> bool {
        false
    }

    /// Returns a device that shows the volume as it is now, until `reader` is freed. Meanwhile the
    /// volume can be written, stays active, and cannot be grown or freed.
    fn take_temporary_snapshot(&self, _source: VolumeId, _reader: VolumeId) -> Result<BlockDevice> {
        Err(crate::Unsuitable::NoTemporarySnapshots.into())
    }
}

/// A maintainer does a pool's background work. A pool that needs none takes the defaults.
pub trait Maintainer {
    /// Does what must not wait, such as extending a thin pool. It is cheap when nothing is due.
    fn maintain(&self) -> Result<()> {
        Ok(())
    }

    /// Rebuilds a thin pool's metadata. None of its volumes may be active.
    fn repair(&self) -> Result<()> {
        Err(crate::Unsuitable::NoThinPool.into())
    }

    /// Zeroes the space of deleted volumes for about this long, and returns whether some is now
    /// free.
    fn wipe(&self, _: Duration) -> Result<bool> {
        Ok(false)
    }
}
