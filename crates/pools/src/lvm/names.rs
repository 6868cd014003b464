//! This module names Holdfast's logical volumes. Any other in the group is left alone.

use holdfast_model::VolumeId;

pub(crate) const RECORDS: &str = "holdfast-records";
/// The records' volume has this name until it has a filesystem.
pub(crate) const NEW_RECORDS: &str = "holdfast-records-new";
pub(crate) const THIN_POOL: &str = "holdfast-thin";
/// This empty thin volume is created and removed only to make LVM flush its queued changes.
pub(crate) const NUDGE: &str = "holdfast-nudge";
const VOLUME_PREFIX: &str = "hf-";
const WIPE_PREFIX: &str = "hf-wipe-";
const SNAPSHOT_PREFIX: &str = "hf-cut-";

pub(crate) fn volume(id: VolumeId) -> String {
    format!("{VOLUME_PREFIX}{id}")
}

pub(crate) fn id_of(name: &str) -> Option<VolumeId> {
    VolumeId::parse(name.strip_prefix(VOLUME_PREFIX)?)
}

/// Returns a name for a deleted volume that awaits zeroing. Each is new, since an id can come back.
pub(crate) fn to_wipe(id: VolumeId) -> String {
    format!("{WIPE_PREFIX}{}", VolumeId::new(id.key(), id.first_pool()))
}

pub(crate) fn is_to_wipe(name: &str) -> bool {
    name.strip_prefix(WIPE_PREFIX).and_then(VolumeId::parse).is_some()
}

/// Returns the id without its pool, since two whole ids would make too long a name.
fn short(id: VolumeId) -> String {
    id.to_string().rsplit_once('-').map(|(start, _)| start.to_owned()).unwrap_or_default()
}

pub(crate) fn snapshot(origin: VolumeId, reader: VolumeId) -> String {
    format!("{SNAPSHOT_PREFIX}{}-{}", short(origin), short(reader))
}

fn is_snapshot(name: &str) -> bool {
    let ids = name.strip_prefix(SNAPSHOT_PREFIX).unwrap_or_default();
    ids.split('-').map(str::len).eq([16, 8, 16, 8])
        && ids.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

pub(crate) fn is_snapshot_of(name: &str, origin: VolumeId) -> bool {
    is_snapshot(name) && name.starts_with(&format!("{SNAPSHOT_PREFIX}{}", short(origin)))
}

pub(crate) fn is_snapshot_for(name: &str, reader: VolumeId) -> bool {
    is_snapshot(name) && name.ends_with(&short(reader))
}

pub(crate) fn is_ours(name: &str) -> bool {
    [RECORDS, NEW_RECORDS, THIN_POOL, NUDGE].contains(&name)
        || id_of(name).is_some()
        || is_to_wipe(name)
        || is_snapshot(name)
}

/// Returns device-mapper's name for a logical volume.
pub(crate) fn mapping(group: &str, name: &str) -> String {
    format!("{}-{}", group.replace('-', "--"), name.replace('-', "--"))
}

/// Returns the group and the logical volume in a mapping's name. It ignores a layer, such as
/// `-tpool`.
pub(crate) fn split_mapping(mapping: &str) -> Option<(String, String)> {
    // No mapping's name has a slash, so one can stand for an escaped dash.
    let marked = (!mapping.contains('/')).then(|| mapping.replace("--", "/"))?;
    let mut parts = marked.split('-').map(|part| part.replace('/', "-"));
    parts.next().zip(parts.next())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A new version must find the logical volumes that an old one made.
    #[test]
    fn names_stay_as_they_are() {
        let id = "3a6eb0790f39ac87-0badcafe-5f0c1b9e7d2a4c58b3e61a7f9d04c2e8";
        assert_eq!([RECORDS, THIN_POOL], ["holdfast-records", "holdfast-thin"]);
        assert_eq!(id_of(&format!("hf-{id}")), VolumeId::parse(id));
        assert!(is_to_wipe(&format!("hf-wipe-{id}")) && !is_ours("hf-wipe-theirs"));
        assert_eq!(
            split_mapping("a--b-holdfast--thin-tpool"),
            Some(("a-b".into(), THIN_POOL.into()))
        );
    }

    #[test]
    fn a_slash_is_not_taken_for_a_dash() {
        assert_eq!(split_mapping("pool-holdfast/thin"), None);
    }

    #[test]
    fn fuzzed_mappings_are_refused_or_read_back_the_same() {
        holdfast_test_support::fuzz_text(
            &["my--group-hf--wipe--1", "pool-holdfast--thin"],
            |text| {
                let again = |(group, name): &(String, String)| mapping(group, name);
                split_mapping(text)
                    .inspect(|parts| assert_eq!(split_mapping(&again(parts)).as_ref(), Some(parts)))
                    .is_some()
            },
        );
    }
}
