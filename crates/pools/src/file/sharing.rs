//! Snapshots and clones in a file pool.
//!
//! Writing to a shared block takes a new one. So each file that was made by a reflink has a mark,
//! and a claim on as much space as it still shares. Of the files that share a block, all but one
//! have a mark, so all of them can be overwritten.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use holdfast_host::bulk::{self, Reader};
use holdfast_host::{ExpiringMap, files, image, reflink};
use holdfast_model::{Provisioning, VolumeId, VolumeLayout};

use super::{FilePool, image_directory, image_path};
use crate::{Attacher, Capture, PoolError, Result, Snapshotter, Space, Storage};

const MARKS_DIRECTORY: &str = "shared";
/// Where the files lie that have no claim on their holes.
const SNAPSHOTS: Provisioning = Provisioning::Thick;
const SLOW: Duration = Duration::from_millis(20);

fn mark_path(pool: &Path, id: VolumeId) -> PathBuf {
    pool.join(MARKS_DIRECTORY).join(id.to_string())
}

fn marked_files(pool: &Path) -> Result<Vec<PathBuf>> {
    let names = files::list(&pool.join(MARKS_DIRECTORY))?.unwrap_or_default();
    let places =
        |id| [Provisioning::Thin, Provisioning::Thick].map(|kind| image_path(pool, id, kind));
    Ok(names.iter().filter_map(|name| VolumeId::parse(name)).flat_map(places).collect())
}

pub(super) fn claimed(pool: &Path) -> Result<u64> {
    marked_files(pool)?
        .iter()
        .try_fold(0u64, |sum, file| Ok(sum.saturating_add(shared_bytes(file)?)))
}

/// No less than [`claimed`], and quicker.
pub(super) fn claimed_at_most(pool: &Path) -> Result<u64> {
    marked_files(pool)?.iter().try_fold(0u64, |sum, file| {
        Ok(sum.saturating_add(image::inspect(file)?.map_or(0, |image| image.allocated)))
    })
}

/// A file in many pieces is slow to measure. An old figure will do: what it has come to share
/// since is claimed by the newer file.
fn shared_bytes(file: &Path) -> Result<u64> {
    static SLOW_FILES: LazyLock<ExpiringMap<PathBuf, u64>> = LazyLock::new(ExpiringMap::default);
    if let Some(bytes) = SLOW_FILES.get(file) {
        return Ok(bytes);
    }
    let began = Instant::now();
    let bytes = reflink::shared_bytes(file)?;
    if bytes > 0 && began.elapsed() > SLOW {
        SLOW_FILES.insert(file.to_owned(), bytes, began.elapsed().saturating_mul(49));
    }
    Ok(bytes)
}

impl FilePool {
    pub(super) fn mark(&self, id: VolumeId) -> Result<()> {
        let directory = self.directory.join(MARKS_DIRECTORY);
        files::make_durable_directory(&directory)?;
        files::make_mark(&mark_path(&self.directory, id))?;
        Ok(files::sync(&directory)?)
    }

    pub(super) fn is_marked(&self, id: VolumeId) -> Result<bool> {
        Ok(files::kind(&mark_path(&self.directory, id))?.is_some())
    }

    pub(super) fn unmark(&self, id: VolumeId) -> Result<()> {
        Ok(files::remove_file(&mark_path(&self.directory, id))?)
    }

    /// Others can take the free space that a file has a claim on, since only Holdfast honours it.
    pub(super) fn may_fail_to_unshare(&self, id: VolumeId, storage: &Storage) -> Result<bool> {
        let free_bytes =
            if self.is_running_out()? { 0 } else { files::usage(&self.directory)?.available_bytes };
        // Mapping a file's extents is slow, so the cheap answers come first.
        if storage.size_bytes <= free_bytes || marked_files(&self.directory)?.is_empty() {
            return Ok(false);
        }
        Ok(shared_bytes(&image_path(&self.directory, id, storage.provisioning))? > free_bytes)
    }
}

impl Snapshotter for FilePool {
    fn can_share(&self, _: VolumeId, _: Option<VolumeLayout>) -> Result<bool> {
        Ok(holdfast_host::reflink::is_supported_in(&self.directory)?)
    }

    fn prepare_capture(
        &self,
        source: VolumeId,
        new: VolumeId,
        volume: Option<(u64, VolumeLayout)>,
    ) -> Result<Capture<'_>> {
        let is_active = self.device(source)?.is_some();
        let (source, space) = (self.require(source)?, self.space()?);
        let shared = reflink::shareable_bytes(&source.path)?;
        let (size_bytes, provisioning) =
            volume.map_or((0, SNAPSHOTS), |(bytes, layout)| (bytes, layout.provisioning));
        let admission = space.admit(size_bytes, provisioning)?;
        let backed = if provisioning == Provisioning::Thin {
            self.spec.overcommit.backing(size_bytes.saturating_sub(shared))
        } else {
            0
        };
        space.check(shared.saturating_add(backed), Provisioning::Thick)?;
        let path = image_path(&self.directory, new, provisioning);
        self.mark(new)?;
        image::create(&path)?;
        if is_active {
            reflink::share_ahead(&source.path, &path)?;
        }
        let (size_bytes, target) = (size_bytes.max(source.image.length), path.clone());
        let take = Box::new(move || Ok(reflink::share(&source.path, &target)?));
        let finish = Box::new(move || {
            match volume {
                Some(_) => self.set_size(&path, size_bytes, provisioning)?,
                None => files::sync(&path)?,
            }
            // What was written since it was measured is shared too.
            if reflink::shareable_bytes(&path)? > shared {
                space.check(1, Provisioning::Thick)?;
            }
            drop(admission);
            files::sync(&image_directory(&self.directory, provisioning))?;
            Ok(size_bytes)
        });
        Ok(Capture { needs_freeze: true, take, finish })
    }

    /// As long as the source, with space only where that has data.
    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()> {
        let source = self.require(source)?;
        let (reader, mut rest, mut ranges) =
            (Reader::open(&source.path)?, 0..source.image.length, Vec::new());
        while let Some(data) = reader.next_data(rest.clone())? {
            rest.start = data.end;
            ranges.push(data);
        }
        let bytes = ranges
            .iter()
            .map(|range| range.end.saturating_sub(range.start))
            .fold(0, u64::saturating_add);
        let (path, admission) = (
            image_path(&self.directory, new, SNAPSHOTS),
            self.space()?.admit(bytes, Provisioning::Thick)?,
        );
        image::create(&path)?;
        image::reserve_parts(&path, source.image.length, &ranges)?;
        drop(admission);
        Ok(files::sync(&image_directory(&self.directory, SNAPSHOTS))?)
    }

    /// An open file would go on sharing its blocks, with no claim on space for that.
    fn refuse_if_being_read(&self, id: VolumeId) -> Result<()> {
        match self.find(id)? {
            Some(file) if bulk::is_being_read(&file.path)? => Err(PoolError::BeingCopied),
            _ => Ok(()),
        }
    }
}
