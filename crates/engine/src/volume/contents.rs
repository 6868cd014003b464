//! What is inside a volume: formatting it once, checking it and growing it.

use holdfast_host::filesystem::{self, Root, ext4};
use holdfast_host::mount::{DetachedMount, FilesystemOption};
use holdfast_host::{BlockDevice, HostError};

use super::device::refuse_if_used;
use super::{Access, Contents, Volume};
use crate::mounts::Notes;
use crate::{Error, Filesystem, Result};

/// A filesystem that cannot grow is no reason to keep a workload from its data. The call that
/// asks for the growth still gets the error.
pub(crate) fn tolerate_no_growth(grown: Result<()>) -> Result<()> {
    match grown {
        Err(error)
            if matches!(&error, Error::CannotGrowMounted)
                || matches!(&error, Error::Host(cause) if cause.is_refusal()) =>
        {
            tracing::warn!(%error, "the filesystem stays smaller than its volume");
            Ok(())
        }
        grown => grown,
    }
}

impl Volume<'_> {
    pub fn is_blank(&self) -> bool {
        matches!(self.record.contents, Contents::Blank { .. })
    }

    /// The only place where `mkfs` runs. If the root needs an owner, the volume stays blank
    /// until [`Self::open_filesystem`] has given it one.
    pub fn format_if_blank(&mut self) -> Result<()> {
        let (Contents::Blank { format_begun }, Access::Filesystem(filesystem)) =
            (self.record.contents, self.record.access)
        else {
            return Ok(());
        };
        let id = self.id();
        match self.pool().device(id)? {
            Some(_) if self.is_a_file() => self.locked.release(Some(self.record.access))?,
            device => refuse_if_used(device.as_slice(), Some(self.record.access))?,
        }
        self.pool().refuse_foreign_devices(id)?;
        if format_begun {
            self.pool().erase(id)?;
        } else if self.pool().holds_data(id)? {
            return Err(Error::UnexpectedData);
        } else {
            self.commit(|record| record.contents = Contents::Blank { format_begun: true })?;
        }
        filesystem.make(&self.pool().begin_writing(id)?, &self.locked.lock)?;
        self.pool().finish_writing(id)?;
        if self.record.parameters.root() == Root::AS_MADE {
            self.commit_filesystem_size()?;
        }
        Ok(())
    }

    /// Records that a block volume may hold data, before anybody can write to it.
    pub fn mark_raw(&mut self) -> Result<()> {
        if self.is_blank() {
            self.commit(|record| record.contents = Contents::Raw)?;
        }
        Ok(())
    }

    /// Mounts the filesystem where nobody sees it, ready for use and at its full size.
    pub fn open_filesystem(
        &mut self,
        device: &BlockDevice,
        filesystem: Filesystem,
        options: &[FilesystemOption],
    ) -> Result<DetachedMount> {
        let superblock = filesystem::probe(device)?
            .filter(|found| found.filesystem == filesystem)
            .ok_or(Error::FilesystemMissing(filesystem))?;
        let must_grow_now = self.record.filesystem_lags() && !filesystem.can_grow_mounted();
        let is_idle_ext4 = filesystem == Filesystem::Ext4 && !device.is_claimed()?;
        if is_idle_ext4 && (superblock.has_errors || must_grow_now) {
            ext4::check(device, &self.locked.lock).map_err(|error| match error {
                HostError::ProgramFailed { .. } => Error::NeedsRepair(error),
                error => error.into(),
            })?;
            if must_grow_now {
                let grown = ext4::grow_unmounted(device, &self.locked.lock).map_err(Error::from);
                // `resize2fs` marks the filesystem before it changes anything.
                if grown.is_err() && filesystem::probe(device)?.is_none_or(|now| now.has_errors) {
                    grown?;
                } else {
                    tolerate_no_growth(grown.and_then(|()| self.commit_filesystem_size()))?;
                }
            }
        }

        let mount = DetachedMount::of_device(device, filesystem, &self.with_own_options(options))?;
        if is_idle_ext4 {
            ext4::remove_empty_lost_and_found(&mount)?;
        }
        if self.is_blank() {
            filesystem::set_root(&mount, self.record.parameters.root())?;
            self.commit_filesystem_size()?;
        }
        tolerate_no_growth(self.grow_filesystem(&mount))?;
        Ok(mount)
    }

    /// XFS refuses to mount a copy beside its source, which has the same UUID.
    pub fn with_own_options(&self, options: &[FilesystemOption]) -> Vec<FilesystemOption> {
        let is_a_twin = self.record.source.is_some()
            && self.record.access == Access::Filesystem(Filesystem::Xfs);
        let own = is_a_twin.then(|| FilesystemOption { key: "nouuid".into(), value: None });
        options.iter().cloned().chain(own).collect()
    }

    /// Brings the filesystem in a writable mount up to the volume's size.
    pub fn grow_filesystem(&mut self, mount: &DetachedMount) -> Result<()> {
        let lagging = self.record.access.filesystem().filter(|_| self.record.filesystem_lags());
        let Some(filesystem) = lagging else { return Ok(()) };
        if !filesystem.can_grow_mounted() {
            return Err(Error::CannotGrowMounted);
        }
        // It would wait for the thaw, while holding the lock that the thaw needs.
        if Notes::read(&self.locked)?.is_fenced {
            return Err(Error::Busy);
        }
        filesystem.grow_mounted(mount, self.record.size_bytes)?;
        self.commit_filesystem_size()
    }

    fn commit_filesystem_size(&mut self) -> Result<()> {
        self.commit(|record| {
            record.contents = Contents::Filesystem { size_bytes: record.size_bytes };
        })
    }
}
