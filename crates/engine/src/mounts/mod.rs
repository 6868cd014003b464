//! These modules mount volumes for workloads, and unmount them.
//!
//! An orchestrator *stages* a volume once and *publishes* it for each workload. A person mounts it
//! *directly*. The modules `propagation`, `options` and `planning` decide, and `setup` and
//! `teardown` act.

mod copies;
mod options;
mod paths;
mod planning;
mod propagation;
mod setup;
mod stats;
mod teardown;
mod users;

use std::path::{Path, PathBuf};

use holdfast_model::{Access, Passphrases, Provisioning};

pub use self::options::OptionError;
pub use self::propagation::{Caller, Unreachable, require_host_sees};
pub(crate) use self::setup::MountPlan;
pub use self::stats::Stats;
use crate::Result;
pub use users::user_of;

#[derive(Clone, Debug)]
pub struct MountRequest {
    pub path: PathBuf,
    /// The options are as for `mount -o`. Each string may hold several, separated by commas.
    pub options: Vec<String>,
    pub read_only: bool,
    /// This process must be able to see the mount.
    pub caller: Caller,
    /// The controller has just confirmed this node as the volume's owner at this epoch.
    pub confirmed_epoch: Option<u64>,
    /// A volume that is not encrypted ignores these.
    pub passphrases: Option<Passphrases>,
}

impl MountRequest {
    /// Returns the request for a writable mount by this process, with nothing else given.
    pub fn at(path: PathBuf) -> Self {
        let (options, read_only, confirmed_epoch, passphrases) = Default::default();
        Self { path, options, read_only, caller: Caller::ThisProcess, confirmed_epoch, passphrases }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// No other workload may have the volume at the same time.
    Exclusive,
    Shared,
}

/// Refuses the options that can be seen to be wrong without mounting anything.
pub fn check_mount_options(
    options: &[String],
    access: Access,
    provisioning: Provisioning,
) -> Result<()> {
    Ok(options::Options::parse(options, false)?.check(access, provisioning)?)
}

/// Returns the file at which a block volume is staged. It is in the staging directory, so that the
/// mount table shows the stage as it does a filesystem's.
pub fn staged_device(staging: &Path) -> PathBuf {
    staging.join("holdfast-device")
}
