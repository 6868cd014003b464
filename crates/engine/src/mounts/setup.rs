//! This module stages, publishes and mounts volumes.
//!
//! Attaching the finished mount is always the last step, so a failure never leaves a visible mount
//! to undo.

use std::path::{Path, PathBuf};

use holdfast_host::mount::{Attributes, DetachedMount, Flag};
use holdfast_host::mount_table::MountTable;
use holdfast_host::{BlockDevice, files};
use holdfast_model::{Access, Record, VolumeId, WantedAccess, may_mount};
use holdfast_pools::Sickness;
use holdfast_pools::devices::DeviceSet;

use super::options::{Options, key_of};
use super::planning::{self, PathState};
use super::{MountRequest, Sharing, paths, propagation, staged_device};
use crate::contents::tolerate_no_growth;
use crate::stack::filesystems::{self, proven_bind};
use crate::stack::{Holders, Stack};
use crate::store::{MountEntry, MountState, Role, Volume, mount_failure, refuse_if_sick};
use crate::{Engine, Error, Result};

/// A plan is a mount request that has passed every check that needs no volume.
pub(crate) struct MountPlan {
    entry: MountEntry,
    options: Options,
}

/// A view shows what is mounted, and on which terms, before a step.
struct MountView {
    table: MountTable,
    device_set: DeviceSet,
    state: MountState,
}

impl MountPlan {
    fn new(engine: &Engine, request: &MountRequest, path: PathBuf, role: Role) -> Result<Self> {
        let options = Options::parse(&request.options, request.read_only)?;
        for spec in engine.pools.responsive_specs().iter() {
            let pool = &engine.pools.directory_of(spec);
            if files::canonical(pool).ok().flatten().as_ref().unwrap_or(pool).starts_with(&path) {
                return Err(paths::bad(&path, "it would hide a pool; choose another path"));
            }
        }
        if path.to_str().is_none() {
            return Err(paths::bad(&path, "it is not UTF-8; choose another path"));
        }
        Ok(Self { entry: MountEntry { path, role, options: options.words() }, options })
    }

    fn stage(engine: &Engine, request: &MountRequest, access: WantedAccess) -> Result<Self> {
        let staging = paths::resolve(&request.path)?;
        let path = if access == WantedAccess::Block { staged_device(&staging) } else { staging };
        Self::new(engine, request, path, Role::Stage)
    }

    pub fn direct(engine: &Engine, request: &MountRequest, access: Access) -> Result<Self> {
        let path = paths::resolve(&request.path)?;
        let made_path = paths::is_missing(&path, access)?;
        Self::new(engine, request, path, Role::Direct { made_path })
    }

    fn path(&self) -> &Path {
        &self.entry.path
    }
}

impl Engine {
    pub fn stage(&self, id: VolumeId, access: WantedAccess, request: &MountRequest) -> Result<()> {
        let plan = MountPlan::stage(self, request, access)?;
        propagation::require_reach(request.caller, &[plan.path()])?;
        let mut volume = self.lock_to_mount(id, request)?;
        volume.record.access.require(access)?;
        // Only the publish says whether the workload writes. It stages the volume for a reader, and
        // refuses a writer with nothing mounted, so that a retry works once the pool is writable.
        if !plan.options.is_read_only() && volume.pool().records().is_read_only()? {
            tracing::warn!(volume = %id, "the pool is read-only, so staging waits for the publish");
            return Ok(());
        }
        volume.mount_device(&plan, Volume::activate)
    }

    /// Publishes the volume, and first stages it again if the stage is gone, as after a reboot.
    pub fn publish(
        &self,
        id: VolumeId,
        access: WantedAccess,
        staging: &Path,
        sharing: Sharing,
        request: &MountRequest,
    ) -> Result<()> {
        let plan_stage = |read_only| {
            let staging = MountRequest { path: staging.to_owned(), read_only, ..request.clone() };
            MountPlan::stage(self, &staging, access)
        };
        let mut stage = plan_stage(false)?;
        let role = Role::Publish {
            stage: stage.path().to_owned(),
            exclusive: sharing == Sharing::Exclusive,
        };
        let target = MountPlan::new(self, request, paths::resolve(&request.path)?, role)?;
        if target.path().starts_with(stage.path()) || stage.path().starts_with(target.path()) {
            return Err(paths::bad(target.path(), "it overlaps the staging path; keep them apart"));
        }
        propagation::require_reach(request.caller, &[stage.path(), target.path()])?;
        let mut volume = self.lock_to_mount(id, request)?;
        volume.record.access.require(access)?;
        if volume.pool().records().is_read_only()? {
            stage = plan_stage(true)?;
        }
        volume.publish(&stage, &target).inspect(|()| self.complete_groups.forget())
    }

    /// Mounts a volume in one step, for the command line.
    pub fn mount(&self, id: VolumeId, request: &MountRequest) -> Result<()> {
        let mut volume = self.lock_to_mount(id, request)?;
        let plan = MountPlan::direct(self, request, volume.record.access)?;
        volume.mount_device(&plan, Volume::activate)
    }

    fn lock_to_mount(&self, id: VolumeId, request: &MountRequest) -> Result<Volume> {
        let mut volume = self.lock_ready(id)?;
        volume.admit(request).map(|()| volume)
    }

    /// Grows the filesystem that is mounted at `path` to the volume's size.
    pub fn grow_filesystem(
        &self,
        id: VolumeId,
        path: &Path,
        access: Option<WantedAccess>,
        size: holdfast_model::SizeRange,
    ) -> Result<Record> {
        let mut volume = self.lock_to_change(id)?;
        access.map(|wanted| volume.record.access.require(wanted)).transpose()?;
        let MountView { table, device_set, .. } = volume.view(MountTable::read()?)?;
        let (mounted, _) = paths::find_at(&table, &device_set, path)?;
        volume.reconcile_growth()?;
        if !size.contains(volume.record.usable_bytes()) {
            return Err(Error::NotExpanded { size_bytes: volume.record.usable_bytes() });
        }
        let device = volume.activate_without_format()?.top;
        volume.grow_at(&mounted.path, &device)?;
        Ok(volume.into_record())
    }
}

impl Volume {
    /// Takes the request's passphrases, and fails unless this copy may be mounted.
    pub(crate) fn admit(&mut self, request: &MountRequest) -> Result<()> {
        self.passphrases.clone_from(&request.passphrases);
        let Record { is_tracked, epoch, state, .. } = &*self.record;
        match request.confirmed_epoch {
            confirmed if may_mount(*epoch, state, confirmed) => Ok(()),
            Some(_) => Err(Error::OwnershipChanged),
            None if *is_tracked => Err(Error::OwnerNotConfirmed),
            None => Ok(()),
        }
    }

    fn view(&self, table: MountTable) -> Result<MountView> {
        Ok(MountView {
            table,
            device_set: DeviceSet::of(self.id())?,
            state: MountState::read(&self.locked)?,
        })
    }

    /// Decides whether `plan` is done, can be done, or must be refused.
    fn examine(&self, view: &MountView, plan: &MountPlan) -> Result<PathState> {
        let MountView { table, device_set, state } = view;
        let is_ours = |mount: &_| device_set.is_in(mount);
        let found =
            planning::examine(table, &plan.entry, &plan.options, state.at(plan.path()), is_ours)?;
        if found == PathState::AlreadyMounted {
            return Ok(found);
        }
        // This uses the original provisioning, or making a volume thick would strand a workload
        // that has `discard`.
        plan.options.check(self.record.access, self.record.created_with.provisioning())?;
        if !plan.options.is_read_only() {
            self.require_writable(view)?;
        }
        for other in state.mounts.iter().filter(|other| other.path != plan.path()) {
            if planning::excludes(&other.role, &plan.entry.role)
                && is_mounted_anywhere(table, device_set, &other.path)?
            {
                return Err(Error::Exclusive(other.path.clone()));
            }
        }
        Ok(found)
    }

    fn require_writable(&self, MountView { table, device_set, state }: &MountView) -> Result<()> {
        refuse_if_sick(self.pool(), Sickness::refuses_writes)?;
        if device_set.is_empty() {
            return Ok(());
        }
        // A read-only device was attached for a rescue, while the pool was read-only.
        if let Some(device) = self.locked.top_device()?
            && !state.is_fenced
            && device.is_read_only()?
        {
            return Err(Error::DeviceReadOnly);
        }
        if table.iter().any(|mount| device_set.is_in(mount) && mount.filesystem_has_stopped()) {
            return Err(Error::FilesystemStopped);
        }
        Ok(())
    }

    /// Stages the volume or mounts it directly, on the devices that `activate` opens.
    pub(crate) fn mount_device(
        &mut self,
        plan: &MountPlan,
        activate: impl FnOnce(&mut Self) -> Result<Stack>,
    ) -> Result<()> {
        self.remove_unfinished_mapping()?;
        let mut view = self.view(MountTable::around(&[plan.path()])?)?;
        if !view.device_set.is_empty() {
            // Only the whole table shows the volume's other mounts.
            view.table = MountTable::read()?;
        }
        let found = self.examine(&view, plan)?;
        self.reconcile_growth()?;
        if found == PathState::AlreadyMounted {
            let device = self.activate_without_format()?.top;
            return tolerate_no_growth(self.grow_at(plan.path(), &device));
        }

        if plan.entry.role == (Role::Direct { made_path: false })
            && self.record.access != Access::Block
            && files::list(plan.path())?.is_some_and(|names| !names.is_empty())
        {
            return Err(paths::bad(plan.path(), "it would hide files; choose an empty directory"));
        }
        self.settings
            .cgroup_for(self.record.intended_parameters(), view.state.io_cgroup.as_ref())?;
        if view.device_set.is_empty() {
            // Whatever the stored state describes ended with the device.
            view.state = MountState::default();
        } else if !view.state.is_fenced
            && let Some(device) = self.locked.top_device()?
        {
            filesystems::thaw_if_orphaned(&device)?;
        }
        // Another mount, or a crash, has left the volume unlocked. A blank one is formatted anew.
        if self.is_encrypted()
            && !self.record.is_blank()
            && let Some(stack) = self.locked.stack()?.filter(Stack::is_unlocked)
        {
            self.check_passphrase(&stack)?;
        }
        if self.locked.is_claimed()? {
            require_filesystem_options(&view.state, plan)?;
        } else {
            view.state.filesystem_options = plan.options.filesystem_words();
        }
        self.attach(view.state, plan, |volume| {
            let stack = activate(volume).and_then(|stack| volume.unlock(stack));
            let mount = stack.and_then(|stack| match volume.record.access {
                Access::Block => volume.bind_device(&stack, plan),
                Access::Filesystem(filesystem) => {
                    volume.open_filesystem(&stack.top, filesystem, &plan.options.filesystem)
                }
            });
            mount_failure::store_outcome(&volume.locked, &mount);
            mount
        })
    }

    fn bind_device(&mut self, stack: &Stack, plan: &MountPlan) -> Result<DetachedMount> {
        self.mark_raw()?;
        if !plan.options.is_read_only() {
            return proven_bind(&stack.top.path(), &stack.top);
        }
        let view = stack.read_only_view(self.record.sector_bytes)?;
        self.tune(stack, self.record.intended_parameters())?;
        proven_bind(&view.path(), &view)
    }

    fn publish(&mut self, stage: &MountPlan, target: &MountPlan) -> Result<()> {
        let paths = [stage.path(), target.path()];
        let look = |volume: &Self| volume.view(MountTable::around(&paths)?);
        let view = look(self)?;
        if self.examine(&view, target)? == PathState::AlreadyMounted {
            return Ok(());
        }
        if !view.table.layers(stage.path()).is_empty() {
            return self.bind_stage(view, stage, target);
        }
        tracing::warn!(volume = %self.id(), path = stage.path().to_str(), "not staged, so staging again");
        self.mount_device(stage, Self::activate)?;
        let published = look(self).and_then(|view| self.bind_stage(view, stage, target));
        if published.is_err() {
            self.undo_mount(stage.path(), self.record.access == Access::Block);
        }
        published
    }

    fn bind_stage(&mut self, view: MountView, stage: &MountPlan, target: &MountPlan) -> Result<()> {
        let not_proven = || Error::StageNotProven(stage.path().to_owned());
        let is_ours = |mount: &_| view.device_set.is_in(mount);
        let staged =
            planning::whole_volume_at(&view.table, stage.path(), is_ours).ok_or_else(not_proven)?;
        if staged.has_flag("ro") && !target.options.is_read_only() {
            return Err(Error::StagedReadOnly(stage.path().to_owned()));
        }
        require_filesystem_options(&view.state, target)?;
        self.locked.top_device()?.ok_or_else(not_proven)?;
        self.reconcile_growth()?;
        self.attach(view.state, target, |volume| {
            let stack = volume.unlock(volume.activate_without_format()?)?;
            match volume.record.access {
                Access::Block => volume.bind_device(&stack, target),
                Access::Filesystem(_) => proven_bind(stage.path(), &stack.top),
            }
        })
    }

    /// Stores the mount's entry, builds the mount and attaches it. It cleans up after a failure,
    /// because the caller sends no undo.
    fn attach(
        &mut self,
        mut state: MountState,
        plan: &MountPlan,
        build: impl FnOnce(&mut Self) -> Result<DetachedMount>,
    ) -> Result<()> {
        let access = self.record.access;
        let must_make_path = paths::is_missing(plan.path(), access)?;
        self.confirm()?;
        state.add(plan.entry.clone());
        let attached = state.write(&self.locked).and_then(|()| {
            let mount = build(self)?;
            mount.set(&plan.options.attributes)?;
            if must_make_path {
                paths::make(plan.path(), access)?;
            }
            Ok(mount.attach(plan.path())?)
        });
        match &attached {
            Ok(()) => tracing::info!(volume = %self.id(), path = plan.path().to_str(), "mounted"),
            Err(_) => self.undo_mount(plan.path(), must_make_path),
        }
        attached
    }

    /// Grows the filesystem through a writable bind mount, since the mount itself may be read-only.
    fn grow_at(&mut self, path: &Path, device: &BlockDevice) -> Result<()> {
        if !self.record.filesystem_lags() || self.is_rescue(device)? {
            return Ok(());
        }
        let bind = proven_bind(path, device)?;
        bind.set(&Attributes { flags: [(Flag::ReadOnly, false)].into(), atime: None })?;
        self.grow_filesystem(&bind)
    }
}

fn require_filesystem_options(state: &MountState, plan: &MountPlan) -> Result<()> {
    let wanted = plan.options.filesystem_words();
    match wanted.iter().find(|word| !state.filesystem_options.contains(word)) {
        Some(word) => Err(Error::OptionsFixed(key_of(word).to_owned())),
        None => Ok(()),
    }
}

/// Returns whether the volume is mounted at `path` in any mount namespace. The agent and a command
/// may each have their own.
pub(super) fn is_mounted_anywhere(
    table: &MountTable,
    device_set: &DeviceSet,
    path: &Path,
) -> Result<bool> {
    if device_set.is_empty() {
        return Ok(false);
    }
    if table.iter().any(|mount| mount.path == path && device_set.is_in(mount)) {
        return Ok(true);
    }
    let devices: Vec<_> = device_set.devices().cloned().collect();
    Ok(Holders::mounts_of(&devices)?.has_mount_at(path))
}
