//! Pinned watches go on with no process alive, until the node reboots.
//!
//! They all share one program and one table of bitmaps, which are pinned in the host's bpffs only
//! while the table has an entry. A pin that is lost costs time and no data, since audits then fail.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::FlockOperation;
use rustix::io::Errno;

use super::bitmap::{Bitmap, Bitmaps};
use super::counters::Counters;
use super::watch::{device_in, key};
use super::{Watch, program};
use crate::lock::try_flock;
use crate::step::{poll, step, unless};
use crate::sys::bpf;
use crate::{DeviceNumber, Result};

/// A container's own bpffs would end with the container.
const BPFFS: &str = "/proc/1/root/sys/fs/bpf";
const BPFFS_MAGIC: u32 = 0xcafe_4a11;
/// The number is the version of the bitmaps' layout. A release leaves other versions' pins alone.
const BITMAPS: &str = "holdfast-1-bitmaps";
const LINK: &str = "holdfast-1-link";
const MAX_WATCHES: u32 = 4096;
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// Each reader of a device has a bitmap of its own, so none affects another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    Move,
    Standby,
    Backup,
}

const READERS: u8 = 3;

fn path(name: &str) -> PathBuf {
    Path::new(BPFFS).join(name)
}

/// Keeps other processes from pinning and unpinning, until the returned file is closed.
fn lock() -> io::Result<File> {
    let directory = File::open(BPFFS)?;
    if u32::try_from(rustix::fs::fstatfs(&directory)?.f_type) != Ok(BPFFS_MAGIC) {
        return Err(io::Error::other("it is not a bpffs; run `mount -t bpf bpf /sys/fs/bpf`"));
    }
    let exclusive = || try_flock(&directory, FlockOperation::NonBlockingLockExclusive);
    poll(LOCK_TIMEOUT, exclusive)?.ok_or(Errno::BUSY)?;
    Ok(directory)
}

fn pinned_bitmaps() -> io::Result<Option<Bitmaps>> {
    unless(&[Errno::NOENT], bpf::open_pinned(&path(BITMAPS)))?.map(Bitmaps::of).transpose()
}

fn unpin(name: &str) -> io::Result<()> {
    unless(&[Errno::NOENT], fs::remove_file(path(name))).map(drop)
}

impl Watch {
    /// Starts a pinned watch, in place of any that the reader has on this device. It needs a
    /// baseline.
    pub fn start_pinned(device: DeviceNumber, reader: Reader) -> Result<Self> {
        let _lock = step("pin a BPF program in", BPFFS.as_ref(), lock)?;
        let bitmaps = step("pin", &path(BITMAPS), || {
            if let Some(bitmaps) = pinned_bitmaps()? {
                return Ok(bitmaps);
            }
            // A link that has outlived its table would mark bitmaps that nobody can find.
            unpin(LINK)?;
            let bitmaps = Bitmaps::new(MAX_WATCHES)?;
            bpf::pin(bitmaps.descriptor(), &path(BITMAPS)).map(|()| bitmaps)
        })?;
        if !step("look for", &path(LINK), || path(LINK).try_exists())? {
            let link = program::attach(&bitmaps, READERS)?;
            step("pin", &path(LINK), || bpf::pin(&link, &path(LINK)))?;
        }
        Self::start_in(bitmaps, device, reader as u8, None)
    }

    /// Returns the reader's pinned watch. Only an audit shows whether it is still good.
    pub fn find_pinned(device: DeviceNumber, reader: Reader) -> Result<Option<Self>> {
        step("open", &path(BITMAPS), || {
            let (Some(bitmaps), reader) = (pinned_bitmaps()?, reader as u8) else {
                return Ok(None);
            };
            let bitmap = bitmaps.get(key(device, reader))?.map(Bitmap);
            Ok(bitmap.map(|bitmap| Self { device, reader, bitmaps, bitmap, _link: None }))
        })
    }
}

pub fn stop_pinned(device: DeviceNumber, reader: Reader) -> Result<()> {
    remove_pinned(Some(key(device, reader as u8)))
}

/// Ends the pinned watches whose devices are gone. It is cheap if nothing is pinned.
pub fn stop_pinned_of_removed_devices() -> Result<()> {
    remove_pinned(None)
}

fn remove_pinned(ended: Option<bpf::Key>) -> Result<()> {
    if !path(BITMAPS).exists() && !path(LINK).exists() {
        return Ok(());
    }
    step("unpin", &path(BITMAPS), || {
        let _lock = lock()?;
        if let Some(bitmaps) = pinned_bitmaps()? {
            for key in bitmaps.keys()? {
                let watched = bitmaps.get(key)?.map(|array| Bitmap(array).identity());
                let present = Counters::read(device_in(key))?.map(|counters| counters.identity);
                if ended == Some(key) || watched != present {
                    bitmaps.remove(key)?;
                }
            }
            if !bitmaps.keys()?.is_empty() {
                return Ok(());
            }
        }
        unpin(LINK).and_then(|()| unpin(BITMAPS))
    })
}
