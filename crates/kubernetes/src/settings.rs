//! These are the controller's settings, and the gauges that its metrics read.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use holdfast_model::VolumeId;
use parking_lot::Mutex;

use crate::{MoveStatus, Rules};

#[derive(Clone)]
pub struct Settings {
    /// The name tells this replica from the others.
    pub name: String,
    pub certificate_lifetime: Duration,
    pub orphan_grace_period: Duration,
    pub admission: Rules,
    pub protects_nodes: bool,
    /// This capacity is published for a node that an autoscaler might add, in place of an estimate.
    pub new_node_bytes: Option<u64>,
    pub labels_namespace: bool,
}

#[derive(Default)]
pub struct Gauges {
    pub is_leader: AtomicBool,
    /// This counts the volumes that were given to a claim and now have no PV. Only the leader sets
    /// it.
    pub volumes_without_pv: AtomicUsize,
    /// These are the moves in progress, by the id of their first volume. Only the leader has any.
    pub moves: Mutex<BTreeMap<VolumeId, MoveStatus>>,
}
