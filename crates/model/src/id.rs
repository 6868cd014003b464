//! This module defines volume ids, and the keys by which volumes are filed.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::{Builder, Uuid, Version};

const MEMBER_BITS: u32 = 6;

/// A key is a digest of a volume's name, so that a name is found without a search and never becomes
/// a path. Two names may share a key, so the record has the name itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NameKey(u64);

impl NameKey {
    pub fn of(name: &str) -> Self {
        let digest = Sha256::digest(name.as_bytes());
        Self(digest.first_chunk().copied().map_or(0, u64::from_be_bytes))
    }

    /// No volume's name has a NUL, so a snapshot and a volume may have the same name.
    pub fn of_snapshot(name: &str) -> Self {
        Self::of(&format!("\0{name}"))
    }

    /// Groups have a namespace of their own too. Nothing is filed under this key, which is only
    /// locked.
    pub fn of_group(name: &str) -> Self {
        Self::of(&format!("\0\0{name}"))
    }

    /// Backups have a namespace of their own, and no pool files anything under this key.
    pub fn of_backup(name: &str) -> Self {
        Self::of(&format!("\0\0\0{name}"))
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self).filter(|key| key.to_string() == text)
    }

    /// Returns the key's byte in a lock file. The first bytes are for the pool's own locks.
    pub fn lock_byte(self) -> i64 {
        (self.0 >> 2).cast_signed().saturating_add(16)
    }
}

impl fmt::Display for NameKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// An id is spelt `KEY-SERIAL-POOL`. The random serial means that a late call about a deleted
/// volume cannot reach a new one of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct VolumeId {
    key: NameKey,
    serial: u32,
    first_pool: Uuid,
}

impl VolumeId {
    pub fn new(key: NameKey, pool: Uuid) -> Self {
        Self { key, serial: Uuid::new_v4().as_fields().0, first_pool: pool }
    }

    /// Returns `None` for anything that Holdfast cannot have issued.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, '-');
        let id = Self {
            key: NameKey::parse(parts.next()?)?,
            serial: u32::from_str_radix(parts.next()?, 16).ok()?,
            first_pool: Uuid::try_parse(parts.next()?).ok()?,
        };
        (id.to_string() == text).then_some(id)
    }

    pub fn key(self) -> NameKey {
        self.key
    }

    /// Returns the pool in which the volume was created.
    pub fn first_pool(self) -> Uuid {
        self.first_pool
    }

    /// Returns the id of a replica that is in another pool of the volume's own node. A node has at
    /// most one copy under each id. No pool's UUID has this version, so no volume has this id.
    #[must_use]
    pub fn temporary(self) -> Self {
        self.with_version(Version::Custom)
    }

    /// Returns the id of the journal of this volume's standby. No volume has this id either.
    #[must_use]
    pub fn journal(self) -> Self {
        self.with_version(Version::Sha1)
    }

    pub fn is_temporary(self) -> bool {
        self == self.temporary()
    }

    /// Returns the id of the volume that a copy or a journal with this id belongs to.
    #[must_use]
    pub fn permanent(self) -> Self {
        let is_derived = self.is_temporary() || self == self.journal();
        if is_derived { self.with_version(Version::Random) } else { self }
    }

    /// Returns the id of a backup. In place of a pool it has a digest of the repository's name,
    /// with a version that no pool's UUID has. The serial's lowest bits number its volumes.
    pub fn of_backup(repository: &str, name: &str, serial: u32) -> Self {
        let digest = Sha256::digest(repository.as_bytes());
        let first_pool = Uuid::from_bytes(digest.first_chunk().copied().unwrap_or_default());
        Self { key: NameKey::of_backup(name), serial: serial << MEMBER_BITS, first_pool }
            .with_version(Version::Md5)
    }

    pub fn is_backup(self) -> bool {
        self == self.with_version(Version::Md5)
    }

    pub fn is_in_repository(self, repository: &str) -> bool {
        self.first_pool == Self::of_backup(repository, "", 0).first_pool
    }

    pub(crate) fn backup_serial(self) -> u32 {
        self.serial >> MEMBER_BITS
    }

    /// Returns the id of the backup's volume of this number, from 1.
    pub(crate) fn backup_member(self, number: u32) -> Self {
        Self { serial: self.backup_serial() << MEMBER_BITS | number, ..self }
    }

    fn with_version(self, version: Version) -> Self {
        let first_pool = Builder::from_u128(self.first_pool.as_u128()).with_version(version);
        Self { first_pool: first_pool.into_uuid(), ..self }
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{:08x}-{}", self.key, self.serial, self.first_pool.simple())
    }
}

impl From<VolumeId> for String {
    fn from(id: VolumeId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for VolumeId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a volume id")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_id_is_no_volumes_and_leads_back_to_its_volume() {
        let id = VolumeId::new(NameKey::of("v"), Uuid::new_v4());
        let temporary = VolumeId::parse(&id.temporary().to_string()).unwrap();
        assert!(temporary.is_temporary() && !id.is_temporary());
        assert_eq!([temporary.permanent(), id.permanent()], [id; 2]);
    }

    #[test]
    fn a_name_always_has_the_same_key() {
        assert_eq!(NameKey::of("data").to_string(), "3a6eb0790f39ac87");
    }

    #[test]
    fn an_id_has_one_spelling() {
        let id = VolumeId::new(NameKey::of("data"), Uuid::from_u128(0xabc));
        let text = id.to_string();
        assert_eq!(VolumeId::parse(&text), Some(id));
        for other in [text.to_uppercase(), format!("+{text}"), format!("{text}/.."), "".into()] {
            assert_eq!(VolumeId::parse(&other), None, "{other}");
        }
    }

    #[test]
    fn fuzzed_ids_are_refused_or_safe_in_a_path() {
        holdfast_test_support::fuzz_text(
            &["3a6eb0790f39ac87-0badcafe-5f0c1b9e7d2a4c58b3e61a7f9d04c2e8"],
            |text| {
                let is_plain = text.len() == 58
                    && text.chars().all(|one| one.is_ascii_hexdigit() || one == '-');
                VolumeId::parse(text).inspect(|_| assert!(is_plain)).is_some()
            },
        );
    }
}
