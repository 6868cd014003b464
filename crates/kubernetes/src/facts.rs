//! The caches keep these facts of each object. Only a change of the facts wakes a reconciler.

use std::collections::BTreeMap;

use holdfast_csi::DRIVER_NAME;
use holdfast_csi::topology::{NODE_KEY, pool_key};
use holdfast_model::Ownership;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::{StorageClass, VolumeAttributesClass};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use crate::moves::{Request, Status};
use crate::names::{
    DRAIN_TAINTS, FINALIZER, KEEP_NODE, KEEPS_CLAIM, OWN_ANNOTATIONS, PROVISIONED_BY,
    RECLAIM_POLICY,
};
use crate::owner_record::{LAST_NODE, OwnerRecord};
use crate::{api, pods, quantity};

#[derive(PartialEq)]
pub enum Claim {
    Unbound(Box<core::PersistentVolumeClaim>),
    /// The claim is bound, and needs work. A claim that needs nothing is not cached at all.
    Changing {
        volume: String,
        growth: Option<Growth>,
        wanted_class: Option<String>,
        /// The claim has the finalizer that protects the source of a clone.
        is_kept: bool,
        move_request: Option<Request>,
        /// The claim shows a move that has not ended.
        is_moving: bool,
    },
}

#[derive(PartialEq)]
pub struct Growth {
    requested: u64,
    capacity: u64,
    state: Option<String>,
}

impl Claim {
    pub fn of(mut claim: core::PersistentVolumeClaim) -> Option<Self> {
        let Some(volume) = named(&claim.spec.as_ref()?.volume_name).map(str::to_owned) else {
            claim.metadata.managed_fields = None;
            let is_being_deleted = claim.metadata.deletion_timestamp.is_some();
            return (!is_being_deleted).then(|| Self::Unbound(claim.into()));
        };
        let status =
            claim.status.as_ref().filter(|status| status.phase.as_deref() == Some("Bound"))?;
        let capacity = quantity::storage(status.capacity.as_ref()).unwrap_or(u64::MAX);
        let requested = quantity::requested(&claim).unwrap_or(0);
        let state =
            status.allocated_resource_statuses.as_ref().and_then(|states| states.get("storage"));
        let growth =
            (requested > capacity).then(|| Growth { requested, capacity, state: state.cloned() });
        let wanted = named(&claim.spec.as_ref()?.volume_attributes_class_name);
        let is_reconciled = wanted == named(&status.current_volume_attributes_class_name)
            && status.modify_volume_status.is_none();
        let wanted_class = (!is_reconciled).then(|| wanted.unwrap_or_default().to_owned());
        let is_kept = api::has_finalizer(&claim, KEEPS_CLAIM);
        let move_request = Request::of(&claim);
        let is_moving = Status::of(&claim).is_some_and(|status| !status.phase.has_ended());
        let needs_work = growth.is_some()
            || wanted_class.is_some()
            || is_kept
            || move_request.is_some()
            || is_moving;
        needs_work.then_some(Self::Changing {
            volume,
            growth,
            wanted_class,
            is_kept,
            move_request,
            is_moving,
        })
    }

    pub fn unbound(&self) -> Option<&core::PersistentVolumeClaim> {
        if let Self::Unbound(claim) = self { Some(claim) } else { None }
    }
}

/// Returns the name unless it is empty, which Kubernetes treats as unset.
pub fn named(name: &Option<String>) -> Option<&str> {
    name.as_deref().filter(|name| !name.is_empty())
}

/// Returns the name of the PV that the claim is bound to, or asks for.
pub fn bound_volume(claim: &core::PersistentVolumeClaim) -> Option<&str> {
    named(&claim.spec.as_ref()?.volume_name)
}

/// These are the facts of a PV of Holdfast's.
#[derive(Debug, PartialEq)]
pub struct Volume {
    pub handle: String,
    pub record: Option<OwnerRecord>,
    pub phase: String,
    /// The claim is given as `NAMESPACE/NAME`.
    pub claim: Option<String>,
    /// The PV is bound to another claim than the one that it was made for.
    pub is_rebound: bool,
    pub last_node: Option<String>,
    pub size_bytes: Option<u64>,
    /// The reclaim policy is Delete, and no other provisioner claims to have made the PV.
    pub is_ours_to_delete: bool,
    pub has_finalizer: bool,
    pub is_being_deleted: bool,
    /// The node affinity names another pool than the one that the volume has moved to.
    pub is_misplaced: bool,
    /// The PV is retained for the time that it takes to replace it.
    pub is_being_replaced: bool,
}

impl Volume {
    pub fn of(volume: &core::PersistentVolume) -> Option<Self> {
        let spec = volume.spec.as_ref()?;
        let source = spec.csi.as_ref().filter(|source| source.driver == DRIVER_NAME)?;
        let phase = volume.status.as_ref().and_then(|status| status.phase.clone());
        let is_ours = volume.annotations().get(PROVISIONED_BY).is_none_or(|by| by == DRIVER_NAME);
        let policy = spec.persistent_volume_reclaim_policy.as_deref();
        let record = OwnerRecord::of(volume);
        let moved = record.as_ref().filter(|record| !record.is_movable && record.has_epochs());
        let required = spec.node_affinity.as_ref().and_then(|affinity| affinity.required.as_ref());
        let is_misplaced = moved.zip(required).is_some_and(|(record, required)| {
            let (Ownership { pool, since, .. }, terms) =
                (record.ownership, &required.node_selector_terms);
            let mut rules = terms.iter().flat_map(|term| term.match_expressions.iter().flatten());
            since > 1 && rules.all(|rule| rule.key != pool_key(pool))
        });
        Some(Self {
            record,
            is_misplaced,
            is_being_replaced: volume.annotations().contains_key(RECLAIM_POLICY),
            handle: source.volume_handle.clone(),
            phase: phase.unwrap_or_default(),
            claim: spec.claim_ref.as_ref().and_then(|claim| {
                Some(format!("{}/{}", claim.namespace.as_ref()?, claim.name.as_ref()?))
            }),
            is_rebound: claim_uid(volume)
                .is_some_and(|uid| volume.name_any() != format!("pvc-{uid}")),
            size_bytes: quantity::storage(spec.capacity.as_ref()),
            last_node: volume.annotations().get(LAST_NODE).cloned(),
            is_ours_to_delete: is_ours && policy == Some("Delete"),
            has_finalizer: api::has_finalizer(volume, FINALIZER),
            is_being_deleted: volume.metadata.deletion_timestamp.is_some(),
        })
    }
}

/// These are the facts of a StorageClass of Holdfast's.
#[derive(Default, PartialEq)]
pub struct Class {
    pub name: String,
    pub parameters: BTreeMap<String, String>,
    pub waits_for_a_pod: bool,
    pub reclaim_policy: String,
    pub mount_options: Vec<String>,
    pub allowed_topologies: Vec<core::TopologySelectorTerm>,
}

impl Class {
    pub fn of(class: StorageClass) -> Option<Self> {
        (class.provisioner == DRIVER_NAME).then(|| Self {
            name: class.name_any(),
            parameters: class.parameters.unwrap_or_default(),
            waits_for_a_pod: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            reclaim_policy: class.reclaim_policy.unwrap_or_else(|| "Delete".to_owned()),
            mount_options: class.mount_options.unwrap_or_default(),
            allowed_topologies: class.allowed_topologies.unwrap_or_default(),
        })
    }

    pub fn allows(&self, node: &Node) -> bool {
        let holds = |rule: &core::TopologySelectorLabelRequirement| {
            node.labels.get(&rule.key).is_some_and(|value| rule.values.contains(value))
        };
        let matches = |term: &core::TopologySelectorTerm| {
            term.match_label_expressions.as_ref().is_some_and(|rules| rules.iter().all(holds))
        };
        self.allowed_topologies.is_empty() || self.allowed_topologies.iter().any(matches)
    }
}

/// This holds the parameters of a VolumeAttributesClass, or the reason that Holdfast cannot apply
/// it.
#[derive(PartialEq)]
pub struct Attributes(pub Result<BTreeMap<String, String>, String>);

impl Attributes {
    pub fn of(class: VolumeAttributesClass) -> Option<Self> {
        Some(Self(if class.driver_name == DRIVER_NAME {
            Ok(class.parameters.unwrap_or_default())
        } else {
            let (name, driver) = (class.name_any(), &class.driver_name);
            Err(format!(
                "the VolumeAttributesClass {name} is for {driver}; name one for {DRIVER_NAME}"
            ))
        }))
    }

    pub fn missing(name: &str) -> String {
        format!("the VolumeAttributesClass {name} does not exist; create it, or name another")
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub labels: BTreeMap<String, String>,
    /// The node has a taint that keeps Pods away.
    pub is_tainted: bool,
    pub is_cordoned: bool,
    /// The node is cordoned, or an autoscaler is about to remove it.
    pub is_being_drained: bool,
    pub is_out_of_service: bool,
    pub is_ready: bool,
    /// The control plane has not heard from the node since this time.
    pub unheard_since: Option<Timestamp>,
    /// This time comes from the node's own clock.
    pub ready_since: Option<Timestamp>,
    pub created: Option<Timestamp>,
    /// Only the annotations that concern autoscalers are kept.
    pub annotations: BTreeMap<String, String>,
}

impl Node {
    pub fn of(node: core::Node) -> Option<Self> {
        let spec = node.spec.unwrap_or_default();
        let taints = || spec.taints.iter().flatten();
        let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
        let ready =
            conditions.into_iter().find(|condition| condition.type_ == "Ready").unwrap_or_default();
        let mut annotations = node.metadata.annotations.unwrap_or_default();
        annotations.retain(|key, _| key == OWN_ANNOTATIONS || KEEP_NODE.contains(&key.as_str()));
        let since = ready.last_transition_time.map(|time| time.0);
        Some(Self {
            annotations,
            created: node.metadata.creation_timestamp.map(|time| time.0),
            labels: node.metadata.labels.unwrap_or_default(),
            is_tainted: taints().any(|taint| taint.effect != "PreferNoSchedule"),
            is_cordoned: spec.unschedulable == Some(true),
            is_being_drained: spec.unschedulable == Some(true)
                || taints().any(|taint| DRAIN_TAINTS.contains(&taint.key.as_str())),
            is_out_of_service: taints()
                .any(|taint| taint.key == "node.kubernetes.io/out-of-service"),
            is_ready: ready.status == "True",
            unheard_since: since.filter(|_| ready.status == "Unknown"),
            ready_since: since.filter(|_| ready.status == "True"),
        })
    }

    pub fn is_live(&self) -> bool {
        self.is_ready && !self.is_out_of_service
    }

    /// Returns whether kubelet has ever registered an agent on the node.
    pub fn has_agent(&self) -> bool {
        self.labels.contains_key(NODE_KEY)
    }

    /// Returns whether a Pod with a volume of Holdfast's could start on the node.
    pub fn is_open(&self) -> bool {
        self.is_live() && !self.is_cordoned && self.has_agent()
    }
}

/// Returns the UID of the claim that the PV is bound to, or is reserved for.
pub fn claim_uid(volume: &core::PersistentVolume) -> Option<String> {
    volume.spec.as_ref()?.claim_ref.as_ref()?.uid.clone()
}

/// A waiting Pod has claims and no node yet.
#[derive(PartialEq)]
pub struct WaitingPod {
    /// The claims are given as `NAMESPACE/NAME`.
    pub claims: Vec<String>,
    pub is_gated: bool,
}

impl WaitingPod {
    pub const SELECTOR: &str = "spec.nodeName=";

    pub fn of(pod: core::Pod) -> Option<Self> {
        let mut claims = pods::claim_keys(&pod);
        claims.sort();
        claims.dedup();
        (!claims.is_empty() && pod.metadata.deletion_timestamp.is_none())
            .then_some(Self { claims, is_gated: pods::is_gated(&pod) })
    }
}
