//! [`Record::apply`] is the only function through which a record changes.
//!
//! ```text
//! Creating -> Ready <-> Sealed              Ready, Sealed <-> Quarantined
//! Creating -> Filling -> Ready              a complete copy -> Superseded, and so to a new id
//! Creating -> Incoming -> Ready             Creating -> Journal
//! Creating, Sealed -> Standby -> Ready      any other state -> Deleting
//! ```

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::parameters::{Key, Parameters};
use crate::{
    Access, BackupVolume, Commit, Contents, HEADER_BYTES, Quarantine, Record, Standby,
    StandbyChange, State, VolumeId,
};

/// A restored or cloned volume takes these properties from its source.
#[derive(Clone, Copy, Debug)]
pub struct Inherited {
    pub access: Access,
    pub contents: Contents,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    /// The new volume's own parameters must agree with this.
    pub is_encrypted: bool,
}

impl Inherited {
    pub fn of(source: &Record) -> Self {
        let Record { access, contents, size_bytes, sector_bytes, .. } = *source;
        let is_encrypted = source.parameters.is_encrypted();
        Self { access, contents, size_bytes, sector_bytes, is_encrypted }
    }

    pub fn of_backup(source: &BackupVolume) -> Self {
        let BackupVolume { access, contents, size_bytes, sector_bytes, .. } = *source;
        let encryption = source.parameters.get(&Key::Encryption.to_string());
        let is_encrypted = encryption.is_some_and(|value| value != "none");
        Self { access, contents, size_bytes, sector_bytes, is_encrypted }
    }

    /// Returns the size that the source's user sees.
    pub fn usable_bytes(&self) -> u64 {
        self.size_bytes.saturating_sub(if self.is_encrypted { HEADER_BYTES } else { 0 })
    }
}

#[derive(Clone, Debug)]
pub enum Change {
    /// The pool has allocated this many bytes, for a copy that begins in this state.
    Allocated(u64, State),
    /// The copy from a source begins. A snapshot's record already has its source's properties.
    BeginFill(Option<Inherited>),
    /// This many bytes of a copy are synced and verified.
    Copied(u64),
    /// The copy is complete, with this size. A snapshot also records the instant that it shows.
    Filled(u64, SystemTime),
    /// The claim has taken a provisional volume.
    Confirm,
    /// The volume now belongs to the workload with these names.
    Assign(BTreeMap<String, String>),

    BeginFormat,
    /// The filesystem was made or grown, and now fills the volume.
    FilesystemSized,
    /// A block volume is about to be handed out for the first time.
    MarkRaw,
    BeginGrowth(u64),
    /// The growth has ended at this size, which is the old one if it failed.
    EndGrowth(u64),
    BeginModify(Parameters),
    EndModify,
    /// The orchestrator has these values of `lostAfter` and `fenceAfter`.
    SetTimeouts(Parameters),

    Seal,
    /// The source of a move or of a standby has these contents and parameters.
    SourceDescribed(Contents, Parameters),
    /// An open-ended replica now has all of its sealed source, which has this size.
    CaughtUp(u64),
    Standby(StandbyChange),
    /// The orchestrator still names this standby, at this epoch.
    RenewStandby(u64),
    /// The source of a move to its standby becomes the standby at this epoch.
    BecomeStandby(u64, Commit),
    /// The orchestrator names this copy as the current one, at this epoch.
    Promote(u64),
    /// The copy is about to get this id, under its old name or a new one.
    Supersede(VolumeId, String, BTreeMap<String, String>),
    Quarantine(Quarantine),
    Undelete,
    Delete,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("a bug in Holdfast was stopped before it changed the volume ({0}); please report it")]
pub struct IllegalTransition(String);

impl Record {
    /// Returns the record as it is after the change.
    pub fn apply(&self, change: Change) -> Result<Self, IllegalTransition> {
        if !self.allows(&change) {
            return Err(IllegalTransition(format!("{change:?} in the state {:?}", self.state)));
        }
        let mut next = self.clone();
        match change {
            Change::Allocated(size_bytes, state) => {
                // The space of a blank volume would not be wiped.
                let contents = if state == State::Journal { Contents::Raw } else { self.contents };
                next = Self { size_bytes, state, contents, ..next };
            }
            Change::Standby(change) => {
                if let Some(standby) = self.standby().and_then(|now| now.apply(&change)) {
                    next.state = State::Standby(standby);
                }
            }
            Change::RenewStandby(epoch) => next.epoch = epoch,
            Change::BecomeStandby(epoch, commit) => {
                let state = State::Standby(Standby { commit: Some(commit), pending: None });
                next = Self { state, epoch, ..next };
            }
            Change::BeginFill(inherited) => {
                if let Some(Inherited { access, contents, size_bytes, sector_bytes, .. }) =
                    inherited
                {
                    next = Self { access, contents, size_bytes, sector_bytes, ..next };
                }
                next.state = State::Filling { copied_bytes: 0 };
            }
            Change::Copied(copied_bytes) => match &mut next.state {
                State::Incoming(incoming) => incoming.copied_bytes = copied_bytes,
                state => *state = State::Filling { copied_bytes },
            },
            Change::Filled(size_bytes, taken_at) => {
                let created_at = if self.is_snapshot { taken_at } else { self.created_at };
                next = Self { state: State::Ready, size_bytes, created_at, ..next };
            }
            Change::Confirm => next.provisional = false,
            Change::Assign(workload) => next.workload = workload,
            Change::BeginFormat => next.contents = Contents::Blank { format_begun: true },
            Change::FilesystemSized => {
                next.contents = Contents::Filesystem { size_bytes: self.size_bytes };
            }
            Change::MarkRaw => next.contents = Contents::Raw,
            Change::BeginGrowth(size_bytes) => next.growing_to_bytes = Some(size_bytes),
            Change::EndGrowth(size_bytes) => {
                next = Self { size_bytes, growing_to_bytes: None, ..next };
            }
            Change::BeginModify(parameters) => next.changing_to = Some(parameters),
            Change::EndModify => next.parameters = next.changing_to.take().unwrap_or_default(),
            Change::SetTimeouts(given) => next.parameters = self.parameters.overlaid_with(&given),
            Change::Seal => next = Self { state: State::Sealed, is_tracked: true, ..next },
            Change::SourceDescribed(contents, parameters) => {
                next = Self { contents, parameters, ..next };
            }
            Change::CaughtUp(size_bytes) => {
                if let State::Incoming(incoming) = &mut next.state {
                    (incoming.copied_bytes, incoming.total_bytes) = (size_bytes, size_bytes);
                }
            }
            Change::Promote(epoch) => {
                // A durability volume moves only from a sealed copy, so one that is ready is
                // current, and can be mounted without the controller.
                let is_tracked = self.parameters.is_availability();
                next = Self { state: State::Ready, epoch, is_tracked, ..next };
            }
            Change::Supersede(kept_as, name, workload) => {
                next = Self { state: State::Superseded { kept_as }, name, workload, ..next };
            }
            Change::Quarantine(quarantine) => {
                // Only a new epoch ends a seal, so a sealed volume stays tracked.
                next.is_tracked = self.state == State::Sealed;
                next.state = State::Quarantined(quarantine);
                // Whoever undeletes it means to keep it.
                next.provisional = false;
            }
            Change::Undelete if self.is_tracked => next.state = State::Sealed,
            Change::Undelete => next.state = State::Ready,
            Change::Delete => next.state = State::Deleting,
        }
        Ok(next)
    }

    fn allows(&self, change: &Change) -> bool {
        use State::{Creating, Filling, Incoming, Quarantined, Ready, Sealed, Superseded};
        let has_filesystem = self.access != Access::Block;
        match (change, &self.state) {
            (Change::Delete, state) => !matches!(state, Superseded { .. }),
            (Change::BeginFill(source), Creating) => {
                source.is_none_or(|source| source.is_encrypted == self.parameters.is_encrypted())
            }
            (Change::Copied(bytes), Filling { copied_bytes }) => bytes >= copied_bytes,
            (Change::Filled(bytes, _), Filling { .. }) => *bytes >= self.size_bytes,
            // Nothing else ever happens to a snapshot.
            _ if self.is_snapshot => false,
            (Change::Allocated(bytes, first), Creating) => {
                let may_begin_so = match first {
                    Ready | Incoming(_) => true,
                    State::Standby(standby) => *standby == Standby::default(),
                    State::Journal => !has_filesystem,
                    _ => false,
                };
                may_begin_so && *bytes >= self.size_bytes
            }

            (Change::BeginFormat, Ready) => {
                (has_filesystem || self.parameters.is_encrypted()) && self.is_blank()
            }
            (Change::FilesystemSized, Ready) => has_filesystem && !self.was_never_written(),
            (Change::MarkRaw, Ready) => {
                let lacks_header = self.parameters.is_encrypted() && self.was_never_written();
                !has_filesystem && !lacks_header
            }
            (
                Change::BeginGrowth(bytes) | Change::EndGrowth(bytes),
                Ready | State::Standby(_) | State::Journal,
            ) => *bytes >= self.size_bytes,
            (Change::EndModify, Ready) => self.changing_to.is_some(),
            (Change::Confirm | Change::Assign(_) | Change::Seal, Ready) => true,
            (Change::BeginModify(_) | Change::SetTimeouts(_), Ready) => true,

            (Change::SourceDescribed(..), Incoming(incoming)) => !incoming.is_complete(),
            (Change::CaughtUp(bytes), Incoming(incoming)) => {
                incoming.is_open_ended() && (1..=self.size_bytes).contains(bytes)
            }
            (Change::Copied(bytes), Incoming(incoming)) if incoming.is_open_ended() => {
                (incoming.copied_bytes..=self.size_bytes).contains(bytes)
            }
            (Change::Copied(bytes), Incoming(incoming)) => {
                (incoming.copied_bytes..=incoming.total_bytes).contains(bytes)
            }
            (Change::SourceDescribed(contents, _), State::Standby(_)) => {
                !matches!(contents, Contents::Blank { .. })
            }
            (Change::Standby(change), State::Standby(standby)) => {
                !self.is_blank() && standby.apply(change).is_some()
            }
            (Change::RenewStandby(epoch), State::Standby(_)) => *epoch >= self.epoch,
            (Change::BecomeStandby(epoch, _), Sealed) => *epoch > self.epoch && !self.is_blank(),
            (Change::Promote(epoch), State::Standby(standby)) => {
                standby.is_whole() && *epoch > self.epoch
            }
            (Change::Supersede(..), State::Standby(standby)) => standby.is_whole(),
            // A partial copy is never kept, and never becomes the volume.
            (_, Incoming(incoming)) if !incoming.is_complete() => false,
            (Change::Promote(epoch), Ready | Incoming(_)) => *epoch >= self.epoch,
            (Change::Promote(epoch), Sealed) => *epoch > self.epoch,
            (Change::Supersede(..), Ready | Sealed | Incoming(_) | Quarantined(_)) => true,
            (Change::Quarantine(_), Ready | Sealed) | (Change::Undelete, Quarantined(_)) => true,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use holdfast_test_support::Rng;
    use uuid::Uuid;

    use super::*;
    use crate::{
        CommitId, CreateRequest, IncomingReplica, JournalIndex, NameKey, SizeRange, WantedAccess,
        may_mount, stored,
    };

    fn new_record(rng: &mut Rng) -> Record {
        let request = CreateRequest {
            name: "v".into(),
            size: SizeRange::default(),
            access: if rng.bool() { WantedAccess::Block } else { WantedAccess::Filesystem(None) },
            parameters: Parameters::default(),
            source: None,
        };
        let id = VolumeId::new(NameKey::of("v"), Uuid::nil());
        Record {
            created_at: SystemTime::UNIX_EPOCH,
            is_snapshot: rng.u8(..8) == 0,
            ..request.new_record(id, 2, 512)
        }
    }

    fn any_change(rng: &mut Rng, record: &Record) -> Change {
        let (number, time) =
            (rng.u64(..5), humantime::parse_rfc3339("2026-01-02T03:04:05Z").unwrap());
        let total_bytes = [0, 1, 2, IncomingReplica::OPEN_ENDED][rng.usize(..4)];
        let incoming = IncomingReplica { attempt: 1, copied_bytes: 0, total_bytes };
        let parameters = Parameters::parse([("lostAfter", "9s")]).unwrap();
        let (access, sector_bytes) = (record.access, 4096);
        let contents = match access {
            Access::Block => Contents::Raw,
            Access::Filesystem(_) => Contents::Filesystem { size_bytes: 1 },
        };
        let inherited =
            Inherited { access, contents, size_bytes: 3, sector_bytes, is_encrypted: false };
        let first = [
            State::Ready,
            State::Ready,
            State::Incoming(incoming),
            State::Standby(Standby::default()),
            State::Journal,
        ];
        let commit = Commit {
            id: CommitId { series: 7, number },
            instant: time,
            size_bytes: 2,
            members: vec![record.id],
            sealed_at: rng.bool().then_some(number),
        };
        let index = JournalIndex { slots: number, zero_ranges: 1, checksum: 9 };
        let changes = [
            Change::Allocated(number, first[rng.usize(..5)].clone()),
            Change::Standby(StandbyChange::Prepare(commit.clone(), rng.bool().then_some(index))),
            Change::Standby(if rng.bool() { StandbyChange::Decide } else { StandbyChange::Abort }),
            Change::Standby(if rng.bool() {
                StandbyChange::Applied
            } else {
                StandbyChange::Damaged
            }),
            Change::RenewStandby(number),
            Change::BecomeStandby(number, commit),
            Change::BeginFill(Some(inherited)),
            Change::Copied(number),
            Change::Filled(number, time),
            Change::Confirm,
            Change::Assign([("pvc/name".into(), "c".into())].into()),
            Change::BeginFormat,
            Change::FilesystemSized,
            Change::MarkRaw,
            Change::BeginGrowth(number),
            Change::EndGrowth(number),
            Change::BeginModify(parameters.clone()),
            Change::EndModify,
            Change::SetTimeouts(parameters.clone()),
            Change::Seal,
            Change::SourceDescribed(contents, parameters),
            Change::CaughtUp(number),
            Change::Promote(number),
            Change::Quarantine(Quarantine { since: time, until: time, reason: "r".into() }),
            Change::Undelete,
            Change::Supersede(record.id, "w".into(), BTreeMap::new()),
            Change::Delete,
        ];
        // The last two end a record's life, so they are rarer.
        let choices = changes.len().saturating_sub(if rng.u8(..16) == 0 { 0 } else { 2 });
        changes[rng.usize(..choices)].clone()
    }

    /// Calls `check` for each step of many random histories, and asserts that every change
    /// occurred.
    fn for_each_step(mut check: impl FnMut(&Record, &Record)) {
        let (mut rng, mut kinds) = (holdfast_test_support::chance(1), HashSet::new());
        for _ in 0..holdfast_test_support::size(300, 30_000) {
            let mut record = new_record(&mut rng);
            for _ in 0..100 {
                let change = any_change(&mut rng, &record);
                let kind = std::mem::discriminant(&change);
                if let Ok(next) = record.apply(change) {
                    check(&record, &next);
                    kinds.insert(kind);
                    record = next;
                }
            }
        }
        assert_eq!(kinds.len(), 25);
    }

    #[test]
    fn promise_1_a_volume_that_has_held_data_is_never_blank_again() {
        for_each_step(|before, after| assert!(before.is_blank() || !after.is_blank(), "{after:?}"));
    }

    #[test]
    fn promise_5_half_of_a_copy_is_only_continued_or_deleted() {
        for_each_step(|before, after| {
            if matches!(before.state, State::Incoming(incoming) if !incoming.is_complete()) {
                assert!(matches!(after.state, State::Incoming(_) | State::Deleting), "{after:?}");
            }
        });
    }

    #[test]
    fn promise_5_a_standby_is_kept_or_promoted_only_while_it_shows_one_instant() {
        for_each_step(|before, after| {
            if before.standby().is_some_and(|standby| !standby.is_whole()) {
                assert!(matches!(after.state, State::Standby(_) | State::Deleting), "{after:?}");
            }
        });
    }

    #[test]
    fn promise_5_a_sealed_copy_is_never_mounted_at_the_epoch_of_its_seal() {
        let mut seal = None;
        for_each_step(|_, after| {
            if after.state == State::Sealed {
                seal = Some((after.id, after.epoch));
            }
            if let Some((_, epoch)) = seal.filter(|(id, _)| *id == after.id) {
                assert!(!may_mount(after.epoch, &after.state, Some(epoch)), "{after:?}");
            }
        });
    }

    #[test]
    fn sizes_and_epochs_never_fall_and_an_ended_life_stays_ended() {
        for_each_step(|before, after| {
            assert!(after.size_bytes >= before.size_bytes && after.epoch >= before.epoch);
            assert_eq!((after.id, after.is_snapshot), (before.id, before.is_snapshot));
            if matches!(before.state, State::Deleting | State::Superseded { .. }) {
                assert_eq!(after, before);
            }
        });
    }

    #[test]
    fn a_finished_snapshot_is_only_ever_deleted() {
        for_each_step(|before, after| {
            if before.is_snapshot && before.state == State::Ready {
                assert_eq!(*after, Record { state: State::Deleting, ..before.clone() });
            }
        });
    }

    #[test]
    fn every_record_that_can_arise_is_stored_in_the_oldest_format_and_read_back_whole() {
        for_each_step(|_, after| {
            let bytes = stored::encode(after).unwrap();
            let is_new = matches!(after.state, State::Standby(_) | State::Journal);
            let start = format!("{{\n  \"format\": {},", if is_new { 5 } else { 1 });
            assert!(bytes.starts_with(start.as_bytes()));
            assert_eq!(stored::decode(after.id, &bytes).unwrap(), *after);
        });
    }
}
