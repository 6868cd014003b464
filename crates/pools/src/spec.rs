//! These types hold a pool's configuration.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_model::{Provisioning, Record};

use crate::Selector;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolSpec {
    pub name: String,
    pub location: Location,
    pub reserve: Reserve,
    pub overcommit: Overcommit,
    pub quarantine_for: Duration,
    /// The source of a finished move is kept for this long instead, if it is set.
    pub keep_moved_for: Option<Duration>,
}

impl PoolSpec {
    pub fn new(name: String, location: Location) -> Self {
        let reserve = match location {
            // Kubelet evicts Pods when less than a tenth of its filesystem is free.
            Location::Directory(_) => Reserve::Percent(10),
            Location::Group { .. } => Reserve::Bytes(0),
        };
        Self {
            name,
            location,
            reserve,
            overcommit: Overcommit::OFF,
            quarantine_for: Duration::from_hours(7 * 24),
            keep_moved_for: None,
        }
    }

    pub fn keeps_moved_for(&self) -> Duration {
        self.keep_moved_for.unwrap_or(self.quarantine_for)
    }

    /// Returns whether the pool's [`Maintainer`](crate::Maintainer) can ever have anything to do.
    pub fn needs_maintenance(&self) -> bool {
        matches!(self.location, Location::Group { .. })
    }

    /// Returns the space that the pool keeps for the unwritten bytes of a volume or a snapshot.
    pub fn reserved_for(&self, unwritten_bytes: u64, record: &Record) -> u64 {
        match (record.parameters.provisioning(), &self.location) {
            (_, Location::Directory(_)) if record.is_snapshot => 0,
            (Provisioning::Thick, _) => unwritten_bytes,
            (Provisioning::Thin, _) => self.overcommit.backing(unwritten_bytes),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A file pool is in this directory, whose path is absolute.
    Directory(PathBuf),
    /// An LVM pool is in this volume group, which is built from `disks` if that selector is set.
    Group { name: String, disks: Option<Selector> },
}

impl Location {
    pub fn directory(&self) -> Option<&Path> {
        if let Self::Directory(directory) = self { Some(directory) } else { None }
    }

    pub(crate) fn selector(&self) -> Option<&Selector> {
        if let Self::Group { disks, .. } = self { disks.as_ref() } else { None }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Directory(directory) => write!(formatter, "file:{}", directory.display()),
            Self::Group { name, .. } => write!(formatter, "lvm:{name}"),
        }
    }
}

/// The reserve is space that volumes leave free in the filesystem or the group under a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    Bytes(u64),
    Percent(u8),
}

impl Reserve {
    pub(crate) fn of(self, total_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (total_bytes / 100).saturating_mul(percent.into()),
        }
    }
}

/// This ratio says how many bytes of thin volumes one free byte may back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overcommit(u32);

impl Overcommit {
    pub const OFF: Self = Self(1);

    pub fn new(ratio: u32) -> Option<Self> {
        (1..=1000).contains(&ratio).then_some(Self(ratio))
    }

    /// Returns the free space that backs this many unwritten bytes.
    pub fn backing(self, unwritten_bytes: u64) -> u64 {
        unwritten_bytes.div_ceil(self.0.into())
    }

    pub(crate) fn thin_capacity(self, free_bytes: u64) -> u64 {
        free_bytes.saturating_mul(self.0.into())
    }
}
