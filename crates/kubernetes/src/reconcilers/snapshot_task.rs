//! The cache keeps only the pending task of a VolumeSnapshotContent.

use holdfast_csi::DRIVER_NAME;
use kube::ResourceExt;

use crate::api::has_finalizer;
use crate::facts::named;
use crate::snapshot_api::VolumeSnapshotContent;

pub const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
pub const BOUND_PROTECTION: &str =
    "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
const GROUP_MEMBER: &str = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle";

/// A task is the work that one of Holdfast's VolumeSnapshotContents needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Nothing,
    Take,
    Remove,
}

impl Task {
    pub fn of(content: &VolumeSnapshotContent) -> Option<Self> {
        let has = |key| content.annotations().contains_key(key);
        let is_deleting = content.metadata.deletion_timestamp.is_some()
            && (has(BEING_DELETED) || named(&content.spec.volume_snapshot_ref.uid).is_none());
        if content.spec.driver != DRIVER_NAME || has(GROUP_MEMBER) {
            None
        } else if has(BEING_CREATED) {
            // The node may be taking the snapshot, whose handle is not known yet.
            Some(Self::Take)
        } else if is_deleting && has_finalizer(content, BOUND_PROTECTION) {
            Some(Self::Remove)
        } else if is_deleting || content.status.ready_to_use {
            Some(Self::Nothing)
        } else {
            Some(Self::Take)
        }
    }
}
