//! This module chooses the gRPC code for each error. Orchestrators act on the code, and the same
//! cause needs a different action in different calls.

use holdfast_engine::{BackupFault, Error};
use holdfast_host::HostError;
use tonic::{Code, Status};

/// A `Kind` is a group of calls that map errors to the same codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Create,
    Delete,
    Expand,
    Modify,
    Mount,
    Unmount,
    Read,
}

#[derive(Debug)]
pub(crate) enum Failure {
    Engine(Error),
    Request(Status),
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Engine(error.into())
    }
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self::Request(Status::new(code, message))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn into_status(self, kind: Kind) -> Status {
        match self {
            Self::Engine(error) => status_of(kind, &error),
            Self::Request(status) => status,
        }
    }
}

pub fn status_of(kind: Kind, error: &Error) -> Status {
    Status::new(code(kind, error), error.to_string())
}

fn code(kind: Kind, error: &Error) -> Code {
    use Error::*;
    match error {
        // INVALID_ARGUMENT promises that nothing changed, so it never follows a side effect.
        Unfinished(cause) => match code(Kind::Read, cause) {
            Code::Internal => Code::Internal,
            Code::Aborted => Code::Aborted,
            _ => Code::FailedPrecondition,
        },

        _ if error.is_full_filesystem() => match kind {
            Kind::Create => Code::ResourceExhausted,
            _ => Code::FailedPrecondition,
        },

        BadValue(_) | Parameter(_) | MountOption(_) | BadPath { .. } | UnknownPool(_) => {
            Code::InvalidArgument
        }
        Host(HostError::MountOptionRefused { .. }) => Code::InvalidArgument,
        OverLimit { .. }
        | SmallerThanSource { .. }
        | CannotShrink { .. }
        | TooLarge { .. }
        | NotExpanded { .. } => Code::OutOfRange,
        WrongAccess { .. } | Unsuitable(_) | NoIoCgroup | UnfitIoCgroup { .. } => match kind {
            Kind::Create | Kind::Expand | Kind::Modify => Code::InvalidArgument,
            Kind::Delete | Kind::Mount | Kind::Unmount | Kind::Read => Code::FailedPrecondition,
        },
        NoSpace { .. } => match kind {
            // RESOURCE_EXHAUSTED would make Kubernetes insist on the size or class that failed.
            Kind::Expand => Code::OutOfRange,
            Kind::Modify => Code::InvalidArgument,
            Kind::Create | Kind::Delete | Kind::Mount | Kind::Unmount | Kind::Read => {
                Code::ResourceExhausted
            }
        },

        BadPassphrase(_) | EncryptionDiffers { .. } => Code::InvalidArgument,
        CannotEncrypt(_) if kind == Kind::Create => Code::ResourceExhausted,
        CannotEncrypt(_) | NoPassphrase | WrongPassphrase | NotEncrypted | NoKeyYet
        | HeaderMissing => Code::FailedPrecondition,

        BadGroup(_) | MemberOfGroup(_) => Code::InvalidArgument,
        NoGroup(_) => Code::NotFound,
        UnknownRepository(_) => match kind {
            Kind::Create | Kind::Modify => Code::InvalidArgument,
            _ => Code::FailedPrecondition,
        },
        Backup { fault, .. } => match fault {
            BackupFault::Busy => Code::Aborted,
            BackupFault::NotFound => Code::NotFound,
            BackupFault::NameTaken => Code::AlreadyExists,
            BackupFault::Store | BackupFault::NoRepository | BackupFault::Refused => {
                Code::FailedPrecondition
            }
        },
        GroupExists(_) | MemberNameTaken(_) | NameOfMember { .. } => Code::AlreadyExists,
        AmbiguousGroup { .. } | MemberMissing { .. } => Code::FailedPrecondition,

        NotFound(_) | NoSnapshot(_) | Quarantined(_) | NotMountedAt(_) => Code::NotFound,
        StorageMissing(_) | RecordMissing(_) => match kind {
            Kind::Create | Kind::Delete | Kind::Unmount => Code::FailedPrecondition,
            Kind::Expand | Kind::Modify | Kind::Mount | Kind::Read => Code::NotFound,
        },
        AlreadyExists { .. }
        | SnapshotExists(_)
        | NameTaken { .. }
        | PathTaken(_)
        | MountedDifferently(_) => Code::AlreadyExists,
        Busy
        | Frozen
        | Moving
        | Filling { .. }
        | SourceRefused { is_passing: true, .. }
        | OwnerOutOfDate
        | OwnershipChanged
        | CopyBroken(_) => Code::Aborted,
        InUse(_) if kind == Kind::Unmount => Code::Unavailable,

        InUse(_)
        | CannotCopyInUse(_)
        | SourceRefused { .. }
        | OwnerNotConfirmed
        | Standby
        | Journal
        | StandbyFailed { .. }
        | MaybeMounted { .. }
        | StillPublished(_)
        | Exclusive(_)
        | StageNotProven(_)
        | StagedReadOnly(_)
        | OptionsFixed(_)
        | EntangledMount(_)
        | Ambiguous { .. }
        | IdIsAlsoAName { .. }
        | DeviceReadOnly
        | NotQuarantined
        | CannotFence(_)
        | CheckKilled(_)
        | PoolUnavailable { .. }
        | Unreachable(_)
        | CannotGrowMounted
        | BadRecord { .. }
        | StorageShort { .. }
        | FilesystemMissing(_)
        | FilesystemStopped
        | UnexpectedData
        | NeedsRepair { .. }
        | Pool(_)
        | Host(HostError::ProgramMissing { .. } | HostError::FreezeEnded { .. }) => {
            Code::FailedPrecondition
        }
        Host(_) | CopyDiffers | IllegalTransition(_) => Code::Internal,
    }
}

#[cfg(test)]
mod tests {
    use holdfast_model::Provisioning;

    use super::*;

    fn no_space() -> Error {
        let provisioning = Provisioning::Thick;
        Error::NoSpace { pool: "p".into(), needed_bytes: 2, available_bytes: 1, provisioning }
    }

    #[test]
    fn lack_of_space_is_the_code_from_which_each_call_can_recover() {
        assert_eq!(code(Kind::Create, &no_space()), Code::ResourceExhausted);
        assert_eq!(code(Kind::Expand, &no_space()), Code::OutOfRange);
        assert_eq!(code(Kind::Modify, &no_space()), Code::InvalidArgument);
    }

    #[test]
    fn a_modify_that_has_begun_never_claims_to_have_changed_nothing() {
        for cause in [no_space(), Error::NoIoCgroup, Error::TooLarge { max_bytes: 1 }] {
            let error = Error::Unfinished(Box::new(cause));
            assert_eq!(code(Kind::Modify, &error), Code::FailedPrecondition);
        }
    }
}
