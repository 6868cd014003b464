//! Making a volume, once for each name.

use std::time::SystemTime;

use holdfast_pools::{NameKey, Pool, VolumeId};

use super::SizeRange;
use crate::catalog::{NameLock, named, refuse_if_sick};
use crate::mounts::MountPlan;
use crate::parameters::{Key, ParameterError, Parameters};
use crate::volume::Volume;
use crate::{
    Access, Contents, DEFAULT_POOL, Elsewhere, Engine, Error, Filesystem, Filling, MountRequest,
    Progress, Record, Result, Source, State, WantedAccess, text,
};

#[derive(Clone, Debug)]
pub struct CreateRequest {
    pub name: String,
    pub size: SizeRange,
    pub access: WantedAccess,
    pub parameters: Parameters,
    pub source: Option<Source>,
}

#[derive(Clone, Debug)]
pub enum Created {
    New(Record),
    Already(Record),
}

#[allow(clippy::large_enum_variant, reason = "it is only ever returned")]
pub(super) enum Begun {
    Done(Created),
    Filling(Filling),
}

impl Created {
    pub fn record(&self) -> &Record {
        let (Self::New(record) | Self::Already(record)) = self;
        record
    }
}

impl WantedAccess {
    /// What a new volume with these parameters would be.
    pub fn settle(self, parameters: &Parameters) -> Access {
        match self {
            Self::Block => Access::Block,
            Self::Filesystem(named) => {
                Access::Filesystem(named.or(parameters.filesystem()).unwrap_or(Filesystem::Ext4))
            }
        }
    }
}

impl Parameters {
    pub fn pool_name(&self) -> String {
        self.text(Key::Pool).unwrap_or_else(|| DEFAULT_POOL.to_owned())
    }
}

impl CreateRequest {
    pub(crate) fn new_record(&self, id: VolumeId, size_bytes: u64, sector_bytes: u32) -> Record {
        Record {
            id,
            name: self.name.clone(),
            created_at: SystemTime::now(),
            state: State::Creating,
            size_bytes,
            sector_bytes,
            access: self.access.settle(&self.parameters),
            contents: Contents::Blank { format_begun: false },
            parameters: self.parameters.for_record(),
            created_with: self.parameters.for_record(),
            workload: self.parameters.workload().clone(),
            epoch: 1,
            is_tracked: false,
            provisional: false,
            is_snapshot: false,
            source: self.source,
            growing_to_bytes: None,
            changing_to: None,
        }
    }

    /// With the filesystem that the parameters name, if the access names none.
    pub(crate) fn named_access(&self) -> WantedAccess {
        match self.access {
            WantedAccess::Filesystem(None) => {
                WantedAccess::Filesystem(self.parameters.filesystem())
            }
            named => named,
        }
    }

    /// The first way in which an existing volume is not what this asks for.
    fn difference(&self, pool: &dyn Pool, record: &Record) -> Option<String> {
        let wanted = self.parameters.for_record();
        let access = if self.source.is_some() {
            self.named_access()
        } else {
            self.access.settle(&self.parameters).into()
        };
        if pool.spec().name != self.parameters.pool_name() {
            Some("pool".to_owned())
        } else if !self.size.contains(record.size_bytes) {
            Some(format!("size ({})", text::size::exact(record.size_bytes)))
        } else if record.source != self.source {
            Some("source".to_owned())
        } else if record.access.require(access).is_err() {
            Some(format!("type ({})", record.access.name()))
        } else {
            wanted.difference(&record.created_with)?;
            wanted.difference(record.intended_parameters()).map(|key| key.to_string())
        }
    }
}

impl Engine {
    pub fn create(&self, request: &CreateRequest) -> Result<Created> {
        self.create_from(request, None, &|_, _| {})
    }

    /// For a request that may have a source, whose copy may take long.
    pub fn create_from(
        &self,
        request: &CreateRequest,
        elsewhere: Option<&dyn Elsewhere>,
        progress: Progress,
    ) -> Result<Created> {
        match self.create_as(request, false, elsewhere)? {
            Begun::Done(created) => Ok(created),
            Begun::Filling(filling) => self.fill(filling, progress).map(Created::New),
        }
    }

    pub(super) fn create_as(
        &self,
        request: &CreateRequest,
        provisional: bool,
        elsewhere: Option<&dyn Elsewhere>,
    ) -> Result<Begun> {
        self.with_room(|| {
            let (mut volume, _name_lock) = self.begin_create(request)?;
            if volume.record.state == State::Ready {
                if !provisional {
                    volume.confirm()?;
                }
                return Ok(Begun::Done(Created::Already(volume.record)));
            }
            volume.record.provisional = provisional;
            let feed = match request.source {
                Some(source) => {
                    let allocated = self.allocate_from(&mut volume, request, source, elsewhere);
                    volume.undo_create_after(allocated)?
                }
                None => volume.finish_create(request.size, State::Ready).map(|()| None)?,
            };
            Ok(match feed {
                Some(feed) => Begun::Filling(volume.wait_for(feed)),
                None => Begun::Done(Created::New(volume.record)),
            })
        })
    }

    /// As [`Self::create`] and then [`Self::mount`], but faster. If the mount fails, a new
    /// volume is removed again. One that has a source stays.
    pub fn create_mounted(&self, request: &CreateRequest, mount: &MountRequest) -> Result<Created> {
        let access = request.access.settle(&request.parameters);
        let plan = MountPlan::direct(self, mount, access)?;
        if request.source.is_some() {
            let created = self.create(request)?;
            return self.mount(created.record().id, mount).map(|()| created);
        }
        let (mut volume, is_new) = self.with_room(|| {
            let (mut volume, _name_lock) = self.begin_create(request)?;
            let is_new = volume.record.state == State::Creating;
            if is_new {
                let made = volume.while_preparing_device(|volume| {
                    volume.allocate(request.size, State::Ready)?;
                    volume.format_if_blank()
                });
                volume.undo_create_after(made)?;
            }
            Ok((volume, is_new))
        })?;
        volume.require_confirmed(mount)?;
        let mounted = volume.mount_directly(&plan, is_new);
        if is_new {
            volume.undo_create_after(mounted)?;
            return Ok(Created::New(volume.record));
        }
        mounted.map(|()| Created::Already(volume.record))
    }

    /// Checks all that can be checked without a pool.
    pub(crate) fn check_new_volume(&self, access: Access, parameters: &Parameters) -> Result<()> {
        parameters.check(access != Access::Block)?;
        if parameters.bytes_per_inode().is_some() && access.filesystem() != Some(Filesystem::Ext4) {
            return Err(ParameterError::OnlyForExt4(Key::BytesPerInode).into());
        }
        self.settings.cgroup_for(parameters, None)?;
        access.filesystem().map(Filesystem::require_tools).transpose()?;
        Ok(())
    }

    /// Gives the volume that has the name, or a new one that is not on disk yet.
    fn begin_create(&self, request: &CreateRequest) -> Result<(Volume<'_>, NameLock)> {
        text::check_volume_name(&request.name)?;
        let access = request.access.settle(&request.parameters);
        self.check_new_volume(access, &request.parameters)?;
        let open = self.pools.open();
        let pool = self.pool_named(&open, &request.parameters.pool_name())?;
        let size_bytes = request.size.choose_in(&*pool, access, request.parameters.shape())?;

        let key = NameKey::of(&request.name);
        if request.source.is_some() {
            self.refuse_if_filling(&open, key)?;
        }
        let mut name_lock = self.lock_name(&open, key)?;
        for (holder, record) in named(&open, &request.name)? {
            match record.state {
                State::Quarantined(_) | State::Superseded { .. } => continue,
                State::Sealed | State::Incoming(_) => return Err(Error::Moving),
                State::Creating | State::Filling { .. } | State::Ready | State::Deleting => {}
            }
            let mut volume = self.load(name_lock.take(&*holder, record.id)?)?;
            if record.state == State::Ready {
                if let Some(difference) = request.difference(&*holder, &record) {
                    return Err(Error::AlreadyExists { name: record.name, difference });
                }
                volume.storage()?;
                return Ok((volume, name_lock));
            }
            volume.finish_removal()?;
            name_lock.give_back(volume.locked);
        }

        refuse_if_sick(&*pool, |_| true)?;
        let id = VolumeId::new(key, pool.uuid());
        let record =
            request.new_record(id, size_bytes, pool.sector_bytes(access != Access::Block)?);
        let locked = name_lock.take(&*pool, id)?;
        if pool.records().is_untidy(key)? {
            pool.records().tidy(key)?;
        }
        pool.records().announce(id)?;
        Ok((Volume { locked, record, settings: &self.settings }, name_lock))
    }
}

impl Volume<'_> {
    fn allocate(&mut self, size: SizeRange, then: State) -> Result<()> {
        let Record { id, size_bytes, .. } = self.record;
        self.pool().records().make_room(id.key())?;
        self.commit(|record| record.state = State::Creating)?;
        let size_bytes = self.pool().allocate(
            id,
            size_bytes,
            size.limit_bytes(),
            self.record.parameters.shape(),
        )?;
        self.commit(|record| (record.state, record.size_bytes) = (then, size_bytes))?;
        tracing::info!(volume = %id, name = self.record.name, size_bytes, "created");
        Ok(())
    }

    pub(crate) fn finish_create(&mut self, size: SizeRange, then: State) -> Result<()> {
        let made = self.allocate(size, then).map(|()| self.rest());
        self.undo_create_after(made)
    }

    /// Removes a volume that this call made and could not hand over. Its lock has been held
    /// from the start, so nobody has used it.
    pub(crate) fn undo_create_after<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err()
            && let Err(error) = self.destroy()
        {
            tracing::warn!(volume = %self.id(), %error, "a volume that failed is not yet removed");
        }
        outcome
    }
}
