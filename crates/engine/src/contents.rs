//! This module formats a volume once, and checks and grows its filesystem.

use holdfast_host::filesystem::{self, Target, Unwritten, ext4};
use holdfast_host::mount::{DetachedMount, FilesystemOption};
use holdfast_host::{BlockDevice, HostError, files};
use holdfast_model::{Access, Change, Filesystem, Root};

use crate::stack::{Stack, refuse_if_used};
use crate::store::{MountState, Volume};
use crate::{Error, Result};

/// Ignores a refusal to grow the filesystem, which is no reason to keep a workload from its data.
/// The call that asks for the growth still gets the error.
pub(crate) fn tolerate_no_growth(grown: Result<()>) -> Result<()> {
    match grown {
        Err(error)
            if matches!(&error, Error::CannotGrowMounted | Error::Frozen)
                || matches!(&error, Error::Host(cause) if cause.is_refusal()) =>
        {
            tracing::warn!(%error, "the filesystem stays smaller than its volume");
            Ok(())
        }
        grown => grown,
    }
}

impl Volume {
    /// Opens the volume's devices and applies its parameters, after formatting it if it is blank.
    pub fn activate(&mut self) -> Result<Stack> {
        if self.awaits_format() {
            self.while_preparing_device(Self::format_if_blank)?;
        }
        self.activate_without_format()
    }

    fn awaits_format(&self) -> bool {
        self.record.is_blank() && (self.record.access != Access::Block || self.is_encrypted())
    }

    /// Formats a blank volume. This is the only place where it gets a LUKS header or a filesystem.
    /// It stays blank until [`Self::mark_raw`] if it is raw, and until [`Self::open_filesystem`] if
    /// its root directory needs an owner.
    pub fn format_if_blank(&mut self) -> Result<()> {
        if !self.awaits_format() {
            return Ok(());
        }
        if self.is_encrypted() {
            self.require_passphrase()?;
            self.remove_unfinished_mapping()?;
        }
        let (id, access) = (self.id(), self.record.access);
        match self.locked.stack()? {
            Some(stack) if stack.is_unlocked() || !self.pool().needs_device_for_io() => {
                self.locked.release(Some(access))?
            }
            stack => refuse_if_used(stack.map(|stack| stack.top).as_slice(), Some(access))?,
        }
        self.pool().refuse_foreign_devices(id)?;
        if !self.record.was_never_written() {
            self.pool().erase(id)?;
        } else if self.pool().holds_data(id)? {
            return Err(Error::UnexpectedData);
        } else {
            self.commit(Change::BeginFormat)?;
        }
        let target = if self.is_encrypted() {
            Target { path: self.write_header()?.path(), unwritten: Unwritten::Noise }
        } else {
            self.pool().data_path(id)?
        };
        if let Access::Filesystem(filesystem) = access {
            // With a ratio that leaves no inode at all, `mkfs` would use its default.
            let ratio = self.record.parameters.bytes_per_inode();
            let ratio = ratio.map(|bytes| bytes.min(self.record.usable_bytes()));
            filesystem::make(filesystem, &target, ratio, &self.locked.lock)?;
        }
        if self.is_encrypted() {
            files::sync(&target.path)?;
        }
        self.pool().finish_writing(id)?;
        if access != Access::Block && self.record.parameters.root() == Root::AS_MADE {
            self.commit(Change::FilesystemSized)?;
        }
        Ok(())
    }

    /// Formats a blank volume or marks it as raw, so that it is blank no longer.
    pub fn initialize_if_blank(&mut self) -> Result<()> {
        if !self.awaits_format() {
            return self.mark_raw();
        }
        if self.is_encrypted() && self.passphrases.is_none() {
            return Err(Error::NoKeyYet);
        }
        let formatted = self.format_if_blank().and_then(|()| match self.record.access {
            // The root directory has yet to get its owner.
            Access::Filesystem(filesystem) if self.record.is_blank() => {
                let stack = self.open_stack()?;
                self.open_filesystem(&stack.top, filesystem, &[]).map(drop)
            }
            _ => self.mark_raw(),
        });
        formatted.and(self.locked.release(Some(self.record.access)))
    }

    /// Records that a block volume may hold data, before anybody can write to it.
    pub fn mark_raw(&mut self) -> Result<()> {
        if self.record.is_blank() {
            self.commit(Change::MarkRaw)?;
        }
        Ok(())
    }

    /// Returns a detached mount of the filesystem, ready for use and at its full size.
    pub fn open_filesystem(
        &mut self,
        device: &BlockDevice,
        filesystem: Filesystem,
        options: &[FilesystemOption],
    ) -> Result<DetachedMount> {
        let superblock = filesystem::probe(device)?
            .filter(|found| found.filesystem == filesystem)
            .ok_or(Error::FilesystemMissing(filesystem))?;
        if self.is_rescue(device)? {
            return self.open_for_rescue(device, filesystem, options);
        }
        let must_grow_now =
            self.record.filesystem_lags() && !filesystem::can_grow_mounted(filesystem);
        let is_idle_ext4 = filesystem == Filesystem::Ext4 && !device.is_claimed()?;
        if is_idle_ext4 && (superblock.has_errors || must_grow_now) {
            self.check_ext4(device)?;
            if must_grow_now {
                let grown = ext4::grow_unmounted(device, &self.locked.lock).map_err(Error::from);
                // `resize2fs` marks the filesystem before it changes anything.
                if grown.is_err() && filesystem::probe(device)?.is_none_or(|now| now.has_errors) {
                    grown?;
                } else {
                    tolerate_no_growth(grown.and_then(|()| self.commit(Change::FilesystemSized)))?;
                }
            }
        }

        // Zeroing the inode tables would allocate them, and noise needs no zeroing.
        let keeps_noise = (self.is_encrypted() && filesystem == Filesystem::Ext4)
            .then(|| FilesystemOption { key: "noinit_itable".into(), value: None });
        let options: Vec<_> = keeps_noise.into_iter().chain(options.iter().cloned()).collect();
        let try_mount = || DetachedMount::of_device(device, filesystem, &options);
        let mount = match try_mount() {
            // The kernel refuses some damage without marking the superblock.
            Err(error) if is_idle_ext4 && error.is_damaged_filesystem() => {
                tracing::warn!(volume = %self.id(), %error, "checking a filesystem that does not mount");
                self.check_ext4(device)?;
                try_mount()
            }
            outcome => outcome,
        };
        let mount = mount.map_err(|error| self.explain_mount_failure(filesystem, error))?;
        if is_idle_ext4 {
            ext4::remove_empty_lost_and_found(&mount)?;
        }
        if self.record.is_blank() {
            filesystem::set_root(&mount, self.record.parameters.root())?;
            self.commit(Change::FilesystemSized)?;
        }
        tolerate_no_growth(self.grow_filesystem(&mount))?;
        Ok(mount)
    }

    fn check_ext4(&self, device: &BlockDevice) -> Result<()> {
        ext4::check(device, &self.locked.lock).map_err(|error| match error {
            _ if error.is_killed_program() => Error::CheckKilled(error),
            HostError::ProgramFailed { .. } => self.needs_repair(Filesystem::Ext4, &error),
            error => error.into(),
        })
    }

    fn explain_mount_failure(&self, filesystem: Filesystem, error: HostError) -> Error {
        if error.is_damaged_filesystem() {
            self.needs_repair(filesystem, &error)
        } else {
            error.into()
        }
    }

    fn needs_repair(&self, filesystem: Filesystem, cause: &HostError) -> Error {
        let tool = if filesystem == Filesystem::Ext4 { "e2fsck -f" } else { "xfs_repair" };
        match self.pool().describe_storage(self.id()) {
            Ok(storage) => {
                let storage = match self.is_encrypted() {
                    true => format!("the device that `cryptsetup open` makes of {storage}"),
                    false => storage,
                };
                Error::NeedsRepair { tool, storage, cause: cause.cause() }
            }
            Err(error) => error.into(),
        }
    }

    /// Returns whether the volume can only be read, because its pool is read-only or was so when
    /// the volume was activated.
    pub fn is_rescue(&self, device: &BlockDevice) -> Result<bool> {
        Ok(self.pool().records().is_read_only()? || device.is_read_only()?)
    }

    /// Mounts the filesystem without writing to it.
    fn open_for_rescue(
        &self,
        device: &BlockDevice,
        filesystem: Filesystem,
        options: &[FilesystemOption],
    ) -> Result<DetachedMount> {
        let mount = |keys: &[&str]| {
            let own = keys.iter().map(|key| FilesystemOption { key: (*key).into(), value: None });
            let options: Vec<_> = options.iter().cloned().chain(own).collect();
            DetachedMount::of_device(device, filesystem, &options)
        };
        let mounted = match mount(&["ro"]) {
            // The filesystem has been mounted since before the pool turned read-only.
            Err(error) if error.is_busy() => mount(&[]),
            Err(error) if error.is_read_only() || error.is_failed_io() => {
                tracing::warn!(
                    volume = %self.id(),
                    "the journal cannot be replayed in a read-only pool, so the latest changes are \
                     missing from this mount; a clone in another pool has them"
                );
                mount(&["ro", "norecovery"])
            }
            outcome => outcome,
        };
        mounted.map_err(|error| self.explain_mount_failure(filesystem, error))
    }

    /// Grows the filesystem to the volume's size. The mount must be writable.
    pub fn grow_filesystem(&mut self, mount: &DetachedMount) -> Result<()> {
        let filesystem = match self.record.access {
            Access::Filesystem(filesystem) if self.record.filesystem_lags() => filesystem,
            _ => return Ok(()),
        };
        if !filesystem::can_grow_mounted(filesystem) {
            return Err(Error::CannotGrowMounted);
        }
        // Growing would wait for the thaw, while holding the lock that the thaw needs.
        if MountState::read(&self.locked)?.is_fenced {
            return Err(Error::Busy);
        }
        if filesystem::is_frozen(mount)? {
            return Err(Error::Frozen);
        }
        filesystem::grow_mounted(filesystem, mount, self.record.usable_bytes())?;
        self.commit(Change::FilesystemSized)
    }
}
