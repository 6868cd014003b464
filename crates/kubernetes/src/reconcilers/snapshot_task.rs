//! The caches keep only the pending task of a VolumeSnapshotContent or a
//! VolumeGroupSnapshotContent.

use holdfast_csi::DRIVER_NAME;
use holdfast_model::VolumeId;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;

use crate::api::{Object, has_finalizer};
use crate::facts::named;
use crate::group_snapshot_api::VolumeGroupSnapshotContent;
use crate::moves::snapshot;
use crate::snapshot_api::VolumeSnapshotContent;

const GROUP_MEMBER: &str = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle";

/// Both kinds of content have the same life cycle, under different names.
pub trait Content: Object {
    const BEING_CREATED: &str;
    const BEING_DELETED: &str;
    const BOUND_PROTECTION: &str;
    /// This is the reason of the event that reports a failure to take the snapshot.
    const CREATION_FAILED: &str;
    const IS_GROUP: bool;

    fn driver(&self) -> &str;
    /// A content that names an existing snapshot has a handle before it has a status.
    fn handle(&self) -> Option<&str>;
    /// Returns whether the content was written for a snapshot that existed already.
    fn is_imported(&self) -> bool;
    fn is_ready(&self) -> bool;
    /// Returns the VolumeSnapshot or the VolumeGroupSnapshot.
    fn bound_to(&self) -> &ObjectReference;
    fn deletes_data(&self) -> bool;
    fn error_message(&self) -> &str;
    /// Returns whether Holdfast is to take the snapshot, or to look up an existing one.
    fn awaits_status(&self) -> bool;
}

impl Content for VolumeSnapshotContent {
    const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
    const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
    const BOUND_PROTECTION: &str =
        "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
    const CREATION_FAILED: &str = "SnapshotCreationFailed";
    const IS_GROUP: bool = false;

    fn handle(&self) -> Option<&str> {
        self.status.snapshot_handle.as_deref().or(self.spec.source.snapshot_handle.as_deref())
    }

    fn is_imported(&self) -> bool {
        self.spec.source.snapshot_handle.is_some()
    }

    fn is_ready(&self) -> bool {
        self.status.ready_to_use
    }

    fn driver(&self) -> &str {
        &self.spec.driver
    }

    fn bound_to(&self) -> &ObjectReference {
        &self.spec.volume_snapshot_ref
    }

    fn deletes_data(&self) -> bool {
        self.spec.deletion_policy == "Delete" && !self.is_group_member()
    }

    fn error_message(&self) -> &str {
        &self.status.error.message
    }

    /// The snapshot-controller copies the status of a new group's member from the group.
    fn awaits_status(&self) -> bool {
        let is_new_member = self.spec.source.snapshot_handle.is_none() && self.is_group_member();
        !self.status.ready_to_use && !is_new_member
    }
}

impl VolumeSnapshotContent {
    pub fn is_group_member(&self) -> bool {
        self.annotations().contains_key(GROUP_MEMBER)
            || self.status.volume_group_snapshot_handle.is_some()
    }
}

impl Content for VolumeGroupSnapshotContent {
    const BEING_CREATED: &str =
        "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-created";
    const BEING_DELETED: &str =
        "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted";
    const BOUND_PROTECTION: &str =
        "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection";
    const CREATION_FAILED: &str = "GroupSnapshotCreationFailed";
    const IS_GROUP: bool = true;

    fn handle(&self) -> Option<&str> {
        let given = self.spec.source.group_snapshot_handles.as_ref();
        let given = given.map(|handles| handles.volume_group_snapshot_handle.as_str());
        self.status.volume_group_snapshot_handle.as_deref().or(given)
    }

    fn is_imported(&self) -> bool {
        self.spec.source.group_snapshot_handles.is_some()
    }

    fn is_ready(&self) -> bool {
        self.status.ready_to_use
    }

    fn driver(&self) -> &str {
        &self.spec.driver
    }

    fn bound_to(&self) -> &ObjectReference {
        &self.spec.volume_group_snapshot_ref
    }

    fn deletes_data(&self) -> bool {
        self.spec.deletion_policy == "Delete"
    }

    fn error_message(&self) -> &str {
        &self.status.error.message
    }

    /// A new group waits for the finalizer, without which the content could vanish and leak it.
    fn awaits_status(&self) -> bool {
        let exists = self.spec.source.group_snapshot_handles.is_some();
        !self.status.ready_to_use && (exists || has_finalizer(self, Self::BOUND_PROTECTION))
    }
}

/// A task is the work that one of Holdfast's contents needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Nothing,
    Take,
    Move,
    Remove,
}

impl Task {
    pub fn of<C: Content>(content: &C) -> Option<Self> {
        let has = |key| content.annotations().contains_key(key);
        let is_deleting = content.meta().deletion_timestamp.is_some()
            && (has(C::BEING_DELETED) || named(&content.bound_to().uid).is_none());
        let is_backup = content.handle().and_then(VolumeId::parse).is_some_and(VolumeId::is_backup);
        if content.driver() != DRIVER_NAME {
            None
        } else if has(C::BEING_CREATED) {
            // The node may be taking the snapshot, whose handle is not known yet.
            Some(Self::Take)
        } else if is_deleting && has_finalizer(content, C::BOUND_PROTECTION) {
            Some(Self::Remove)
        } else if !is_deleting && content.is_ready() && !is_backup && snapshot::is_moving(content) {
            Some(Self::Move)
        } else if is_deleting || !content.awaits_status() {
            Some(Self::Nothing)
        } else {
            Some(Self::Take)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_content_of_a_member_never_takes_or_destroys_a_snapshot_by_itself() {
        let mut member: VolumeSnapshotContent = from_value(json!({
            "metadata": {
                "annotations": {GROUP_MEMBER: "g"},
                "finalizers": [VolumeSnapshotContent::BOUND_PROTECTION],
            },
            "spec": {"driver": DRIVER_NAME, "deletionPolicy": "Delete", "source": {"volumeHandle": "v"}},
        }))
        .unwrap();
        assert_eq!(Task::of(&member), Some(Task::Nothing));
        member.metadata.deletion_timestamp = from_value(json!("2026-01-02T03:04:05Z")).unwrap();
        assert_eq!((Task::of(&member), member.deletes_data()), (Some(Task::Remove), false));
    }

    #[test]
    fn a_group_is_taken_only_once_its_content_cannot_vanish() {
        let spec = json!({"driver": DRIVER_NAME, "source": {"volumeHandles": ["v"]}});
        let mut content: VolumeGroupSnapshotContent = from_value(json!({"spec": spec})).unwrap();
        assert_eq!(Task::of(&content), Some(Task::Nothing));
        content.finalizers_mut().push(VolumeGroupSnapshotContent::BOUND_PROTECTION.into());
        assert_eq!(Task::of(&content), Some(Task::Take));
    }
}
