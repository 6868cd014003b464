//! These modules read from PVs and Nodes who owns a volume, and whether that owner is lost.

pub(crate) mod liveness;
mod owner_store;
pub(crate) mod tombstones;

pub(crate) use owner_store::{PvOwnerStore, VolumeEntry};
