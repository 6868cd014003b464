//! This module finds pools that the node remembers and that still hold volumes, but that its
//! settings do not name.
//!
//! That is most often a typo. Such a pool must not pass for lost, or its volumes would be replaced.

use std::path::Path;
use std::time::Duration;

use holdfast_host::ExpiringMap;
use uuid::Uuid;

use crate::known_pools::KnownPool;
use crate::lvm::assembly;
use crate::{Location, PoolError, Pools, Result, file, host_view, identity, sickness};

/// Scanning a pool is slow, and the node's state is requested all the time.
const SCAN_INTERVAL: Duration = Duration::from_secs(20);

/// This cache says, by location, whether a pool held volumes at its last scan.
pub(crate) type ScanCache = ExpiringMap<String, bool>;

impl Pools {
    pub fn unconfigured(&self) -> Result<Vec<Location>> {
        let is_configured = |location: &Location| {
            self.specs().iter().any(|spec| spec.location.to_string() == location.to_string())
        };
        let mut found = Vec::new();
        for pool in self.known_pools.load_all()? {
            let location = Location::Directory(pool.directory.clone());
            if !is_configured(&location)
                && self.holds_volumes(&location, || self.scan_directory(&pool))
            {
                found.push(location);
            }
        }
        for name in assembly::remembered_groups(&self.groups_directory)? {
            let location = Location::Group { name: name.clone(), disks: None };
            let scan = || assembly::has_volumes(&name, &self.groups_directory);
            if !is_configured(&location) && self.holds_volumes(&location, scan) {
                found.push(location);
            }
        }
        Ok(found)
    }

    /// Returns the cached or new result of `scan`. A pool that cannot be read may hold volumes.
    fn holds_volumes(&self, location: &Location, scan: impl FnOnce() -> Result<bool>) -> bool {
        if let Some(holds) = self.scans.get(&location.to_string()) {
            return holds;
        }
        let warn = |error: &_| tracing::warn!(%location, %error, "a former pool cannot be read");
        let holds = scan().inspect_err(warn).unwrap_or(true);
        self.scans.insert(location.to_string(), holds, SCAN_INTERVAL);
        holds
    }

    fn scan_directory(&self, KnownPool { directory, uuid, .. }: &KnownPool) -> Result<bool> {
        if self.is_configured_elsewhere(*uuid) {
            return Ok(false);
        }
        let has_volumes = |path: &Path| -> Result<bool> {
            Ok(identity::read(path)? == Some(*uuid) && file::has_images(path)?)
        };
        sickness::require_reads(directory)?;
        if has_volumes(directory)? {
            return Ok(true);
        }
        host_view::open(directory)?.map_or(Ok(false), |of_host| has_volumes(&of_host.link()))
    }

    /// Returns whether the pool is open at another location, as after a move of its disk or through
    /// a link.
    fn is_configured_elsewhere(&self, uuid: Uuid) -> bool {
        self.open().available.iter().any(|pool| pool.uuid() == uuid)
    }

    /// Stops remembering a pool that is not configured. Its data stays where it is.
    pub fn forget_unconfigured(&self, location: &Location) -> Result<()> {
        if !self.unconfigured()?.contains(location) {
            return Err(PoolError::NotUnconfigured(location.to_string()));
        }
        match location {
            Location::Directory(directory) => self.known_pools.forget(directory),
            Location::Group { name, .. } => assembly::forget_group(name, &self.groups_directory),
        }
    }
}
