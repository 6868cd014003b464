//! What every kind of pool can do.

use std::path::PathBuf;

use holdfast_host::BlockDevice;
use uuid::Uuid;

use crate::{PoolSpec, Records, Result, VolumeId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Provisioning {
    /// Every block is allocated from the start, and stays so.
    #[default]
    Thick,
    /// Blocks are allocated when written, and given back when trimmed.
    Thin,
}

/// A volume's storage as it is now, whatever its record says.
#[derive(Clone, Debug)]
pub struct Storage {
    pub size_bytes: u64,
    pub allocated_bytes: u64,
    pub provisioning: Provisioning,
}

impl Storage {
    pub fn unallocated_bytes(&self) -> u64 {
        self.size_bytes.saturating_sub(self.allocated_bytes)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub total_bytes: u64,
    /// Not yet written by anybody, the reserve included.
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    pub available_thick_bytes: u64,
    pub available_thin_bytes: u64,
}

impl Capacity {
    pub fn available(&self, provisioning: Provisioning) -> u64 {
        match provisioning {
            Provisioning::Thick => self.available_thick_bytes,
            Provisioning::Thin => self.available_thin_bytes,
        }
    }
}

/// Each change can be repeated, and is on disk when it returns. The caller holds the
/// volume's lock, from [`Records::lock`].
pub trait Pool: Send + Sync {
    fn spec(&self) -> &PoolSpec;
    fn uuid(&self) -> Uuid;
    fn records(&self) -> &Records;

    fn capacity(&self) -> Result<Capacity>;
    /// Whether writes have eaten into the reserve, so that thin volumes are at risk.
    fn is_running_out(&self) -> Result<bool>;
    /// The limit on one volume's size, whatever room there is.
    fn size_limit(&self) -> Result<u64>;
    /// The sector size for a new volume. It must keep that size for life.
    fn sector_bytes(&self) -> Result<u32>;

    /// `None` if the volume has no storage here.
    fn storage(&self, id: VolumeId) -> Result<Option<Storage>>;
    /// Every volume that has storage here.
    fn stored_ids(&self) -> Result<Vec<VolumeId>>;
    /// Whether any byte at or after `offset` is not zero.
    fn holds_data(&self, id: VolumeId, offset: u64) -> Result<bool>;

    /// Makes storage that reads as zeros.
    fn allocate(&self, id: VolumeId, size_bytes: u64, provisioning: Provisioning) -> Result<()>;
    /// Never shrinks, and never makes storage that is missing.
    fn grow(&self, id: VolumeId, size_bytes: u64) -> Result<()>;
    /// Gives up everything past `size_bytes`, to undo a growth that failed.
    fn truncate(&self, id: VolumeId, size_bytes: u64) -> Result<()>;
    /// Fails as [`Self::thicken`] would for lack of room, and changes nothing.
    fn check_room_to_thicken(&self, id: VolumeId) -> Result<()>;
    fn thicken(&self, id: VolumeId) -> Result<()>;
    /// Destroys the storage. The caller has deactivated it.
    fn free(&self, id: VolumeId) -> Result<()>;

    /// Turns an inactive volume's contents back to zeros.
    fn erase(&self, id: VolumeId) -> Result<()>;
    /// Where a program can write to an inactive volume. [`Self::finish_writing`] follows.
    fn begin_writing(&self, id: VolumeId) -> Result<PathBuf>;
    fn finish_writing(&self, id: VolumeId) -> Result<()>;

    /// Starts the slow part of [`Self::activate`]. It may run beside the calls above.
    fn prepare_to_activate(&self, id: VolumeId, provisioning: Provisioning) -> Result<()>;
    /// Gives the volume's one device, at the size of its storage, making it if need be.
    fn activate(&self, id: VolumeId, sector_bytes: u32) -> Result<BlockDevice>;
    /// The volume's device, if it is active.
    fn device(&self, id: VolumeId) -> Result<Option<BlockDevice>>;
    /// Removes the volume's devices, or fails if one is in use.
    fn deactivate(&self, id: VolumeId) -> Result<()>;
    /// Fails if a device that is not Holdfast's shows the volume's storage.
    fn refuse_foreign_devices(&self, id: VolumeId) -> Result<()>;
}
