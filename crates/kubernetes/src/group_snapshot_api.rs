//! Holdfast reads these parts of the CRDs for group snapshots. A cluster need not have the CRDs.

use std::collections::HashMap;

use k8s_openapi::ClusterResourceScope;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::ObjectMeta;
use serde::Deserialize;

use crate::snapshot_api::{ContentError, resource};

pub const GROUP: &str = "groupsnapshot.storage.k8s.io";

resource!(
    VolumeGroupSnapshotContent,
    "volumegroupsnapshotcontents",
    ClusterResourceScope,
    "groupsnapshot.storage.k8s.io",
    "v1beta2"
);
resource!(
    VolumeGroupSnapshotClass,
    "volumegroupsnapshotclasses",
    ClusterResourceScope,
    "groupsnapshot.storage.k8s.io",
    "v1beta2"
);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeGroupSnapshotContent {
    pub metadata: ObjectMeta,
    pub spec: GroupSpec,
    pub status: GroupStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupSpec {
    pub driver: String,
    pub deletion_policy: String,
    pub source: GroupSource,
    pub volume_group_snapshot_class_name: Option<String>,
    pub volume_group_snapshot_ref: ObjectReference,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupSource {
    pub volume_handles: Vec<String>,
    /// This names a group that exists already.
    pub group_snapshot_handles: Option<GroupHandles>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupHandles {
    pub volume_group_snapshot_handle: String,
    pub volume_snapshot_handles: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupStatus {
    pub volume_group_snapshot_handle: Option<String>,
    pub ready_to_use: bool,
    pub error: ContentError,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeGroupSnapshotClass {
    pub metadata: ObjectMeta,
    pub parameters: HashMap<String, String>,
}
