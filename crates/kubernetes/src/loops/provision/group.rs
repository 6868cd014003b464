//! The claims of one Pod, which get their volumes on one node or not at all.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::api;
use crate::error::Result;
use crate::facts::WaitingPod;
use crate::loops::Loops;
use crate::order::Order;
use crate::stopwatches::Stopwatches;
use crate::watch::key_of;

/// The scheduler marks a Pod's claims one by one, and may fail halfway.
const WAIT_FOR_THE_REST: Duration = Duration::from_secs(3);
const WHILE_BUSY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct State {
    busy: RefCell<HashSet<String>>,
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

/// While it lasts, no other work reserves or quarantines the volumes of these claims.
pub struct Turn<'a> {
    claims: Vec<String>,
    busy: &'a RefCell<HashSet<String>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.busy.borrow_mut().retain(|claim| !self.claims.contains(claim));
    }
}

impl Loops<'_> {
    pub(in crate::loops) fn take_turn(&self, claims: Vec<String>) -> Option<Turn<'_>> {
        let busy = &self.provisioning.groups.busy;
        if claims.iter().any(|claim| busy.borrow().contains(claim)) {
            return None;
        }
        busy.borrow_mut().extend(claims.iter().cloned());
        Some(Turn { claims, busy })
    }

    pub(super) fn pods_waiting_for(&self, claim: &str) -> Vec<Arc<WaitingPod>> {
        let pods = self.caches.pods.select(|pod| pod.claims.iter().any(|key| key == claim));
        pods.into_iter().map(|(_, pod)| pod).collect()
    }

    /// Those of a Pod's claims that wait for the scheduler's choice of a node.
    pub(super) fn orders_of(&self, pod: &WaitingPod) -> Vec<Order> {
        let orders = pod.claims.iter().filter_map(|key| self.order(key)?.ok());
        orders.filter(|order| order.class.waits_for_a_pod).collect()
    }

    /// The group of a claim that has a node, or else how long to wait for it.
    pub(super) async fn gather(
        &self,
        key: &str,
        order: &Order,
    ) -> Result<std::result::Result<Group<'_>, Duration>> {
        let mut pods = self.pods_waiting_for(key);
        if !order.class.waits_for_a_pod {
            pods.clear();
        } else if pods.is_empty() {
            pods = self.read_pods_waiting_for(key, order).await?;
        }
        if pods.is_empty() {
            pods.push(Arc::new(WaitingPod { claims: vec![key.to_owned()] }));
        }
        let node = order.selected_node();
        let split = |pod: &Arc<WaitingPod>| -> (Vec<_>, Vec<_>) {
            let orders = pod.claims.iter().filter_map(|key| self.order(key)?.ok());
            orders
                .filter(|other| other.class.waits_for_a_pod == order.class.waits_for_a_pod)
                .filter(|other| other.selected_node().is_none_or(|selected| Some(selected) == node))
                .partition(|other| other.selected_node().is_some())
        };
        // Of several Pods that share the claim, the one that the scheduler is placing.
        let (selected, expected) =
            pods.iter().map(split).min_by_key(|(_, expected)| expected.len()).unwrap_or_default();
        let waits = &self.provisioning.groups.waits;
        let keys: Vec<_> = selected.iter().map(|order| key_of(&order.claim)).collect();
        let has_this_claim = keys.iter().any(|selected| selected == key);
        let Some(turn) = self.take_turn(keys).filter(|_| has_this_claim) else {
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

    /// The watch of Pods may lag behind that of claims.
    async fn read_pods_waiting_for(
        &self,
        key: &str,
        order: &Order,
    ) -> Result<Vec<Arc<WaitingPod>>> {
        let pods =
            Api::namespaced(self.client.clone(), &order.claim.namespace().unwrap_or_default());
        let uses_claim = |pod: &WaitingPod| pod.claims.iter().any(|claim| claim == key);
        let waiting = ListParams::default().fields(WaitingPod::SELECTOR);
        api::list(&pods, waiting, |pod| WaitingPod::of(pod).filter(uses_claim).map(Arc::new)).await
    }
}
