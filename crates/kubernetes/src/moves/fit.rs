//! This module predicts whether the scheduler would put a Pod's successor on a node. It does no I/O.
//! Spread constraints play no part, since a Pod that may run on only one node meets them there.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self as core, Container, Pod, PodAffinityTerm, PodSpec, Taint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use crate::admission::{matches, own_affinity};
use crate::facts::Node;
use crate::{pods, quantity};

/// These are amounts of resources, in thousandths of their units.
type Amounts = BTreeMap<String, u128>;

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub facts: Node,
    taints: Vec<Taint>,
    allocatable: Amounts,
}

/// This is what placement needs to know of any Pod.
#[derive(Clone)]
pub struct PlacedPod {
    pub namespace: String,
    pub name: String,
    pub node: String,
    labels: BTreeMap<String, String>,
    requests: Amounts,
    host_ports: Vec<(i32, String)>,
    shuns: Vec<PodAffinityTerm>,
}

fn amounts(given: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    let amount = |(name, text): (&String, _)| Some((name.clone(), quantity::thousandths(text)?));
    given.into_iter().flatten().filter_map(amount).collect()
}

fn combine(mut all: Amounts, more: Amounts, how: fn(u128, u128) -> u128) -> Amounts {
    for (name, amount) in more {
        all.entry(name).and_modify(|so_far| *so_far = how(*so_far, amount)).or_insert(amount);
    }
    all
}

fn sum(all: impl Iterator<Item = Amounts>) -> Amounts {
    all.fold(Amounts::new(), |sum, more| combine(sum, more, u128::saturating_add))
}

fn requests(spec: &PodSpec) -> Amounts {
    let of =
        |one: &Container| amounts(one.resources.as_ref().and_then(|all| all.requests.as_ref()));
    let (sidecars, once): (Vec<_>, Vec<_>) =
        spec.init_containers.iter().flatten().partition(|one| one.restart_policy.is_some());
    let running = sum(spec.containers.iter().chain(sidecars).map(of));
    let mut most = once.into_iter().fold(running, |most, one| combine(most, of(one), u128::max));
    most.extend(amounts(spec.resources.as_ref().and_then(|all| all.requests.as_ref())));
    sum([most, amounts(spec.overhead.as_ref()), [("pods".into(), 1000)].into()].into_iter())
}

impl Host {
    pub fn of(node: core::Node) -> Option<Self> {
        Some(Self {
            name: node.name_any(),
            taints: node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default(),
            allocatable: amounts(node.status.as_ref().and_then(|all| all.allocatable.as_ref())),
            facts: Node::of(node)?,
        })
    }
}

impl PlacedPod {
    pub fn of(pod: &Pod) -> Option<Self> {
        let spec = pod.spec.as_ref().filter(|_| !pods::has_ended(pod))?;
        let ports = spec.containers.iter().flat_map(|one| one.ports.iter().flatten());
        let host_port = |port: &core::ContainerPort| {
            Some((port.host_port.filter(|number| *number > 0)?, port.protocol.clone()?))
        };
        let shuns = spec.affinity.as_ref().and_then(|all| {
            all.pod_anti_affinity
                .as_ref()?
                .required_during_scheduling_ignored_during_execution
                .clone()
        });
        Some(Self {
            namespace: pod.namespace()?,
            name: pod.name_any(),
            node: pods::node_of(pod).unwrap_or_default().to_owned(),
            labels: pod.labels().clone(),
            requests: requests(spec),
            host_ports: ports.filter_map(host_port).collect(),
            shuns: shuns.unwrap_or_default(),
        })
    }

    /// Returns whether this Pod's term selects the other. A selector of namespaces is taken to
    /// match all, since the controller may not read them.
    fn selects(&self, term: &PodAffinityTerm, other: &Self) -> bool {
        let is_in_reach = match term.namespaces.as_deref() {
            _ if term.namespace_selector.is_some() => true,
            None | Some([]) => other.namespace == self.namespace,
            Some(listed) => listed.contains(&other.namespace),
        };
        let selector = term.label_selector.clone().and_then(|given| Selector::try_from(given).ok());
        is_in_reach && selector.is_some_and(|selector| selector.matches(&other.labels))
    }
}

fn tolerates(spec: &PodSpec, taint: &Taint) -> bool {
    let is = |given: &Option<String>, wanted: &str| given.as_deref().unwrap_or_default() == wanted;
    spec.tolerations.iter().flatten().any(|one| {
        (is(&one.effect, "") || is(&one.effect, &taint.effect))
            && (is(&one.key, "") || is(&one.key, &taint.key))
            && (is(&one.operator, "Exists") || is(&one.value, taint.value.as_deref().unwrap_or("")))
    })
}

/// These are the nodes, and the Pods that are on them. Those that are to move must be left out.
#[derive(Clone)]
pub struct Cluster {
    pub hosts: BTreeMap<String, Host>,
    pub pods: Vec<PlacedPod>,
}

impl Cluster {
    #[must_use]
    pub fn without(mut self, moving: &[Pod]) -> Self {
        let is_same = |placed: &PlacedPod, pod: &Pod| {
            pod.name_any() == placed.name && pod.namespace().as_ref() == Some(&placed.namespace)
        };
        self.pods.retain(|placed| !moving.iter().any(|pod| is_same(placed, pod)));
        self
    }

    /// Returns why the successors of these Pods could not all run on the host.
    pub fn misfit(&self, moving: &[Pod], host: &Host) -> Option<String> {
        let own: Vec<_> = moving.iter().filter_map(PlacedPod::of).collect();
        let here: Vec<_> = self.pods.iter().filter(|other| other.node == host.name).collect();
        for (pod, successor) in moving.iter().zip(&own) {
            let is_taken =
                |port: &&(i32, _)| here.iter().any(|other| other.host_ports.contains(port));
            let why = rules_against(pod, host)
                .or_else(|| self.neighbours_against(pod, successor, &own, host))
                .or_else(|| {
                    let (port, _) = successor.host_ports.iter().find(is_taken)?;
                    Some(format!("needs the host port {port}, which is taken"))
                });
            if let Some(why) = why {
                return Some(format!("the Pod {} {why}", successor.name));
            }
        }
        let used = sum(here.iter().map(|other| other.requests.clone()));
        let lacks = |(name, amount): &(String, u128)| {
            let of = |all: &Amounts| all.get(name).copied().unwrap_or(0);
            *amount > of(&host.allocatable).saturating_sub(of(&used))
        };
        let (name, _) = sum(own.into_iter().map(|one| one.requests)).into_iter().find(lacks)?;
        Some(format!("it has too little {name} left for the Pods' requests"))
    }

    fn neighbours_against(
        &self,
        pod: &Pod,
        successor: &PlacedPod,
        own: &[PlacedPod],
        host: &Host,
    ) -> Option<String> {
        let is_near = |term: &PodAffinityTerm, other: &PlacedPod| {
            let of = |host: &Host| host.facts.labels.get(&term.topology_key).cloned();
            of(host).is_some() && of(host) == self.hosts.get(&other.node).and_then(of)
        };
        let repels = |one: &PlacedPod, other: &PlacedPod, placed: &PlacedPod| {
            one.shuns.iter().any(|term| is_near(term, placed) && one.selects(term, other))
        };
        let clashes =
            |other: &&PlacedPod| repels(successor, other, other) || repels(other, successor, other);
        if let Some(other) = self.pods.iter().find(clashes) {
            return Some(format!("must not run near {}, by an anti-affinity", other.name));
        }
        let affinity = pod.spec.as_ref()?.affinity.as_ref()?.pod_affinity.as_ref()?;
        let is_met = |term: &PodAffinityTerm| {
            let mut placed =
                self.pods.iter().filter(|other| successor.selects(term, other)).peekable();
            // The first of a set of Pods that select each other may go anywhere.
            (placed.peek().is_none() && own.iter().any(|other| successor.selects(term, other)))
                || placed.any(|other| is_near(term, other))
        };
        let mut terms =
            affinity.required_during_scheduling_ignored_during_execution.iter().flatten();
        (!terms.all(is_met)).then(|| "has an affinity to Pods that are not near".to_owned())
    }
}

fn rules_against(pod: &Pod, Host { name, facts, taints, .. }: &Host) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let mut selector = spec.node_selector.iter().flatten();
    if let Some((key, value)) = selector.find(|(key, value)| facts.labels.get(*key) != Some(value))
    {
        return Some(format!("has the nodeSelector {key}={value}"));
    }
    let required = own_affinity(pod).required_during_scheduling_ignored_during_execution;
    if required.is_some_and(|selector| !matches(&selector.node_selector_terms, name, facts)) {
        return Some("has a node affinity that rules it out".to_owned());
    }
    let repels = |taint: &&Taint| taint.effect != "PreferNoSchedule" && !tolerates(spec, taint);
    taints.iter().find(repels).map(|taint| format!("does not tolerate the taint {}", taint.key))
}

#[cfg(test)]
mod tests;
