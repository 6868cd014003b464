//! This module asks the kernel directly about device-mapper, which needs neither LVM nor the disks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;

use crate::block::sysfs;
use crate::step::{BUSY_TIMEOUT, poll, step, unless};
use crate::sys::{self, MapperCommand, MapperHeader};
use crate::{BlockDevice, DeviceNumber, HostError, Result};

const CONTROL: &str = "/dev/mapper/control";
const BUFFER_IS_FULL: u32 = 1 << 8;
/// Without this flag, asking a thin pool for its status makes it write its metadata.
const NO_FLUSH: u32 = 1 << 11;
/// This is the size of `dm_target_spec`, which comes before the status text.
const TARGET_BYTES: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub name: String,
    pub number: DeviceNumber,
}

/// Makes the kernel load device-mapper and this target. LVM would run `modprobe`, which a container
/// lacks.
pub fn load(target: &str) -> Result<()> {
    step("load device-mapper (the kernel module dm_mod) through", CONTROL.as_ref(), || {
        // LVM will report a target that is missing.
        let _ = call(&control()?, MapperCommand::TargetVersion, target);
        Ok(())
    })
}

/// Fails unless the kernel has device-mapper and this target, or can load them.
pub(crate) fn require_target(target: &str) -> Result<()> {
    step("load the device-mapper target", target.as_ref(), || {
        call(&control()?, MapperCommand::TargetVersion, target).map(drop)
    })
}

fn is_loaded() -> bool {
    Path::new("/sys/class/misc/device-mapper").exists()
}

impl Mapping {
    /// Returns the mapping of this name if it rests on `lower`. It reads no list of all mappings.
    pub fn on(lower: &BlockDevice, name: &str) -> Result<Option<(Self, BlockDevice)>> {
        if !is_loaded() {
            return Ok(None);
        }
        let find = || {
            for holder in fs::read_dir(sysfs(&lower.name).join("holders"))? {
                let upper = holder?.file_name().to_string_lossy().into_owned();
                let found = fs::read_to_string(sysfs(&upper).join("dm/name"));
                if unless(&[Errno::NOENT], found)?.is_some_and(|found| found.trim_end() == name) {
                    let device = BlockDevice::named(&upper)?;
                    return Ok(Some((Self { name: name.into(), number: device.number }, device)));
                }
            }
            io::Result::Ok(None)
        };
        // A caller without the volume's lock may see either device go away.
        step("find what rests on", &lower.path(), || {
            Ok(unless(&[Errno::NOENT, Errno::NODEV], find())?.flatten())
        })
    }

    /// Returns the mappings whose names satisfy `wanted`.
    pub fn select(wanted: impl Fn(&str) -> bool) -> Result<Vec<Self>> {
        if !is_loaded() {
            return Ok(Vec::new());
        }
        step("list the devices of", CONTROL.as_ref(), || {
            // A process that may not open it has made no mapping either.
            let Some(control) = unless(&[Errno::PERM, Errno::ACCESS], control())? else {
                return Ok(Vec::new());
            };
            Ok(parse_list(&call(&control, MapperCommand::List, "")?, wanted))
        })
    }

    pub fn named(name: &str) -> Result<Option<Self>> {
        Ok(Self::select(|other| other == name)?.pop())
    }

    /// Returns the mapping's device, or `None` if it has just been removed.
    pub fn device(&self) -> Result<Option<BlockDevice>> {
        let name = format!("dm-{}", self.number.minor);
        step("find the device of", self.name.as_ref(), || {
            unless(&[Errno::NOENT], BlockDevice::named(&name))
        })
    }

    /// Returns whether the mapping's I/O is suspended, as it is while LVM changes it.
    pub fn is_suspended(&self) -> Result<bool> {
        let path = format!("/sys/dev/block/{}/dm/suspended", self.number);
        let text =
            step("read", path.as_ref(), || unless(&[Errno::NOENT], fs::read_to_string(&path)))?;
        Ok(text.is_some_and(|text| text.trim() == "1"))
    }

    /// Returns the status line of the mapping's first target.
    pub fn status(&self) -> Result<Option<String>> {
        step("read the status of", self.name.as_ref(), || {
            let reply =
                unless(&[Errno::NXIO], call(&control()?, MapperCommand::Status, &self.name))?;
            Ok(reply.and_then(|reply| Some(text(reply.get(TARGET_BYTES..)?))))
        })
    }

    /// Removes the mapping, or leaves it as it was if anybody has it open.
    pub fn remove(&self) -> Result<()> {
        let file = Path::new("/dev/mapper").join(&self.name);
        let removed = step("remove", &file, || {
            let control = control()?;
            let remove =
                || unless(&[Errno::NXIO], call(&control, MapperCommand::Remove, &self.name));
            let removed = poll(BUSY_TIMEOUT, || unless(&[Errno::BUSY], remove()))?.is_some();
            // Without udev the file stays, and would lead to whichever device gets its number next.
            if removed
                && fs::symlink_metadata(&file).is_ok_and(|found| found.rdev() == self.number.raw())
            {
                unless(&[Errno::NOENT], fs::remove_file(&file))?;
            }
            Ok(removed)
        })?;
        let device = format!("/dev/dm-{}", self.number.minor).into();
        if removed { Ok(()) } else { Err(HostError::DeviceBusy { device }) }
    }
}

fn control() -> io::Result<File> {
    if let Some(file) = unless(&[Errno::NOENT], File::open(CONTROL))? {
        return Ok(file);
    }
    fs::create_dir_all("/dev/mapper")?;
    let (mode, number) = (Mode::RUSR | Mode::WUSR, rustix::fs::makedev(10, 236));
    let made = rustix::fs::mknodat(CWD, CONTROL, FileType::CharacterDevice, mode, number);
    unless(&[Errno::EXIST], made)?;
    File::open(CONTROL)
}

fn call(control: &File, command: MapperCommand, name: &str) -> io::Result<Vec<u8>> {
    for capacity in [16 << 10, 256 << 10, 4 << 20, 64 << 20] {
        let (flags, reply) =
            sys::mapper_ioctl(control, command, MapperHeader::new(name, NO_FLUSH)?, capacity)?;
        if flags & BUFFER_IS_FULL == 0 {
            return Ok(reply);
        }
    }
    Err(Errno::OVERFLOW.into())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// Each `dm_name_list` has a device number, the distance to the next, and a name.
fn parse_list(mut rest: &[u8], wanted: impl Fn(&str) -> bool) -> Vec<Mapping> {
    let mut found = Vec::new();
    while let Some((raw, after)) = rest.split_first_chunk()
        && let Some((next, name)) = after.split_first_chunk()
        && u64::from_ne_bytes(*raw) != 0
    {
        let name = text(name);
        if wanted(&name) {
            found.push(Mapping { name, number: DeviceNumber::from_raw(u64::from_ne_bytes(*raw)) });
        }
        let next = usize::try_from(u32::from_ne_bytes(*next)).ok().filter(|next| *next > 0);
        rest = next.and_then(|next| rest.get(next..)).unwrap_or_default();
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_lists_end_and_give_only_wanted_names() {
        let entry =
            |next: u32, name: &[u8]| [&7_u64.to_ne_bytes()[..], &next.to_ne_bytes(), name].concat();
        holdfast_test_support::fuzz(
            &[[entry(16, b"one\0"), entry(0, b"other\0")].concat()],
            |bytes| {
                let found = parse_list(bytes, |name| name.starts_with('o'));
                assert!(
                    found.iter().all(|one| one.name.starts_with('o') && !one.name.contains('\0'))
                );
                found.len() > 1
            },
        );
    }
}
