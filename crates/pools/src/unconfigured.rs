//! Pools that the node remembers and that still hold volumes, but that its settings do not name.
//!
//! That is most often a typo. Such a pool must not pass for lost, or its volumes would be replaced.

use std::path::Path;
use std::time::Duration;

use holdfast_host::ExpiringMap;
use uuid::Uuid;

use crate::lvm::assembly;
use crate::memory::Remembered;
use crate::{Location, PoolError, Pools, Result, file, host_view, identity, sickness};

/// Looking into a pool takes long, and the node's state is asked for all the time.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(20);

/// By location, whether the pool held volumes, and when that was seen.
pub(crate) type Sightings = ExpiringMap<String, bool>;

impl Pools {
    pub fn unconfigured(&self) -> Result<Vec<Location>> {
        let is_configured = |location: &Location| {
            self.specs().iter().any(|spec| spec.location.to_string() == location.to_string())
        };
        let mut found = Vec::new();
        for pool in self.memory.recall_all()? {
            let location = Location::Directory(pool.directory.clone());
            if !is_configured(&location) && self.holds_volumes(&location, || self.look_into(&pool))
            {
                found.push(location);
            }
        }
        for name in assembly::remembered_groups(&self.groups_directory)? {
            let location = Location::Group { name: name.clone(), disks: None };
            let look = || assembly::has_volumes(&name, &self.groups_directory);
            if !is_configured(&location) && self.holds_volumes(&location, look) {
                found.push(location);
            }
        }
        Ok(found)
    }

    /// A pool that cannot be looked into may hold some.
    fn holds_volumes(&self, location: &Location, look: impl FnOnce() -> Result<bool>) -> bool {
        if let Some(holds) = self.sightings.get(&location.to_string()) {
            return holds;
        }
        let complain =
            |error: &_| tracing::warn!(%location, %error, "a former pool cannot be read");
        let holds = look().inspect_err(complain).unwrap_or(true);
        self.sightings.insert(location.to_string(), holds, LOOK_AGAIN_AFTER);
        holds
    }

    fn look_into(&self, Remembered { directory, uuid, .. }: &Remembered) -> Result<bool> {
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

    /// As it is after a move of its disk, or under a symbolic link.
    fn is_configured_elsewhere(&self, uuid: Uuid) -> bool {
        self.open().available.iter().any(|pool| pool.uuid() == uuid)
    }

    /// Stops remembering a pool that is not configured. Its data stays where it is.
    pub fn forget_unconfigured(&self, location: &Location) -> Result<()> {
        if !self.unconfigured()?.contains(location) {
            return Err(PoolError::NotUnconfigured(location.to_string()));
        }
        match location {
            Location::Directory(directory) => self.memory.forget(directory),
            Location::Group { name, .. } => assembly::forget_group(name, &self.groups_directory),
        }
    }
}
