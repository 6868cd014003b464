//! This module defines a record's format on disk. Its types are separate from [`Record`], so that
//! no change to the code changes the format by accident.

pub mod manifest;
mod standby;

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use self::standby::StoredStandby;
use super::{Access, Contents, Quarantine, Record, State};
use crate::parameters::{Parameters, parse_filesystem};
use crate::versioned::{self, FormatError, Versioned};
use crate::{Group, IncomingReplica, Source, VolumeId};

type Text = BTreeMap<String, String>;

/// A document that names one of these needs a release that knows them.
pub const FORMAT_6_PARAMETERS: [&str; 4] =
    ["backupRepository", "backupEvery", "backupKeep", "encryption"];

impl Versioned for StoredRecord {
    const NEWEST: u64 = 6;

    /// Format 2 adds the parameter `bytesPerInode`, format 3 adds `group`, and format 4 adds the
    /// parameter `onDrain`. Format 5 adds the parameter `standbyEvery`, standbys and journals.
    /// Format 6 adds the parameters of backups and encryption, and backups as sources.
    fn format(&self) -> u64 {
        let has = |key| {
            let mut all =
                [&self.parameters, &self.created_with].into_iter().chain(&self.changing_to);
            all.any(|given| given.contains_key(key))
        };
        if FORMAT_6_PARAMETERS.into_iter().any(has)
            || matches!(self.source, Some(StoredSource::Snapshot(id)) if id.is_backup())
        {
            6
        } else if has("standbyEvery")
            || matches!(self.state, StoredState::Standby(_) | StoredState::Journal)
        {
            5
        } else if has("onDrain") {
            4
        } else if self.group.is_some() {
            3
        } else if self.created_with.contains_key("bytesPerInode") {
            2
        } else {
            1
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct StoredRecord {
    id: VolumeId,
    name: String,
    created_at: String,
    state: StoredState,
    size_bytes: u64,
    sector_bytes: u32,
    access: String,
    contents: StoredContents,
    parameters: Text,
    created_with: Text,
    workload: Text,
    epoch: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    tracked: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    provisional: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    snapshot: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<StoredGroup>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<StoredSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    growing_to_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    changing_to: Option<Text>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum StoredState {
    Creating,
    Filling { copied_bytes: u64 },
    Ready,
    Sealed,
    Incoming { attempt: u32, copied_bytes: u64, total_bytes: u64 },
    Standby(StoredStandby),
    Journal,
    Superseded { kept_as: VolumeId },
    Quarantined { since: String, until: String, reason: String },
    Deleting,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum StoredContents {
    Blank { format_begun: bool },
    Filesystem { size_bytes: u64 },
    Raw,
}

impl From<Contents> for StoredContents {
    fn from(contents: Contents) -> Self {
        match contents {
            Contents::Blank { format_begun } => Self::Blank { format_begun },
            Contents::Filesystem { size_bytes } => Self::Filesystem { size_bytes },
            Contents::Raw => Self::Raw,
        }
    }
}

impl StoredContents {
    fn decode(&self, access: &str) -> Result<(Access, Contents), FormatError> {
        let access = match access {
            "block" => Access::Block,
            name => Access::Filesystem(parse_filesystem(name).map_err(damaged)?),
        };
        let contents = match (self, access) {
            (&Self::Blank { format_begun }, _) => Contents::Blank { format_begun },
            (&Self::Filesystem { size_bytes }, Access::Filesystem(_)) => {
                Contents::Filesystem { size_bytes }
            }
            (Self::Raw, Access::Block) => Contents::Raw,
            _ => return Err(damaged("its contents do not suit its access")),
        };
        Ok((access, contents))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum StoredSource {
    Snapshot(VolumeId),
    Volume(VolumeId),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredGroup {
    id: VolumeId,
    name: String,
    members: Vec<VolumeId>,
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

pub fn encode(record: &Record) -> Result<Vec<u8>, FormatError> {
    versioned::encode(&StoredRecord {
        id: record.id,
        name: record.name.clone(),
        created_at: time(record.created_at),
        state: match &record.state {
            State::Creating => StoredState::Creating,
            &State::Filling { copied_bytes } => StoredState::Filling { copied_bytes },
            State::Ready => StoredState::Ready,
            State::Quarantined(Quarantine { since, until, reason }) => StoredState::Quarantined {
                since: time(*since),
                until: time(*until),
                reason: reason.clone(),
            },
            State::Sealed => StoredState::Sealed,
            &State::Incoming(IncomingReplica { attempt, copied_bytes, total_bytes }) => {
                StoredState::Incoming { attempt, copied_bytes, total_bytes }
            }
            State::Standby(standby) => StoredState::Standby(standby.into()),
            State::Journal => StoredState::Journal,
            &State::Superseded { kept_as } => StoredState::Superseded { kept_as },
            State::Deleting => StoredState::Deleting,
        },
        size_bytes: record.size_bytes,
        sector_bytes: record.sector_bytes,
        access: record.access.name().to_owned(),
        contents: record.contents.into(),
        parameters: record.parameters.to_text(),
        created_with: record.created_with.to_text(),
        workload: record.workload.clone(),
        epoch: record.epoch,
        tracked: record.is_tracked,
        provisional: record.provisional,
        snapshot: record.is_snapshot,
        group: record.group.clone().map(|Group { id, name, members }| StoredGroup {
            id,
            name,
            members,
        }),
        source: record.source.map(|source| match source {
            Source::Snapshot(id) => StoredSource::Snapshot(id),
            Source::Volume(id) => StoredSource::Volume(id),
        }),
        growing_to_bytes: record.growing_to_bytes,
        changing_to: record.changing_to.as_ref().map(Parameters::to_text),
    })
}

fn damaged(problem: impl ToString) -> FormatError {
    FormatError::Damaged(problem.to_string())
}

/// Decodes a record, and fails unless it describes the volume `id`.
pub fn decode(id: VolumeId, bytes: &[u8]) -> Result<Record, FormatError> {
    let stored: StoredRecord = versioned::decode(bytes)?;
    if stored.id != id {
        return Err(damaged(format!("it describes the volume {}", stored.id)));
    }
    let time = |text: &str| humantime::parse_rfc3339(text).map_err(damaged);
    let parameters = |text: &Text| Parameters::parse(text).map_err(damaged);
    let (access, contents) = stored.contents.decode(&stored.access)?;
    if let Some(StoredGroup { members, .. }) = &stored.group {
        if !stored.snapshot || !members.contains(&id) {
            return Err(damaged("it is not a member of the group that it names"));
        }
        if !members.is_sorted_by(|one, next| one < next) {
            return Err(damaged("the members of its group are out of order"));
        }
    }
    Ok(Record {
        id,
        name: stored.name,
        created_at: time(&stored.created_at)?,
        state: match stored.state {
            StoredState::Creating => State::Creating,
            StoredState::Filling { copied_bytes } => State::Filling { copied_bytes },
            StoredState::Ready => State::Ready,
            StoredState::Quarantined { since, until, reason } => State::Quarantined(Quarantine {
                since: time(&since)?,
                until: time(&until)?,
                reason,
            }),
            StoredState::Sealed => State::Sealed,
            StoredState::Incoming { attempt, copied_bytes, total_bytes } => {
                State::Incoming(IncomingReplica { attempt, copied_bytes, total_bytes })
            }
            StoredState::Standby(standby) => State::Standby(standby.decode(id)?),
            StoredState::Journal => State::Journal,
            StoredState::Superseded { kept_as } => State::Superseded { kept_as },
            StoredState::Deleting => State::Deleting,
        },
        size_bytes: stored.size_bytes,
        sector_bytes: stored.sector_bytes,
        access,
        contents,
        parameters: parameters(&stored.parameters)?,
        created_with: parameters(&stored.created_with)?,
        workload: stored.workload,
        epoch: stored.epoch,
        is_tracked: stored.tracked,
        provisional: stored.provisional,
        is_snapshot: stored.snapshot,
        group: stored.group.map(|StoredGroup { id, name, members }| Group { id, name, members }),
        source: stored.source.map(|source| match source {
            StoredSource::Snapshot(id) => Source::Snapshot(id),
            StoredSource::Volume(id) => Source::Volume(id),
        }),
        growing_to_bytes: stored.growing_to_bytes,
        changing_to: stored.changing_to.as_ref().map(parameters).transpose()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Filesystem;

    const ID: &str = "3a6eb0790f39ac87-0badcafe-5f0c1b9e7d2a4c58b3e61a7f9d04c2e8";
    const READY: &str = include_str!("../golden/format-1/record-changing.json");
    const MEMBER: &str = include_str!("../golden/format-3/record-group-member.json");
    const STANDBY: &str = include_str!("../golden/format-5/record-standby.json");
    const OTHERS: [&str; 9] = [
        include_str!("../golden/format-1/record-snapshot.json"),
        include_str!("../golden/format-1/record-filling.json"),
        include_str!("../golden/format-1/record-sealed.json"),
        include_str!("../golden/format-1/record-incoming.json"),
        include_str!("../golden/format-1/record-superseded.json"),
        include_str!("../golden/format-1/record-provisional.json"),
        include_str!("../golden/format-1/record-creating.json"),
        include_str!("../golden/format-1/record-quarantined.json"),
        include_str!("../golden/format-1/record-deleting.json"),
    ];

    fn read(text: &str) -> Result<Record, FormatError> {
        decode(VolumeId::parse(ID).unwrap(), text.as_bytes())
    }

    #[test]
    fn format_1_opens_whole() {
        for sample in OTHERS.into_iter().chain([READY]) {
            assert_eq!(String::from_utf8(encode(&read(sample).unwrap()).unwrap()).unwrap(), sample);
        }
        let record = read(READY).unwrap();
        assert_eq!(record.access, Access::Filesystem(Filesystem::Xfs));
        assert_eq!(record.contents, Contents::Filesystem { size_bytes: 1 << 30 });
        assert_eq!((record.size_bytes, record.growing_to_bytes), (2 << 30, Some(3 << 30)));
        assert_eq!(record.intended_parameters().io_limits().writes, Some(500));
    }

    #[test]
    fn format_2_opens_whole() {
        let sample = include_str!("../golden/format-2/record-inodes.json");
        let record = read(sample).unwrap();
        assert_eq!(record.parameters.bytes_per_inode(), Some(4096));
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), sample);
    }

    #[test]
    fn format_3_opens_whole() {
        let record = read(MEMBER).unwrap();
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), MEMBER);
        let group = record.group.unwrap();
        assert_eq!((group.leader(), group.members.len()), (Some(record.id), 2));
    }

    #[test]
    fn format_4_opens_whole() {
        let sample = include_str!("../golden/format-4/record-on-drain.json");
        let record = read(sample).unwrap();
        assert!(record.parameters.moves_on_drain() && !record.created_with.moves_on_drain());
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), sample);
    }

    #[test]
    fn format_6_opens_whole() {
        let sample = include_str!("../golden/format-6/record-restoring.json");
        let record = read(sample).unwrap();
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), sample);
        assert_eq!(record.restore_progress().unwrap().1, 64 << 20);
        assert_eq!(record.parameters.backup_repository(), "offsite");

        let sample = include_str!("../golden/format-6/record-encrypted.json");
        let record = read(sample).unwrap();
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), sample);
        assert_eq!(record.usable_bytes(), 1 << 30);
        assert!(record.snapshot("s", record.id.first_pool()).parameters.is_encrypted());
    }

    #[test]
    fn format_5_opens_whole() {
        let journal = include_str!("../golden/format-5/record-journal.json");
        let id = VolumeId::parse(ID).unwrap();
        let record = decode(id.journal(), journal.as_bytes()).unwrap();
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), journal);
        assert_eq!((record.state, record.id.permanent()), (State::Journal, id));

        let record = read(STANDBY).unwrap();
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), STANDBY);
        assert_eq!(record.parameters.standby_every().unwrap().as_secs(), 30);
        assert_eq!(record.standby().unwrap().latest().unwrap().id.number, 42);
        assert!(
            read(&STANDBY.replace(&format!("  \"{ID}\""), &format!("  \"{}\"", id.journal())))
                .is_err()
        );
    }

    #[test]
    fn a_record_that_contradicts_its_group_is_damaged() {
        let listed = format!("      \"{ID}\",\n");
        for (right, wrong) in [
            ("\"snapshot\": true", "\"snapshot\": false"),
            (&listed, ""),
            (&listed, &listed.repeat(2)),
        ] {
            assert!(matches!(read(&MEMBER.replace(right, wrong)), Err(FormatError::Damaged(_))));
        }
    }

    #[test]
    fn a_record_cut_anywhere_is_damaged_and_never_blank() {
        for end in 0..READY.trim_end().len() {
            assert!(matches!(read(&READY[..end]), Err(FormatError::Damaged(_))), "{end}");
        }
    }

    #[test]
    fn a_newer_or_foreign_record_is_refused() {
        let newer = READY.replace("\"format\": 1", "\"format\": 99");
        assert!(matches!(read(&newer), Err(FormatError::Newer(99))));
        assert!(read(&READY.replace("0badcafe", "0badf00d")).is_err());
        assert!(read(&READY.replace("\"epoch\"", "\"sealed\": true, \"epoch\"")).is_err());
    }

    #[test]
    fn fuzzed_records_are_refused_or_read_back_the_same() {
        let id = VolumeId::parse(ID).unwrap();
        holdfast_test_support::fuzz(&[&OTHERS[..], &[READY, MEMBER, STANDBY]].concat(), |bytes| {
            let Ok(stored) = decode(id, bytes).map(|record| encode(&record).unwrap()) else {
                return false;
            };
            assert_eq!(encode(&decode(id, &stored).unwrap()).unwrap(), stored);
            true
        });
    }
}
