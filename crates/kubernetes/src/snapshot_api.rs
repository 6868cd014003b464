//! Holdfast reads these parts of the snapshot CRDs. A cluster need not have the CRDs.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::ObjectMeta;
use serde::Deserialize;

pub const GROUP: &str = "snapshot.storage.k8s.io";

macro_rules! resource {
    ($name:ident, $plural:literal, $scope:ty) => {
        resource!($name, $plural, $scope, "snapshot.storage.k8s.io", "v1");
    };
    ($name:ident, $plural:literal, $scope:ty, $group:literal, $version:literal) => {
        impl k8s_openapi::Resource for $name {
            const API_VERSION: &'static str = concat!($group, "/", $version);
            const GROUP: &'static str = $group;
            const KIND: &'static str = stringify!($name);
            const VERSION: &'static str = $version;
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use resource;

resource!(VolumeSnapshot, "volumesnapshots", NamespaceResourceScope);
resource!(VolumeSnapshotContent, "volumesnapshotcontents", ClusterResourceScope);
resource!(VolumeSnapshotClass, "volumesnapshotclasses", ClusterResourceScope);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeSnapshot {
    pub metadata: ObjectMeta,
    pub status: SnapshotStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotStatus {
    pub bound_volume_snapshot_content_name: Option<String>,
    pub ready_to_use: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeSnapshotContent {
    pub metadata: ObjectMeta,
    pub spec: ContentSpec,
    pub status: ContentStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSpec {
    pub driver: String,
    pub deletion_policy: String,
    pub source: ContentSource,
    pub source_volume_mode: Option<String>,
    pub volume_snapshot_class_name: Option<String>,
    pub volume_snapshot_ref: ObjectReference,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSource {
    pub volume_handle: Option<String>,
    pub snapshot_handle: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentStatus {
    pub snapshot_handle: Option<String>,
    pub volume_group_snapshot_handle: Option<String>,
    pub ready_to_use: bool,
    pub restore_size: u64,
    pub error: ContentError,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ContentError {
    pub message: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeSnapshotClass {
    pub metadata: ObjectMeta,
    pub parameters: std::collections::HashMap<String, String>,
}
