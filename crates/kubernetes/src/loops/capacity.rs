//! CSIStorageCapacity: the room on a node, for each class that the scheduler places.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_control::AgentClient;
use holdfast_csi::DRIVER_NAME;
use holdfast_csi::topology::{NODE_KEY, node_value, pool_key};
use holdfast_host::ExpiringMap;
use holdfast_model::parameters::Parameters;
use k8s_openapi::api::storage::v1::CSIStorageCapacity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Api;
use kube::api::{DeleteParams, Patch};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::facts::Class;
use crate::loops::context::{AGENT_MAY_BE_AWAY_FOR, Context};
use crate::loops::offer::{NODE_ANNOTATION, Offer};
use crate::names::CONTROLLER;
use crate::stopwatches::Stopwatches;

/// In place of a node's name, for the offers that stand for a node that an autoscaler might add.
/// No node can have this name.
pub const NEW_NODE: &str = "(new node)";
/// Cluster-autoscaler gives it to the nodes that it only simulates.
const TEMPLATE_LABEL: &str = "cluster-autoscaler.kubernetes.io/template-node";
const LOOK_EVERY: Duration = Duration::from_secs(60);
/// Longer than the scheduler's longest pause between attempts.
const CEILING_LASTS: Duration = Duration::from_secs(20);
/// So that a burst of claims does not share the API server with a burst of these.
const WRITE_AT_MAX_EVERY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct CapacityPublisher {
    /// By node and class: a size above which the scheduler is to look elsewhere.
    ceilings: ExpiringMap<(String, String), u64>,
    /// By node: its count of changes when its room was last published.
    published_at: ExpiringMap<String, u64>,
    /// By node, since it has failed to measure its room.
    unmeasured: Stopwatches,
    owner: ExpiringMap<(), OwnerReference>,
}

struct Wanted {
    class: String,

    offer: Offer,
}

impl Wanted {
    /// The class and the selector of an object cannot change, so they decide its name.
    fn name(&self) -> String {
        let digest = Sha256::digest(format!("{}/{}", self.offer.node, self.class));
        format!("holdfast-{:032x}", digest.first_chunk().copied().map_or(0, u128::from_be_bytes))
    }

    fn object(&self, owner: &OwnerReference) -> Value {
        json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIStorageCapacity",
            "metadata": {
                "name": self.name(),
                "labels": {
                    "csi.storage.k8s.io/drivername": DRIVER_NAME,
                    "csi.storage.k8s.io/managed-by": CONTROLLER,
                },
                "annotations": {NODE_ANNOTATION: self.offer.node},
                "ownerReferences": [owner],
            },
            "storageClassName": self.class,
            "nodeTopology": {"matchLabels": match &*self.offer.node {
                NEW_NODE => json!({TEMPLATE_LABEL: "true"}),
                node => json!({NODE_KEY: node_value(node)}),
            }},
            "capacity": self.offer.available_bytes.to_string(),
            "maximumVolumeSize": self.offer.largest_bytes.to_string(),
        })
    }
}

impl CapacityPublisher {
    /// For a while, the scheduler sees no room on this node for a claim of this class and size.
    pub fn steer_away(&self, cx: &Context, node: &str, class: &str, bytes: u64) {
        let place = (node.to_owned(), class.to_owned());
        self.ceilings.insert(place, bytes.saturating_sub(1), CEILING_LASTS);
        self.published_at.remove(&node.to_owned());
        cx.queues.capacity.add(node);
    }

    pub async fn publish_capacity(&self, cx: &Context, node: &str) -> Result<Next> {
        let next = self.write_capacity(cx, node).await?;
        tokio::time::sleep(WRITE_AT_MAX_EVERY).await;
        Ok(next)
    }

    pub async fn write_capacity(&self, cx: &Context, node: &str) -> Result<Next> {
        let mut present: BTreeMap<_, _> =
            cx.caches.offers.select(|offer| offer.node == node).into_iter().collect();
        let api = Api::<CSIStorageCapacity>::default_namespaced(cx.client.clone());
        let (mut next, has_offers) = (Next::Done, !present.is_empty());
        let mut write = async |wanted: Wanted, may_drift: bool| {
            let is_good =
                |now: &Offer| *now == wanted.offer || may_drift && now.is_near(&wanted.offer);
            let namespaced = format!("{}/{}", cx.client.default_namespace(), wanted.name());
            if !present.remove(&namespaced).is_some_and(|now| is_good(&now)) {
                let object = Patch::Apply(wanted.object(&self.owner(cx).await?));
                api.patch(&wanted.name(), &api::as_controller().force(), &object).await?;
            }
            Result::Ok(())
        };
        match cx.agent(node) {
            _ if node == NEW_NODE => {
                for wanted in offers_for_a_new_node(cx) {
                    write(wanted, false).await?;
                }
            }
            Err((_, Some(grace))) if has_offers => return Ok(Next::After(grace)),
            Err(_) => {}
            Ok(agent) => {
                let (all, look_again) = match self.offers(cx, &agent).await {
                    // It is connected, so its disk hangs. No more Pods should be sent there.
                    Err(_) if self.unmeasured.read(node) > AGENT_MAY_BE_AWAY_FOR => {
                        (Vec::new(), LOOK_EVERY)
                    }
                    measured => measured.inspect(|_| self.unmeasured.reset(node))?,
                };
                let changes = agent.state.changes;
                let may_drift = self.published_at.get(&agent.node) == Some(changes);
                for wanted in all {
                    write(wanted, may_drift).await?;
                }
                // The end of a ceiling is no drift.
                let span = if look_again < LOOK_EVERY {
                    Duration::ZERO
                } else {
                    LOOK_EVERY.saturating_mul(5)
                };
                self.published_at.insert(agent.node, changes, span);
                next = Next::After(look_again);
            }
        }
        for (_, name) in present.keys().filter_map(|key| key.split_once('/')) {
            api.delete_opt(name, &DeleteParams::default()).await?;
        }
        Ok(next)
    }

    /// With the time until they change by themselves.
    async fn offers(&self, cx: &Context, agent: &AgentClient) -> Result<(Vec<Wanted>, Duration)> {
        let (mut all, mut look_again) = (Vec::new(), LOOK_EVERY);
        let Some(node) = cx.caches.nodes.get(&agent.node) else { return Ok((all, look_again)) };
        for (name, class) in
            cx.caches.classes.select(|class| class.waits_for_a_pod && class.allows(&node))
        {
            let room = agent.measure(&class.parameters).await?;
            let is_usable = |pool: &Uuid| {
                node.labels.contains_key(&pool_key(*pool))
                    && cx.registry.holder_of_pool(*pool).is_ok()
            };
            if !room.pool_uuid.parse().is_ok_and(|pool| is_usable(&pool)) {
                continue;
            }
            let mut largest_bytes = room.largest_bytes;
            if let Some((ceiling, left)) =
                self.ceilings.get_with_time_left(&(agent.node.clone(), name.clone()))
            {
                (largest_bytes, look_again) = (largest_bytes.min(ceiling), look_again.min(left));
            }
            let (node, available_bytes) = (agent.node.clone(), room.available_bytes);
            let offer = Offer { node, available_bytes, largest_bytes };
            all.push(Wanted { class: name, offer });
        }
        Ok((all, look_again))
    }

    async fn owner(&self, cx: &Context) -> Result<OwnerReference> {
        if let Some(owner) = self.owner.get(&()) {
            return Ok(owner);
        }
        let owner = api::installation(&cx.client).await?;
        self.owner.insert((), owner.clone(), LOOK_EVERY);
        Ok(owner)
    }
}

/// A new node is taken to be like the one with the largest pool. With no such node in sight, the
/// last figure stands, so that a group can grow again from zero.
fn offers_for_a_new_node(cx: &Context) -> Vec<Wanted> {
    let agents = cx.registry.agents();
    let offer_for = |(class, facts): (String, Arc<Class>)| {
        let pool_name = Parameters::parse(&facts.parameters).ok()?.pool_name();
        let pools = agents.iter().flat_map(|agent| &agent.state.pools);
        let alike = pools.filter(|pool| pool.name == pool_name && !pool.uuid.is_empty());
        let largest = alike.map(|pool| pool.size_bytes.saturating_sub(pool.reserve_bytes)).max();
        let offer = |bytes| Offer {
            node: NEW_NODE.to_owned(),
            available_bytes: bytes,
            largest_bytes: bytes,
        };
        let wanted = Wanted { class, offer: offer(0) };
        let key = format!("{}/{}", cx.client.default_namespace(), wanted.name());
        let last = cx.caches.offers.get(&key).map(|last| last.largest_bytes);
        let bytes = cx.settings.new_node_bytes.or(largest).or(last)?;
        (bytes > 0).then(|| Wanted { offer: offer(bytes), ..wanted })
    };
    let classes = cx.caches.classes.select(|class| class.waits_for_a_pod);
    classes.into_iter().filter_map(offer_for).collect()
}
