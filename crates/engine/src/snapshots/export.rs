//! This module reads a source as it was at one instant.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdfast_model::{Access, Description, Provisioning, Source, VolumeId};
use holdfast_pools::Pool;
use uuid::Uuid;

use crate::stack::Quiesce;
use crate::store::{Locked, Volume};
use crate::transfer::{DeviceSource, SourceGuard};
use crate::{Engine, Error, FrameStream, Result};

/// An export streams a source as it was at one instant.
pub struct Export {
    pub description: Description,
    pub taken_at: SystemTime,
    pub stream: FrameStream,
}

/// This trait opens sources that are on other nodes.
pub trait RemoteSources: Send + Sync {
    /// Returns `None` unless the controller has said that the source is on another node. It blocks.
    fn open(&self, source: Source) -> Result<Option<Export>>;
}

/// A guard keeps the source from changing while it is read.
enum Guard {
    /// A snapshot never changes, and is not deleted while it is open. Its lock is not held.
    Snapshot(Arc<dyn Pool>, VolumeId, Duration),
    /// Nothing can mount a volume whose lock is held.
    Idle(Volume),
    /// This temporary snapshot never becomes ready.
    Temporary(Volume),
}

impl SourceGuard for Guard {}

impl Drop for Guard {
    fn drop(&mut self) {
        let outcome = match self {
            Self::Temporary(snapshot) => snapshot.destroy(),
            Self::Idle(volume) => volume.locked.release(None),
            Self::Snapshot(pool, id, timeout) => match pool.records().lock(id.key(), *timeout) {
                Ok(Some(lock)) => Locked { id: *id, pool: pool.clone(), lock }.release(None),
                _ => Ok(()),
            },
        };
        if let Err(error) = outcome {
            tracing::info!(%error, "what a copy has used is left to the next sweep");
        }
    }
}

impl Engine {
    /// Locks a source that has all of its storage, and is not blank.
    pub(super) fn lock_source(&self, source: Source) -> Result<Volume> {
        let mut volume = match source {
            Source::Snapshot(id) => self.lock_snapshot(id)?,
            Source::Volume(id) => self.lock_ready(id)?,
        };
        volume.storage()?;
        volume.reconcile_growth()?;
        volume.initialize_if_blank()?;
        Ok(volume)
    }

    pub fn export(&self, source: Source) -> Result<Export> {
        self.export_from(self.lock_source(source)?, 0)
    }

    /// Opens the source for reading. The copy will take `copy_bytes` in the source's own pool.
    pub(super) fn export_from(&self, source: Volume, copy_bytes: u64) -> Result<Export> {
        let (description, size_bytes) = (source.description(), source.record.size_bytes);
        let can_share = source.pool().can_share(source.id(), None)?;
        let mut taken_at = SystemTime::now();
        let (opened, guard) = if source.record.is_snapshot {
            let pool = source.locked.pool.clone();
            let opened = source.open_source();
            let id = source.into_record().id;
            (opened, Guard::Snapshot(pool, id, self.settings.lock_timeout))
        } else if !can_share && source.is_idle()? {
            (source.open_source(), Guard::Idle(source))
        } else if !can_share && !source.pool().has_temporary_snapshots() {
            return Err(Error::CannotCopyInUse(description.pool_name));
        } else {
            if !can_share {
                source.require_temporary_snapshot_space(copy_bytes)?;
            }
            let mut temporary =
                self.new_snapshot(&source, &format!("passing-{}", Uuid::new_v4().simple()))?;
            let opened = temporary.begin_filling(None).and_then(|()| {
                if can_share {
                    temporary.share_from(&source, None)?;
                    return temporary.open_source();
                }
                Quiesce::prepare(&[&source])?;
                let device = source.pool().take_temporary_snapshot(source.id(), temporary.id())?;
                DeviceSource::open(&device.path(), Vec::new())
            });
            taken_at = SystemTime::now();
            (opened, Guard::Temporary(temporary))
        };
        Ok(Export { description, taken_at, stream: opened?.send(0..size_bytes, guard) })
    }
}

impl Volume {
    /// Checks the space first, because a temporary snapshot stalls the writers and leaves space to
    /// be wiped.
    fn require_temporary_snapshot_space(&self, copy_bytes: u64) -> Result<()> {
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

    /// Formats a blank source or marks it as raw, so that no copy of it is ever formatted.
    fn initialize_if_blank(&mut self) -> Result<()> {
        match self.record.access {
            _ if !self.record.is_blank() => Ok(()),
            Access::Block => self.mark_raw(),
            Access::Filesystem(filesystem) => {
                let mut formatted = self.format_if_blank();
                // The root directory has yet to get its owner.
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
