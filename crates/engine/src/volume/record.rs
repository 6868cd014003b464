//! What is known of a volume.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use holdfast_pools::VolumeId;

use crate::parameters::Parameters;
use crate::{Arrival, Error, Filesystem, Result, Source};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub id: VolumeId,
    pub name: String,
    pub created_at: SystemTime,
    pub state: State,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    pub access: Access,
    pub contents: Contents,
    pub parameters: Parameters,
    /// Kept so that a late repeat of the create call is still recognised after a change.
    pub created_with: Parameters,
    /// The orchestrator's names for the claim.
    pub workload: BTreeMap<String, String>,
    /// Of the ownership under which it was last the current copy.
    pub epoch: u64,
    /// An orchestrator keeps its ownership, so it is mounted only when that has confirmed it. In
    /// quarantine this holds only for a volume that was sealed.
    pub is_tracked: bool,
    /// Reserved for a claim that is not known to have taken it. The first mount ends this, so
    /// a provisional volume holds nobody's data.
    pub provisional: bool,
    /// Nothing mounts or changes it, and no call about volumes sees it.
    pub is_snapshot: bool,
    pub source: Option<Source>,
    pub growing_to_bytes: Option<u64>,
    pub changing_to: Option<Parameters>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Nobody has been given the id yet.
    Creating,
    /// As `Creating`, and it is getting its data from its source.
    Filling {
        copied_bytes: u64,
    },
    Ready,
    /// The source of a move. Nothing changes it.
    Sealed,
    Incoming(Arrival),
    /// On its way to another id: into quarantine or, under a new name, out of it.
    Superseded {
        kept_as: VolumeId,
    },
    Quarantined(Quarantine),
    Deleting,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quarantine {
    pub since: SystemTime,
    pub until: SystemTime,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// No workload has ever had it. The only state in which it may be formatted.
    Blank { format_begun: bool },
    /// `size_bytes` is the size that the filesystem was last grown to.
    Filesystem { size_bytes: u64 },
    /// Handed out as a block device, so it may hold anything.
    Raw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Block,
    Filesystem(Filesystem),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WantedAccess {
    Block,
    /// `None` takes any.
    Filesystem(Option<Filesystem>),
}

impl Record {
    /// The parameters that the volume has, or is on its way to.
    pub fn intended_parameters(&self) -> &Parameters {
        self.changing_to.as_ref().unwrap_or(&self.parameters)
    }

    pub fn filesystem_lags(&self) -> bool {
        matches!(self.contents, Contents::Filesystem { size_bytes } if size_bytes < self.size_bytes)
    }

    pub(crate) fn require_ready(&self) -> Result<()> {
        match self.state {
            _ if self.is_snapshot => Err(Error::NotFound(self.id.to_string())),
            State::Ready => Ok(()),
            State::Filling { copied_bytes } => {
                Err(Error::Filling { copied_bytes, size_bytes: self.size_bytes })
            }
            State::Quarantined(_) => Err(Error::Quarantined(self.id)),
            State::Sealed | State::Incoming(_) => Err(Error::Moving),
            State::Creating | State::Deleting | State::Superseded { .. } => {
                Err(Error::NotFound(self.id.to_string()))
            }
        }
    }
}

impl Access {
    pub fn name(self) -> &'static str {
        self.filesystem().map_or("block", Filesystem::name)
    }

    pub fn filesystem(self) -> Option<Filesystem> {
        if let Self::Filesystem(filesystem) = self { Some(filesystem) } else { None }
    }

    pub fn require(self, wanted: WantedAccess) -> Result<()> {
        match (self, wanted) {
            (Self::Block, WantedAccess::Block) => Ok(()),
            (Self::Filesystem(actual), WantedAccess::Filesystem(named))
                if named.is_none_or(|named| named == actual) =>
            {
                Ok(())
            }
            _ => Err(Error::WrongAccess { actual: self, wanted }),
        }
    }
}

impl From<Access> for WantedAccess {
    fn from(access: Access) -> Self {
        access.filesystem().map_or(Self::Block, |filesystem| Self::Filesystem(Some(filesystem)))
    }
}

impl fmt::Display for Access {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        WantedAccess::from(*self).fmt(formatter)
    }
}

impl fmt::Display for WantedAccess {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Block => "a block device",
            Self::Filesystem(named) => named.map_or("a filesystem", Filesystem::name),
        })
    }
}
