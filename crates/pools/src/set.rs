//! The pools of one node.

use std::path::Path;
use std::sync::Arc;

use crate::file::{self, FilePool};
use crate::memory::Memory;
use crate::{Pool, PoolError, PoolSpec, Result};

#[derive(Debug)]
pub struct Pools {
    specs: Arc<[PoolSpec]>,
    memory: Memory,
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
        Self { specs: specs.into(), memory: Memory::under(state_directory) }
    }

    pub fn specs(&self) -> &[PoolSpec] {
        &self.specs
    }

    /// Makes the pool if it has never existed, and remembers it.
    pub fn prepare(&self, spec: &PoolSpec) -> Result<()> {
        file::identity::prepare(spec, &self.memory)
    }

    /// Lets [`Self::prepare`] make a new pool where one has vanished.
    pub fn forget(&self, spec: &PoolSpec) -> Result<()> {
        file::identity::forget(spec, &self.memory)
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
        let Some(uuid) = file::identity::find(spec, &self.memory)? else { return Ok(None) };
        if let Some(first) = others.iter().find(|other| other.uuid() == uuid) {
            let (first, second) = (first.spec().name.clone(), spec.name.clone());
            return Err(PoolError::Twice { first, second, uuid });
        }
        Ok(Some(Arc::new(FilePool::new(spec.clone(), uuid, Arc::clone(&self.specs)))))
    }
}
