//! This module manages loop devices, which present a file or another device as a disk.

mod grace_period;
mod slots;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO};
use rustix::io::Errno;

pub use slots::{Attachment, Slots};

use crate::block::{open_setting, sysfs};
use crate::image::FileIdentity;
use crate::step::{BUSY_TIMEOUT, poll, step, unless};
use crate::sys::{self, Request};
use crate::{BlockDevice, DeviceNumber, HostError, Result};

/// A call returns these errors if its loop device was detached or removed meanwhile.
const VANISHED: [Errno; 3] = [Errno::NOENT, Errno::NXIO, Errno::NODEV];

/// This is a loop device that is attached to a file or a device.
#[derive(Clone, Debug)]
pub struct LoopDevice {
    pub device: BlockDevice,
    /// This is `None` if the backing file's filesystem has failed.
    pub backing_file: Option<FileIdentity>,
    /// This is set if the backing file is a block device.
    pub backing_device: Option<DeviceNumber>,
    pub direct_io: bool,
    index: u32,
    /// The label is the tag or, if the kernel can no longer report that, the backing file's path.
    label: String,
    detaches_itself: bool,
}

impl LoopDevice {
    /// Returns every attached loop device, including those that Holdfast did not make.
    pub fn all() -> Result<Vec<Self>> {
        let root = Path::new("/sys/block");
        step("list the loop devices in", root, || {
            let mut found = Vec::new();
            for entry in fs::read_dir(root)? {
                let name = entry?.file_name();
                let index = name.to_str().and_then(|name| name.strip_prefix("loop")?.parse().ok());
                found.extend(index.map(Self::at).transpose()?.flatten());
            }
            Ok(found)
        })
    }

    fn at(index: u32) -> io::Result<Option<Self>> {
        let Some(seen) = incarnation(index)? else { return Ok(None) };
        if !is_attached(index)? {
            return Ok(None);
        }
        let read = || -> io::Result<Self> {
            let device = BlockDevice::named(&name(index))?;
            let status = unless(&[Errno::IO], sys::loop_status(&File::open(device.path())?))?;
            let label = match status {
                Some(status) => status.lo_file_name.into_iter().take_while(|b| *b != 0).collect(),
                None => fs::read(sysfs(&device.name).join(BACKING_PATH))?,
            };
            let has_flag = |flag: u32| status.is_some_and(|status| status.lo_flags & flag != 0);
            let backing_device = status.map(|status| status.lo_rdevice).filter(|raw| *raw != 0);
            Ok(Self {
                device,
                backing_file: status.map(|status| FileIdentity {
                    filesystem: status.lo_device,
                    inode: status.lo_inode,
                }),
                backing_device: backing_device.map(DeviceNumber::from_raw),
                direct_io: has_flag(LO_FLAGS_DIRECT_IO as u32),
                index,
                label: String::from_utf8_lossy(&label).into_owned(),
                detaches_itself: has_flag(LO_FLAGS_AUTOCLEAR as u32),
            })
        };
        let found = unless(&VANISHED, read())?;
        if found.is_none() {
            remove_if_recreated(index, seen)?;
        }
        Ok(found)
    }

    pub fn tag(&self) -> &str {
        &self.label
    }

    /// Returns the backing file's path in the mount namespace in which it was attached.
    pub fn backing_path(&self) -> Result<Option<PathBuf>> {
        let path = sysfs(&self.device.name).join(BACKING_PATH);
        let name = step("read", &path, || unless(&VANISHED, fs::read(&path)))?;
        Ok(name.map(|name| OsStr::from_bytes(name.trim_ascii_end()).into()))
    }

    pub fn backing_is_deleted(&self) -> Result<bool> {
        let path = self.backing_path()?;
        Ok(path.is_some_and(|path| path.as_os_str().as_bytes().ends_with(b" (deleted)")))
    }

    /// Resizes the device to the backing file's current length.
    pub fn reread_size(&self) -> Result<()> {
        let path = self.device.path();
        step("resize", &path, || sys::request(&File::open(&path)?, Request::RereadLoopSize))
    }

    /// Permanently stops trims and zeroing from punching holes in the backing file.
    pub fn forbid_discards(&self) -> Result<()> {
        // A write takes an RCU grace period even when it changes nothing.
        let path = sysfs(&self.device.name).join(DISCARD_LIMIT);
        if step("read", &path, || fs::read_to_string(&path))?.trim() == "0" {
            return Ok(());
        }
        forbid_discards(self.index)
    }

    /// Cancels a detach that is waiting for the device's last user to close it.
    pub fn stay_attached(&self) -> Result<()> {
        if !self.detaches_itself {
            return Ok(());
        }
        step("call off the detach of", &self.device.path(), || self.cancel_detach())
    }

    fn cancel_detach(&self) -> io::Result<()> {
        let file = File::open(self.device.path())?;
        let mut status = sys::loop_status(&file)?;
        status.lo_flags &= !(LO_FLAGS_AUTOCLEAR as u32);
        sys::set_loop_status(&file, status)
    }

    /// Detaches and removes the device, or leaves it as it was if anybody has it open.
    pub fn detach(&self) -> Result<()> {
        self.release().and_then(|()| remove(self.index))
    }

    /// Works like [`Self::detach`], but leaves the device for its next user.
    pub fn release(&self) -> Result<()> {
        let path = self.device.path();
        let detached = step("detach", &path, || {
            let cleared = poll(BUSY_TIMEOUT, || self.clear())?.is_some();
            // With another opener, clearing only asks for a detach at the last close.
            if cleared
                && poll(BUSY_TIMEOUT, || Ok((!self.is_still_attached()?).then_some(())))?.is_some()
            {
                return Ok(true);
            }
            Ok(cleared && unless(&VANISHED, self.cancel_detach())?.is_none())
        })?;
        if detached { Ok(()) } else { Err(HostError::DeviceBusy { device: path }) }
    }

    /// Requests the detach, or returns `None` if somebody has the device open exclusively.
    fn clear(&self) -> io::Result<Option<()>> {
        let Some(claim) = unless(&VANISHED, self.device.claim())? else { return Ok(Some(())) };
        let Some(file) = claim else { return Ok(None) };
        // While the device is open, nobody can swap what is behind it.
        if self.is_still_attached()? {
            unless(&VANISHED, sys::request(&file, Request::ClearLoop))?;
        }
        Ok(Some(()))
    }

    fn is_still_attached(&self) -> io::Result<bool> {
        let now = Self::at(self.index)?;
        Ok(now.is_some_and(|now| now.backing_file == self.backing_file && now.label == self.label))
    }
}

const BACKING_PATH: &str = "loop/backing_file";
const DISCARD_LIMIT: &str = "queue/discard_max_bytes";

fn name(index: u32) -> String {
    format!("loop{index}")
}

fn is_attached(index: u32) -> io::Result<bool> {
    sysfs(&name(index)).join("loop").try_exists()
}

/// Returns a number that differs each time a device with this index is added.
fn incarnation(index: u32) -> io::Result<Option<u64>> {
    Ok(unless(&[Errno::NOENT], fs::metadata(sysfs(&name(index))))?.map(|entry| entry.ino()))
}

/// Opening the file of a device that has just been removed makes most kernels add it again, and
/// nobody else would ever remove that one.
fn remove_if_recreated(index: u32, seen: u64) -> io::Result<()> {
    if incarnation(index)?.is_some_and(|now| now != seen) {
        let removed = sys::request(&control()?, Request::RemoveLoop(index));
        unless(&[Errno::BUSY], unless(&VANISHED, removed))?;
    }
    Ok(())
}

fn forbid_discards(index: u32) -> Result<()> {
    let path = sysfs(&name(index)).join(DISCARD_LIMIT);
    step("switch off discards in", &path, || {
        let mut limit = open_setting(&path)?;
        grace_period::expedite(|| limit.write_all(b"0"))
    })
}

fn control() -> io::Result<File> {
    File::open("/dev/loop-control").map_err(|error| {
        let fix = "load the kernel module `loop`, and run as root or in a privileged container";
        io::Error::new(error.kind(), format!("/dev/loop-control: {error}; {fix}"))
    })
}

/// Removes a device unless it is attached. One that was merely detached would keep its
/// discard setting, and pass it on to whoever next asks the kernel for a free device.
fn remove(index: u32) -> Result<()> {
    let file = Path::new("/dev").join(name(index));
    step("remove", &file, || {
        let control = control()?;
        let settled = poll(BUSY_TIMEOUT, || {
            let removed = unless(&VANISHED, sys::request(&control, Request::RemoveLoop(index)));
            let gone = unless(&[Errno::BUSY], removed)?.is_some();
            Ok((gone || LoopDevice::at(index)?.is_some()).then_some(()))
        })?;
        settled.ok_or(Errno::BUSY)?;
        if !sysfs(&name(index)).try_exists()? {
            unless(&[Errno::NOENT], fs::remove_file(&file))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_removed_only_if_it_was_added_again_since_it_was_seen() {
        if !crate::is_root() {
            return eprintln!(
                "skipped, since adding a loop device needs root; run `cargo xtask test`"
            );
        }
        // No volume's device has an index between the kernel's own and the slots.
        let index = 4096 + std::process::id() % 4096;
        let add = || sys::request(&control().unwrap(), Request::AddLoop(index)).unwrap();
        add();
        let seen = incarnation(index).unwrap().unwrap();
        remove_if_recreated(index, seen).unwrap();
        let kept = incarnation(index).unwrap();
        remove(index).unwrap();
        assert_eq!(kept, Some(seen));

        add();
        remove_if_recreated(index, seen).unwrap();
        assert_eq!(incarnation(index).unwrap(), None);
    }
}
