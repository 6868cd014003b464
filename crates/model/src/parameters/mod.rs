//! This module parses a volume's parameters, and checks their combinations.

mod keys;
mod warnings;
pub mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::keys::Key;
use self::keys::{KEYS, Value};
pub use self::warnings::warnings;
use crate::text::{BadValue, duration};
use crate::{Filesystem, IoLimits, Provisioning, Root, VolumeLayout};

/// The CSI specification limits a map to this size.
const MAX_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParameterError {
    #[error("the parameters take more than {MAX_BYTES} bytes; shorten them")]
    TooLarge,
    #[error(transparent)]
    UnknownKey(BadValue),
    #[error("{key}: {value}")]
    BadValue { key: Key, value: BadValue },
    #[error("{0} is given twice with different values; give it once")]
    Twice(Key),
    #[error("{0} cannot be changed; it can only be given among a new volume's fixed parameters")]
    Fixed(Key),
    #[error("{0} is for a filesystem's root, and a block volume has none; remove it")]
    OnlyForFilesystems(Key),
    #[error("{0} is only for ext4; remove it, or ask for ext4")]
    OnlyForExt4(Key),
    #[error(
        "fenceAfter ({}) must be shorter than lostAfter ({}); change one of them",
        duration::exact(*.fence_after), duration::exact(*.lost_after)
    )]
    FenceTooLate { fence_after: Duration, lost_after: Duration },
    #[error("an availability volume follows its workload, so onDrain cannot be stay; remove it")]
    CannotStay,
    #[error("a thick volume cannot become thin; copy its data to a new thin volume")]
    ThickToThin,
    #[error("no parameters were given; name at least one to change")]
    Empty,
}

/// This holds the parameters that were given. The others read as their defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parameters {
    values: BTreeMap<Key, Value>,
    workload: BTreeMap<String, String>,
}

impl Parameters {
    pub fn parse(
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self, ParameterError> {
        let mut parsed = Self::default();
        let mut remaining = MAX_BYTES;
        for (name, text) in pairs {
            let (name, text) = (name.as_ref(), text.as_ref());
            let taken = name.len().saturating_add(text.len());
            remaining = remaining.checked_sub(taken).ok_or(ParameterError::TooLarge)?;
            let key = match name.trim().to_ascii_lowercase().strip_prefix(workload::PREFIX) {
                Some("fstype") if !text.is_empty() => Key::FsType,
                Some(suffix) => {
                    if workload::KEYS.contains(&suffix) {
                        parsed.workload.insert(suffix.to_owned(), text.to_owned());
                    }
                    continue;
                }
                None => Key::parse(name).map_err(ParameterError::UnknownKey)?,
            };
            let value =
                key.parse_value(text).map_err(|value| ParameterError::BadValue { key, value })?;
            if parsed.values.insert(key, value.clone()).is_some_and(|earlier| earlier != value) {
                return Err(ParameterError::Twice(key));
            }
        }
        Ok(parsed)
    }

    /// Does the same as [`Self::parse`], and refuses a parameter that cannot be changed.
    pub fn parse_changes(
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self, ParameterError> {
        let changes = Self::parse(pairs)?;
        match changes.values.keys().find(|key| !key.is_changeable()) {
            Some(key) => Err(ParameterError::Fixed(*key)),
            None => Ok(changes),
        }
    }

    #[must_use]
    pub fn overlaid_with(&self, changes: &Self) -> Self {
        let mut merged = self.clone();
        merged.values.extend(changes.values.clone());
        merged
    }

    #[must_use]
    pub fn with_defaults(&self, defaults: &Self) -> Self {
        self.overlaid_with(&defaults.overlaid_with(self))
    }

    /// Checks the rules that involve more than one value.
    pub fn check(&self, has_filesystem: bool) -> Result<(), ParameterError> {
        let first_given = |keys: &[Key]| keys.iter().copied().find(|k| self.values.contains_key(k));
        if let Some(key) = first_given(&[Key::Uid, Key::Gid, Key::Mode])
            && !has_filesystem
        {
            return Err(ParameterError::OnlyForFilesystems(key));
        }
        if self.is_availability()
            && first_given(&[Key::OnDrain]).is_some()
            && !self.moves_on_drain()
        {
            return Err(ParameterError::CannotStay);
        }
        match (self.duration(Key::FenceAfter), self.duration(Key::LostAfter)) {
            (Some(fence_after), Some(lost_after)) if fence_after >= lost_after => {
                Err(ParameterError::FenceTooLate { fence_after, lost_after })
            }
            _ => Ok(()),
        }
    }

    /// Returns the parameters without those that a record holds in other ways.
    pub fn for_record(&self) -> Self {
        let mut values = self.values.clone();
        values.retain(|key, _| !matches!(key, Key::Pool | Key::FsType));
        Self { values, workload: BTreeMap::new() }
    }

    /// Returns the first key whose value, given or default, is not the same in both.
    pub fn difference(&self, other: &Self) -> Option<Key> {
        KEYS.iter().map(|(key, ..)| *key).find(|key| self.get(*key) != other.get(*key))
    }

    /// Returns the first key that is given here and has another value in `other`.
    pub fn contradiction(&self, other: &Self) -> Option<Key> {
        self.values.keys().copied().find(|key| self.get(*key) != other.get(*key))
    }

    /// Returns the given parameters, in the spelling that is stored and shown.
    pub fn to_text(&self) -> BTreeMap<String, String> {
        self.values.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    /// Returns the given parameters, and the defaults of the rest. The defaults for backups and
    /// encryption are left out where they are unused, so that a release without those can read it.
    pub fn in_force(&self) -> BTreeMap<String, String> {
        let is_unused = |key: Key| {
            let is_for_schedule =
                matches!(key, Key::BackupRepository | Key::BackupEvery | Key::BackupKeep);
            (key == Key::Encryption || (is_for_schedule && self.backup_every().is_none()))
                && self.get(key) == Self::default().get(key)
        };
        KEYS.iter()
            .filter(|(key, ..)| !is_unused(*key))
            .filter(|(key, ..)| *key != Key::OnDrain || !self.is_availability())
            .filter_map(|(key, name, _)| Some(((*name).to_owned(), self.text(*key)?)))
            .collect()
    }

    pub fn text(&self, key: Key) -> Option<String> {
        self.get(key).map(|value| value.to_string())
    }

    pub fn pool_name(&self) -> String {
        self.text(Key::Pool).unwrap_or_else(|| crate::DEFAULT_POOL.to_owned())
    }

    pub fn workload(&self) -> &BTreeMap<String, String> {
        &self.workload
    }

    fn get(&self, key: Key) -> Option<Value> {
        self.values.get(&key).cloned().or_else(|| {
            let (_, _, default) = KEYS.iter().find(|(known, ..)| *known == key)?;
            key.parse_value((*default)?).ok()
        })
    }

    fn number(&self, key: Key) -> Option<u64> {
        match self.get(key)? {
            Value::Count(number) | Value::Bytes(number) => Some(number),
            Value::Permissions(mode) => Some(mode.into()),
            Value::Word(_) | Value::Duration(_) => None,
        }
    }

    fn duration(&self, key: Key) -> Option<Duration> {
        if let Value::Duration(duration) = self.get(key)? { Some(duration) } else { None }
    }

    pub fn filesystem(&self) -> Option<Filesystem> {
        parse_filesystem(&self.text(Key::FsType)?).ok()
    }

    /// Returns whether the volume follows its workload to other nodes.
    pub fn is_availability(&self) -> bool {
        self.text(Key::FailoverMode).as_deref() == Some("availability")
    }

    pub fn is_encrypted(&self) -> bool {
        self.values.get(&Key::Encryption).is_some_and(|value| value.to_string() == "luks")
    }

    /// Returns how much of the volume's storage its user does not see.
    pub fn header_bytes(&self) -> u64 {
        if self.is_encrypted() { crate::HEADER_BYTES } else { 0 }
    }

    /// Returns the parameters that every copy of the volume's bytes must have too.
    #[must_use]
    pub fn for_copies(&self) -> Self {
        let mut values = self.values.clone();
        values.retain(|key, _| *key == Key::Encryption && self.is_encrypted());
        Self { values, workload: BTreeMap::new() }
    }

    pub fn moves_on_drain(&self) -> bool {
        self.text(Key::OnDrain).as_deref() == Some("move")
    }

    pub fn standby_every(&self) -> Option<Duration> {
        self.duration(Key::StandbyEvery)
    }

    pub fn backup_every(&self) -> Option<Duration> {
        self.duration(Key::BackupEvery)
    }

    pub fn backup_repository(&self) -> String {
        self.text(Key::BackupRepository).unwrap_or_default()
    }

    pub fn backup_keep(&self) -> u64 {
        self.number(Key::BackupKeep).unwrap_or(u64::MAX)
    }

    pub fn lost_after(&self) -> Duration {
        self.duration(Key::LostAfter).unwrap_or(Duration::MAX)
    }

    pub fn fence_after(&self) -> Option<Duration> {
        self.duration(Key::FenceAfter)
    }

    /// Returns only the given `lostAfter` and `fenceAfter`, which take effect without a node.
    #[must_use]
    pub fn timeouts(&self) -> Self {
        let mut values = self.values.clone();
        values.retain(|key, _| matches!(key, Key::LostAfter | Key::FenceAfter));
        Self { values, workload: BTreeMap::new() }
    }

    pub fn provisioning(&self) -> Provisioning {
        match self.text(Key::Provisioning).as_deref() {
            Some("thin") => Provisioning::Thin,
            _ => Provisioning::Thick,
        }
    }

    pub fn layout(&self) -> VolumeLayout {
        let stripes = self.number(Key::Stripes).and_then(|count| count.try_into().ok());
        let stripe_bytes = self.number(Key::StripeSize);
        VolumeLayout { provisioning: self.provisioning(), stripes, stripe_bytes }
    }

    pub fn bytes_per_inode(&self) -> Option<u64> {
        self.number(Key::BytesPerInode)
    }

    pub fn root(&self) -> Root {
        let small = |key| self.number(key).and_then(|number| number.try_into().ok()).unwrap_or(0);
        Root { uid: small(Key::Uid), gid: small(Key::Gid), mode: small(Key::Mode) }
    }

    pub fn io_limits(&self) -> IoLimits {
        IoLimits {
            read_bytes: self.number(Key::ReadBandwidth),
            write_bytes: self.number(Key::WriteBandwidth),
            reads: self.number(Key::ReadIops),
            writes: self.number(Key::WriteIops),
        }
    }

    pub fn has_io_limits(&self) -> bool {
        self.io_limits() != IoLimits::default()
    }

    pub fn read_ahead(&self) -> Option<u64> {
        self.number(Key::ReadAhead)
    }

    pub fn undelete_window(&self) -> Duration {
        self.duration(Key::UndeleteWindow).unwrap_or_default()
    }
}

pub fn parse_filesystem(text: &str) -> Result<Filesystem, BadValue> {
    let name = crate::text::word(text, "a filesystem that Holdfast makes", &["ext4", "xfs"])?;
    Ok(if name == "xfs" { Filesystem::Xfs } else { Filesystem::Ext4 })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Parameters, ParameterError> {
        Parameters::parse(pairs.iter().copied())
    }

    #[test]
    fn keys_and_words_ignore_case_and_spaces_and_are_stored_in_one_spelling() {
        let given = parse(&[
            (" FSTYPE ", " XFS "),
            ("readbandwidth", "100 MiB/s"),
            ("WriteIOPS", "1.5k"),
            ("readIops", "Unlimited"),
            ("mode", "770"),
            ("lostAfter", "1h30m"),
        ]);
        let stored = given.clone().unwrap().to_text();
        let shown: Vec<_> = stored.iter().map(|(key, value)| format!("{key}={value}")).collect();
        assert_eq!(
            shown.join(" "),
            "fsType=xfs lostAfter=90m mode=0770 readBandwidth=100Mi readIops=unlimited writeIops=1500"
        );
        assert_eq!(Parameters::parse(&stored), given);
    }

    #[test]
    fn every_default_is_a_valid_value() {
        for (key, name, default) in KEYS {
            assert_eq!(Parameters::default().text(key).as_deref(), default, "{name}");
        }
    }

    #[test]
    fn a_mistake_is_refused_with_the_nearest_valid_spelling() {
        for (key, value, likely) in [
            ("readIop", "5", "readIops"),
            ("fs_type", "xfs", "fsType"),
            ("provisioning", "thinn", "thin"),
            ("failoverMode", "available", "availability"),
            ("writeIops", "0", "unlimited"),
            ("writeBandwidth", "10m", "10Mi"),
            ("fenceAfter", "never", "off"),
            ("readAhead", "1M", "980Ki"),
        ] {
            let message = parse(&[(key, value)]).unwrap_err().to_string();
            assert!(message.ends_with(&format!("did you mean {likely:?}?")), "{message}");
        }
    }

    #[test]
    fn a_word_that_is_near_none_gets_the_list_and_no_guess() {
        for (key, value, listed) in [
            ("compress", "true", "lostAfter, fenceAfter"),
            ("encryption", "true", "none, luks"),
            ("replicas", "3", "lostAfter, fenceAfter"),
            ("fsType", "btrfs", "ext4, xfs"),
            ("failoverMode", "auto", "durability, availability"),
        ] {
            let message = parse(&[(key, value)]).unwrap_err().to_string();
            assert!(message.contains(listed) && !message.contains("did you mean"), "{message}");
        }
    }

    #[test]
    fn the_orchestrators_keys_are_accepted_and_only_names_are_kept() {
        let given = parse(&[
            ("csi.storage.k8s.io/pvc/name", "data"),
            ("csi.storage.k8s.io/provisioner-secret-name", "hush"),
        ]);
        assert_eq!(given.unwrap().workload, [("pvc/name".into(), "data".into())].into());
    }

    #[test]
    fn two_spellings_of_a_key_must_agree() {
        assert!(parse(&[("uid", "5"), ("UID", "5")]).is_ok());
        assert_eq!(parse(&[("uid", "5"), ("UID", "6")]), Err(ParameterError::Twice(Key::Uid)));
    }

    #[test]
    fn a_change_is_judged_together_with_what_stays() {
        let fenced = parse(&[("fenceAfter", "2m")]).unwrap();
        assert_eq!(fenced.check(true), Ok(()));
        let merged = fenced.overlaid_with(&parse(&[("lostAfter", "2m")]).unwrap());
        assert!(matches!(merged.check(true), Err(ParameterError::FenceTooLate { .. })));
    }

    #[test]
    fn an_oversized_map_is_refused() {
        assert_eq!(parse(&[("uid", &"1".repeat(5000))]), Err(ParameterError::TooLarge));
    }

    #[test]
    fn fuzzed_parameters_are_refused_or_read_back_the_same() {
        let samples = [
            "pool=fast;fsType=xfs;uid=7;mode=0750;provisioning=thin;stripes=2;stripeSize=64Ki",
            "readIops=100;writeBandwidth=10Mi;readAhead=128Ki;undeleteWindow=1d",
            "failoverMode=availability;lostAfter=5m;fenceAfter=30s;csi.storage.k8s.io/fstype=ext4",
        ];
        holdfast_test_support::fuzz_text(&samples, |text| {
            let Ok(read) =
                Parameters::parse(text.split(';').filter_map(|pair| pair.split_once('=')))
            else {
                return false;
            };
            assert_eq!(Parameters::parse(read.to_text()).unwrap().to_text(), read.to_text());
            read.check(true).is_ok()
        });
    }
}
