//! This module chooses the loop device that a volume gets.
//!
//! A tag determines a few device numbers, far above those that the kernel hands out. A volume's
//! device is therefore found without a search or a stored number. So is a device that was added but
//! not yet attached when the process crashed.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use linux_raw_sys::loop_device::{LO_FLAGS_DIRECT_IO, LO_FLAGS_READ_ONLY};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::{LoopDevice, VANISHED, control, forbid_discards, is_attached, name, remove};
use crate::block::sysfs;
use crate::step::{step, unless};
use crate::sys::{self, Request};
use crate::{BlockDevice, HostError, Result};

const SLOTS_PER_TAG: usize = 8;
const FIRST_INDEX: u32 = 8192;
/// The last index is 65535, which fits a minor number with up to 15 partitions on each device.
const INDEX_COUNT: u32 = 65536 - FIRST_INDEX;

pub struct Attachment<'a> {
    pub backing: &'a Path,
    pub sector_bytes: u32,
    pub read_only: bool,
    /// If this is false, [`Slots::attach`] may use a device from
    /// [`Slots::prepare_without_discards`].
    pub needs_discards: bool,
}

#[derive(Debug)]
pub struct Slots {
    tag: String,
    indices: Vec<u32>,
}

impl Slots {
    /// A tag is `ROLE:NAME`, where the name is also in the backing file's. It has at most 63 bytes.
    pub fn for_tag(tag: String) -> Self {
        let digest = Sha256::digest(tag.as_bytes());
        let (words, _) = digest.as_chunks::<4>();
        let index = |word| FIRST_INDEX.saturating_add(u32::from_be_bytes(word) % INDEX_COUNT);
        Self { tag, indices: words.iter().copied().take(SLOTS_PER_TAG).map(index).collect() }
    }

    /// Returns the attached devices that carry the tag.
    pub fn attached(&self) -> Result<Vec<LoopDevice>> {
        step("find the loop devices of", Path::new(&self.tag), || {
            let mut found = Vec::new();
            for index in &self.indices {
                found.extend(LoopDevice::at(*index)?.filter(|at| self.is_tag_of(at)));
            }
            Ok(found)
        })
    }

    /// Matches by tag, or by the backing file's name if its disk has failed and the tag is
    /// unreadable.
    fn is_tag_of(&self, device: &LoopDevice) -> bool {
        match (device.backing_file, self.tag.split_once(':')) {
            (None, Some((_, name))) => device.label.contains(name),
            _ => device.label == self.tag,
        }
    }

    /// Returns whether `device_name` is one of these slots, and has nothing attached to it.
    pub fn has_vacant(&self, device_name: &str) -> Result<bool> {
        let Some(index) = self.indices.iter().find(|index| name(**index) == device_name) else {
            return Ok(false);
        };
        step("look at", &sysfs(device_name), || Ok(!is_attached(*index)?))
    }

    /// Does the slow part of attaching a thick volume, so that other work can overlap it.
    pub fn prepare_without_discards(&self) -> Result<()> {
        for index in &self.indices {
            if self.add(*index)? {
                return forbid_discards(*index);
            }
        }
        Ok(())
    }

    pub fn attach(&self, attachment: &Attachment) -> Result<LoopDevice> {
        if attachment.needs_discards {
            self.remove_unattached()?;
        }
        let backing = step("open", attachment.backing, || open_backing(attachment))?;
        for index in &self.indices {
            if !self.add(*index)? {
                continue;
            }
            let attached = step("attach", attachment.backing, || {
                // Somebody else may take or remove the device first.
                let configured = unless(&VANISHED, self.configure(*index, &backing, attachment));
                match unless(&[Errno::BUSY], configured)?.flatten() {
                    Some(()) => LoopDevice::at(*index),
                    None => Ok(None),
                }
            })?;
            if let Some(device) = attached {
                return Ok(device);
            }
        }
        Err(HostError::NoLoopSlot { numbers: self.indices.clone() })
    }

    /// Returns whether a device was added in one of these slots and has nothing attached.
    pub fn has_unattached(&self) -> Result<bool> {
        Ok(!self.unattached()?.is_empty())
    }

    pub fn remove_unattached(&self) -> Result<()> {
        self.unattached()?.into_iter().try_for_each(remove)
    }

    fn unattached(&self) -> Result<Vec<u32>> {
        step("find the loop devices of", Path::new(&self.tag), || {
            let mut found = Vec::new();
            for index in &self.indices {
                if sysfs(&name(*index)).try_exists()? && !is_attached(*index)? {
                    found.push(*index);
                }
            }
            Ok(found)
        })
    }

    /// Makes sure that the device exists, and returns whether it is free.
    fn add(&self, index: u32) -> Result<bool> {
        step("add the device", Path::new(&name(index)), || {
            unless(&[Errno::EXIST], sys::request(&control()?, Request::AddLoop(index)))?;
            Ok(!is_attached(index)?)
        })
    }

    fn configure(&self, index: u32, backing: &File, attachment: &Attachment) -> io::Result<()> {
        let device = BlockDevice::named(&name(index))?;
        let file = OpenOptions::new().read(true).write(true).open(device.path())?;
        let mut config = sys::empty_loop_config();
        config.fd = backing.as_raw_fd().try_into().map_err(io::Error::other)?;
        config.block_size = attachment.sector_bytes;
        if rustix::fs::fcntl_getfl(backing)?.contains(rustix::fs::OFlags::DIRECT) {
            config.info.lo_flags |= LO_FLAGS_DIRECT_IO as u32;
        }
        if attachment.read_only {
            config.info.lo_flags |= LO_FLAGS_READ_ONLY as u32;
        }
        let (_terminator, field) = config.info.lo_file_name.split_last_mut().ok_or(Errno::INVAL)?;
        let field = field.get_mut(..self.tag.len()).ok_or(Errno::NAMETOOLONG)?;
        field.copy_from_slice(self.tag.as_bytes());
        sys::configure_loop(&file, config)
    }
}

/// Opens for direct I/O where the filesystem has it for sectors of this size. Older kernels would
/// go on using such a descriptor for smaller sectors, and fail each of those reads and writes.
fn open_backing(attachment: &Attachment) -> io::Result<File> {
    let open = |flags| {
        OpenOptions::new()
            .read(true)
            .write(!attachment.read_only)
            .custom_flags(flags | libc::O_NOFOLLOW)
            .open(attachment.backing)
    };
    if !crate::image::suits_direct_io(attachment.backing, attachment.sector_bytes)? {
        return open(0);
    }
    unless(&[Errno::INVAL], open(libc::O_DIRECT))?.map_or_else(|| open(0), Ok)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A new version must find the devices that an old one attached.
    #[test]
    fn a_tag_always_gives_the_same_slots() {
        assert_eq!(
            Slots::for_tag("hf:example".into()).indices,
            [42048, 49469, 62632, 18547, 32541, 55034, 35223, 42556]
        );
    }
}
