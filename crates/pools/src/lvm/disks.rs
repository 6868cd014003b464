//! This module decides which disks LVM may see, and which may be taken for a pool.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use holdfast_host::disk::{self, Disk};
use holdfast_host::loop_device::LoopDevice;
use holdfast_host::stall::Check;
use holdfast_host::{BlockDevice, HostError};

use super::metadata::GroupMetadata;
use crate::sickness::READ_MAX_AGE;
use crate::{Result, Sickness, devices};

/// A smaller disk holds little beside LVM's metadata and the records.
const MIN_DISK_BYTES: u64 = 512 << 20;

/// A disk must meet every condition that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    pub path: Option<Pattern>,
    pub model: Option<Pattern>,
    pub min_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
    pub rotational: Option<bool>,
}

/// This is the reason why a disk is not taken for a pool, as `pool plan` prints it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Objection {
    #[error("no pool has a selector for disks")]
    NoSelector,
    #[error("it is a volume, or lies within one")]
    Volume,
    #[error("it does not match the selector's {0}")]
    Mismatch(&'static str),
    #[error("it is not a local, fixed disk, and the selector has no path")]
    NotLocal,
    #[error("it is reached over a network, and the selector's path does not name it alone")]
    Remote,
    #[error("it is read-only")]
    ReadOnly,
    #[error("it is smaller than 512Mi")]
    TooSmall,
    #[error("it has partitions")]
    Partitioned,
    #[error("{0} rests on it")]
    Held(String),
    #[error("it is mounted or otherwise in use")]
    InUse,
    #[error("it carries a signature ({0})")]
    Signed(String),
    #[error("its sectors have {0} bytes, unlike those of the pool's other disks")]
    OtherSectors(u32),
    #[error("it cannot be examined: {0}")]
    Unreadable(String),
}

/// These are the machine's block devices at one moment.
pub(super) struct Machine {
    pub disks: Vec<Disk>,
    /// These devices are volumes, or are stacked on one. Their users control their contents.
    volumes: HashSet<String>,
}

impl Machine {
    pub fn scan() -> Result<Self> {
        let mut disks = Disk::all()?;
        let logical = disks.iter().filter(|disk| disk.is_logical_volume);
        let mut volumes: HashSet<_> = logical.map(|disk| disk.name.clone()).collect();
        // sysfs does not link a loop device to a block device under it, so this adds those links.
        for attached in LoopDevice::all()? {
            if devices::is_volume_tag(attached.tag()) {
                volumes.insert(attached.device.name.clone());
            }
            let Some(lower) = attached.backing_device.map(disk::name_of).transpose()?.flatten()
            else {
                continue;
            };
            for disk in &mut disks {
                if disk.name == attached.device.name {
                    disk.beneath.push(lower.clone());
                } else if disk.name == lower {
                    disk.holders.push(attached.device.name.clone());
                }
            }
        }
        let rests_on = |volumes: &HashSet<_>, disk: &Disk| {
            !volumes.contains(&disk.name)
                && disk.beneath.iter().any(|lower| volumes.contains(lower))
        };
        while let Some(disk) = disks.iter().find(|disk| rests_on(&volumes, disk)) {
            volumes.insert(disk.name.clone());
        }
        // A device on a remote one is remote too, such as a multipath device over iSCSI.
        while let Some(index) = disks.iter().position(|upper| {
            let is_under_it = |lower: &Disk| lower.is_remote && upper.beneath.contains(&lower.name);
            !upper.is_remote && !upper.beneath.is_empty() && disks.iter().any(is_under_it)
        }) {
            disks.get_mut(index).into_iter().for_each(|disk| disk.is_remote = true);
        }
        Ok(Self { disks, volumes })
    }

    /// Returns why a selector rejects a disk. It goes by the kernel's attributes, and reads no
    /// data.
    pub fn mismatch(&self, disk: &Disk, selector: &Selector) -> Option<Objection> {
        let any_case = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
        let is_local = disk.is_physical && !disk.is_removable && !disk.is_remote;
        // Another driver's volume is blank when first attached, and is named like any disk.
        let is_wild = |pattern: &Pattern| pattern.as_str().contains(['*', '?', '[']);
        let Selector { path, model, min_bytes, max_bytes, rotational } = selector;
        let other_path = path.as_ref().is_some_and(|pattern| !has_path(disk, pattern));
        let other_model =
            model.as_ref().is_some_and(|model| !model.matches_with(&disk.model, any_case));
        let other_kind = rotational.is_some_and(|wanted| wanted != disk.is_rotational);
        let rules = [
            (self.volumes.contains(&disk.name), Objection::Volume),
            (other_path, Objection::Mismatch("path")),
            (path.is_none() && !is_local, Objection::NotLocal),
            (disk.is_remote && path.as_ref().is_some_and(is_wild), Objection::Remote),
            (other_model, Objection::Mismatch("model")),
            (min_bytes.is_some_and(|min| disk.size_bytes < min), Objection::Mismatch("minSize")),
            (max_bytes.is_some_and(|max| disk.size_bytes > max), Objection::Mismatch("maxSize")),
            (other_kind, Objection::Mismatch("rotational")),
        ];
        rules.into_iter().find_map(|(applies, objection)| applies.then_some(objection))
    }
}

fn has_path(disk: &Disk, pattern: &Pattern) -> bool {
    let leads_here = |link: PathBuf| {
        disk::name_behind(&link).is_ok_and(|name| name.as_ref() == Some(&disk.name))
    };
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    // In a container a new disk has no file yet.
    pattern.matches_path_with(&disk.path(), options)
        || glob::glob(pattern.as_str()).into_iter().flatten().flatten().any(leads_here)
}

/// Returns why a disk is not known to be blank and usable. Any doubt counts against it.
pub(super) fn why_unusable(disk: &Disk) -> Option<Objection> {
    let examine = || -> std::result::Result<_, HostError> {
        let device = disk::device(&disk.name)?;
        if Check::of_disk(&device.path(), READ_MAX_AGE).is_hung() {
            return Err(HostError::NoAnswer { device: device.path() });
        }
        if device.is_claimed()? {
            return Ok(Some(Objection::InUse));
        }
        Ok(disk::signature(&device)?.map(Objection::Signed))
    };
    match disk {
        Disk { is_read_only: true, .. } => Some(Objection::ReadOnly),
        _ if disk.size_bytes < MIN_DISK_BYTES => Some(Objection::TooSmall),
        _ if !disk.partitions.is_empty() => Some(Objection::Partitioned),
        _ if !disk.holders.is_empty() => Some(Objection::Held(disk.holders.join(", "))),
        _ => examine().unwrap_or_else(|error| Some(Objection::Unreadable(error.to_string()))),
    }
}

/// Returns the devices that have an LVM label. It skips volumes, since a group inside one belongs
/// to the volume's user.
pub(super) fn labelled() -> Result<Vec<BlockDevice>> {
    let Machine { disks, volumes } = Machine::scan()?;
    // These are other drivers' volumes, and never a group's disks.
    let is_foreign = |disk: &Disk| disk.name.starts_with("rbd") || disk.name.starts_with("nbd");
    let outside = disks.iter().filter(|disk| !volumes.contains(&disk.name) && !is_foreign(disk));
    // A disk that cannot be read counts as missing.
    let mut devices: Vec<_> = outside.filter_map(|disk| disk::device(&disk.name).ok()).collect();
    for path in hung(devices.iter().map(BlockDevice::path), Check::is_hung) {
        tracing::warn!(disk = path.to_str(), "a disk that does not answer is passed over");
        devices.retain(|device| device.path() != path);
    }
    devices.retain(|device| disk::has_lvm_label(device).unwrap_or(false));
    Ok(devices)
}

/// All checks start before any is waited for, so several hung disks cost no more than one.
fn hung(disks: impl Iterator<Item = PathBuf>, is_hung: fn(&Check) -> bool) -> Vec<PathBuf> {
    let checks: Vec<_> = disks.map(|path| (Check::of_disk(&path, READ_MAX_AGE), path)).collect();
    checks.into_iter().filter(|(check, _)| is_hung(check)).map(|(_, path)| path).collect()
}

/// Fails if one of the group's disks hangs, since every LVM command reads all of them.
pub(super) fn require_responsive(
    metadata: &GroupMetadata,
    is_hung: fn(&Check) -> bool,
) -> Result<()> {
    let names = metadata.disks.iter().filter_map(|disk| disk.device.as_ref());
    let hung = hung(names.map(|name| Path::new("/dev").join(name)), is_hung).pop();
    hung.map_or(Ok(()), |disk| Err(Sickness::Hung(disk).into()))
}
