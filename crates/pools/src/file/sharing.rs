//! This module makes snapshots and clones in a file pool.
//!
//! A write to a shared block allocates a new one. Each file that was made by a reflink therefore
//! has a marker, and a claim on as much space as it still shares. Of the files that share a block,
//! all but one have a marker, so all of them can be overwritten.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use holdfast_host::bulk::{self, Reader};
use holdfast_host::{ExpiringMap, files, image, reflink};
use holdfast_model::{Provisioning, VolumeId, VolumeLayout};

use super::{FilePool, image_directory, image_path};
use crate::{Attacher, Capture, PoolError, Result, Snapshotter, Space, Storage};

const MARKERS_DIRECTORY: &str = "shared";
/// Snapshots are kept with the thick files, which have no claim on space for their holes.
const SNAPSHOTS: Provisioning = Provisioning::Thick;
const SLOW: Duration = Duration::from_millis(20);

fn marker_path(pool: &Path, id: VolumeId) -> PathBuf {
    pool.join(MARKERS_DIRECTORY).join(id.to_string())
}

fn marked_files(pool: &Path) -> Result<Vec<PathBuf>> {
    let ids = files::list_parsed(&pool.join(MARKERS_DIRECTORY), VolumeId::parse)?;
    let places =
        |id| [Provisioning::Thin, Provisioning::Thick].map(|kind| image_path(pool, id, kind));
    Ok(ids.into_iter().flat_map(places).collect())
}

pub(super) fn claimed(pool: &Path) -> Result<u64> {
    marked_files(pool)?
        .iter()
        .try_fold(0u64, |sum, file| Ok(sum.saturating_add(shared_bytes(file)?)))
}

/// Returns an upper bound on [`claimed`], which is quicker to compute.
pub(super) fn claimed_at_most(pool: &Path) -> Result<u64> {
    marked_files(pool)?.iter().try_fold(0u64, |sum, file| {
        Ok(sum.saturating_add(image::inspect(file)?.map_or(0, |image| image.allocated)))
    })
}

/// Caches the result for a fragmented file, which is slow to measure. An old figure is enough,
/// because blocks that it has come to share since are claimed by the newer file.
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
        let directory = self.directory.join(MARKERS_DIRECTORY);
        files::make_durable_directory(&directory)?;
        files::make_marker(&marker_path(&self.directory, id))?;
        Ok(files::sync(&directory)?)
    }

    pub(super) fn is_marked(&self, id: VolumeId) -> Result<bool> {
        Ok(files::kind(&marker_path(&self.directory, id))?.is_some())
    }

    pub(super) fn unmark(&self, id: VolumeId) -> Result<()> {
        Ok(files::remove_file(&marker_path(&self.directory, id))?)
    }

    /// Other programs can take the free space that a file has claimed, since only Holdfast honours
    /// claims.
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
        Ok(reflink::is_supported_in(&self.directory)?)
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
        let backed = match provisioning {
            Provisioning::Thick => 0,
            Provisioning::Thin => self.spec.overcommit.backing(size_bytes.saturating_sub(shared)),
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

    fn can_recapture(&self) -> bool {
        true
    }

    fn prepare_recapture(&self, source: VolumeId, snapshot: VolumeId) -> Result<Capture<'_>> {
        let (source, snapshot) = (self.require(source)?, self.require(snapshot)?);
        let (admitted, target) = (reflink::shareable_bytes(&snapshot.path)?, snapshot.path.clone());
        let take = Box::new(move || Ok(reflink::share(&source.path, &target)?));
        let finish = Box::new(move || {
            files::sync(&snapshot.path)?;
            if reflink::shareable_bytes(&snapshot.path)? > admitted {
                self.space()?.check(1, Provisioning::Thick)?;
            }
            Ok(snapshot.image.length)
        });
        Ok(Capture { needs_freeze: true, take, finish })
    }

    /// Makes a file as long as the source, and allocates it only where the source has data.
    fn allocate_snapshot(&self, source: VolumeId, new: VolumeId) -> Result<()> {
        let source = self.require(source)?;
        let reader = Reader::open(&source.path)?;
        let (mut rest, mut ranges, mut bytes) = (0..source.image.length, Vec::new(), 0u64);
        while let Some(data) = reader.next_data(rest.clone())? {
            rest.start = data.end;
            bytes = bytes.saturating_add(data.end.saturating_sub(data.start));
            ranges.push(data);
        }
        let path = image_path(&self.directory, new, SNAPSHOTS);
        let admission = self.space()?.admit(bytes, Provisioning::Thick)?;
        image::create(&path)?;
        image::reserve_parts(&path, source.image.length, &ranges)?;
        drop(admission);
        Ok(files::sync(&image_directory(&self.directory, SNAPSHOTS))?)
    }

    fn allocate_foreign_snapshot(&self, new: VolumeId, size_bytes: u64) -> Result<()> {
        let path = image_path(&self.directory, new, SNAPSHOTS);
        image::create(&path)?;
        image::set_length(&path, size_bytes)?;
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
