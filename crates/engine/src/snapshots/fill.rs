//! This module populates a new volume or snapshot: at once where blocks can be shared, or else by a
//! copy.

use std::time::SystemTime;

use holdfast_model::{
    Access, Change, Contents, CreateRequest, Inherited, Provisioning, Record, SizeRange, Source,
    State, VolumeLayout, WantedAccess,
};
use holdfast_pools::{Capture, Storage};

use super::{Export, RemoteSources};
use crate::stack::Quiesce;
use crate::status::sizing::choose_in;
use crate::store::Volume;
use crate::transfer::{self, IDLE_TIMEOUT};
use crate::{Engine, Error, FrameStream, Result};

/// The callback receives the number of bytes copied so far, and the total.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// This volume has its space and its lock, and waits for [`Engine::fill`].
pub struct Filling {
    pub(crate) volume: Volume,
    pub(crate) data: Data,
}

/// This is where a new volume's data comes from.
#[allow(clippy::large_enum_variant, reason = "there are only ever a few")]
pub(crate) enum Data {
    Export(Export),
    /// The volume in the backup has this size.
    Backup(u64),
}

impl Filling {
    pub fn record(&self) -> &Record {
        &self.volume.record
    }
}

impl Engine {
    /// Allocates a volume that is not on disk yet. Returns the data that must be copied into it,
    /// or `None` if it is ready.
    pub(crate) fn allocate_from(
        &self,
        volume: &mut Volume,
        request: &CreateRequest,
        source: Source,
        remote_sources: Option<&dyn RemoteSources>,
    ) -> Result<Option<Data>> {
        let layout = volume.record.parameters.layout();
        if source.id().is_backup() {
            let saved = Inherited::of_backup(&self.backup_volume(source.id())?);
            if volume.record.state == State::Creating {
                volume.allocate_for(saved, request)?;
            }
            return Ok(Some(Data::Backup(saved.size_bytes)));
        }
        let remote = remote_sources.map(|sources| sources.open(source)).transpose()?;
        let export = match remote.flatten() {
            Some(export) => export,
            None => {
                let origin = self.lock_source(source)?;
                let inherited = volume.inherit_from(Inherited::of(&origin.record), request)?;
                let is_same_pool = origin.pool().uuid() == volume.pool().uuid();
                if is_same_pool && origin.pool().can_share(origin.id(), Some(layout))? {
                    volume.begin_filling(Some(inherited))?;
                    let size_bytes = volume.share_from(&origin, Some(layout))?;
                    return volume.mark_ready(size_bytes, SystemTime::now()).map(|()| None);
                }
                self.export_from(origin, if is_same_pool { inherited.size_bytes } else { 0 })?
            }
        };
        volume.allocate_for(Inherited::of(&export.description.record), request)?;
        Ok(Some(Data::Export(export)))
    }

    /// Copies the source into the volume. If that fails, the volume is removed, unless it is a
    /// restore that can go on later.
    pub fn fill(&self, filling: Filling, progress: Progress) -> Result<Record> {
        let Filling { mut volume, data } = filling;
        let copy = || -> Result<()> {
            match data {
                Data::Export(Export { description, stream, .. }) => {
                    volume.receive(stream, description.record.size_bytes, false, progress)?;
                }
                Data::Backup(total_bytes) => self.restore(&mut volume, total_bytes, progress)?,
            }
            // A later round may have punched holes. The pool may have rounded the size up.
            volume.pool().finish_writing(volume.id())?;
            volume.mark_ready(volume.storage()?.size_bytes, SystemTime::now())
        };
        let filled = copy();
        volume.undo_create_after(filled).map(|()| volume.into_record())
    }
}

impl Volume {
    /// Stores the first record of a volume that is about to be filled, and allocates it.
    fn allocate_for(&mut self, source: Inherited, request: &CreateRequest) -> Result<()> {
        self.begin_filling(Some(self.inherit_from(source, request)?))?;
        let (size_bytes, layout) = (self.record.size_bytes, self.record.parameters.layout());
        self.pool().allocate(self.id(), size_bytes, self.storage_limit(request.size), layout)?;
        Ok(())
    }

    /// Returns what a new volume takes from its source. Nothing is on disk yet.
    fn inherit_from(&self, source: Inherited, request: &CreateRequest) -> Result<Inherited> {
        if source.is_encrypted != self.is_encrypted() {
            return Err(Error::EncryptionDiffers { source_is_encrypted: source.is_encrypted });
        }
        let (access, contents) = match request.named_access() {
            WantedAccess::Block => (Access::Block, Contents::Raw),
            wanted => source.access.require(wanted).map(|()| (source.access, source.contents))?,
        };
        let min_bytes = source.usable_bytes();
        if request.size.limit_bytes() < min_bytes {
            return Err(Error::SmallerThanSource { size_bytes: min_bytes });
        }
        let size =
            SizeRange { required: request.size.required.max(Some(min_bytes)), ..request.size };
        let size_bytes = choose_in(size, self.pool(), access, &self.record.parameters)?;
        let sector_bytes =
            self.pool().sector_bytes(access != Access::Block, Some(source.sector_bytes))?;
        Ok(Inherited { access, contents, size_bytes, sector_bytes, ..source })
    }

    /// Writes a copy of this size into the storage, which may hold an earlier copy of the source.
    pub(super) fn receive(
        &mut self,
        stream: FrameStream,
        total_bytes: u64,
        has_earlier_copy: bool,
        progress: Progress,
    ) -> Result<()> {
        let mut sink = self.open_sink()?;
        sink.has_earlier_copy = has_earlier_copy;
        let admitted_bytes = self.storage()?.allocated_bytes.filter(|_| self.record.is_snapshot);
        let on_checkpoint = |copied_bytes| {
            admitted_bytes.map_or(Ok(()), |bytes| self.require_space_beyond(bytes))?;
            progress(copied_bytes, total_bytes);
            self.commit(Change::Copied(copied_bytes))
        };
        transfer::receive(stream, &sink, 0..total_bytes, IDLE_TIMEOUT, on_checkpoint)
    }

    /// A snapshot's file is admitted for what its source held at the start. What the source writes
    /// during the copy must not take space that other volumes have a claim on.
    fn require_space_beyond(&self, admitted_bytes: u64) -> Result<()> {
        let Storage { allocated_bytes, provisioning, .. } = self.storage()?;
        let needed_bytes = allocated_bytes.unwrap_or(0);
        if provisioning == Provisioning::Thick
            && needed_bytes > admitted_bytes.saturating_add(1 << 20)
            && self.pool().capacity()?.available(provisioning) == 0
        {
            let (pool, available_bytes) = (self.pool().spec().name.clone(), admitted_bytes);
            return Err(Error::NoSpace { pool, needed_bytes, available_bytes, provisioning });
        }
        Ok(())
    }

    pub(super) fn begin_filling(&mut self, inherited: Option<Inherited>) -> Result<()> {
        self.pool().records().make_key_directory(self.id().key())?;
        self.commit(Change::BeginFill(inherited))
    }

    /// Shares the source's blocks and returns the size. `layout` is given for a volume, and is
    /// `None` for a snapshot.
    pub(super) fn share_from(&self, source: &Volume, layout: Option<VolumeLayout>) -> Result<u64> {
        let volume = layout.map(|layout| (self.record.size_bytes, layout));
        let quiesce = Quiesce::prepare(&[source])?;
        let Capture { needs_freeze, take, finish } =
            self.pool().prepare_capture(source.id(), self.id(), volume)?;
        if needs_freeze {
            quiesce.run(|| Ok(take()?))?
        } else {
            take()?
        }
        Ok(finish()?)
    }

    pub(super) fn mark_ready(&mut self, size_bytes: u64, taken_at: SystemTime) -> Result<()> {
        self.commit(Change::Filled(size_bytes, taken_at))?;
        let Record { id, name, source, is_snapshot, .. } = &*self.record;
        let source = source.map(|source| source.id().to_string());
        tracing::info!(volume = %id, name, size_bytes, source, is_snapshot, "created");
        self.try_release();
        Ok(())
    }
}
