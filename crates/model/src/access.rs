//! A volume is used either as a filesystem or as a block device.

use std::fmt;

use crate::parameters::Parameters;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the volume is {actual}, and cannot be used as {wanted}; ask for {actual}")]
pub struct WrongAccess {
    pub actual: Access,
    pub wanted: WantedAccess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Ext4,
    Xfs,
}

impl Filesystem {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }

    /// Returns the minimum size. Below it, ext4 gets no journal and `mkfs.xfs` refuses.
    pub fn smallest_bytes(self) -> u64 {
        match self {
            Self::Ext4 => 8 << 20,
            Self::Xfs => 300 << 20,
        }
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Block,
    Filesystem(Filesystem),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WantedAccess {
    Block,
    /// `None` accepts any filesystem.
    Filesystem(Option<Filesystem>),
}

impl Access {
    pub fn name(self) -> &'static str {
        self.filesystem().map_or("block", Filesystem::name)
    }

    pub fn filesystem(self) -> Option<Filesystem> {
        if let Self::Filesystem(filesystem) = self { Some(filesystem) } else { None }
    }

    pub fn require(self, wanted: WantedAccess) -> Result<(), WrongAccess> {
        let is_met = match wanted {
            WantedAccess::Block => self == Self::Block,
            WantedAccess::Filesystem(None) => self != Self::Block,
            WantedAccess::Filesystem(Some(named)) => self == Self::Filesystem(named),
        };
        if is_met { Ok(()) } else { Err(WrongAccess { actual: self, wanted }) }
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

impl WantedAccess {
    /// Returns the access that a new volume with these parameters would have.
    pub fn resolve(self, parameters: &Parameters) -> Access {
        match self {
            Self::Block => Access::Block,
            Self::Filesystem(named) => {
                Access::Filesystem(named.or(parameters.filesystem()).unwrap_or(Filesystem::Ext4))
            }
        }
    }
}
