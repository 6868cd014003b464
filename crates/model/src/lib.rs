//! This crate defines what Holdfast knows about a volume, and the rules by which that may change.
//!
//! This crate does no I/O, so its tests need no root. Every change of a [`Record`] goes through
//! [`Record::apply`], which refuses an illegal transition. [`Ownership::replica_role`] decides which
//! copy of a volume is the current one.
//!
//! | Module | Job |
//! | --- | --- |
//! | `id` | It defines volume ids and name keys. |
//! | `record`, `transition` | They define a volume's record, and its legal changes. |
//! | `group` | It describes a group snapshot. |
//! | `backup` | It describes a backup. |
//! | `encryption` | It defines passphrases, and the size of a LUKS header. |
//! | `standby` | It describes a standby copy and its commits. |
//! | `stored`, `versioned` | They define the record's format on disk, and format numbers. |
//! | `ownership`, `replica` | They decide which copy is current, and describe a node's copy. |
//! | `request`, `access` | They define a create request, and block or filesystem access. |
//! | `parameters`, `settings` | They parse and check parameters, and give them types. |
//! | `text`, `state_name` | They parse and print sizes, durations, times, names and states. |

mod access;
mod backup;
mod encryption;
mod group;
mod id;
mod ownership;
pub mod parameters;
mod record;
mod replica;
mod request;
mod settings;
mod standby;
pub mod state_name;
pub mod stored;
pub mod text;
mod transition;
pub mod versioned;

pub use access::{Access, Filesystem, WantedAccess, WrongAccess};
pub use backup::{Backup, BackupKind, BackupRequest, BackupVolume};
pub use encryption::{BadPassphrase, HEADER_BYTES, MAX_PASSPHRASE_BYTES, Passphrase, Passphrases};
pub use group::{BadGroup, Group, MAX_GROUP_MEMBERS, joined};
pub use id::{NameKey, VolumeId};
pub use ownership::{IncomingReplica, Ownership, ReplicaRole, may_mount};
pub use record::{Contents, Quarantine, Record, Source, State};
pub use replica::{Description, ReplicaStatus};
pub use request::{CreateRequest, SizeRange};
pub use settings::{IoLimits, Provisioning, Root, VolumeLayout};
pub use standby::{
    Commit, CommitId, JournalIndex, PendingCommit, Standby, StandbyChange, max_journal_bytes,
    usual_journal_bytes,
};
pub use transition::{Change, IllegalTransition, Inherited};

/// A volume goes to this pool if it names none.
pub const DEFAULT_POOL: &str = "default";

/// A backup goes to this repository if it names none.
pub const DEFAULT_REPOSITORY: &str = "default";
