//! This reconciler publishes a CSIStorageCapacity for each node and each class whose claims the
//! scheduler places.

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
use crate::error::{Error, Result};
use crate::facts::Class;
use crate::names::CONTROLLER;
use crate::reconcilers::capacity_facts::{Capacity, NODE_ANNOTATION};
use crate::reconcilers::context::{AGENT_GRACE_PERIOD, Context};
use crate::stopwatches::Stopwatches;

/// This stands for a node that an autoscaler might add. No real node can have this name.
pub const NEW_NODE: &str = "(new node)";
/// Cluster-autoscaler puts this label on the nodes that it only simulates.
const TEMPLATE_LABEL: &str = "cluster-autoscaler.kubernetes.io/template-node";
const RESYNC_EVERY: Duration = Duration::from_secs(60);
/// This is longer than the scheduler's longest pause between attempts.
const CEILING_LASTS: Duration = Duration::from_secs(20);
/// Writes are spaced out, so that they do not compete with a burst of claims for the API server.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct CapacityPublisher {
    /// The scheduler is to look elsewhere for claims above these sizes, which are kept by node and
    /// class.
    ceilings: ExpiringMap<(String, String), u64>,
    /// This has each node's count of changes at the time when its capacity was last published.
    published_at: ExpiringMap<String, u64>,
    /// This measures for how long each node has failed to report its capacity.
    unmeasured: Stopwatches,
    owner: ExpiringMap<(), OwnerReference>,
}

struct Desired {
    class: String,
    capacity: Capacity,
}

impl Desired {
    /// The class and the selector of an object cannot change, so they decide its name.
    fn name(&self) -> String {
        let digest = Sha256::digest(format!("{}/{}", self.capacity.node, self.class));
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
                "annotations": {NODE_ANNOTATION: self.capacity.node},
                "ownerReferences": [owner],
            },
            "storageClassName": self.class,
            "nodeTopology": {"matchLabels": match &*self.capacity.node {
                NEW_NODE => json!({TEMPLATE_LABEL: "true"}),
                node => json!({NODE_KEY: node_value(node)}),
            }},
            "capacity": self.capacity.available_bytes.to_string(),
            "maximumVolumeSize": self.capacity.largest_bytes.to_string(),
        })
    }
}

impl CapacityPublisher {
    /// Lowers the node's advertised capacity for a while, so that a claim of this class and size
    /// does not fit.
    pub fn lower_capacity(&self, cx: &Context, node: &str, class: &str, bytes: u64) {
        let place = (node.to_owned(), class.to_owned());
        self.ceilings.insert(place, bytes.saturating_sub(1), CEILING_LASTS);
        self.published_at.remove(&node.to_owned());
        cx.queues.capacity.add(node);
    }

    pub async fn publish_capacity(&self, cx: &Context, node: &str) -> Result<Next> {
        let next = self.write_capacity(cx, node).await?;
        tokio::time::sleep(MIN_WRITE_INTERVAL).await;
        Ok(next)
    }

    pub async fn write_capacity(&self, cx: &Context, node: &str) -> Result<Next> {
        let mut present: BTreeMap<_, _> =
            cx.caches.capacities.select(|capacity| capacity.node == node).into_iter().collect();
        let api = Api::<CSIStorageCapacity>::default_namespaced(cx.client.clone());
        let (mut next, has_published) = (Next::Done, !present.is_empty());
        let mut write = async |desired: Desired, may_drift: bool| {
            let is_good = |now: &Capacity| {
                *now == desired.capacity || may_drift && now.is_near(&desired.capacity)
            };
            let namespaced = format!("{}/{}", cx.client.default_namespace(), desired.name());
            if !present.remove(&namespaced).is_some_and(|now| is_good(&now)) {
                let object = Patch::Apply(desired.object(&self.owner(cx).await?));
                api.patch(&desired.name(), &api::as_controller().force(), &object).await?;
            }
            Ok::<_, Error>(())
        };
        match cx.agent(node) {
            _ if node == NEW_NODE => {
                for desired in new_node_capacities(cx) {
                    write(desired, false).await?;
                }
            }
            Err((_, Some(grace))) if has_published => return Ok(Next::After(grace)),
            Err(_) => {}
            Ok(agent) => {
                let (all, recheck) = match self.capacities(cx, &agent).await {
                    // The agent is connected, so its disk hangs. No more Pods should be sent there.
                    Err(_) if self.unmeasured.read(node) > AGENT_GRACE_PERIOD => {
                        (Vec::new(), RESYNC_EVERY)
                    }
                    measured => measured.inspect(|_| self.unmeasured.reset(node))?,
                };
                let changes = agent.state.changes;
                let may_drift = self.published_at.get(&agent.node) == Some(changes);
                for desired in all {
                    write(desired, may_drift).await?;
                }
                // The end of a ceiling must be published, however small the change is.
                let has_ceiling = recheck < RESYNC_EVERY;
                let span =
                    if has_ceiling { Duration::ZERO } else { RESYNC_EVERY.saturating_mul(5) };
                self.published_at.insert(agent.node, changes, span);
                next = Next::After(recheck);
            }
        }
        for (_, name) in present.keys().filter_map(|key| key.split_once('/')) {
            api.delete_opt(name, &DeleteParams::default()).await?;
        }
        Ok(next)
    }

    /// Returns the node's capacities, and the time after which they must be computed again.
    async fn capacities(
        &self,
        cx: &Context,
        agent: &AgentClient,
    ) -> Result<(Vec<Desired>, Duration)> {
        let (mut all, mut recheck) = (Vec::new(), RESYNC_EVERY);
        let Some(node) = cx.caches.nodes.get(&agent.node) else { return Ok((all, recheck)) };
        let is_published = |class: &Class| class.waits_for_a_pod && class.allows(&node);
        for (name, class) in cx.caches.classes.select(is_published) {
            let space = agent.measure(&class.parameters).await?;
            let is_usable = |pool: &Uuid| {
                node.labels.contains_key(&pool_key(*pool))
                    && cx.registry.holder_of_pool(*pool).is_ok()
            };
            if !space.pool_uuid.parse().is_ok_and(|pool| is_usable(&pool)) {
                continue;
            }
            let mut largest_bytes = space.largest_bytes;
            let key = (agent.node.clone(), name.clone());
            if let Some((ceiling, left)) = self.ceilings.get_with_time_left(&key) {
                (largest_bytes, recheck) = (largest_bytes.min(ceiling), recheck.min(left));
            }
            let (node, available_bytes) = (agent.node.clone(), space.available_bytes);
            let capacity = Capacity { node, available_bytes, largest_bytes };
            all.push(Desired { class: name, capacity });
        }
        Ok((all, recheck))
    }

    async fn owner(&self, cx: &Context) -> Result<OwnerReference> {
        if let Some(owner) = self.owner.get(&()) {
            return Ok(owner);
        }
        let owner = api::installation(&cx.client).await?;
        self.owner.insert((), owner.clone(), RESYNC_EVERY);
        Ok(owner)
    }
}

/// A new node is assumed to be like the one with the largest pool. If there is no such node, the
/// last figure stands, so that a node group can grow again from zero.
fn new_node_capacities(cx: &Context) -> Vec<Desired> {
    let agents = cx.registry.agents();
    let capacity_for = |(class, facts): (String, Arc<Class>)| {
        let pool_name = Parameters::parse(&facts.parameters).ok()?.pool_name();
        let pools = agents.iter().flat_map(|agent| &agent.state.pools);
        let alike = pools.filter(|pool| pool.name == pool_name && !pool.uuid.is_empty());
        let largest = alike.map(|pool| pool.size_bytes.saturating_sub(pool.reserve_bytes)).max();
        let capacity = |bytes| Capacity {
            node: NEW_NODE.to_owned(),
            available_bytes: bytes,
            largest_bytes: bytes,
        };
        let desired = Desired { class, capacity: capacity(0) };
        let key = format!("{}/{}", cx.client.default_namespace(), desired.name());
        let last = cx.caches.capacities.get(&key).map(|last| last.largest_bytes);
        let bytes = cx.settings.new_node_bytes.or(largest).or(last)?;
        (bytes > 0).then(|| Desired { capacity: capacity(bytes), ..desired })
    };
    let classes = cx.caches.classes.select(|class| class.waits_for_a_pod);
    classes.into_iter().filter_map(capacity_for).collect()
}
