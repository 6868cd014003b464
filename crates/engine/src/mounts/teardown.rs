//! This module unpublishes, unstages and unmounts volumes.
//!
//! None of it needs the volume's record, its pool or working propagation: a workload must be
//! able to end whatever else has gone wrong. Only the last unmount of a volume in a frozen or hung
//! pool is put off, since the kernel would not return from it.

use std::path::{Path, PathBuf};

use holdfast_host::filesystem::{self, Halt};
use holdfast_host::mount::{self, Unmounted};
use holdfast_host::mount_table::{Mount, MountTable};
use holdfast_host::processes::View;
use holdfast_model::VolumeId;
use holdfast_pools::devices::DeviceSet;

use super::setup::is_mounted_anywhere;
use super::{Caller, copies, paths, planning, staged_device};
use crate::stack::{Holders, Stack, release_unknown};
use crate::store::{Locked, MountEntry, MountState, Role, Volume, locate, read_record};
use crate::{Engine, Error, Result};

/// A teardown removes the mounts of one volume.
struct Teardown<'a> {
    /// This is `None` if no available pool has the volume.
    volume: Option<&'a Locked>,
    /// This is the reason that `volume` is `None`, if a pool has failed.
    pool_failure: Option<Error>,
    device_set: DeviceSet,
    state: MountState,
    /// The table is read once at the start, since a teardown only removes mounts.
    table: MountTable,
    caller: Caller,
    /// A copy is tracking the device, and will remove it.
    keeps_device: bool,
}

impl Engine {
    /// Unpublishes the volume. `id` is `None` for an id that Holdfast cannot have issued.
    pub fn unpublish(&self, id: Option<VolumeId>, target: &Path, caller: Caller) -> Result<()> {
        let target = paths::resolve(target)?;
        match id {
            Some(id) => {
                self.tear_down(id, caller, Some(&target), |teardown| teardown.unpublish(&target))
            }
            None if MountTable::around(&[&target])?.layers(&target).is_empty() => {
                paths::remove(&target)
            }
            None => Ok(()),
        }
    }

    pub fn unstage(&self, id: VolumeId, staging: &Path, caller: Caller) -> Result<()> {
        let staging = paths::resolve(staging)?;
        self.tear_down(id, caller, None, |teardown| teardown.unstage(&staging))
    }

    /// Unmounts the volume at `path` or, if that is `None`, wherever [`Self::mount`] mounted it.
    /// Returns the paths that were unmounted.
    pub fn unmount(&self, id: VolumeId, path: Option<&Path>) -> Result<Vec<PathBuf>> {
        let path = path.map(paths::resolve).transpose()?;
        self.tear_down(id, Caller::ThisProcess, None, |teardown| teardown.unmount(path))
    }

    fn tear_down<T>(
        &self,
        id: VolumeId,
        caller: Caller,
        target: Option<&Path>,
        steps: impl FnOnce(&mut Teardown) -> Result<T>,
    ) -> Result<T> {
        let located = locate(&self.pools.open(), id)
            .and_then(|pool| pool.map(|pool| self.lock_in(pool, id)).transpose());
        let (volume, pool_failure) = match located {
            Err(Error::Busy) => return Err(Error::Busy),
            Err(error) => {
                tracing::warn!(volume = %id, %error, "tearing down without the pool");
                (None, Some(error))
            }
            Ok(volume) => (volume, None),
        };
        let begun = Teardown::begin(id, volume.as_ref(), caller, target)?;
        let keeps_device =
            self.followers.follow(id) || volume.as_ref().is_some_and(Locked::needs_its_device);
        steps(&mut Teardown { pool_failure, keeps_device, ..begun })
    }
}

impl<'a> Teardown<'a> {
    /// An unpublish gives its `target`, since it usually needs only that and the stage.
    fn begin(
        id: VolumeId,
        volume: Option<&'a Locked>,
        caller: Caller,
        target: Option<&Path>,
    ) -> Result<Self> {
        let state = volume.and_then(MountState::read_for_teardown).unwrap_or_default();
        let device_set = DeviceSet::of(id)?;
        // The volume's other mounts are not looked up, since one of them might hang the lookup.
        let is_only_user = |target: &&Path| {
            state.mounts.iter().all(|entry| entry.role == Role::Stage || entry.path == *target)
        };
        let table = match target.filter(is_only_user) {
            Some(target) => {
                let known = state.mounts.iter().map(|entry| entry.path.as_path());
                MountTable::around(&known.chain([target]).collect::<Vec<_>>())?
            }
            None => MountTable::read()?,
        };
        Ok(Self {
            volume,
            pool_failure: None,
            device_set,
            state,
            table,
            caller,
            keeps_device: false,
        })
    }

    fn unpublish(&mut self, target: &Path) -> Result<()> {
        self.clear(target, true)?;
        if self.volume.is_some() && !self.state.is_fenced {
            self.thaw_idle_stage();
        }
        self.drop_idle_views();
        Ok(())
    }

    fn unstage(&mut self, staging: &Path) -> Result<()> {
        let device_file = staged_device(staging);
        self.refuse_if_published_from(staging)?;
        self.refuse_if_published_from(&device_file)?;
        self.refuse_if_stalled()?;
        self.lift_fence()?;
        let mut was_mounted = self.clear(staging, false)?;
        // A foreign mount on the staging directory must not be entered.
        let is_plain_directory = self.table.layers(staging).is_empty();
        if is_plain_directory || self.state.at(&device_file).is_some() {
            was_mounted |= self.clear(&device_file, true)?;
        }
        match self.release_if_last(was_mounted) {
            Err(Error::InUse(_)) if copies::unmount_copies_of_stage(&self.device_set, staging)? => {
                self.release_if_last(true)
            }
            released => released,
        }
    }

    fn refuse_if_stalled(&mut self) -> Result<()> {
        let is_active = !self.device_set.is_empty();
        self.pool_failure.take_if(|error| is_active && error.is_stalled_pool()).map_or(Ok(()), Err)
    }

    /// Thaws a staged filesystem that no workload uses any more. Whoever froze it, such as a backup
    /// hook, can no longer thaw it. A filesystem that has lost its last mount is thawed at its
    /// release.
    fn thaw_idle_stage(&self) {
        let is_ours =
            |mount: &&Mount| self.device_set.is_in(mount) && mount.device_file().is_none();
        let (stages, others): (Vec<_>, Vec<_>) =
            self.state.mounts.iter().partition(|entry| entry.role == Role::Stage);
        let top = |entry: &MountEntry| self.table.layers(&entry.path).pop().filter(is_ours);
        let Some(stage) = stages.into_iter().find_map(top) else { return };
        if others.into_iter().any(|entry| self.table.layers(&entry.path).iter().any(is_ours)) {
            return;
        }
        let path = stage.path.to_str();
        match filesystem::thaw(stage) {
            Ok(true) => tracing::warn!(path, "thawed a filesystem that was left frozen"),
            Ok(false) => {}
            // A filesystem that has shut down fails every call, but can still be unmounted.
            Err(error) => tracing::info!(%error, "unpublished without a thaw"),
        }
    }

    fn unmount(&mut self, path: Option<PathBuf>) -> Result<Vec<PathBuf>> {
        self.refuse_if_stalled()?;
        let direct = self.state.mounts.iter().filter(|n| matches!(n.role, Role::Direct { .. }));
        let paths = match path {
            Some(path) => vec![path],
            None => direct.map(|entry| entry.path.clone()).collect(),
        };
        let mut unmounted = Vec::new();
        for path in paths {
            self.refuse_if_published_from(&path)?;
            self.lift_fence()?;
            let is_here = self.lowest_layer(&self.table, &path)?.is_some();
            if !is_here && self.is_live(&path)? {
                return Err(self.in_use()?);
            }
            let made_path = match self.state.at(&path).map(|entry| &entry.role) {
                Some(Role::Direct { made_path }) => *made_path,
                Some(Role::Stage) => path.parent().is_some_and(|up| staged_device(up) == path),
                Some(Role::Publish { .. }) | None => false,
            };
            if self.clear(&path, made_path)? {
                unmounted.push(path);
            }
        }
        self.release_if_last(!unmounted.is_empty())?;
        self.drop_idle_views();
        Ok(unmounted)
    }

    /// Lifts the fence, which would otherwise outlast the last mount.
    fn lift_fence(&mut self) -> Result<()> {
        if let Some(volume) = self.volume.filter(|_| self.state.is_fenced) {
            volume.halt(Halt::Thaw)?;
            self.state.is_fenced = false;
        }
        Ok(())
    }

    fn is_live(&self, path: &Path) -> Result<bool> {
        is_mounted_anywhere(&self.table, &self.device_set, path)
    }

    fn in_use(&self) -> Result<Error> {
        Ok(Error::InUse(Holders::of(&self.device_set.devices().cloned().collect::<Vec<_>>())?))
    }

    fn refuse_if_published_from(&self, path: &Path) -> Result<()> {
        for entry in &self.state.mounts {
            let is_from_it = matches!(&entry.role, Role::Publish { stage, .. } if stage == path);
            if is_from_it && self.is_live(&entry.path)? {
                return Err(Error::StillPublished(entry.path.clone()));
            }
        }
        Ok(())
    }

    fn lowest_layer<'t>(&self, table: &'t MountTable, path: &Path) -> Result<Option<&'t Mount>> {
        for layer in table.layers(path) {
            if self.device_set.is_in(layer) || self.device_set.was_in(layer)? {
                return Ok(Some(layer));
            }
        }
        Ok(None)
    }

    /// Unmounts the volume at `path` and removes its entry. Returns whether it was mounted there.
    fn clear(&mut self, path: &Path, remove_path: bool) -> Result<bool> {
        let lowest = self.lowest_layer(&self.table, path)?;
        let has_foreign_mount = self.table.layers(path).first().copied() != lowest;
        let mut was_mounted =
            self.unmount_all(path, self.table.clone(), || Ok(MountTable::read()?), mount::unmount)?;
        if let Caller::Process(pid) = self.caller {
            // Where propagation is broken, the caller keeps a copy of its own.
            let theirs = || match self.caller.view_around(&[path]) {
                View::Other(table) => Ok(table),
                View::Same | View::Hidden => Ok(MountTable::default()),
            };
            was_mounted |=
                self.unmount_all(path, theirs()?, theirs, |path| mount::unmount_for(pid, path))?;
        }
        if has_foreign_mount {
            let path = path.to_str();
            tracing::warn!(path, "a mount that is not this volume's was left in place");
        } else if remove_path {
            paths::remove(path)?;
        }
        if let Some(volume) = self.volume
            && self.state.remove(path)
            && let Err(error) = self.state.write(volume)
        {
            // An entry without its mount is harmless.
            tracing::warn!(%error, "a note on an ended mount was kept");
        }
        Ok(was_mounted)
    }

    fn unmount_all(
        &self,
        path: &Path,
        mut table: MountTable,
        read: impl Fn() -> Result<MountTable>,
        unmount: impl Fn(&Path) -> holdfast_host::Result<Unmounted>,
    ) -> Result<bool> {
        let Some(lowest) = self.lowest_layer(&table, path)? else { return Ok(false) };
        let mut order = planning::unmount_order(&table, lowest)?;
        // One unmount may remove other mounts too, so the table is read again after each. The bound
        // keeps a workload that goes on mounting from blocking the call for ever.
        for _ in 0..order.len() {
            let Some(next) = order.first() else { break };
            if unmount(next)? == Unmounted::Busy {
                break;
            }
            if order.len() > 1 {
                table = read()?;
            }
            let lowest = self.lowest_layer(&table, path)?.filter(|_| order.len() > 1);
            let Some(lowest) = lowest else {
                tracing::info!(path = path.to_str(), "unmounted");
                return Ok(true);
            };
            order = planning::unmount_order(&table, lowest)?;
        }
        Err(self.in_use()?)
    }

    /// Releases the devices unless another mount in the mount state needs them.
    fn release_if_last(&self, was_mounted: bool) -> Result<()> {
        let Some(volume) = self.volume else {
            // With nothing to tie them to this node, the devices may be another agent's.
            if was_mounted
                || self.pool_failure.is_some()
                || self.device_set.has_lost_its_storage()?
            {
                release_unknown(&self.device_set)?;
            }
            return Ok(());
        };
        for entry in &self.state.mounts {
            if self.is_live(&entry.path)? {
                return Ok(());
            }
        }
        let record = read_record(&*volume.pool, volume.id).ok().flatten();
        let access = record.map(|record| record.access);
        if self.keeps_device {
            volume.prepare_release(access)?;
        } else {
            volume.release(access)?;
        }
        Ok(volume.pool.records().remove_mount_state(volume.id)?)
    }

    /// Detaches unused read-only views. A view that is still open, or that this misses, is removed
    /// with the volume's device.
    fn drop_idle_views(&self) {
        let Some(volume) = self.volume else { return };
        let detach = |stack: Option<Stack>| stack.as_ref().map_or(Ok(()), Stack::detach_idle_views);
        if let Err(error) = volume.stack().and_then(detach) {
            tracing::warn!(volume = %volume.id, %error, "a read-only view stays until unstage");
        }
    }
}

impl Volume {
    /// Removes what a failed mount has left.
    pub(super) fn undo_mount(&self, path: &Path, made_path: bool) {
        let undo = || -> Result<()> {
            let mut teardown =
                Teardown::begin(self.id(), Some(&self.locked), Caller::ThisProcess, None)?;
            teardown.clear(path, made_path)?;
            teardown.release_if_last(false)?;
            teardown.drop_idle_views();
            Ok(())
        };
        if let Err(error) = undo() {
            tracing::warn!(volume = %self.id(), %error, "a failed mount is not yet cleaned up");
        }
    }
}
