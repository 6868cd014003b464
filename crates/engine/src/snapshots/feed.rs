//! Reading a source as it was at one instant.

use std::sync::Arc;
use std::time::SystemTime;

use holdfast_model::{Access, Description, Provisioning, Source, VolumeId};
use uuid::Uuid;

use crate::pieces::{Piece, Pieces};
use crate::stack::Quiesce;
use crate::store::{Locked, Volume};
use crate::{Engine, Error, Result, Settings};

type Next = Box<dyn FnMut() -> Result<Option<Piece>> + Send>;

pub struct Feed {
    /// As the source was at that instant.
    pub description: Description,
    pub(super) taken_at: SystemTime,
    pub next: Next,
}

/// The way to sources on other nodes.
pub trait Elsewhere: Send + Sync {
    /// `None` unless the controller has said that the source is on another node. It blocks.
    fn open(&self, source: Source) -> Result<Option<Feed>>;
}

impl Feed {
    pub fn new(description: Description, next: Next) -> Self {
        Self { description, taken_at: SystemTime::now(), next }
    }
}

/// What keeps the source still while it is read.
enum Hold {
    /// A snapshot never changes, and is not deleted while it is open.
    Snapshot(std::sync::Arc<dyn holdfast_pools::Pool>, VolumeId),
    /// Nothing can mount the volume.
    Idle(Locked),
    /// A snapshot that never becomes ready.
    Passing(Box<Volume>),
}

struct Reading {
    /// `None` once the last mark has been given.
    pieces: Option<Pieces>,
    size_bytes: u64,
    hold: Option<Hold>,
    settings: Arc<Settings>,
}

impl Reading {
    fn next(&mut self) -> Result<Option<Piece>> {
        let Some(pieces) = &mut self.pieces else { return Ok(None) };
        Ok(Some(pieces.next()?.unwrap_or_else(|| {
            self.pieces = None;
            Piece::mark(self.size_bytes)
        })))
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.pieces = None;
        let outcome = match self.hold.take() {
            Some(Hold::Passing(mut snapshot)) => snapshot.destroy(),
            Some(Hold::Idle(locked)) => locked.release(None),
            Some(Hold::Snapshot(pool, id)) => {
                match pool.records().lock(id.key(), self.settings.patience) {
                    Ok(Some(lock)) => Locked { id, pool, lock }.release(None),
                    _ => Ok(()),
                }
            }
            None => Ok(()),
        };
        if let Err(error) = outcome {
            tracing::info!(%error, "what a copy has used is left to the next sweep");
        }
    }
}

impl Engine {
    /// Locks a source that has all of its storage, and is not blank.
    pub(super) fn hold_source(&self, source: Source) -> Result<Volume> {
        let mut volume = match source {
            Source::Snapshot(id) => self.hold_snapshot(id)?,
            Source::Volume(id) => self.hold_ready(id)?,
        };
        volume.storage()?;
        volume.settle_growth()?;
        volume.make_not_blank()?;
        Ok(volume)
    }

    pub fn feed(&self, source: Source) -> Result<Feed> {
        self.feed_from(self.hold_source(source)?, 0)
    }

    /// `copy_bytes` is what the copy is going to take in the source's own pool.
    pub(super) fn feed_from(&self, source: Volume, copy_bytes: u64) -> Result<Feed> {
        let (description, size_bytes) = (source.description(), source.record.size_bytes);
        let mut reading =
            Reading { pieces: None, size_bytes, hold: None, settings: self.settings.clone() };
        let read = |volume: &Volume| {
            let unused = volume.unused_ranges()?;
            Pieces::open(&volume.pool().begin_writing(volume.id())?.path, 0..size_bytes, &unused)
        };
        let can_share = source.pool().can_share(source.id(), None)?;
        let mut taken_at = SystemTime::now();
        let (opened, hold) = if source.record.is_snapshot {
            (read(&source), Hold::Snapshot(source.locked.pool.clone(), source.id()))
        } else if !can_share && source.is_idle()? {
            (read(&source), Hold::Idle(source.locked))
        } else if !can_share && source.is_a_file() {
            return Err(Error::CannotCopyInUse(description.pool_name));
        } else {
            if !can_share {
                source.require_room_for_a_cut(copy_bytes)?;
            }
            let mut passing =
                self.new_snapshot(&source, &format!("passing-{}", Uuid::new_v4().simple()))?;
            let opened = passing.begin_filling(None).and_then(|()| {
                if can_share {
                    return passing.share_from(&source, None).and_then(|_| read(&passing));
                }
                Quiesce::prepare(&[&source])?;
                Pieces::open(
                    &source.pool().cut(source.id(), passing.id())?.path(),
                    0..size_bytes,
                    &[],
                )
            });
            taken_at = SystemTime::now();
            (opened, Hold::Passing(passing.into()))
        };
        reading.hold = Some(hold);
        reading.pieces = Some(opened?);
        Ok(Feed { description, taken_at, next: Box::new(move || reading.next()) })
    }
}

impl Volume {
    /// A cut stalls the writers, and leaves its space to be wiped, so none is made in vain.
    fn require_room_for_a_cut(&self, copy_bytes: u64) -> Result<()> {
        let (provisioning, pool) = (Provisioning::Thick, self.pool().spec().name.clone());
        let needed_bytes = self.record.size_bytes.saturating_add(copy_bytes);
        let available_bytes = self.pool().capacity()?.available(provisioning);
        if needed_bytes > available_bytes {
            return Err(Error::NoSpace { pool, needed_bytes, available_bytes, provisioning });
        }
        Ok(())
    }

    fn is_idle(&self) -> Result<bool> {
        match self.prove_unused() {
            Err(Error::InUse(_) | Error::MaybeMounted { .. }) => Ok(false),
            proved => proved.map(|()| true),
        }
    }

    /// So that nothing that is made from it is ever formatted.
    fn make_not_blank(&mut self) -> Result<()> {
        match self.record.access {
            _ if !self.record.is_blank() => Ok(()),
            Access::Block => self.mark_raw(),
            Access::Filesystem(filesystem) => {
                let mut formatted = self.format_if_blank();
                // Its root is yet to get an owner.
                if formatted.is_ok() && self.record.is_blank() {
                    formatted = self.open_stack().and_then(|stack| {
                        self.open_filesystem(&stack.top, filesystem, &[]).map(drop)
                    });
                }
                formatted.and(self.locked.release(Some(self.record.access)))
            }
        }
    }
}
