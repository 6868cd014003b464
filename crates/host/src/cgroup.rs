//! This module sets I/O limits through cgroup v2's `io.max`.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::Path;

use holdfast_model::IoLimits;
use rustix::io::Errno;

use crate::image::magic;
use crate::step::{step, unless};
use crate::{DeviceNumber, Result};

const CGROUP2_MAGIC: u32 = 0x6367_7270;

/// This is the reason that a cgroup cannot carry I/O limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("does not exist; name a cgroup that contains the workloads")]
    Missing,
    #[error("is not in a cgroup v2 hierarchy; boot the node with cgroup v2")]
    NotVersion2,
    #[error(
        "has no io.max; name a cgroup below the root, \
         and write +io to its parent's cgroup.subtree_control"
    )]
    NoIoController,
    #[error("is read-only here; mount the cgroup filesystem writable")]
    ReadOnly,
}

pub fn unfitness(cgroup: &Path) -> Result<Option<Unfit>> {
    step("look at", cgroup, || {
        let Some(kind) = unless(&[Errno::NOENT, Errno::NOTDIR], magic(cgroup))? else {
            return Ok(Some(Unfit::Missing));
        };
        if kind != Some(CGROUP2_MAGIC) {
            return Ok(Some(Unfit::NotVersion2));
        }
        let opened = unless(&[Errno::NOENT], open_limits(cgroup));
        Ok(match unless(&[Errno::ROFS, Errno::ACCESS], opened)? {
            None => Some(Unfit::ReadOnly),
            Some(None) => Some(Unfit::NoIoController),
            Some(Some(_)) => None,
        })
    })
}

pub fn set_limits(cgroup: &Path, device: DeviceNumber, limits: IoLimits) -> Result<()> {
    step("set the I/O limits in", cgroup, || {
        let [rbps, wbps, riops, wiops] =
            [limits.read_bytes, limits.write_bytes, limits.reads, limits.writes]
                .map(|limit| limit.map_or("max".to_owned(), |limit| limit.to_string()));
        let line = format!("{device} rbps={rbps} wbps={wbps} riops={riops} wiops={wiops}");
        let written = open_limits(cgroup).and_then(|mut file| file.write_all(line.as_bytes()));
        if limits == IoLimits::default() {
            // A cgroup or a device that is gone has no limits left.
            return unless(&[Errno::NOENT, Errno::NODEV], written).map(drop);
        }
        written
    })
}

fn open_limits(cgroup: &Path) -> io::Result<std::fs::File> {
    OpenOptions::new().write(true).open(cgroup.join("io.max"))
}
