//! This module finds a volume's devices by their tags and names alone, so that they can be removed
//! even when the pool or the record cannot be read.

use holdfast_host::loop_device::{Attachment, LoopDevice, Slots};
use holdfast_host::mapper::Mapping;
use holdfast_host::mount_table::Mount;
use holdfast_host::{BlockDevice, files};
use holdfast_model::VolumeId;

use crate::Result;
use crate::lvm::names;

pub(crate) fn volume_slots(id: VolumeId) -> Slots {
    Slots::for_tag(format!("hf:{id}"))
}

fn view_slots(id: VolumeId) -> Slots {
    Slots::for_tag(format!("hr:{id}"))
}

const CRYPT_PREFIX: &str = "holdfast-crypt-";

/// Returns the name of the mapping that decrypts the volume.
pub fn crypt_name(id: VolumeId) -> String {
    format!("{CRYPT_PREFIX}{id}")
}

fn id_in(tag: &str) -> Option<VolumeId> {
    VolumeId::parse(tag.strip_prefix("hf:").or(tag.strip_prefix("hr:"))?)
}

pub(crate) fn is_volume_tag(tag: &str) -> bool {
    id_in(tag).is_some()
}

/// Returns the devices of every volume that the kernel has, including other agents' volumes.
pub fn tagged() -> Result<Vec<(BlockDevice, VolumeId)>> {
    let attached = LoopDevice::all()?.into_iter();
    let mut found: Vec<_> =
        attached.filter_map(|one| id_in(one.tag()).map(|id| (one.device, id))).collect();
    let id_of = |name: &str| match name.strip_prefix(CRYPT_PREFIX) {
        Some(id) => VolumeId::parse(id),
        None => names::id_of(&names::split_mapping(name)?.1),
    };
    for mapping in Mapping::select(|name| id_of(name).is_some())? {
        found.extend(mapping.device()?.zip(id_of(&mapping.name)));
    }
    Ok(found)
}

/// A device set holds the devices that carry a volume's tag.
#[derive(Debug)]
pub struct DeviceSet {
    id: VolumeId,
    views: Vec<LoopDevice>,
    decrypted: Option<(Mapping, BlockDevice)>,
    attached: Vec<LoopDevice>,
    logical: Vec<(Mapping, BlockDevice)>,
}

impl DeviceSet {
    pub fn of(id: VolumeId) -> Result<Self> {
        let (views, attached) = (view_slots(id).attached()?, volume_slots(id).attached()?);
        let (ending, crypt_name) = (names::mapping("", &names::volume(id)), crypt_name(id));
        let mut logical = Vec::new();
        for mapping in Mapping::select(|name| name.ends_with(&ending) || name == crypt_name)? {
            logical.extend(mapping.device()?.map(|device| (mapping, device)));
        }
        let decrypted = logical.extract_if(.., |(mapping, _)| mapping.name == crypt_name).next();
        Ok(Self { id, views, decrypted, attached, logical })
    }

    pub fn is_empty(&self) -> bool {
        self.devices().next().is_none()
    }

    /// Returns the devices that a workload may use. A device that is being decrypted is not one.
    pub fn devices(&self) -> impl Iterator<Item = &BlockDevice> {
        let attached = self.attached.iter().map(|attached| &attached.device);
        let stored = attached.chain(self.logical.iter().map(|(_, device)| device));
        let views = self.views.iter().map(|view| &view.device);
        views
            .chain(self.decrypted.iter().map(|(_, device)| device))
            .chain(stored.filter(|_| self.decrypted.is_none()))
    }

    /// Returns the device that this mount shows, if it is one of the volume's.
    pub fn device_in(&self, mount: &Mount) -> Option<&BlockDevice> {
        self.devices().find(|device| mount.shows(device))
    }

    pub fn is_in(&self, mount: &Mount) -> bool {
        self.device_in(mount).is_some()
    }

    /// Returns whether the mount is a bind of one of the volume's devices that has been detached.
    pub fn was_in(&self, mount: &Mount) -> Result<bool> {
        let Some(name) = mount.device_file() else { return Ok(false) };
        Ok(volume_slots(self.id).has_vacant(name)? || view_slots(self.id).has_vacant(name)?)
    }

    /// Returns whether the storage behind the devices has been removed.
    pub fn has_lost_its_storage(&self) -> Result<bool> {
        let lowest = self.attached.last().or(self.views.last());
        lowest.map_or(Ok(false), |attached| Ok(attached.backing_is_deleted()?))
    }

    /// Detaches the devices of a volume that is in no available pool. It fails if one is in use.
    pub fn detach(&self) -> Result<()> {
        self.views.iter().try_for_each(LoopDevice::detach)?;
        self.decrypted.iter().try_for_each(|(mapping, _)| mapping.remove())?;
        self.attached.iter().try_for_each(LoopDevice::detach)?;
        self.logical.iter().try_for_each(|(mapping, _)| remove_mapping(mapping))?;
        remove_unattached(self.id)
    }
}

/// Deactivates a logical volume, which needs neither LVM nor the disks. It fails if that is in use.
pub(crate) fn remove_mapping(mapping: &Mapping) -> Result<()> {
    mapping.remove()?;
    if let Some((group, name)) = names::split_mapping(&mapping.name) {
        let link = std::path::Path::new("/dev").join(group).join(name);
        if files::kind(&link)? == Some(files::Kind::Symlink) {
            files::remove_file(&link)?;
        }
    }
    Ok(())
}

pub(crate) fn remove_named_mapping(name: &str) -> Result<()> {
    Mapping::named(name)?.as_ref().map_or(Ok(()), remove_mapping)
}

/// Returns whether a crash left one of the volume's loop devices with nothing attached to it.
pub fn has_unattached(id: VolumeId) -> Result<bool> {
    Ok(volume_slots(id).has_unattached()? || view_slots(id).has_unattached()?)
}

/// Returns the mapping that `cryptsetup` leaves if it is killed before that has a live table.
pub fn unfinished_mapping(id: VolumeId) -> Result<Option<Mapping>> {
    let Some(mapping) = Mapping::named(&crypt_name(id))? else { return Ok(None) };
    let size_bytes = mapping.device()?.map(|device| device.size()).transpose()?;
    Ok(size_bytes.is_none_or(|bytes| bytes == 0).then_some(mapping))
}

pub(crate) fn remove_unattached(id: VolumeId) -> Result<()> {
    view_slots(id).remove_unattached()?;
    Ok(volume_slots(id).remove_unattached()?)
}

/// Returns the read-only views that are stacked on `device`.
pub fn views_of(id: VolumeId, device: &BlockDevice) -> Result<Vec<LoopDevice>> {
    let mut views = view_slots(id).attached()?;
    views.retain(|view| view.backing_device == Some(device.number));
    Ok(views)
}

pub fn resize_views(id: VolumeId, device: &BlockDevice, size_bytes: u64) -> Result<()> {
    for view in views_of(id, device)? {
        if view.device.size()? < size_bytes {
            view.reread_size()?;
        }
    }
    Ok(())
}

/// Returns a loop device that shows `device` and refuses writes. A read-only mount of a device file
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
