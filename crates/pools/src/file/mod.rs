//! A file pool is a directory. Each volume is a file, attached as a loop device with direct I/O.

mod allocation;
mod attachment;
pub(crate) mod discovery;
mod sharing;
mod space;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdfast_host::files;
use holdfast_host::image::{self, Image};
use holdfast_model::{NameKey, Provisioning, VolumeId};
use uuid::Uuid;

use self::space::Budget;
use crate::{Maintainer, Pool, PoolError, PoolSpec, Records, Result};

const THICK_DIRECTORY: &str = "thick";
const THIN_DIRECTORY: &str = "thin";
const IMAGE_SUFFIX: &str = ".img";

fn image_directory(pool: &Path, provisioning: Provisioning) -> PathBuf {
    pool.join(match provisioning {
        Provisioning::Thick => THICK_DIRECTORY,
        Provisioning::Thin => THIN_DIRECTORY,
    })
}

fn image_path(pool: &Path, id: VolumeId, provisioning: Provisioning) -> PathBuf {
    image_directory(pool, provisioning).join(format!("{id}{IMAGE_SUFFIX}"))
}

fn image_ids(directory: &Path, key: Option<NameKey>) -> Result<Vec<VolumeId>> {
    let start = key.map(|key| key.to_string()).unwrap_or_default();
    let names = files::list(directory)?.unwrap_or_default();
    let wanted = names.iter().filter(|name| name.starts_with(&start));
    Ok(wanted.filter_map(|name| VolumeId::parse(name.strip_suffix(IMAGE_SUFFIX)?)).collect())
}

/// Returns whether the pool in this directory has any volume or snapshot.
pub(crate) fn has_images(pool: &Path) -> Result<bool> {
    let ids = |provisioning| image_ids(&image_directory(pool, provisioning), None);
    Ok(!ids(Provisioning::Thick)?.is_empty() || !ids(Provisioning::Thin)?.is_empty())
}

struct VolumeFile {
    path: PathBuf,
    image: Image,
    provisioning: Provisioning,
}

impl VolumeFile {
    fn unallocated_bytes(&self) -> u64 {
        self.image.length.saturating_sub(self.image.allocated)
    }
}

pub(crate) struct FilePool {
    pub spec: PoolSpec,
    pub directory: PathBuf,
    pub uuid: Uuid,
    pub records: Records,
    pub all_specs: Arc<[PoolSpec]>,
}

impl FilePool {
    fn space(&self) -> Result<Budget<'_>> {
        Budget::of(&self.spec, &self.directory, &self.all_specs)
    }

    fn find(&self, id: VolumeId) -> Result<Option<VolumeFile>> {
        let look = |provisioning| -> Result<_> {
            let path = image_path(&self.directory, id, provisioning);
            Ok(image::inspect(&path)?.map(|image| VolumeFile { path, image, provisioning }))
        };
        // The thin path comes first, so a file that is moved meanwhile is seen twice, not missed.
        match (look(Provisioning::Thin)?, look(Provisioning::Thick)?) {
            (Some(thin), Some(thick)) if thin.image.identity != thick.image.identity => {
                Err(PoolError::TwoImages { thick: thick.path, thin: thin.path })
            }
            (thin, thick) => Ok(thick.or(thin)),
        }
    }

    fn require(&self, id: VolumeId) -> Result<VolumeFile> {
        self.find(id)?.ok_or_else(|| PoolError::StorageMissing { pool: self.spec.name.clone() })
    }
}

impl Pool for FilePool {
    fn spec(&self) -> &PoolSpec {
        &self.spec
    }

    fn uuid(&self) -> Uuid {
        self.uuid
    }

    fn records(&self) -> &Records {
        &self.records
    }
}

impl Maintainer for FilePool {}
