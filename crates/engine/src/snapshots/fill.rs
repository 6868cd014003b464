//! Giving a new volume or snapshot its data: at once where blocks can be shared, or by a copy.

use std::time::SystemTime;

use holdfast_model::{
    Access, Change, Contents, CreateRequest, Inherited, Record, SizeRange, Source, VolumeLayout,
    WantedAccess,
};
use holdfast_pools::Capture;

use super::{Export, RemoteSources};
use crate::stack::Quiesce;
use crate::status::sizing::choose_in;
use crate::store::Volume;
use crate::transfer::{self, IDLE_TIMEOUT};
use crate::{Engine, Error, Result};

/// Is told the bytes that have been copied, and the bytes in all.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Has its space and its lock, and waits for [`Engine::fill`].
pub struct Filling {
    pub(crate) volume: Volume,
    pub(super) export: Export,
}

impl Filling {
    pub fn record(&self) -> &Record {
        &self.volume.record
    }
}

impl Engine {
    /// Gives a volume that is not on disk yet its storage. It is ready unless a feed comes back.
    pub(crate) fn allocate_from(
        &self,
        volume: &mut Volume,
        request: &CreateRequest,
        source: Source,
        remote_sources: Option<&dyn RemoteSources>,
    ) -> Result<Option<Export>> {
        let layout = volume.record.parameters.layout();
        let export = match remote_sources
            .map(|remote_sources| remote_sources.open(source))
            .transpose()?
            .flatten()
        {
            Some(export) => export,
            None => {
                let origin = self.hold_source(source)?;
                let inherited = volume.inherit_from(&origin.record, request)?;
                if origin.pool().uuid() == volume.pool().uuid()
                    && origin.pool().can_share(origin.id(), Some(layout))?
                {
                    volume.begin_filling(Some(inherited))?;
                    let size_bytes = volume.share_from(&origin, Some(layout))?;
                    return volume.become_ready(size_bytes, SystemTime::now()).map(|()| None);
                }
                let is_near = origin.pool().uuid() == volume.pool().uuid();
                self.export_from(origin, if is_near { inherited.size_bytes } else { 0 })?
            }
        };
        volume.begin_filling(Some(volume.inherit_from(&export.description.record, request)?))?;
        let (size_bytes, limit_bytes) = (volume.record.size_bytes, request.size.limit_bytes());
        volume.pool().allocate(volume.id(), size_bytes, limit_bytes, layout)?;
        Ok(Some(export))
    }

    /// If it fails, what it was to fill is removed.
    pub fn fill(
        &self,
        Filling { mut volume, export }: Filling,
        progress: Progress,
    ) -> Result<Record> {
        let total_bytes = export.description.record.size_bytes;
        let copy = || -> Result<()> {
            let sink = volume.open_sink()?;
            transfer::receive(
                export.stream,
                &sink,
                0..total_bytes,
                IDLE_TIMEOUT,
                |copied_bytes| {
                    progress(copied_bytes, total_bytes);
                    volume.commit(Change::Copied(copied_bytes))
                },
            )?;
            drop(sink);
            // The pool may have rounded a volume's size up. A snapshot has its source's size.
            let is_snapshot = volume.record.is_snapshot;
            let size_bytes = if is_snapshot { total_bytes } else { volume.storage()?.size_bytes };
            volume.become_ready(size_bytes, export.taken_at)
        };
        let filled = copy();
        volume.undo_create_after(filled).map(|()| volume.into_record())
    }
}

impl Volume {
    pub(crate) fn wait_for(self, export: Export) -> Filling {
        Filling { volume: self, export }
    }

    /// Settles what a new volume is, from its source. Nothing is on disk yet.
    fn inherit_from(&self, source: &Record, request: &CreateRequest) -> Result<Inherited> {
        let (access, contents) = match request.named_access() {
            WantedAccess::Block => (Access::Block, Contents::Raw),
            wanted => source.access.require(wanted).map(|()| (source.access, source.contents))?,
        };
        let least = source.size_bytes;
        if request.size.limit_bytes() < least {
            return Err(Error::SmallerThanSource { size_bytes: least });
        }
        let size = SizeRange { required: request.size.required.max(Some(least)), ..request.size };
        let size_bytes = choose_in(size, self.pool(), access, self.record.parameters.layout())?;
        let sector_bytes =
            self.pool().sector_bytes(access != Access::Block, Some(source.sector_bytes))?;
        Ok(Inherited { access, contents, size_bytes, sector_bytes })
    }

    pub(super) fn begin_filling(&mut self, inherited: Option<Inherited>) -> Result<()> {
        self.pool().records().make_key_directory(self.id().key())?;
        self.commit(Change::BeginFill(inherited))
    }

    /// With a shape it is a volume, and without one a snapshot. Gives its size.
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

    pub(super) fn become_ready(&mut self, size_bytes: u64, taken_at: SystemTime) -> Result<()> {
        self.commit(Change::Filled(size_bytes, taken_at))?;
        let Record { id, name, source, is_snapshot, .. } = &*self.record;
        let source = source.map(|source| source.id().to_string());
        tracing::info!(volume = %id, name, size_bytes, source, is_snapshot, "created");
        self.rest();
        Ok(())
    }
}
