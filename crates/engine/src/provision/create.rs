//! This module creates volumes. A create is idempotent for each name.

use holdfast_model::parameters::{Key, ParameterError, Parameters};
use holdfast_model::{Access, CreateRequest, Filesystem, NameKey, Record, State, VolumeId, text};

use crate::backups::may_resume;
use crate::mounts::MountPlan;
use crate::status::sizing::choose_in;
use crate::store::{NameLock, Volume, named, refuse_if_sick};
use crate::{Created, Engine, Error, Filling, MountRequest, Progress, RemoteSources, Result};

#[allow(clippy::large_enum_variant, reason = "it is only ever returned")]
pub(super) enum Creation {
    Done(Created),
    Filling(Filling),
}

impl Engine {
    pub fn create(&self, request: &CreateRequest) -> Result<Created> {
        self.create_from(request, None, &|_, _| {})
    }

    /// Creates a volume that may have a source. Copying the source may take long.
    pub fn create_from(
        &self,
        request: &CreateRequest,
        remote_sources: Option<&dyn RemoteSources>,
        progress: Progress,
    ) -> Result<Created> {
        match self.create_as(request, false, remote_sources)? {
            Creation::Done(created) => Ok(created),
            Creation::Filling(filling) => self.fill(filling, progress).map(Created::New),
        }
    }

    pub(super) fn create_as(
        &self,
        request: &CreateRequest,
        provisional: bool,
        remote_sources: Option<&dyn RemoteSources>,
    ) -> Result<Creation> {
        self.with_reclaim(|| {
            let (mut volume, _name_lock) = self.begin_create(request, provisional)?;
            if volume.record.state == State::Ready {
                if !provisional {
                    volume.confirm()?;
                }
                return Ok(Creation::Done(Created::Already(volume.into_record())));
            }
            let data = match request.source {
                Some(source) => {
                    let allocated =
                        self.allocate_from(&mut volume, request, source, remote_sources);
                    volume.undo_create_after(allocated)?
                }
                None => volume.finish_create(request.size, State::Ready).map(|()| None)?,
            };
            Ok(match data {
                Some(data) => Creation::Filling(Filling { volume, data }),
                None => Creation::Done(Created::New(volume.into_record())),
            })
        })
    }

    /// Does the same as [`Self::create`] and then [`Self::mount`], but faster. If the mount fails,
    /// a new volume is removed again, unless it has a source.
    pub fn create_mounted(&self, request: &CreateRequest, mount: &MountRequest) -> Result<Created> {
        let access = request.access.resolve(&request.parameters);
        let plan = MountPlan::direct(self, mount, access)?;
        let is_encrypted = request.parameters.is_encrypted();
        if request.source.is_some() {
            let created = self.create(request)?;
            return self.mount(created.record().id, mount).map(|()| created);
        }
        let (mut volume, is_new) = self.with_reclaim(|| {
            let (mut volume, _name_lock) = self.begin_create(request, false)?;
            let is_new = volume.record.state == State::Creating;
            if is_new {
                let made = volume.while_preparing_device(|volume| {
                    volume.allocate(request.size, State::Ready)?;
                    if is_encrypted { Ok(()) } else { volume.format_if_blank() }
                });
                volume.undo_create_after(made)?;
            }
            Ok((volume, is_new))
        })?;
        volume.admit(mount)?;
        if !is_new {
            volume.mount_device(&plan, Volume::activate)?;
            return Ok(Created::Already(volume.into_record()));
        }
        let mounted = volume.mount_device(&plan, |volume| {
            // This call has just formatted a volume that is not encrypted.
            if is_encrypted { volume.activate() } else { volume.activate_without_format() }
        });
        volume.undo_create_after(mounted).map(|()| Created::New(volume.into_record()))
    }

    /// Checks all that can be checked without a pool.
    pub(crate) fn check_new_volume(&self, access: Access, parameters: &Parameters) -> Result<()> {
        parameters.check(access != Access::Block)?;
        if parameters.bytes_per_inode().is_some() && access.filesystem() != Some(Filesystem::Ext4) {
            return Err(ParameterError::OnlyForExt4(Key::BytesPerInode).into());
        }
        self.settings.cgroup_for(parameters, None)?;
        parameters.is_encrypted().then(crate::check_encryption).transpose()?;
        access.filesystem().map(holdfast_host::filesystem::require_tools).transpose()?;
        Ok(())
    }

    /// Returns the volume that has the name, which may be an interrupted restore, or else a new one
    /// that is not on disk yet.
    fn begin_create(
        &self,
        request: &CreateRequest,
        provisional: bool,
    ) -> Result<(Volume, NameLock)> {
        text::check_volume_name(&request.name)?;
        let access = request.access.resolve(&request.parameters);
        self.check_new_volume(access, &request.parameters)?;
        self.check_backup_parameters(&request.parameters)?;
        let open = self.pools.open();
        let pool = self.pool_named(&open, &request.parameters.pool_name())?;
        let size_bytes = choose_in(request.size, &*pool, access, &request.parameters)?;

        let key = NameKey::of(&request.name);
        if request.source.is_some() {
            self.refuse_if_filling(&open, key)?;
        }
        let mut name_lock = self.lock_name(&open, key)?;
        for (holder, record) in named(&open, key, &request.name)? {
            match record.state {
                State::Quarantined(_) | State::Superseded { .. } | State::Journal => continue,
                State::Standby(_) => return Err(Error::Standby),
                State::Sealed | State::Incoming(_) => return Err(Error::Moving),
                State::Creating | State::Filling { .. } | State::Ready | State::Deleting => {}
            }
            let mut volume = self.load(name_lock.take(&*holder, record.id)?)?;
            if record.state == State::Ready {
                if let Some(difference) = request.difference(&holder.spec().name, &record) {
                    return Err(Error::AlreadyExists { name: record.name, difference });
                }
                volume.storage()?;
                return Ok((volume, name_lock));
            }
            if may_resume(&*holder, &volume.record)
                && request.difference(&holder.spec().name, &record).is_none()
                && volume.storage().is_ok()
            {
                return Ok((volume, name_lock));
            }
            volume.finish_removal()?;
            name_lock.give_back(volume.locked);
        }

        refuse_if_sick(&*pool, |_| true)?;
        let id = VolumeId::new(key, pool.uuid());
        let record =
            request.new_record(id, size_bytes, pool.sector_bytes(access != Access::Block, None)?);
        let locked = name_lock.take(&*pool, id)?;
        if pool.records().is_untidy(key)? {
            pool.records().tidy(key)?;
        }
        pool.records().announce(id)?;
        Ok((Volume::new(locked, Record { provisional, ..record }, &self.settings), name_lock))
    }
}
