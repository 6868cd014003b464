//! This module opens and prepares the pools of one node.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdfast_host::disk::Disk;

use crate::file::{FilePool, discovery};
use crate::known_pools::KnownPools;
use crate::lvm::LvmPool;
use crate::lvm::assembly::{self, Assembly};
use crate::sickness::{self, READ_MAX_AGE};
use crate::unconfigured::ScanCache;
use crate::{Location, NodeFiles, Pool, PoolError, PoolSpec, Records, Result, Verdict, identity};

#[derive(Debug)]
pub struct Pools {
    specs: Arc<[PoolSpec]>,
    pub(crate) known_pools: KnownPools,
    pub(crate) groups_directory: PathBuf,
    pub(crate) scans: ScanCache,
    suspects_typos: bool,
    node_files: NodeFiles,
}

/// These are the pools as they were a moment ago. One that fails does not hide the others.
#[derive(Default)]
pub struct OpenPools {
    /// These are sorted by UUID, which is the order in which to lock them.
    pub available: Vec<Arc<dyn Pool>>,
    pub failed: Vec<(PoolSpec, Arc<PoolError>)>,
}

impl Pools {
    pub fn new(specs: Vec<PoolSpec>, state_directory: &Path) -> Self {
        Self {
            specs: specs.into(),
            known_pools: KnownPools::under(state_directory),
            groups_directory: state_directory.join("groups"),
            node_files: NodeFiles::under(state_directory),
            scans: ScanCache::default(),
            suspects_typos: false,
        }
    }

    /// Makes no new pool while a former one is [unconfigured](Self::unconfigured). Volumes in the
    /// new one would be stranded when the typo is corrected.
    #[must_use]
    pub fn suspecting_typos(self) -> Self {
        Self { suspects_typos: true, ..self }
    }

    fn may_write(&self, spec: &PoolSpec) -> Result<bool> {
        let is_known = || -> Result<bool> {
            Ok(match &spec.location {
                Location::Directory(directory) => {
                    sickness::require_reads(directory)?;
                    self.known_pools.load(directory)?.is_some()
                        || identity::read(directory)?.is_some()
                }
                Location::Group { name, .. } => {
                    assembly::remembered_groups(&self.groups_directory)?.contains(name)
                }
            })
        };
        Ok(!self.suspects_typos || is_known()? || self.unconfigured()?.is_empty())
    }

    pub fn node_files(&self) -> &NodeFiles {
        &self.node_files
    }

    /// Returns the pools whose directories can be read without hanging.
    pub fn responsive_specs(&self) -> Arc<[PoolSpec]> {
        // All checks start before any is waited for, so several hung pools cost no more than one.
        let start = |spec| (spec, sickness::check(&self.directory_of(spec), READ_MAX_AGE));
        let checks: Vec<_> = self.specs.iter().map(start).collect();
        let responsive = checks.into_iter().filter(|(_, check)| !check.is_known_to_hang());
        responsive.map(|(spec, _)| spec.clone()).collect()
    }

    pub fn specs(&self) -> &[PoolSpec] {
        &self.specs
    }

    /// Makes the pool if it has never existed, and remembers it.
    pub fn prepare(&self, spec: &PoolSpec) -> Result<()> {
        let may_write = self.may_write(spec)?;
        match &spec.location {
            Location::Directory(_) if !may_write => Err(PoolError::NotMade),
            Location::Directory(directory) => {
                discovery::prepare(spec, directory, &self.known_pools)
            }
            Location::Group { name, .. } => self.assembly(spec, name).run_if_needed(may_write),
        }
    }

    /// Makes an existing pool readable. A volume group needs this after each boot.
    pub fn assemble(&self, spec: &PoolSpec) -> Result<()> {
        let Location::Group { name, .. } = &spec.location else { return Ok(()) };
        self.assembly(spec, name).run_if_needed(false)
    }

    /// Refreshes a pool's group from LVM, and adds the disks that its selector finds.
    pub fn review(&self, spec: &PoolSpec) -> Result<()> {
        let Location::Group { name, .. } = &spec.location else { return Ok(()) };
        self.assembly(spec, name).run(self.may_write(spec)?)
    }

    /// Returns the selectors' verdict on each disk. It changes no disk.
    pub fn plan(&self) -> Result<Vec<(Disk, Verdict)>> {
        assembly::plan(&self.specs, &self.groups_directory)
    }

    /// Returns the directory that has the pool's records.
    pub fn directory_of(&self, spec: &PoolSpec) -> PathBuf {
        match &spec.location {
            Location::Directory(directory) => directory.clone(),
            Location::Group { name, .. } => self.assembly(spec, name).root(),
        }
    }

    fn assembly<'a>(&'a self, spec: &'a PoolSpec, group: &'a str) -> Assembly<'a> {
        Assembly { spec, all_specs: &self.specs, group, groups_directory: &self.groups_directory }
    }

    /// Lets [`Self::prepare`] make a new pool where one has vanished.
    pub fn forget(&self, spec: &PoolSpec) -> Result<()> {
        sickness::require_reads(&self.directory_of(spec))?;
        discovery::forget(&self.directory_of(spec), &self.known_pools)
    }

    /// Opens the pools anew, since disks come and go. It skips pools that have never existed.
    pub fn open(&self) -> OpenPools {
        let (mut open, responsive) = (OpenPools::default(), self.responsive_specs());
        for spec in self.specs.iter() {
            match self.open_one(spec, &responsive, &open.available) {
                Ok(pool) => open.available.extend(pool),
                Err(error) => open.failed.push((spec.clone(), Arc::new(error))),
            }
        }
        open.available.sort_by_key(|pool| pool.uuid());
        open
    }

    fn open_one(
        &self,
        spec: &PoolSpec,
        responsive: &Arc<[PoolSpec]>,
        others: &[Arc<dyn Pool>],
    ) -> Result<Option<Arc<dyn Pool>>> {
        let root = self.directory_of(spec);
        if !responsive.contains(spec) {
            return Err(crate::Sickness::Hung(root).into());
        }
        let records = Records::new(&root, self.node_files.clone());
        let pool: Arc<dyn Pool> = match &spec.location {
            Location::Directory(directory) => {
                let Some(uuid) = discovery::find(spec, directory, &self.known_pools)? else {
                    return Ok(None);
                };
                let (spec, directory) = (spec.clone(), directory.clone());
                Arc::new(FilePool {
                    spec,
                    directory,
                    uuid,
                    records,
                    all_specs: Arc::clone(responsive),
                })
            }
            Location::Group { name, .. } => {
                Arc::new(LvmPool::open(&self.assembly(spec, name), records)?)
            }
        };
        let uuid = pool.uuid();
        if let Some(first) = others.iter().find(|other| other.uuid() == uuid) {
            let (first, second) = (first.spec().name.clone(), spec.name.clone());
            return Err(PoolError::Twice { first, second, uuid });
        }
        Ok(Some(pool))
    }
}
