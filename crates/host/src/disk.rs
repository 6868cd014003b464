//! This module asks the kernel and `blkid` about the machine's block devices.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;

use crate::block::sysfs;
use crate::loop_device::LoopDevice;
use crate::program::Program;
use crate::step::{step, unless};
use crate::{BlockDevice, DeviceNumber, Result, files};

pub(crate) const BLKID: Program = Program {
    name: "blkid",
    package: "util-linux",
    timeout: Duration::from_secs(60),
    // Status 2 means that it found no signature, and 8 that it found several.
    good_statuses: &[0, 2, 8],
    environment: &[],
    outlives_container: false,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disk {
    /// The name is the kernel's, such as `nvme0n1`.
    pub name: String,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    pub model: String,
    pub is_rotational: bool,
    pub is_partition: bool,
    /// The kernel shows hardware behind the disk.
    pub is_physical: bool,
    /// The disk is reached over a network, so it may be another driver's volume.
    pub is_remote: bool,
    pub is_removable: bool,
    pub is_read_only: bool,
    pub is_logical_volume: bool,
    pub partitions: Vec<String>,
    /// These devices are stacked on the disk.
    pub holders: Vec<String>,
    /// The disk is stacked on these devices: a partition's whole disk, or a mapping's targets.
    pub beneath: Vec<String>,
}

impl Disk {
    /// Returns every block device and partition that has a size and is not hidden. It opens none.
    pub fn all() -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for name in files::list(&sysfs(""))?.unwrap_or_default() {
            all.extend(Self::named(&name)?);
        }
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    /// Returns whether the kernel still has a device of this name.
    pub fn is_present(name: &str) -> Result<bool> {
        Ok(attribute(&sysfs(name), "size")?.parse().is_ok_and(|sectors: u64| sectors > 0))
    }

    fn named(name: &str) -> Result<Option<Self>> {
        let directory = sysfs(name);
        let read = |file: &str| attribute(&directory, file);
        let list = |part: &str| files::list(&directory.join(part)).map(Option::unwrap_or_default);
        let size_bytes = read("size")?.parse().unwrap_or(0_u64).saturating_mul(512);
        if size_bytes == 0 || read("hidden")? == "1" {
            return Ok(None);
        }
        let is_partition = !read("partition")?.is_empty();
        let queue = |file| read(&format!("{}queue/{file}", if is_partition { "../" } else { "" }));
        let mut beneath = list("slaves")?;
        if is_partition {
            beneath.extend(last_part(&directory.join(".."))?);
        }
        let place =
            files::canonical(&directory)?.unwrap_or_default().to_string_lossy().into_owned();
        let mut partitions = list("")?;
        partitions.retain(|entry| entry.starts_with(name));
        Ok(Some(Self {
            name: name.to_owned(),
            size_bytes,
            sector_bytes: queue("logical_block_size")?.parse().unwrap_or(512),
            model: read("device/model")?,
            is_rotational: queue("rotational")? == "1",
            is_partition,
            is_physical: directory.join("device").exists(),
            is_remote: ["/rbd", "/nbd", "/drbd", "/session", "/rport-", "/nvme-fabrics/"]
                .iter()
                .any(|mark| place.contains(mark))
                || (place.contains("/nvme-subsystem/") && !is_on_pcie(&directory, is_partition)?),
            is_removable: read("removable")? == "1",
            is_read_only: read("ro")? == "1",
            is_logical_volume: read("dm/uuid")?.starts_with("LVM-"),
            partitions,
            holders: list("holders")?,
            beneath,
        }))
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }
}

/// Returns whether all paths to an NVMe namespace are local. With native multipath, its `device` is
/// the subsystem, and only the subsystem's controllers know their transport.
fn is_on_pcie(directory: &Path, is_partition: bool) -> Result<bool> {
    let subsystem = directory.join(if is_partition { "../device" } else { "device" });
    let mut transports = Vec::new();
    for entry in files::list(&subsystem)?.unwrap_or_default() {
        if entry.strip_prefix("nvme").is_some_and(|number| number.parse::<u32>().is_ok()) {
            transports.push(attribute(&subsystem.join(entry), "transport")?);
        }
    }
    Ok(!transports.is_empty() && transports.iter().all(|transport| transport == "pcie"))
}

/// Returns the partitions, mappings and loop devices that are stacked on `base`, directly or not.
/// Each comes after the device below it.
pub fn resting_on(base: &BlockDevice) -> Result<Vec<BlockDevice>> {
    let (loop_devices, mut found) = (LoopDevice::all()?, Vec::new());
    let mut to_visit = vec![base.clone()];
    while let Some(lower) = to_visit.pop() {
        let Some(Disk { partitions, holders, .. }) = Disk::named(&lower.name)? else { continue };
        let on_it = loop_devices.iter().filter(|one| one.backing_device == Some(lower.number));
        for name in partitions.iter().chain(&holders).chain(on_it.map(|one| &one.device.name)) {
            let upper = device(name)?;
            if !found.contains(&upper) {
                found.push(upper.clone());
                to_visit.push(upper);
            }
        }
    }
    Ok(found)
}

/// Returns device-mapper's name for the device, if it is a logical volume.
pub fn logical_volume_name(device: &BlockDevice) -> Result<Option<String>> {
    let read = |file| attribute(&sysfs(&device.name), file);
    read("dm/uuid")?.starts_with("LVM-").then(|| read("dm/name")).transpose()
}

/// Finds a device by the kernel's name, and creates its device file if that is missing.
pub fn device(name: &str) -> Result<BlockDevice> {
    step("find the device", name.as_ref(), || BlockDevice::named(name))
}

/// Returns the kernel's name for the block device that a file or a link leads to.
pub fn name_behind(path: &Path) -> Result<Option<String>> {
    files::block_device_at(path)?.map_or(Ok(None), name_of)
}

pub fn name_of(number: DeviceNumber) -> Result<Option<String>> {
    last_part(format!("/sys/dev/block/{number}").as_ref())
}

fn last_part(link: &Path) -> Result<Option<String>> {
    Ok(files::canonical(link)?.and_then(|path| Some(path.file_name()?.to_str()?.to_owned())))
}

pub fn sector_bytes(name: &str) -> Result<u32> {
    Ok(Disk::named(name)?.map_or(512, |disk| disk.sector_bytes))
}

/// Returns whether the device has an LVM label, which lies in one of the first four sectors.
pub fn has_lvm_label(device: &BlockDevice) -> Result<bool> {
    let mut start = [0; 2048];
    device.read_start(&mut start)?;
    Ok(start.chunks(512).any(|sector| sector.starts_with(b"LABELONE")))
}

/// Returns the kind of filesystem, partition table or other format that is on the device.
pub fn signature(device: &BlockDevice) -> Result<Option<String>> {
    // `blkid` reports an unreadable disk as blank, so this checks that the disk can be read.
    let read_both_ends = || {
        let size = device.size()?;
        step("read", &device.path(), || {
            let (file, mut buffer) = (File::open(device.path())?, vec![0; 1 << 20]);
            file.read_exact_at(&mut buffer, 0)?;
            file.read_exact_at(&mut buffer, size.saturating_sub(1 << 20))
        })
    };
    read_both_ends()?;
    let (status, found) = BLKID.output(
        &["-p".as_ref(), "-o".as_ref(), "export".as_ref(), device.path().as_os_str()],
        None,
    )?;
    if status == 2 {
        return read_both_ends().map(|()| None);
    }
    let kind =
        found.lines().find_map(|line| line.strip_prefix("TYPE=").or(line.strip_prefix("PTTYPE=")));
    Ok(Some(kind.unwrap_or("several formats").to_owned()))
}

/// Reads a sysfs attribute, and returns an empty string if there is no such file.
fn attribute(directory: &Path, file: &str) -> Result<String> {
    let path = directory.join(file);
    let gone = [Errno::NOENT, Errno::NODEV, Errno::NXIO];
    let bytes = step("read", &path, || unless(&gone, fs::read(&path)))?;
    Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).trim().to_owned())
}
