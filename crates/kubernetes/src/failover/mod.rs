//! Who owns a volume and whether that owner is lost, as its PV and the Nodes tell.

pub(crate) mod liveness;
mod owner_store;
pub(crate) mod tombstones;

pub(crate) use owner_store::PvOwnerStore;
