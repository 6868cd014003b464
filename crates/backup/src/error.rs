use holdfast_engine::BackupFault;
use holdfast_host::HostError;
use holdfast_model::versioned::FormatError;
use rustic_core::RusticError;

pub type Result<T> = std::result::Result<T, Error>;

/// No message has a secret in it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setting(String),
    #[error(
        "the store at {location} failed; check that it runs, has the bucket and has room, and that the keys are right: {cause}"
    )]
    Store { location: String, cause: String },
    #[error("there is no repository at {0}; check RESTIC_REPOSITORY, or make the first backup")]
    NoRepository(String),
    #[error("{0} has a repository's data but not its file `config`; bring that file back")]
    ConfigMissing(String),
    #[error("the password does not open the repository at {0}; check RESTIC_PASSWORD")]
    WrongPassword(String),
    #[error("the repository is locked by {0}; try again when that has ended")]
    Locked(String),
    #[error("the lock on the repository could not be kept; check the store, and try again")]
    LockLost,
    #[error("a backup named {0:?} exists, of other volumes; choose another name")]
    NameTaken(String),
    #[error("the repository no longer has the backup")]
    NotFound,
    #[error("the repository is damaged; run `holdfast backup check`, and use another backup: {0}")]
    Damaged(String),
    #[error("the backup came out incomplete, and was not saved; run `holdfast backup check`")]
    Incomplete,
    #[error("the backup's manifest {0}")]
    Manifest(#[from] FormatError),
    #[error("the backup's own process {0}; try again")]
    Worker(String),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Engine(#[from] holdfast_engine::Error),
}

impl From<Box<RusticError>> for Error {
    fn from(error: Box<RusticError>) -> Self {
        Self::Damaged(error.display_log().trim_start_matches("Error: ").replace('\n', " "))
    }
}

impl From<Error> for holdfast_engine::Error {
    fn from(error: Error) -> Self {
        let fault = match error {
            Error::Engine(error) => return error,
            Error::Locked(_) => BackupFault::Busy,
            Error::Store { .. } | Error::LockLost | Error::Worker(_) => BackupFault::Store,
            Error::NoRepository(_) => BackupFault::NoRepository,
            Error::NameTaken(_) => BackupFault::NameTaken,
            Error::NotFound => BackupFault::NotFound,
            _ => BackupFault::Refused,
        };
        fault.error(error)
    }
}
