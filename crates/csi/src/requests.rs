//! This module converts the fields of requests to the engine's types.

use std::collections::HashMap;
use std::path::Path;

use holdfast_engine::{Error, Sharing};
use holdfast_model::parameters::parse_filesystem;
use holdfast_model::text::excerpt;
use holdfast_model::{
    BadPassphrase, Passphrase, Passphrases, SizeRange, Source, VolumeId, WantedAccess,
};
use tonic::Code;

use crate::codes::{Failure, Result};
use crate::v1::volume_capability::AccessType;
use crate::v1::volume_capability::access_mode::Mode;
use crate::v1::{CapacityRange, VolumeCapability, VolumeContentSource, volume_content_source};

const TOKEN_PREFIX: &str = "after-";

/// Returns the token that asks for the entries after `last`, on any node.
pub fn page_token(last: impl std::fmt::Display) -> String {
    format!("{TOKEN_PREFIX}{last}")
}

fn missing(field: &str) -> Failure {
    Failure::invalid(format!("{field} is missing; the request must have it"))
}

pub(crate) fn required<'a>(field: &str, value: &'a str) -> Result<&'a str> {
    if value.is_empty() { Err(missing(field)) } else { Ok(value) }
}

pub(crate) fn required_path<'a>(field: &str, value: &'a str) -> Result<&'a Path> {
    required(field, value).map(Path::new)
}

/// Returns `None` for an id that Holdfast cannot have issued.
pub(crate) fn optional_id(text: &str) -> Result<Option<VolumeId>> {
    required("volume_id", text).map(VolumeId::parse)
}

/// Parses a volume id. Call it after reading the other fields, so that a malformed request gets
/// INVALID_ARGUMENT rather than NOT_FOUND.
pub(crate) fn id(text: &str) -> Result<VolumeId> {
    Ok(optional_id(text)?.ok_or_else(|| Error::NotFound(excerpt(text)))?)
}

pub(crate) fn source(given: &VolumeContentSource) -> Result<Source> {
    match given.r#type.as_ref().ok_or_else(|| missing("snapshot or volume"))? {
        volume_content_source::Type::Volume(volume) => id(&volume.volume_id).map(Source::Volume),
        volume_content_source::Type::Snapshot(snapshot) => {
            let text = required("snapshot_id", &snapshot.snapshot_id)?;
            Ok(Source::Snapshot(
                VolumeId::parse(text).ok_or_else(|| Error::NoSnapshot(excerpt(text)))?,
            ))
        }
    }
}

/// Returns the id after which the page starts. A token is a position in the sort order, so it stays
/// valid when that volume is deleted.
pub(crate) fn page_start(token: &str) -> Result<Option<VolumeId>> {
    let after = token.strip_prefix(TOKEN_PREFIX).and_then(VolumeId::parse);
    if after.is_none() && !token.is_empty() {
        let message = "starting_token is not from this plugin; start again without one";
        return Err(Failure::new(Code::Aborted, message));
    }
    Ok(after)
}

pub(crate) fn size(range: Option<CapacityRange>) -> Result<SizeRange> {
    let CapacityRange { required_bytes, limit_bytes } = range.unwrap_or_default();
    let bound = |bytes: i64| match u64::try_from(bytes) {
        Ok(bytes) => Ok((bytes > 0).then_some(bytes)),
        Err(_) => Err(Failure::invalid("capacity_range is negative; give a size in bytes")),
    };
    let range = SizeRange { required: bound(required_bytes)?, limit: bound(limit_bytes)? };
    if range.required.zip(range.limit).is_some_and(|(required, limit)| required > limit) {
        let message = "required_bytes is above limit_bytes; raise the limit, or leave it out";
        return Err(Failure::new(Code::OutOfRange, message));
    }
    Ok(range)
}

/// Returns the passphrases among a call's secrets. Their keys may have any letter case.
pub(crate) fn passphrases(secrets: &HashMap<String, String>) -> Result<Option<Passphrases>> {
    let find = |name: &str| {
        let named = secrets.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
        named.min_by_key(|(key, _)| (*key != name, *key)).map(|(_, value)| value)
    };
    let parse = |value: &String| Passphrase::parse(value.as_bytes());
    let previous = match find("previousPassphrase").map(parse) {
        // A template gives an empty value for a key that is not set.
        Some(Err(BadPassphrase::Empty)) => None,
        parsed => parsed.transpose()?,
    };
    Ok(find("passphrase")
        .map(parse)
        .transpose()?
        .map(|current| Passphrases::new(current, previous)))
}

pub(crate) struct Capability<'a> {
    pub access: WantedAccess,
    pub options: &'a [String],
    pub sharing: Sharing,
    pub read_only: bool,
    /// The mode is MULTI_NODE_READER_ONLY. All the readers still run on the volume's node.
    pub is_read_only_many: bool,
}

/// Parses a capability. The outer error means that it is malformed, and the inner one says why
/// Holdfast cannot offer it.
pub(crate) fn capability(
    given: Option<&VolumeCapability>,
) -> Result<std::result::Result<Capability<'_>, String>> {
    let given = given.ok_or_else(|| missing("volume_capability"))?;
    let access_type = given.access_type.as_ref().ok_or_else(|| missing("block or mount"))?;
    let mode = given.access_mode.ok_or_else(|| missing("access_mode"))?.mode();
    let sharing = match mode {
        Mode::Unknown => return Err(missing("access_mode.mode")),
        Mode::SingleNodeMultiWriter | Mode::MultiNodeReaderOnly => Sharing::Shared,
        Mode::SingleNodeWriter | Mode::SingleNodeSingleWriter | Mode::SingleNodeReaderOnly => {
            Sharing::Exclusive
        }
        Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter => {
            return Ok(Err(format!(
                "{} is not possible, since a volume is on one node's disks; \
                 use a single-node access mode, such as ReadWriteOnce",
                mode.as_str_name()
            )));
        }
    };
    let is_read_only_many = mode == Mode::MultiNodeReaderOnly;
    let read_only = is_read_only_many || mode == Mode::SingleNodeReaderOnly;
    Ok(access(access_type).map(|(access, options)| Capability {
        access,
        options,
        sharing,
        read_only,
        is_read_only_many,
    }))
}

fn access(given: &AccessType) -> std::result::Result<(WantedAccess, &[String]), String> {
    let AccessType::Mount(mount) = given else { return Ok((WantedAccess::Block, &[])) };
    if !mount.volume_mount_group.is_empty() {
        return Err("volume_mount_group is not supported; use the parameter gid".to_owned());
    }
    let filesystem = match mount.fs_type.trim() {
        "" => None,
        name => Some(parse_filesystem(name).map_err(|bad| bad.to_string())?),
    };
    Ok((WantedAccess::Filesystem(filesystem), &mount.mount_flags))
}

/// Returns the access type of a capability that the request may omit. The mode is ignored.
pub(crate) fn optional_access(given: Option<&VolumeCapability>) -> Result<Option<WantedAccess>> {
    let access_type = given.and_then(|given| given.access_type.as_ref());
    let parsed = access_type.map(access).transpose().map_err(Failure::invalid)?;
    Ok(parsed.map(|(access, _)| access))
}

/// `Combined` describes a volume that satisfies all the capabilities of a request.
pub(crate) struct Combined {
    pub access: WantedAccess,
    pub options: Vec<Vec<String>>,
    is_read_only_many: bool,
}

impl Combined {
    /// Returns the reason, if any, that a volume with this source cannot have these capabilities.
    pub fn source_conflict(&self, source: Option<Source>) -> Option<&'static str> {
        (self.is_read_only_many && source.is_none()).then_some(
            "MULTI_NODE_READER_ONLY needs a snapshot or a volume as its source, since nothing \
             could fill the volume otherwise; give one, or use a single-node access mode, such as \
             ReadWriteOnce",
        )
    }
}

pub(crate) fn combined(all: &[VolumeCapability]) -> Result<std::result::Result<Combined, String>> {
    let parsed = all.iter().map(|one| capability(Some(one))).collect::<Result<Vec<_>>>()?;
    let all = match parsed.into_iter().collect::<std::result::Result<Vec<_>, _>>() {
        Ok(all) => all,
        Err(reason) => return Ok(Err(reason)),
    };
    let mut access = all.first().ok_or_else(|| missing("volume_capabilities"))?.access;
    for next in &all {
        access = match (access, next.access) {
            (WantedAccess::Filesystem(None), named @ WantedAccess::Filesystem(_))
            | (named @ WantedAccess::Filesystem(_), WantedAccess::Filesystem(None)) => named,
            (one, other) if one == other => one,
            (one, other) => {
                return Ok(Err(format!("a volume cannot be both {one} and {other}; ask for one")));
            }
        };
    }
    Ok(Ok(Combined {
        access,
        options: all.iter().map(|one| one.options.to_vec()).collect(),
        is_read_only_many: all.iter().any(|one| one.is_read_only_many),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_previous_passphrase_counts_as_absent_and_an_empty_passphrase_is_refused() {
        let parse = |current: &str, previous: &str| {
            let pairs = [("passphrase", current), ("previousPassphrase", previous)];
            passphrases(&pairs.map(|(key, value)| (key.into(), value.into())).into())
        };
        assert!(
            matches!(parse("new", ""), Ok(Some(_))) && matches!(parse("new", "\n"), Ok(Some(_)))
        );
        assert!(parse("", "old").is_err() && parse("new", "two\nlines").is_err());
    }

    #[test]
    fn fuzzed_requests_are_refused_or_ask_for_a_size_that_can_be_met() {
        use prost::Message;

        use crate::v1::CreateVolumeRequest;
        use crate::v1::volume_capability::{AccessMode, MountVolume};
        let mount = MountVolume {
            fs_type: "xfs".into(),
            mount_flags: vec!["ro".into()],
            ..Default::default()
        };
        let sample = CreateVolumeRequest {
            capacity_range: Some(CapacityRange { required_bytes: 1, limit_bytes: 2 }),
            volume_capabilities: vec![VolumeCapability {
                access_mode: Some(AccessMode { mode: Mode::SingleNodeWriter.into() }),
                access_type: Some(AccessType::Mount(mount)),
            }],
            secrets: [("Passphrase".into(), "secret\r\n".into())].into(),
            ..Default::default()
        };
        holdfast_test_support::fuzz(&[sample.encode_to_vec()], |bytes| {
            let Ok(request) = CreateVolumeRequest::decode(bytes) else { return false };
            let size = size(request.capacity_range);
            assert!(size.iter().all(|size| size.limit.is_none() || size.required <= size.limit));
            let source = request.volume_content_source.as_ref().map(source).transpose();
            let is_possible = matches!(combined(&request.volume_capabilities), Ok(Ok(_)));
            is_possible & size.is_ok() & source.is_ok() & passphrases(&request.secrets).is_ok()
        });
    }
}
