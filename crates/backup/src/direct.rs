//! This module works on repositories in the calling process.

use std::collections::HashMap;
use std::sync::Arc;

use holdfast_engine::{Engine, FrameStream, Progress, Repositories, Result};
use holdfast_model::{Backup, BackupRequest, VolumeId};
use parking_lot::Mutex;

use crate::error::Error;
use crate::repository::Repository;
use crate::{Pruning, Settings};

pub struct Direct {
    settings: Settings,
    /// Deriving a key from a password takes time and memory, so it is done once.
    opened: Mutex<HashMap<String, Arc<Repository>>>,
}

impl std::fmt::Debug for Direct {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_list().entries(self.names()).finish()
    }
}

impl Direct {
    pub fn new(settings: Settings) -> Self {
        Self { settings, opened: Mutex::default() }
    }

    pub(crate) fn open(&self, name: &str, may_create: bool) -> Result<Arc<Repository>> {
        let mut opened = self.opened.lock();
        if let Some(repository) = opened.get(name) {
            return Ok(Arc::clone(repository));
        }
        let spec = self.settings.repositories.iter().find(|spec| spec.name == name);
        let unknown =
            || Error::Setting(format!("the settings no longer name the repository {name}"));
        let repository =
            Arc::new(Repository::open(&self.settings, spec.ok_or_else(unknown)?, may_create)?);
        opened.insert(name.to_owned(), Arc::clone(&repository));
        Ok(repository)
    }

    pub fn prune(&self, repository: &str, pruning: Pruning) -> Result<()> {
        Ok(self.open(repository, false)?.prune(pruning)?)
    }

    /// Returns the number of backups, and what is wrong with the repository.
    pub fn check(&self, repository: &str, reads_data: bool) -> Result<(usize, Vec<String>)> {
        Ok(self.open(repository, false)?.check(reads_data)?)
    }
}

impl Repositories for Direct {
    fn names(&self) -> Vec<String> {
        self.settings.names()
    }

    fn create(
        &self,
        engine: &Engine,
        request: &BackupRequest,
        progress: Progress,
    ) -> Result<(Backup, bool)> {
        let repository = self.open(&request.repository, true)?;
        Ok(repository.back_up(engine, (request, &self.settings.node), progress)?)
    }

    fn list(&self, repository: &str) -> Result<Vec<Backup>> {
        let repository = self.open(repository, false)?;
        let listed = repository.backups(&repository.session(None)?)?;
        Ok(listed.into_iter().map(|listed| listed.backup).collect())
    }

    fn delete(&self, backup: &Backup) -> Result<()> {
        Ok(self.open(&backup.repository, false)?.delete(backup.id)?)
    }

    fn read(&self, repository: &str, member: VolumeId, offset: u64) -> Result<FrameStream> {
        Ok(self.open(repository, false)?.read(member, offset)?)
    }
}
