//! What the cache keeps of a VolumeSnapshotContent.

use holdfast_csi::DRIVER_NAME;
use kube::ResourceExt;

use crate::facts::named;
use crate::snapshot_api::VolumeSnapshotContent;

pub const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
pub const BOUND_PROTECTION: &str =
    "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
const GROUP_MEMBER: &str = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle";

/// What one of Holdfast's contents needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Nothing,
    Take,
    Remove,
}

impl Task {
    pub fn of(content: &VolumeSnapshotContent) -> Option<Self> {
        let has = |key| content.annotations().contains_key(key);
        let is_going = content.metadata.deletion_timestamp.is_some()
            && (has(BEING_DELETED) || named(&content.spec.volume_snapshot_ref.uid).is_none());
        (content.spec.driver == DRIVER_NAME && !has(GROUP_MEMBER)).then(|| match () {
            // The node may be at work on it, and its handle is not known yet.
            () if has(BEING_CREATED) => Self::Take,
            () if is_going && content.finalizers().iter().any(|own| own == BOUND_PROTECTION) => {
                Self::Remove
            }
            () if is_going || content.status.ready_to_use => Self::Nothing,
            () => Self::Take,
        })
    }
}
