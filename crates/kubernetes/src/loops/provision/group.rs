//! The claims of one Pod, which get their volumes on one node or not at all.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::ListParams;

use crate::api;
use crate::error::Result;
use crate::facts::WaitingPod;
use crate::loops::context::{Context, Turn};
use crate::order::Order;
use crate::stopwatches::Stopwatches;
use crate::watch::key_of;

/// The scheduler marks a Pod's claims one by one, and may fail halfway.
const WAIT_FOR_THE_REST: Duration = Duration::from_secs(3);
const WHILE_BUSY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Grouper {
    /// By version of a claim, since it has waited for the Pod's others.
    waits: Stopwatches,
}

pub struct Group<'a> {
    /// Those for which the node is selected.
    pub selected: Vec<Order>,
    /// Those that will need the same node.
    pub expected: Vec<Order>,
    _turn: Turn<'a>,
}

impl Group<'_> {
    pub fn all(&self) -> Vec<&Order> {
        self.selected.iter().chain(&self.expected).collect()
    }
}

impl Grouper {
    /// The group of a claim that has a node, or else how long to wait for it.
    pub async fn gather<'a>(
        &self,
        cx: &'a Context,
        key: &str,
        order: &Order,
    ) -> Result<std::result::Result<Group<'a>, Duration>> {
        let mut pods = pods_waiting_for(cx, key);
        if !order.class.waits_for_a_pod {
            pods.clear();
        } else if pods.is_empty() {
            pods = read_pods_waiting_for(cx, key, order).await?;
        }
        if pods.is_empty() {
            pods.push(Arc::new(WaitingPod { claims: vec![key.to_owned()] }));
        }
        let node = order.selected_node();
        let split = |pod: &Arc<WaitingPod>| -> (Vec<_>, Vec<_>) {
            let orders = pod.claims.iter().filter_map(|key| cx.order(key)?.ok());
            orders
                .filter(|other| other.class.waits_for_a_pod == order.class.waits_for_a_pod)
                .filter(|other| other.selected_node().is_none_or(|selected| Some(selected) == node))
                .partition(|other| other.selected_node().is_some())
        };
        // Of several Pods that share the claim, the one that the scheduler is placing.
        let (selected, expected) =
            pods.iter().map(split).min_by_key(|(_, expected)| expected.len()).unwrap_or_default();
        let waits = &self.waits;
        let keys: Vec<_> = selected.iter().map(|order| key_of(&order.claim)).collect();
        let has_this_claim = keys.iter().any(|selected| selected == key);
        let Some(turn) = cx.take_turn(keys).filter(|_| has_this_claim) else {
            return Ok(Err(WHILE_BUSY));
        };
        if !expected.is_empty() {
            let version = format!("{key}@{}", order.claim.resource_version().unwrap_or_default());
            if let Some(left) = WAIT_FOR_THE_REST.checked_sub(waits.read(&version)) {
                return Ok(Err(left));
            }
        }
        Ok(Ok(Group { selected, expected, _turn: turn }))
    }
}

pub fn pods_waiting_for(cx: &Context, claim: &str) -> Vec<Arc<WaitingPod>> {
    let pods = cx.caches.pods.select(|pod| pod.claims.iter().any(|key| key == claim));
    pods.into_iter().map(|(_, pod)| pod).collect()
}

/// Those of a Pod's claims that wait for the scheduler's choice of a node.
pub fn orders_of(cx: &Context, pod: &WaitingPod) -> Vec<Order> {
    let orders = pod.claims.iter().filter_map(|key| cx.order(key)?.ok());
    orders.filter(|order| order.class.waits_for_a_pod).collect()
}

/// The watch of Pods may lag behind that of claims.
async fn read_pods_waiting_for(
    cx: &Context,
    key: &str,
    order: &Order,
) -> Result<Vec<Arc<WaitingPod>>> {
    let pods = api::beside(&cx.client, &order.claim);
    let uses_claim = |pod: &WaitingPod| pod.claims.iter().any(|claim| claim == key);
    let waiting = ListParams::default().fields(WaitingPod::SELECTOR);
    api::list(&pods, waiting, |pod| WaitingPod::of(pod).filter(uses_claim).map(Arc::new)).await
}
