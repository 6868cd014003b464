//! This module opens, measures and changes block devices of any kind.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FallocateFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::Result;
use crate::step::{BUSY_TIMEOUT, poll, step, unless};
use crate::sys::{self, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.trim().split_once(':')?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }

    pub fn raw(self) -> u64 {
        rustix::fs::makedev(self.major, self.minor)
    }

    pub(crate) fn from_raw(raw: u64) -> Self {
        Self { major: rustix::fs::major(raw), minor: rustix::fs::minor(raw) }
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.major, self.minor)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockDevice {
    /// The name is the kernel's, such as `loop9`.
    pub name: String,
    pub number: DeviceNumber,
}

impl BlockDevice {
    /// Finds a device and creates its device file, because none appears by itself in a container.
    pub(crate) fn named(name: &str) -> io::Result<Self> {
        let number = fs::read_to_string(sysfs(name).join("dev"))?;
        let number = DeviceNumber::parse(&number).ok_or(Errno::INVAL)?;
        let device = Self { name: name.to_owned(), number };
        let raw = number.raw();
        let mode = Mode::RUSR | Mode::WUSR;
        if !device.path().exists() {
            let made = rustix::fs::mknodat(CWD, device.path(), FileType::BlockDevice, mode, raw);
            unless(&[Errno::EXIST], made)?;
        }
        let file = fs::metadata(device.path())?;
        if !file.file_type().is_block_device() || file.rdev() != raw {
            return Err(io::Error::other(format!("/dev/{name} is not the device {number}")));
        }
        Ok(device)
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    pub fn size(&self) -> Result<u64> {
        step("measure", &self.path(), || File::open(self.path())?.seek(SeekFrom::End(0)))
    }

    pub fn sector_bytes(&self) -> Result<u32> {
        let path = sysfs(&self.name).join("queue/logical_block_size");
        step("read", &path, || fs::read_to_string(&path)?.trim().parse().map_err(io::Error::other))
    }

    pub(crate) fn read_start(&self, buffer: &mut [u8]) -> Result<()> {
        step("read", &self.path(), || File::open(self.path())?.read_exact_at(buffer, 0))
    }

    /// Opens the device, which cannot be removed until the returned file is closed.
    pub fn keep_open(&self) -> Result<File> {
        step("open", &self.path(), || File::open(self.path()))
    }

    /// Returns whether any of the first `length` bytes is not zero. It reads the disk, not the
    /// cache.
    pub fn starts_with_data(&self, length: usize) -> Result<bool> {
        step("look for data in", &self.path(), || {
            let (file, mut start) = (File::open(self.path())?, vec![0; length]);
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
            file.read_exact_at(&mut start, 0)?;
            Ok(start.iter().any(|byte| *byte != 0))
        })
    }

    /// Durably zeroes a range, with the device's own command if it has one, or else by writing
    /// zeros.
    pub fn zero(&self, offset: u64, length: u64) -> Result<()> {
        step("zero", &self.path(), || {
            let file = OpenOptions::new().write(true).open(self.path())?;
            zero_range(&file, offset, length)?;
            file.sync_all()
        })
    }

    /// Discards all blocks of a thin device.
    pub fn discard(&self) -> Result<()> {
        let size = self.size()?;
        step("discard", &self.path(), || {
            let file = OpenOptions::new().write(true).open(self.path())?;
            sys::discard(&file, [0, size]).and_then(|()| file.sync_all())
        })
    }

    /// Returns whether a filesystem in any namespace, or a stacked device, has it open exclusively.
    pub fn is_claimed(&self) -> Result<bool> {
        step("open", &self.path(), || Ok(self.probe_claim()?.is_none()))
    }

    /// Works like [`Self::is_claimed`], but waits briefly for an unmounted filesystem to close it.
    pub fn stays_claimed(&self) -> Result<bool> {
        step("open", &self.path(), || Ok(poll(BUSY_TIMEOUT, || self.probe_claim())?.is_none()))
    }

    /// Opens the device exclusively and closes it again. It uses a private descriptor table,
    /// because a child that another thread is starting would inherit the claim until its `exec`,
    /// and make the following mount fail.
    fn probe_claim(&self) -> io::Result<Option<()>> {
        sys::with_own_descriptors(&self.path(), |path| Ok(claim(path)?.map(drop)))
    }

    pub(crate) fn claim(&self) -> io::Result<Option<File>> {
        claim(&self.path())
    }

    pub fn is_read_only(&self) -> Result<bool> {
        let path = sysfs(&self.name).join("ro");
        Ok(step("read", &path, || fs::read_to_string(&path))?.trim() == "1")
    }

    /// Sets the read-only flag. It binds processes that already have the device open, but not a
    /// filesystem that is mounted from it.
    pub fn set_read_only(&self, is_read_only: bool) -> Result<()> {
        step("protect", &self.path(), || {
            sys::set_read_only(&File::open(self.path())?, is_read_only)
        })
    }

    pub fn set_read_ahead(&self, bytes: u64) -> Result<()> {
        step("set the read-ahead of", &self.path(), || {
            let sectors = u32::try_from(bytes / 512).map_err(io::Error::other)?;
            sys::request(&File::open(self.path())?, Request::SetReadAheadSectors(sectors))
        })
    }
}

pub(crate) fn zero_range(file: &File, offset: u64, length: u64) -> io::Result<()> {
    let zero = |how| rustix::fs::fallocate(file, how | FallocateFlags::KEEP_SIZE, offset, length);
    if unless(&[Errno::OPNOTSUPP], zero(FallocateFlags::PUNCH_HOLE))?.is_none() {
        zero(FallocateFlags::ZERO_RANGE)?;
    }
    Ok(())
}

fn claim(path: &Path) -> io::Result<Option<File>> {
    unless(&[Errno::BUSY], OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(path))
}

pub(crate) fn sysfs(name: &str) -> PathBuf {
    Path::new("/sys/class/block").join(name)
}

/// Opens a file under `/sys` for writing. Container runtimes leave `/sys` read-only even for
/// privileged containers, so this falls back to a private mount of sysfs.
pub(crate) fn open_setting(path: &Path) -> io::Result<File> {
    if let Some(file) = unless(&[Errno::ROFS], OpenOptions::new().write(true).open(path))? {
        return Ok(file);
    }
    // Each network namespace has one sysfs, and ours may be read-only as a whole.
    let context =
        sys::in_new_network_namespace(|| Ok(mount::fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?))?;
    mount::fsconfig_create(&context)?;
    let root = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let inside = path.strip_prefix("/sys").map_err(io::Error::other)?;
    Ok(rustix::fs::openat(root, inside, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}
