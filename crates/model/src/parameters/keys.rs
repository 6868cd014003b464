//! This module defines each parameter's name, and the values that it takes.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::text::{self, BadValue, duration, size};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Pool,
    FailoverMode,
    LostAfter,
    FenceAfter,
    OnDrain,
    StandbyEvery,
    BackupRepository,
    BackupEvery,
    BackupKeep,
    Encryption,
    FsType,
    BytesPerInode,
    Uid,
    Gid,
    Mode,
    Stripes,
    StripeSize,
    Provisioning,
    ReadIops,
    WriteIops,
    ReadBandwidth,
    WriteBandwidth,
    ReadAhead,
    UndeleteWindow,
}

/// Each row has a key, its name and its default.
pub(super) const KEYS: [(Key, &str, Option<&str>); 24] = [
    (Key::Pool, "pool", None),
    (Key::FailoverMode, "failoverMode", Some("durability")),
    (Key::LostAfter, "lostAfter", Some("5m")),
    (Key::FenceAfter, "fenceAfter", Some("off")),
    (Key::OnDrain, "onDrain", Some("stay")),
    (Key::StandbyEvery, "standbyEvery", Some("off")),
    (Key::BackupRepository, "backupRepository", Some(crate::DEFAULT_REPOSITORY)),
    (Key::BackupEvery, "backupEvery", Some("off")),
    (Key::BackupKeep, "backupKeep", Some("7")),
    (Key::Encryption, "encryption", Some("none")),
    (Key::FsType, "fsType", None),
    (Key::BytesPerInode, "bytesPerInode", None),
    (Key::Uid, "uid", Some("0")),
    (Key::Gid, "gid", Some("0")),
    (Key::Mode, "mode", Some("0755")),
    (Key::Stripes, "stripes", None),
    (Key::StripeSize, "stripeSize", None),
    (Key::Provisioning, "provisioning", Some("thick")),
    (Key::ReadIops, "readIops", Some("unlimited")),
    (Key::WriteIops, "writeIops", Some("unlimited")),
    (Key::ReadBandwidth, "readBandwidth", Some("unlimited")),
    (Key::WriteBandwidth, "writeBandwidth", Some("unlimited")),
    (Key::ReadAhead, "readAhead", None),
    (Key::UndeleteWindow, "undeleteWindow", Some("0")),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Word(String),
    Count(u64),
    Bytes(u64),
    Permissions(u32),
    Duration(Duration),
}

impl Key {
    pub fn parse(name: &str) -> Result<Self, BadValue> {
        let found = KEYS.iter().find(|(_, known, _)| known.eq_ignore_ascii_case(name.trim()));
        found
            .map(|(key, ..)| *key)
            .ok_or_else(|| text::unknown_word(name, "a parameter", &KEYS.map(|(_, name, _)| name)))
    }

    pub fn is_changeable(self) -> bool {
        use Key::*;
        match self {
            Pool | FailoverMode | Encryption | FsType | BytesPerInode | Uid | Gid | Mode
            | Stripes | StripeSize => false,
            LostAfter | FenceAfter | OnDrain | StandbyEvery | BackupRepository | BackupEvery
            | BackupKeep | Provisioning | ReadIops | WriteIops | ReadBandwidth | WriteBandwidth
            | ReadAhead | UndeleteWindow => true,
        }
    }

    pub(super) fn parse_value(self, text: &str) -> Result<Value, BadValue> {
        let word = |choices| Ok(Value::Word(text::word(text, "one of", choices)?.to_owned()));
        let below_u32_max = u64::from(u32::MAX - 1);
        match self {
            Self::Pool => text::pool_name(text).map(Value::Word),
            Self::FailoverMode => word(&["durability", "availability"]),
            Self::OnDrain => word(&["stay", "move"]),
            Self::Encryption => word(&["none", "luks"]),
            Self::FsType => word(&["ext4", "xfs"]),
            Self::Provisioning => word(&["thick", "thin"]),
            Self::LostAfter => positive_duration(text),
            Self::FenceAfter => or_word(text, "off", positive_duration(text)),
            Self::StandbyEvery => or_word(text, "off", interval(text, 5)),
            Self::BackupRepository => text::repository_name(text).map(Value::Word),
            Self::BackupEvery => or_word(text, "off", interval(text, 10)),
            Self::BackupKeep => count(text, text.trim().parse().ok(), 1..=10_000),
            Self::UndeleteWindow => duration::parse(text).map(Value::Duration),
            Self::Uid | Self::Gid => count(text, text.trim().parse().ok(), 0..=below_u32_max),
            Self::Stripes => count(text, text.trim().parse().ok(), 1..=128),
            Self::Mode => permissions(text),
            Self::BytesPerInode => bytes_per_inode(text),
            Self::StripeSize => stripe_size(text),
            // The kernel takes no limit below 2.
            Self::ReadIops | Self::WriteIops => {
                let number = size::parse(per_second(text)).ok().filter(|_| !text.contains('B'));
                or_word(text, "unlimited", count(text, number, 2..=below_u32_max))
            }
            Self::ReadBandwidth | Self::WriteBandwidth => {
                or_word(text, "unlimited", bandwidth(text))
            }
            Self::ReadAhead => read_ahead(text),
        }
    }
}

fn or_word(text: &str, word: &str, otherwise: Result<Value, BadValue>) -> Result<Value, BadValue> {
    if text.trim().eq_ignore_ascii_case(word) {
        return Ok(Value::Word(word.to_owned()));
    }
    otherwise.map_err(|bad| {
        let means_the_word = text.trim() == "0" || !text.contains(|c: char| c.is_ascii_digit());
        BadValue::new(text, format!("{}, or {word}", bad.expected))
            .suggesting(bad.likely.or(means_the_word.then(|| word.to_owned())))
    })
}

fn positive_duration(text: &str) -> Result<Value, BadValue> {
    match duration::parse(text)? {
        Duration::ZERO => Err(BadValue::new(text, "a duration of 1s or more")),
        duration => Ok(Value::Duration(duration)),
    }
}

fn interval(text: &str, min_seconds: u64) -> Result<Value, BadValue> {
    match duration::parse(text)? {
        interval if interval.as_secs() >= min_seconds => Ok(Value::Duration(interval)),
        _ => Err(BadValue::new(text, format!("a duration of {min_seconds}s or more"))),
    }
}

fn count(text: &str, number: Option<u64>, range: RangeInclusive<u64>) -> Result<Value, BadValue> {
    number.filter(|number| range.contains(number)).map(Value::Count).ok_or_else(|| {
        BadValue::new(text, format!("a number from {} to {}", range.start(), range.end()))
    })
}

fn permissions(text: &str) -> Result<Value, BadValue> {
    let digits = text.trim().trim_start_matches("0o");
    let mode = u32::from_str_radix(digits, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.map(Value::Permissions).ok_or_else(|| BadValue::new(text, "an octal mode such as 0770"))
}

fn per_second(text: &str) -> &str {
    text.trim().trim_end_matches("/s")
}

fn bandwidth(text: &str) -> Result<Value, BadValue> {
    match size::parse(per_second(text))? {
        0 | 1 => Err(BadValue::new(text, "a size per second of 2 bytes or more")),
        bytes => Ok(Value::Bytes(bytes)),
    }
}

/// The range is that of `mkfs.ext4`.
fn bytes_per_inode(text: &str) -> Result<Value, BadValue> {
    match size::parse(text)? {
        bytes if (1 << 10..=64 << 20).contains(&bytes) => Ok(Value::Bytes(bytes)),
        _ => Err(BadValue::new(text, "a size from 1Ki to 64Mi, such as 4Ki")),
    }
}

fn stripe_size(text: &str) -> Result<Value, BadValue> {
    match size::parse(text)? {
        bytes @ 4096.. if bytes.is_power_of_two() => Ok(Value::Bytes(bytes)),
        _ => Err(BadValue::new(text, "a power of two from 4Ki up, such as 64Ki")),
    }
}

fn read_ahead(text: &str) -> Result<Value, BadValue> {
    const PAGE: u64 = 4096;
    const MAX: u64 = 1 << 30;
    let bytes = size::parse(text)?;
    if bytes > MAX || !bytes.is_multiple_of(PAGE) {
        let likely = size::exact(bytes.min(MAX).next_multiple_of(PAGE));
        return Err(BadValue::new(text, "a multiple of 4Ki up to 1Gi").suggesting(Some(likely)));
    }
    Ok(Value::Bytes(bytes))
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (_, name, _) = KEYS.iter().find(|(key, ..)| key == self).ok_or(fmt::Error)?;
        formatter.write_str(name)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Word(word) => formatter.write_str(word),
            Self::Count(count) => write!(formatter, "{count}"),
            Self::Bytes(bytes) => formatter.write_str(&size::exact(*bytes)),
            Self::Permissions(mode) => write!(formatter, "{mode:04o}"),
            Self::Duration(length) => formatter.write_str(&duration::exact(*length)),
        }
    }
}
