//! A record holds all that is known of a volume or a snapshot.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use crate::parameters::Parameters;
use crate::{Access, Group, IncomingReplica, NameKey, Standby, VolumeId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub id: VolumeId,
    pub name: String,
    pub created_at: SystemTime,
    pub state: State,
    /// This is the size of the storage, which includes the header of an encrypted volume.
    pub size_bytes: u64,
    pub sector_bytes: u32,
    pub access: Access,
    pub contents: Contents,
    pub parameters: Parameters,
    /// The original parameters are kept, so that a late retry of the create call is recognised
    /// after a change.
    pub created_with: Parameters,
    /// These are the orchestrator's names for the claim.
    pub workload: BTreeMap<String, String>,
    /// This copy was last the current one at this epoch.
    pub epoch: u64,
    /// An orchestrator keeps the volume's ownership, and must confirm it before a mount. In
    /// quarantine this holds only for a volume that was sealed.
    pub is_tracked: bool,
    /// The volume is reserved for a claim that is not known to have taken it. The first mount ends
    /// this, so a provisional volume holds nobody's data.
    pub provisional: bool,
    /// Nothing mounts or changes a snapshot, and no call about volumes sees it.
    pub is_snapshot: bool,
    /// The snapshot is a member of this group snapshot.
    pub group: Option<Group>,
    pub source: Option<Source>,
    pub growing_to_bytes: Option<u64>,
    pub changing_to: Option<Parameters>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Nobody has been given the id yet.
    Creating,
    /// The volume is still being created, and is getting its data from its source.
    Filling { copied_bytes: u64 },
    /// The volume can be used.
    Ready,
    /// The volume is the source of a move, and nothing changes it.
    Sealed,
    /// The copy is the target of a move, and is not current yet.
    Incoming(IncomingReplica),
    /// The copy follows a volume on another node, and can take its place.
    Standby(Standby),
    /// The storage holds the changes that a standby has yet to apply.
    Journal,
    /// The copy is getting another id, to enter quarantine or to leave it under a new name.
    Superseded { kept_as: VolumeId },
    /// The volume cannot be mounted, but can be undeleted until its quarantine expires.
    Quarantined(Quarantine),
    /// A delete has begun, and a retry or the sweep will finish it.
    Deleting,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quarantine {
    pub since: SystemTime,
    pub until: SystemTime,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// No workload has ever had the volume. It may be formatted only in this state.
    Blank { format_begun: bool },
    /// `size_bytes` is the size of the storage when the filesystem was last grown.
    Filesystem { size_bytes: u64 },
    /// The volume was handed out as a block device, so it may hold anything.
    Raw,
}

impl Quarantine {
    pub fn starting_now(keep_for: Duration, reason: impl Into<String>) -> Self {
        let since = SystemTime::now();
        Self { since, until: since.checked_add(keep_for).unwrap_or(since), reason: reason.into() }
    }
}

impl State {
    /// Returns whether a create or a delete is under way, or was interrupted.
    pub fn is_unfinished(&self) -> bool {
        matches!(self, Self::Creating | Self::Filling { .. } | Self::Deleting)
    }
}

impl Record {
    /// Returns the parameters that the volume will have when any pending change has finished.
    pub fn intended_parameters(&self) -> &Parameters {
        self.changing_to.as_ref().unwrap_or(&self.parameters)
    }

    /// Returns the size that the volume's user sees.
    pub fn usable_bytes(&self) -> u64 {
        self.size_bytes.saturating_sub(self.parameters.header_bytes())
    }

    pub fn is_blank(&self) -> bool {
        matches!(self.contents, Contents::Blank { .. })
    }

    pub fn standby(&self) -> Option<&Standby> {
        if let State::Standby(standby) = &self.state { Some(standby) } else { None }
    }

    /// Returns how often this copy is to be committed to a standby, if it is. A blank volume has
    /// nothing to protect.
    pub fn protected_every(&self) -> Option<Duration> {
        let is_source = matches!(self.state, State::Ready | State::Sealed) && !self.is_blank();
        self.parameters.standby_every().filter(|_| is_source)
    }

    /// Returns how often this copy is to be backed up, if it is.
    pub fn backed_up_every(&self) -> Option<Duration> {
        let has_data = self.state == State::Ready && !self.is_blank() && !self.provisional;
        self.parameters.backup_every().filter(|_| has_data)
    }

    /// Returns the backup that the volume is being restored from, with how much of it is on disk.
    pub fn restore_progress(&self) -> Option<(VolumeId, u64)> {
        let State::Filling { copied_bytes } = self.state else { return None };
        Some((self.source?.id(), copied_bytes)).filter(|(source, _)| source.is_backup())
    }

    pub fn was_never_written(&self) -> bool {
        self.contents == Contents::Blank { format_begun: false }
    }

    pub fn quarantine_is_over(&self) -> bool {
        matches!(&self.state, State::Quarantined(kept) if kept.until <= SystemTime::now())
    }

    /// Returns the first record of a copy that has an id of its own, and so no owner yet.
    #[must_use]
    pub fn copy_as(&self, id: VolumeId, state: State) -> Self {
        Self { id, state, epoch: 1, is_tracked: false, provisional: false, ..self.clone() }
    }

    /// Returns the first record of a snapshot of this volume.
    #[must_use]
    pub fn snapshot(&self, name: &str, pool: uuid::Uuid) -> Self {
        Self {
            name: name.to_owned(),
            created_at: SystemTime::now(),
            is_snapshot: true,
            group: None,
            source: Some(Source::Volume(self.id)),
            parameters: self.parameters.for_copies(),
            created_with: self.parameters.for_copies(),
            changing_to: None,
            ..self.copy_as(VolumeId::new(NameKey::of_snapshot(name), pool), State::Creating)
        }
    }

    pub fn filesystem_lags(&self) -> bool {
        matches!(self.contents, Contents::Filesystem { size_bytes } if size_bytes < self.size_bytes)
    }
}

/// A source is what a volume or a snapshot was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Snapshot(VolumeId),
    Volume(VolumeId),
}

impl Source {
    pub fn id(self) -> VolumeId {
        let (Self::Snapshot(id) | Self::Volume(id)) = self;
        id
    }
}
