//! The pools of one node.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdfast_host::disk::Disk;

use crate::file::{FilePool, finding};
use crate::lvm::LvmPool;
use crate::lvm::assembly::{self, Assembly};
use crate::memory::Memory;
use crate::sickness::{self, RECENT};
use crate::unconfigured::Sightings;
use crate::{Location, NodeFiles, Pool, PoolError, PoolSpec, Records, Result, Verdict, identity};

#[derive(Debug)]
pub struct Pools {
    specs: Arc<[PoolSpec]>,
    pub(crate) memory: Memory,
    pub(crate) groups_directory: PathBuf,
    pub(crate) sightings: Sightings,
    suspects_typos: bool,
    node_files: NodeFiles,
}

/// The pools as they were a moment ago. One that fails does not hide the others.
#[derive(Default)]
pub struct OpenPools {
    /// In the order of their UUIDs, which is the order in which to lock them.
    pub available: Vec<Arc<dyn Pool>>,
    pub failed: Vec<(PoolSpec, Arc<PoolError>)>,
}

impl Pools {
    pub fn new(specs: Vec<PoolSpec>, state_directory: &Path) -> Self {
        Self {
            specs: specs.into(),
            memory: Memory::under(state_directory),
            groups_directory: state_directory.join("groups"),
            node_files: NodeFiles::under(state_directory),
            sightings: Sightings::default(),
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
                    self.memory.recall(directory)?.is_some() || identity::read(directory)?.is_some()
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

    /// The pools whose directories can be looked at without hanging.
    pub fn responsive_specs(&self) -> Arc<[PoolSpec]> {
        // All checks start before any is waited for, so several hung pools cost no more than one.
        let start = |spec| (spec, sickness::check(&self.directory_of(spec), RECENT));
        let checks: Vec<_> = self.specs.iter().map(start).collect();
        checks
            .into_iter()
            .filter(|(_, check)| !check.is_known_to_hang())
            .map(|(spec, _)| spec.clone())
            .collect()
    }

    pub fn specs(&self) -> &[PoolSpec] {
        &self.specs
    }

    /// Makes the pool if it has never existed, and remembers it.
    pub fn prepare(&self, spec: &PoolSpec) -> Result<()> {
        let may_write = self.may_write(spec)?;
        match &spec.location {
            Location::Directory(_) if !may_write => Err(PoolError::NotMade),
            Location::Directory(directory) => finding::prepare(spec, directory, &self.memory),
            Location::Group { name, .. } => self.assembly(spec, name).run_if_needed(may_write),
        }
    }

    /// Makes a pool that exists readable, as a volume group is not after a boot.
    pub fn assemble(&self, spec: &PoolSpec) -> Result<()> {
        let Location::Group { name, .. } = &spec.location else { return Ok(()) };
        self.assembly(spec, name).run_if_needed(false)
    }

    /// Asks LVM how a pool's group is now, and gives it the disks that its selector finds.
    pub fn review(&self, spec: &PoolSpec) -> Result<()> {
        let Location::Group { name, .. } = &spec.location else { return Ok(()) };
        self.assembly(spec, name).run(self.may_write(spec)?)
    }

    /// What the selectors make of each disk. It changes none.
    pub fn plan(&self) -> Result<Vec<(Disk, Verdict)>> {
        assembly::plan(&self.specs, &self.groups_directory)
    }

    /// Where the pool's files are.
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
        finding::forget(&self.directory_of(spec), &self.memory)
    }

    /// Looks afresh, since disks come and go. Leaves out pools that have never existed.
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
                let Some(uuid) = finding::find(spec, directory, &self.memory)? else {
                    return Ok(None);
                };
                Arc::new(FilePool::new(
                    spec.clone(),
                    directory,
                    uuid,
                    records,
                    Arc::clone(responsive),
                ))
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
