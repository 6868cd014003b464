//! These modules own a volume's block devices. Nothing else in the engine creates, finds or removes
//! one.

pub(crate) mod filesystems;
mod halt;
mod holders;
mod idle;
mod quiesce;
mod release;
mod tuning;

use holdfast_host::mapper::Mapping;
use holdfast_host::{BlockDevice, luks};
use holdfast_model::VolumeId;
use holdfast_pools::{Pool, devices};

pub(crate) use self::halt::halt_device;
pub use self::holders::{Holders, LVM_FILTER};
pub(crate) use self::quiesce::Quiesce;
pub(crate) use self::release::{refuse_if_used, release_unknown};
use crate::Result;
use crate::store::{Locked, Volume};

/// A stack holds the devices of an active volume, from its storage up to what a workload uses.
pub(crate) struct Stack {
    id: VolumeId,
    /// This is the pool's device, which shows the stored bytes. A copy reads this one.
    pub base: BlockDevice,
    /// This device is mounted or published. It is the base unless the volume is unlocked.
    pub top: BlockDevice,
    /// This is the mapping of the top device, if that decrypts the base.
    crypt: Option<Mapping>,
}

impl Stack {
    fn on(id: VolumeId, base: BlockDevice) -> Result<Self> {
        let (crypt, top) = Mapping::on(&base, &devices::crypt_name(id))?.unzip();
        Ok(Self { id, top: top.unwrap_or_else(|| base.clone()), base, crypt })
    }

    /// Returns `None` if the volume is not active.
    pub fn find(pool: &dyn Pool, id: VolumeId) -> Result<Option<Self>> {
        pool.device(id)?.map(|base| Self::on(id, base)).transpose()
    }

    /// Returns whether the volume is encrypted, and its mapping is open.
    pub fn is_unlocked(&self) -> bool {
        self.crypt.is_some()
    }

    /// Returns the devices that a workload may use: the top one and its read-only views.
    pub fn layers(&self) -> Result<Vec<BlockDevice>> {
        let views = devices::views_of(self.id, &self.top)?.into_iter().map(|view| view.device);
        Ok([self.top.clone()].into_iter().chain(views).collect())
    }

    /// Returns a device that shows the top one and refuses writes.
    pub fn read_only_view(&self, sector_bytes: u32) -> Result<BlockDevice> {
        let sector_bytes = if self.is_unlocked() { self.top.sector_bytes()? } else { sector_bytes };
        Ok(devices::read_only_view(self.id, &self.top, sector_bytes)?)
    }

    /// Removes the read-only views that are not mounted in any namespace.
    pub fn detach_idle_views(&self) -> Result<()> {
        for view in devices::views_of(self.id, &self.top)? {
            if Holders::mounts_of(std::slice::from_ref(&view.device))?.is_empty() {
                view.detach()?;
            }
        }
        Ok(())
    }
}

impl Locked {
    pub fn stack(&self) -> Result<Option<Stack>> {
        Stack::find(&*self.pool, self.id)
    }

    /// Returns the device that is mounted or published, if the volume is active.
    pub fn top_device(&self) -> Result<Option<BlockDevice>> {
        Ok(self.stack()?.map(|stack| stack.top))
    }

    /// Returns whether a filesystem in any namespace has claimed the volume. Only the top device
    /// shows that, since each layer claims the one below it.
    pub fn is_claimed(&self) -> Result<bool> {
        self.top_device()?.map_or(Ok(false), |device| Ok(device.is_claimed()?))
    }
}

impl Volume {
    /// Creates the devices if necessary, and gives them the size of the storage. It unlocks nothing.
    pub fn open_stack(&self) -> Result<Stack> {
        let id = self.id();
        let stack = Stack::on(id, self.pool().activate(id, self.record.sector_bytes)?)?;
        if let Some(mapping) = &stack.crypt {
            let usable_bytes = self.record.usable_bytes();
            // A mapping without a size is unfinished, and is about to be removed.
            if (1..usable_bytes).contains(&stack.top.size()?) {
                luks::resize(&mapping.name, &self.locked.lock)?;
            }
            devices::resize_views(id, &stack.top, usable_bytes)?;
        }
        Ok(stack)
    }

    /// Opens the stack and applies the volume's parameters to it. It formats nothing.
    pub fn activate_without_format(&self) -> Result<Stack> {
        let stack = self.open_stack()?;
        self.tune(&stack, self.record.intended_parameters()).map(|()| stack)
    }

    /// Runs `work` while another thread prepares the device. Creating a thick volume's device takes
    /// as long as formatting it, and both mostly wait.
    pub fn while_preparing_device<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (pool, id) = (self.locked.pool.clone(), self.id());
        if self.is_encrypted() || self.locked.stack()?.is_some() {
            return work(self);
        }
        let provisioning = self.record.parameters.provisioning();
        std::thread::scope(|scope| {
            // This is only a head start. Activation does whatever is left, and reports what fails.
            let _ = std::thread::Builder::new()
                .spawn_scoped(scope, || pool.prepare_to_activate(id, provisioning));
            work(self)
        })
    }
}
