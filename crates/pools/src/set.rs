//! The pools of one node.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdfast_host::disk::Disk;

use crate::file::{FilePool, finding};
use crate::lvm::LvmPool;
use crate::lvm::assembly::{self, Assembly};
use crate::memory::Memory;
use crate::{Location, Pool, PoolError, PoolSpec, Result, Verdict};

#[derive(Debug)]
pub struct Pools {
    specs: Arc<[PoolSpec]>,
    memory: Memory,
    groups_directory: PathBuf,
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
        }
    }

    pub fn specs(&self) -> &[PoolSpec] {
        &self.specs
    }

    /// Makes the pool if it has never existed, and remembers it.
    pub fn prepare(&self, spec: &PoolSpec) -> Result<()> {
        match &spec.location {
            Location::Directory(directory) => finding::prepare(spec, directory, &self.memory),
            Location::Group { name, .. } => self.assembly(spec, name).run_if_needed(true),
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
        self.assembly(spec, name).run(true)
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
        finding::forget(&self.directory_of(spec), &self.memory)
    }

    /// Looks afresh, since disks come and go. Leaves out pools that have never existed.
    pub fn open(&self) -> OpenPools {
        let mut open = OpenPools::default();
        for spec in self.specs.iter() {
            match self.open_one(spec, &open.available) {
                Ok(pool) => open.available.extend(pool),
                Err(error) => open.failed.push((spec.clone(), Arc::new(error))),
            }
        }
        open.available.sort_by_key(|pool| pool.uuid());
        open
    }

    fn open_one(&self, spec: &PoolSpec, others: &[Arc<dyn Pool>]) -> Result<Option<Arc<dyn Pool>>> {
        let pool: Arc<dyn Pool> = match &spec.location {
            Location::Directory(directory) => {
                let Some(uuid) = finding::find(spec, directory, &self.memory)? else {
                    return Ok(None);
                };
                Arc::new(FilePool::new(spec.clone(), directory, uuid, Arc::clone(&self.specs)))
            }
            Location::Group { name, .. } => Arc::new(LvmPool::open(&self.assembly(spec, name))?),
        };
        let uuid = pool.uuid();
        if let Some(first) = others.iter().find(|other| other.uuid() == uuid) {
            let (first, second) = (first.spec().name.clone(), spec.name.clone());
            return Err(PoolError::Twice { first, second, uuid });
        }
        Ok(Some(pool))
    }
}
