//! A volume's devices, known by their tags alone, so that they can be found and taken
//! down when the pool or the record cannot be read.

use holdfast_host::BlockDevice;
use holdfast_host::loop_device::{Attachment, LoopDevice, Slots};
use holdfast_host::mount_table::Mount;

use crate::{Result, VolumeId};

pub(crate) fn volume_slots(id: VolumeId) -> Slots {
    Slots::for_tag(format!("hf:{id}"))
}

fn view_slots(id: VolumeId) -> Slots {
    Slots::for_tag(format!("hr:{id}"))
}

/// The devices that carry a volume's tag.
#[derive(Debug)]
pub struct Footprint {
    id: VolumeId,
    /// Read-only views come first, since they rest on the others.
    devices: Vec<LoopDevice>,
}

impl Footprint {
    pub fn of(id: VolumeId) -> Result<Self> {
        let mut devices = view_slots(id).attached()?;
        devices.extend(volume_slots(id).attached()?);
        Ok(Self { id, devices })
    }

    pub fn is_empty(&self) -> bool {
        self.devices.is_empty()
    }

    pub fn devices(&self) -> impl Iterator<Item = &BlockDevice> {
        self.devices.iter().map(|attached| &attached.device)
    }

    /// The device that this mount shows, if it is one of the volume's.
    pub fn device_in(&self, mount: &Mount) -> Option<&BlockDevice> {
        self.devices().find(|device| mount.shows(device))
    }

    pub fn is_in(&self, mount: &Mount) -> bool {
        self.device_in(mount).is_some()
    }

    /// Whether this is a bind of a device of the volume's that somebody has since detached.
    pub fn was_in(&self, mount: &Mount) -> Result<bool> {
        let Some(name) = mount.device_file() else { return Ok(false) };
        Ok(volume_slots(self.id).has_vacant(name)? || view_slots(self.id).has_vacant(name)?)
    }

    /// Whether the storage behind the devices has been removed.
    pub fn has_lost_its_storage(&self) -> Result<bool> {
        self.devices.last().map_or(Ok(false), |attached| Ok(attached.backing_is_deleted()?))
    }

    /// Detaches the devices of a volume that no pool answers for. Fails if one is in use.
    pub fn detach(&self) -> Result<()> {
        self.devices.iter().try_for_each(LoopDevice::detach)?;
        remove_unattached(self.id)
    }
}

/// Whether a crash left a device of the volume's with nothing attached to it.
pub fn has_unattached(id: VolumeId) -> Result<bool> {
    Ok(volume_slots(id).has_unattached()? || view_slots(id).has_unattached()?)
}

pub(crate) fn remove_unattached(id: VolumeId) -> Result<()> {
    view_slots(id).remove_unattached()?;
    Ok(volume_slots(id).remove_unattached()?)
}

/// The read-only views that rest on `device`.
pub fn views_of(id: VolumeId, device: &BlockDevice) -> Result<Vec<LoopDevice>> {
    let mut views = view_slots(id).attached()?;
    views.retain(|view| view.backing_device == Some(device.number));
    Ok(views)
}

/// A device that shows `device` and refuses writes. A read-only mount of a device's file
/// would still let them through.
pub fn read_only_view(
    id: VolumeId,
    device: &BlockDevice,
    sector_bytes: u32,
) -> Result<BlockDevice> {
    if let Some(view) = views_of(id, device)?.pop() {
        view.stay_attached()?;
        return Ok(view.device);
    }
    let backing = device.path();
    let attachment =
        Attachment { backing: &backing, sector_bytes, read_only: true, needs_discards: false };
    Ok(view_slots(id).attach(&attachment)?.device)
}
