//! Giving a new volume or snapshot its data: at once where blocks can be shared, or by a copy.

use holdfast_pools::{Shape, Unsuitable};

use super::freeze::Freezer;
use super::{Elsewhere, Feed, Source};
use crate::pieces::Sink;
use crate::volume::{Locked, Volume};
use crate::{
    Access, Contents, CreateRequest, Engine, Error, Record, Result, SizeRange, State, WantedAccess,
};

/// Is told the bytes that have been copied, and the bytes in all.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Has its space and its lock, and waits for [`Engine::fill`].
pub struct Filling {
    pub(crate) locked: Locked,
    pub(crate) record: Record,
    pub(super) feed: Feed,
}

impl Filling {
    pub fn record(&self) -> &Record {
        &self.record
    }
}

impl Engine {
    /// Gives a volume that is not on disk yet its storage. It is ready unless a feed comes back.
    pub(crate) fn allocate_from(
        &self,
        volume: &mut Volume,
        request: &CreateRequest,
        source: Source,
        elsewhere: Option<&dyn Elsewhere>,
    ) -> Result<Option<Feed>> {
        let shape = volume.record.parameters.shape();
        let feed = match elsewhere.map(|elsewhere| elsewhere.open(source)).transpose()?.flatten() {
            Some(feed) => feed,
            None => {
                let origin = self.hold_source(source)?;
                volume.take_after(&origin.record, request)?;
                if origin.pool().uuid() == volume.pool().uuid()
                    && origin.pool().can_share(origin.id(), Some(shape))?
                {
                    volume.begin_filling()?;
                    volume.record.size_bytes = volume.share_from(&origin, Some(shape))?;
                    return volume.become_ready().map(|()| None);
                }
                let is_near = origin.pool().uuid() == volume.pool().uuid();
                self.feed_from(origin, if is_near { volume.record.size_bytes } else { 0 })?
            }
        };
        volume.take_after(&feed.description.record, request)?;
        volume.begin_filling()?;
        let size_bytes = volume.pool().allocate(
            volume.id(),
            volume.record.size_bytes,
            request.size.limit_bytes(),
            shape,
        )?;
        volume.record.size_bytes = size_bytes;
        Ok(Some(feed))
    }

    /// If it fails, what it was to fill is removed.
    pub fn fill(
        &self,
        Filling { locked, record, mut feed }: Filling,
        progress: Progress,
    ) -> Result<Record> {
        let mut volume = Volume { locked, record, settings: &self.settings };
        let total_bytes = feed.description.record.size_bytes;
        let mut copy = || -> Result<()> {
            let sink = Sink::open(&volume.pool().begin_writing(volume.id())?)?;
            sink.write(0..total_bytes, &mut feed.next, |copied_bytes| {
                progress(copied_bytes, total_bytes);
                volume.commit(|record| record.state = State::Filling { copied_bytes })
            })?;
            volume.become_ready()
        };
        let filled = copy();
        volume.undo_create_after(filled).map(|()| volume.record)
    }
}

impl Volume<'_> {
    pub(crate) fn wait_for(self, feed: Feed) -> Filling {
        Filling { locked: self.locked, record: self.record, feed }
    }

    /// Settles what a new volume is, from its source. Nothing is on disk yet.
    fn take_after(&mut self, source: &Record, request: &CreateRequest) -> Result<()> {
        let (access, contents) = match request.named_access() {
            WantedAccess::Block => (Access::Block, Contents::Raw),
            wanted => source.access.require(wanted).map(|()| (source.access, source.contents))?,
        };
        let least = source.size_bytes;
        if request.size.limit_bytes() < least {
            return Err(Error::SmallerThanSource { size_bytes: least });
        }
        let size = SizeRange { required: request.size.required.max(Some(least)), ..request.size };
        let size_bytes = size.choose_in(self.pool(), access, self.record.parameters.shape())?;
        let sector_bytes = sector_bytes_for(self.pool(), source, access)?;
        self.record = Record { access, contents, size_bytes, sector_bytes, ..self.record.clone() };
        Ok(())
    }

    pub(super) fn begin_filling(&mut self) -> Result<()> {
        self.pool().records().make_room(self.id().key())?;
        self.commit(|record| record.state = State::Filling { copied_bytes: 0 })
    }

    /// With a shape it is a volume, and without one a snapshot. Gives its size.
    pub(super) fn share_from(&self, source: &Volume, shape: Option<Shape>) -> Result<u64> {
        let volume = shape.map(|shape| (self.record.size_bytes, shape));
        Ok(self.pool().share(source.id(), self.id(), volume, &Freezer::prepare(source)?)?)
    }

    pub(super) fn become_ready(&mut self) -> Result<()> {
        self.commit(|record| record.state = State::Ready)?;
        let Record { id, name, size_bytes, source, is_snapshot, .. } = &self.record;
        let source = source.map(|source| source.id().to_string());
        tracing::info!(volume = %id, name, size_bytes, source, is_snapshot, "created");
        self.rest();
        Ok(())
    }
}

/// A loop device can show any sector size, and Holdfast's filesystems take either.
pub(crate) fn sector_bytes_for(
    pool: &dyn holdfast_pools::Pool,
    source: &Record,
    access: Access,
) -> Result<u32> {
    let own = pool.sector_bytes(access != Access::Block)?;
    match pool.spec().location.directory() {
        Some(_) if access == Access::Block => Ok(source.sector_bytes),
        // Smaller sectors than the pool's would cost direct I/O.
        Some(_) => Ok(source.sector_bytes.max(own)),
        None if access == Access::Block && source.sector_bytes != own => {
            Err(Unsuitable::OtherSectors.into())
        }
        None => Ok(own),
    }
}
