//! The cache keeps these facts of a CSIStorageCapacity.

use k8s_openapi::api::storage::v1::CSIStorageCapacity;
use kube::ResourceExt;

use crate::quantity;

pub const NODE_ANNOTATION: &str = "holdfast.csi/node";

#[derive(Debug, PartialEq)]
pub struct Capacity {
    pub node: String,
    pub available_bytes: u64,
    pub largest_bytes: u64,
}

impl Capacity {
    pub const SELECTOR: &str = "csi.storage.k8s.io/managed-by=holdfast-controller";

    pub fn of(object: CSIStorageCapacity) -> Option<Self> {
        let bytes = |size: &Option<_>| {
            size.as_ref().and_then(|size| quantity::bytes(size).ok()).unwrap_or(0)
        };
        Some(Self {
            node: object.annotations().get(NODE_ANNOTATION).cloned().unwrap_or_default(),
            available_bytes: bytes(&object.capacity),
            largest_bytes: bytes(&object.maximum_volume_size),
        })
    }

    /// Returns whether the figures are within 1% of each other. The free space of a pool that
    /// shares its disk drifts all the time.
    pub fn is_near(&self, other: &Self) -> bool {
        let near = |one: u64, other: u64| one.abs_diff(other) <= one.max(other) / 100;
        near(self.available_bytes, other.available_bytes)
            && near(self.largest_bytes, other.largest_bytes)
    }
}
