//! This module reads what the kernel itself has counted of a device's writes.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::io::Errno;

use crate::step::{step, unless};
use crate::{DeviceNumber, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counters {
    /// The kernel counts sectors when they have been written or discarded. Before Linux 6.3,
    /// device-mapper counts them when the write begins.
    pub(super) sectors: u64,
    pub has_writes_in_flight: bool,
    /// These differ for a later device with the same number, or another file behind it.
    pub(super) identity: [u64; 2],
}

pub(super) fn directory(device: DeviceNumber) -> PathBuf {
    format!("/sys/dev/block/{device}").into()
}

/// Fails if the kernel has been told not to count the device's I/O. Older kernels show the switch
/// for device-mapper too, but ignore it there.
pub(super) fn require_enabled(device: DeviceNumber) -> Result<()> {
    let directory = directory(device);
    step("audit the writes of", &directory, || {
        let is_off = fs::read_to_string(directory.join("queue/iostats"))?.trim() == "0";
        if is_off && directory.join("mq").exists() {
            return Err(io::Error::other("its queue/iostats is 0"));
        }
        Ok(())
    })
}

impl Counters {
    /// Returns `None` if the device is gone.
    pub fn of(device: DeviceNumber) -> Result<Option<Self>> {
        step("read the statistics in", &directory(device), || Self::read(device))
    }

    /// Returns whether the kernel counts the device's I/O.
    pub fn are_kept(device: DeviceNumber) -> bool {
        require_enabled(device).is_ok()
    }

    pub(super) fn read(device: DeviceNumber) -> io::Result<Option<Self>> {
        let directory = directory(device);
        let numbers = |file: &str| -> io::Result<Vec<u64>> {
            let text = fs::read_to_string(directory.join(file))?;
            text.split_whitespace().map(|word| word.parse().map_err(io::Error::other)).collect()
        };
        let read = || -> io::Result<Self> {
            let (statistics, in_flight) = (numbers("stat")?, numbers("inflight")?);
            let (Some(written), Some(discarded), Some(writes)) =
                (statistics.get(6), statistics.get(13), in_flight.get(1))
            else {
                return Err(Errno::INVAL.into());
            };
            // Linux has numbered its disks since 5.15.
            let sequence =
                unless(&[Errno::NOENT], numbers("diskseq"))?.and_then(|mut one| one.pop());
            Ok(Self {
                sectors: written.wrapping_add(*discarded),
                has_writes_in_flight: *writes > 0,
                identity: [fs::metadata(&directory)?.ino(), sequence.unwrap_or(0)],
            })
        };
        unless(&[Errno::NOENT, Errno::NODEV], read())
    }
}
