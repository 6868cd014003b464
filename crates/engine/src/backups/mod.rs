//! These modules do the part of backups that concerns volumes. What concerns repositories is behind
//! [`Repositories`].
//!
//! | Module | Job |
//! | --- | --- |
//! | `source` | It opens volumes for a backup, and tracks their changes until the next one. |
//! | `pieces` | It turns the frames of all the volumes into one stream. |
//! | `restore` | It fills a volume from a backup, and goes on after an interruption. |
//! | `status` | It keeps the time of a volume's last backup, and why an attempt failed. |

mod pieces;
mod restore;
mod source;
mod status;

use std::fmt::Debug;

use holdfast_model::parameters::Parameters;
use holdfast_model::text::{self, BadValue};
use holdfast_model::{Backup, BackupRequest, DEFAULT_REPOSITORY, VolumeId};
use serde::{Deserialize, Serialize};

pub use self::pieces::{Piece, Pieces};
pub(crate) use self::restore::may_resume;
pub use self::source::{BackupSource, SEGMENT_BYTES};
pub use self::status::BackupStatus;
use crate::status::LazyTable;
use crate::store::read_record;
use crate::{Engine, Error, FrameStream, Progress, Result, VolumeStatus};

/// This trait reaches the repositories in a node's settings. Its calls block.
pub trait Repositories: Debug + Send + Sync {
    fn names(&self) -> Vec<String>;

    /// Makes the backup unless it exists, and returns it with whether it is new.
    fn create(
        &self,
        engine: &Engine,
        request: &BackupRequest,
        progress: Progress,
    ) -> Result<(Backup, bool)>;

    fn list(&self, repository: &str) -> Result<Vec<Backup>>;

    fn delete(&self, backup: &Backup) -> Result<()>;

    /// Returns the frames of one of a backup's volumes, from this offset on.
    fn read(&self, repository: &str, member: VolumeId, offset: u64) -> Result<FrameStream>;

    /// Ends the backups that this process runs of the volume.
    fn interrupt(&self, _volume: VolumeId) {}
}

/// This says what a caller can do about a failure that concerns a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackupFault {
    /// Other work is in the way, and will end.
    Busy,
    /// The store cannot be reached, or refuses the call.
    Store,
    NoRepository,
    NotFound,
    NameTaken,
    /// Trying again would not help.
    Refused,
}

impl BackupFault {
    pub fn error(self, why: impl ToString) -> Error {
        Error::Backup { fault: self, why: why.to_string() }
    }
}

impl Engine {
    pub fn repository_names(&self) -> Vec<String> {
        self.repositories.as_ref().map(|all| all.names()).unwrap_or_default()
    }

    /// Returns the repositories if one of them has this name.
    fn repositories_with(&self, name: &str) -> Result<&dyn Repositories> {
        let names = self.repository_names();
        let found = self.repositories.as_deref().filter(|_| names.iter().any(|one| one == name));
        found.ok_or_else(|| {
            let expected = match &names[..] {
                [] => "a backup repository, since this node has none; set RESTIC_REPOSITORY, or \
                       backupRepositories in the settings"
                    .to_owned(),
                _ => format!("a backup repository of this node ({})", names.join(", ")),
            };
            let likely = text::nearest(name, names.iter().map(String::as_str)).map(str::to_owned);
            Error::UnknownRepository(BadValue::new(name, expected).suggesting(likely))
        })
    }

    pub fn require_repository(&self, name: &str) -> Result<()> {
        self.repositories_with(name).map(drop)
    }

    /// Fails if the parameters name a repository that this node lacks.
    pub(crate) fn check_backup_parameters(&self, parameters: &Parameters) -> Result<()> {
        let repository = parameters.backup_repository();
        if parameters.backup_every().is_some() || repository != DEFAULT_REPOSITORY {
            self.require_repository(&repository)?;
        }
        Ok(())
    }

    /// Backs the volumes up at one instant, and returns the backup with whether it is new. It is
    /// idempotent for each name.
    pub fn back_up(&self, request: &BackupRequest, progress: Progress) -> Result<(Backup, bool)> {
        text::check_volume_name(&request.name)?;
        let made = self.repositories_with(&request.repository)?.create(self, request, progress);
        self.note_backup(request, made.as_ref().map(|(backup, _)| backup));
        made
    }

    /// Returns the volumes that `backupEvery` applies to. The others cost only a read of their record.
    pub fn scheduled_volumes(&self) -> Result<Vec<VolumeStatus>> {
        let (mut found, mut table) = (Vec::new(), LazyTable::default());
        for pool in &self.pools.open().available {
            for key in pool.records().keys()? {
                for id in pool.records().ids(key)? {
                    let record = read_record(&**pool, id).ok().flatten();
                    if record.is_some_and(|record| record.backed_up_every().is_some()) {
                        found.extend(self.status_by(id, &mut table).ok());
                    }
                }
            }
        }
        Ok(found)
    }

    /// Lists the backups in a repository, the oldest first.
    pub fn backups(&self, repository: &str) -> Result<Vec<Backup>> {
        self.repositories_with(repository)?.list(repository)
    }

    fn repository_of(&self, id: VolumeId) -> Result<String> {
        let found = self.repository_names().into_iter().find(|name| id.is_in_repository(name));
        let expected = "in a repository of this node; give the repository the name that it had \
                        when the backup was listed";
        found.ok_or_else(|| Error::UnknownRepository(BadValue::new(&id.to_string(), expected)))
    }

    /// Returns the backup that has this id, or a volume with this id.
    pub fn find_backup(&self, id: VolumeId) -> Result<Option<Backup>> {
        Ok(self.backups(&self.repository_of(id)?)?.into_iter().find(|backup| backup.has_id(id)))
    }

    pub fn delete_backup(&self, backup: &Backup) -> Result<()> {
        self.repositories_with(&backup.repository)?.delete(backup)?;
        self.note_deleted_backup(backup);
        Ok(())
    }

    /// Ends this process's backups of a volume that is about to lose its device.
    pub(crate) fn interrupt_backups(&self, id: VolumeId) {
        if let Some(repositories) = &self.repositories
            && !self.is_mounted(id)
        {
            repositories.interrupt(id);
        }
    }
}
