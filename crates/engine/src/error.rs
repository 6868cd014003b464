use std::path::PathBuf;
use std::sync::Arc;

use holdfast_host::HostError;
use holdfast_host::cgroup::Unfit;
use holdfast_model::parameters::ParameterError;
use holdfast_model::text::{BadValue, size};
use holdfast_model::{Filesystem, IllegalTransition, Provisioning, VolumeId, WrongAccess};
use holdfast_pools::{PoolError, Sickness, Unsuitable};

use crate::mounts::{OptionError, Unreachable};
use crate::stack::Holders;
use crate::transfer::Outrun;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // The request is at fault.
    #[error(transparent)]
    BadValue(#[from] BadValue),
    #[error(transparent)]
    Parameter(#[from] ParameterError),
    #[error(transparent)]
    MountOption(#[from] OptionError),
    #[error("cannot mount at {path:?}: {problem}")]
    BadPath { path: PathBuf, problem: &'static str },
    #[error(transparent)]
    UnknownPool(BadValue),
    #[error(transparent)]
    UnknownRepository(BadValue),
    #[error(
        "the size would be {}, which is over the request's limit of {}; raise the limit",
        size::exact(*.size_bytes), size::exact(*.limit_bytes)
    )]
    OverLimit { size_bytes: u64, limit_bytes: u64 },
    #[error("the volume already has {}, and volumes cannot shrink", size::exact(*.size_bytes))]
    CannotShrink { size_bytes: u64 },
    #[error("the source has {}; ask for at least that", size::exact(*.size_bytes))]
    SmallerThanSource { size_bytes: u64 },
    #[error("a volume in this pool has at most {}; ask for less", size::rough(*.max_bytes))]
    TooLarge { max_bytes: u64 },
    #[error("the volume has {}; expand it before its filesystem", size::exact(*.size_bytes))]
    NotExpanded { size_bytes: u64 },
    #[error(transparent)]
    WrongAccess(#[from] WrongAccess),

    // The volume is not in the state that the call needs.
    #[error("there is no volume {0:?} in this node's pools")]
    NotFound(String),
    #[error("there is no snapshot {0:?} in this node's pools")]
    NoSnapshot(String),
    #[error("a snapshot named {0:?} exists, of another volume; choose another name")]
    SnapshotExists(String),
    #[error("its data is being copied: {} of {}", size::rough(*.copied_bytes), size::rough(*.size_bytes))]
    Filling { copied_bytes: u64, size_bytes: u64 },
    #[error(
        "the volume cannot be copied while it is in use, since {0}; try again when it is quieter, \
         or stop its workload first"
    )]
    CannotCopyInUse(Outrun),
    #[error("{node} cannot send the source: {why}")]
    SourceRefused { node: String, why: String, is_passing: bool },
    #[error("the volume was deleted; `holdfast volume undelete {0}` brings it back")]
    Quarantined(VolumeId),
    #[error("{name:?} names several volumes; give one of their ids: {}", list(.ids))]
    Ambiguous { name: String, ids: Vec<VolumeId> },
    #[error(
        "{id} is the id of one volume or snapshot and the name of another; give the first one's \
         name, or the second one's id, {named}"
    )]
    IdIsAlsoAName { id: VolumeId, named: VolumeId },
    #[error("a volume named {name:?} exists, with another {difference}; choose another name")]
    AlreadyExists { name: String, difference: String },
    #[error("the name {name:?} now belongs to the volume {holder}; give another with --as")]
    NameTaken { name: String, holder: VolumeId },
    #[error("the volume is moving to another node; try again when it has")]
    Moving,
    #[error(
        "this is the standby of a volume on another node; use the volume there, or promote the \
         standby if that node is lost"
    )]
    Standby,
    #[error("this is the journal of a standby, and goes only with it; set standbyEvery to off")]
    Journal,
    #[error("{why}")]
    StandbyFailed { why: String, is_node_specific: bool },
    #[error("the volume's owner has changed meanwhile; try again")]
    OwnershipChanged,
    #[error(
        "this node's copy is newer than the volume's recorded owner; try again. If this stays, the \
         record was restored from a backup: on Kubernetes, run `kubectl holdfast adopt`"
    )]
    OwnerOutOfDate,
    #[error("the volume is not in quarantine, and stays as it is; check its id")]
    NotQuarantined,
    #[error(
        "the controller keeps track of which node has this volume, and has not confirmed this one; use it through its claim"
    )]
    OwnerNotConfirmed,
    #[error("the copy broke off ({0}); try again")]
    CopyBroken(&'static str),
    #[error("what was read back is not what the source read; check this node's disk")]
    CopyDiffers,
    #[error("another call is working on the volume; try again")]
    Busy,
    #[error(
        "the volume's filesystem is frozen; let the backup that froze it finish, or run \
         `fsfreeze --unfreeze` on it, and try again"
    )]
    Frozen,
    #[error("the volume's device is read-only; unmount the volume everywhere first")]
    DeviceReadOnly,
    #[error("the volume is in use: {0}. Unmount it there, or end those processes, and try again")]
    InUse(Holders),
    #[error(
        "the volume was mounted at {path:?}, and may still be, out of this process's sight. \
         If nothing uses it, run `holdfast volume unmount {id}` with that path, and try again"
    )]
    MaybeMounted { id: VolumeId, path: PathBuf },
    #[error("the volume is still published at {0:?}; unpublish it first")]
    StillPublished(PathBuf),
    #[error("the volume is published at {0:?}, and the access mode allows one user; end that one")]
    Exclusive(PathBuf),
    #[error("something else is mounted at {0:?}; unmount it, or choose another path")]
    PathTaken(PathBuf),
    #[error("the volume is mounted at {0:?} with other options; unmount it first")]
    MountedDifferently(PathBuf),
    #[error("{0:?} does not hold this volume, so nothing was published; unmount what is there")]
    StageNotProven(PathBuf),
    #[error("{0:?} is staged read-only; stage it again without the option ro")]
    StagedReadOnly(PathBuf),
    #[error("the filesystem is already mounted without {0:?}; unmount it everywhere first")]
    OptionsFixed(String),
    #[error("the volume is not mounted at {0:?}")]
    NotMountedAt(PathBuf),
    #[error(
        "{0:?} is a recursive bind inside the volume, and unmounting it would unmount its \
         source's mounts too; run `mount --make-rprivate` on it, then try again"
    )]
    EntangledMount(PathBuf),

    // The call is about a group snapshot.
    #[error(transparent)]
    BadGroup(#[from] holdfast_model::BadGroup),
    #[error("there is no group snapshot {0:?} in this node's pools")]
    NoGroup(String),
    #[error("{name:?} names several group snapshots; give one of their ids: {}", list(.ids))]
    AmbiguousGroup { name: String, ids: Vec<VolumeId> },
    #[error("a group snapshot named {0:?} exists, of other volumes; choose another name")]
    GroupExists(String),
    #[error(
        "a member would be named {0:?}, and a snapshot of that name exists; choose another name \
         for the group"
    )]
    MemberNameTaken(String),
    #[error("{name:?} is a member of the group snapshot {group:?}; choose another name")]
    NameOfMember { name: String, group: String },
    #[error(
        "the snapshot is a member of the group snapshot {0:?}, and cannot be deleted alone; \
         delete the group, as `holdfast snapshot delete-group` does"
    )]
    MemberOfGroup(String),
    #[error(
        "the group snapshot {group:?} has lost its member {member}; bring back that member's \
         pool or files, or delete the group"
    )]
    MemberMissing { group: String, member: VolumeId },

    // The call is about encryption.
    #[error(transparent)]
    BadPassphrase(#[from] holdfast_model::BadPassphrase),
    #[error(
        "the volume is encrypted, and no passphrase was given; give it as the key `passphrase` of \
         the volume's CSI secret, or with --passphrase-file"
    )]
    NoPassphrase,
    #[error("the passphrase does not open the volume, and nothing was changed; give the right one")]
    WrongPassphrase,
    #[error(
        "the volume is not encrypted, so it has no passphrase; create one with encryption=luks"
    )]
    NotEncrypted,
    #[error(
        "the encrypted volume has never been mounted, so it has no key yet and cannot be copied; \
         mount it once"
    )]
    NoKeyYet,
    #[error(
        "a copy has the same bytes as its source, so it needs encryption={}, as the source has; to \
         change that, copy the files to a new volume",
        if *.source_is_encrypted { "luks" } else { "none" }
    )]
    EncryptionDiffers { source_is_encrypted: bool },
    #[error(
        "this node cannot open encrypted volumes ({0}); it needs cryptsetup, and the kernel modules \
         dm_mod and dm_crypt"
    )]
    CannotEncrypt(String),
    #[error(
        "the volume should begin with a LUKS2 header, and none could be read; it was not replaced. \
         Check the disk, or restore the volume from a backup"
    )]
    HeaderMissing,

    // The call is about a backup.
    #[error("{why}")]
    Backup { fault: crate::BackupFault, why: String },

    // The node cannot do it.
    #[error(transparent)]
    Unsuitable(#[from] Unsuitable),
    #[error(
        "the pool {pool} has room for {}, and this needs {}; ask for less, delete or purge \
         volumes, or lower the pool's reserve{}",
        size::rough(*.available_bytes), size::rough(*.needed_bytes),
        if *.provisioning == Provisioning::Thin { ", or raise its overcommit" } else { "" }
    )]
    NoSpace { pool: String, needed_bytes: u64, available_bytes: u64, provisioning: Provisioning },
    #[error("the pool {pool} is unavailable: {cause}")]
    PoolUnavailable { pool: String, cause: Arc<PoolError> },
    #[error(
        "this node cannot enforce I/O limits: no cgroup is configured for them; set --io-cgroup \
         to a cgroup v2 directory above the workloads, or make the limits unlimited"
    )]
    NoIoCgroup,
    #[error("this node cannot enforce I/O limits: the cgroup {cgroup:?} {reason}")]
    UnfitIoCgroup { cgroup: PathBuf, reason: Unfit },
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    #[error(
        "ext4 grows while mounted only with the capability CAP_SYS_RESOURCE, which this process \
         lacks; grant it, or unmount the volume and it will grow at its next mount"
    )]
    CannotGrowMounted,
    #[error(
        "the workload has mounted {0} from its raw volume, and a fence stops only ext4 and XFS; \
         stop the workload by hand"
    )]
    CannotFence(String),
    #[error(
        "the filesystem's check was killed, most likely for lack of memory; raise the agent's \
         memory limit, and try again: {0}"
    )]
    CheckKilled(HostError),

    // The volume is damaged. Nothing was changed.
    #[error("the record of the volume {id} cannot be used: {cause}")]
    BadRecord { id: VolumeId, cause: PoolError },
    #[error("the volume {0} has storage but no record; restore the record from a backup")]
    RecordMissing(VolumeId),
    #[error("the volume's storage is missing from the pool {0}; restore it, or delete the volume")]
    StorageMissing(String),
    #[error("the volume's storage has {actual} bytes, not {expected}; restore it from a backup")]
    StorageShort { actual: u64, expected: u64 },
    #[error(
        "the volume should hold {0}, and no such filesystem was found; it was not formatted. \
         Check the disk, or restore the volume from a backup"
    )]
    FilesystemMissing(Filesystem),
    #[error(
        "the storage holds data where the record says that nothing was written, so it was left \
         as it is; the record is probably older than the data, so restore a newer one"
    )]
    UnexpectedData,
    #[error("the filesystem met an error and takes no more writes; unmount it everywhere first")]
    FilesystemStopped,
    #[error(
        "the filesystem needs repair by hand ({cause}); take a snapshot, run `{tool}` on {storage}, \
         and mount the volume again"
    )]
    NeedsRepair { tool: &'static str, storage: String, cause: String },

    #[error("the change is recorded but not finished, and a retry will finish it: {0}")]
    Unfinished(Box<Error>),
    #[error(transparent)]
    IllegalTransition(#[from] IllegalTransition),
    #[error(transparent)]
    Pool(PoolError),
    #[error(transparent)]
    Host(#[from] HostError),
}

impl From<PoolError> for Error {
    fn from(error: PoolError) -> Self {
        match error {
            PoolError::Host(error) => Self::Host(error),
            PoolError::Unsuitable(why) => Self::Unsuitable(why),
            PoolError::Busy | PoolError::BeingCopied => Self::Busy,
            PoolError::StorageMissing { pool } => Self::StorageMissing(pool),
            PoolError::NoSpace { pool, needed_bytes, available_bytes, provisioning } => {
                Self::NoSpace { pool, needed_bytes, available_bytes, provisioning }
            }
            error => Self::Pool(error),
        }
    }
}

impl Error {
    /// Returns whether the cause is a frozen or hung pool.
    pub fn is_stalled_pool(&self) -> bool {
        matches!(self, Self::PoolUnavailable { cause, .. } if cause.blocks_writes())
    }

    /// Returns whether a pool's filesystem has no bytes or no inodes left.
    pub fn is_full_filesystem(&self) -> bool {
        match self {
            Self::Host(cause) => cause.is_out_of_space(),
            Self::PoolUnavailable { cause, .. } => {
                matches!(**cause, PoolError::Sick(Sickness::NoInodes(_)))
            }
            _ => false,
        }
    }
}

fn list(ids: &[VolumeId]) -> String {
    ids.iter().map(VolumeId::to_string).collect::<Vec<_>>().join(", ")
}
