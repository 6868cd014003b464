//! The annotations of a VolumeSnapshotContent or a VolumeGroupSnapshotContent say where its data is,
//! and where it should go.

use holdfast_model::VolumeId;
use kube::ResourceExt;
use uuid::Uuid;

/// This asks for a move to this node, or to any other with `*`.
pub const MOVE_TO: &str = "holdfast.csi/move-to";
/// This has the UUID of the pool that has the snapshot, or a member of the group. If it is absent,
/// that is the pool in the id.
pub const POOL: &str = "holdfast.csi/pool";
/// The node of this pool may have a second copy. That is a move's target until the copy is
/// complete, and its source afterwards.
pub const OTHER_POOL: &str = "holdfast.csi/other-pool";
/// This says why the last move has failed.
pub const MOVE_ERROR: &str = "holdfast.csi/move-error";

pub fn pool_in(content: &impl ResourceExt, key: &str) -> Option<Uuid> {
    content.annotations().get(key)?.trim().parse().ok()
}

pub fn pool_of(content: &impl ResourceExt, id: VolumeId) -> Uuid {
    pool_in(content, POOL).unwrap_or(id.first_pool())
}

pub fn is_moving(content: &impl ResourceExt) -> bool {
    [MOVE_TO, OTHER_POOL].iter().any(|key| content.annotations().contains_key(*key))
}
