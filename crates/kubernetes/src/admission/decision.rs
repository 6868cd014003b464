//! This module decides where a Pod may run, given its volumes. It does no I/O, and the order of the
//! volumes plays no part.

use std::sync::Arc;

use holdfast_csi::topology::{NODE_KEY, pool_key};
use k8s_openapi::api::core::v1::{
    NodeAffinity, NodeSelector, NodeSelectorTerm as Term, PreferredSchedulingTerm,
};
use uuid::Uuid;

use super::affinity::{matches, narrow, term, with_label};
use crate::facts::Node;
use crate::names::{ACCEPTED, NO_AGENT};

const OWNER_WEIGHT: i32 = 100;
const STANDBY_WEIGHT: i32 = 50;
const MAX_TERMS: usize = 512;
const MAX_NODES_NAMED: usize = 3;

pub type Nodes = [(String, Arc<Node>)];

/// A need is the constraint that one claim puts on its Pod's placement.
#[derive(Clone, Debug)]
pub enum Need {
    /// The claim does not exist yet, is unbound, or belongs to another driver.
    Nothing,
    Missing,
    /// The claim lacks the annotation that accepts local storage.
    NotAccepted,
    /// The data is on the nodes that these terms match, and stays there.
    Durable(Vec<Term>),
    /// The volume is being handed over to another node, and the Pod must wait for the outcome.
    Arrival,
    /// The volume is yet to be made from a source in this pool, which is quickest on the same node.
    Near(Uuid),
    Movable {
        owner: Uuid,
        standby: Option<Uuid>,
        is_in_use: bool,
        refused_by: Vec<String>,
    },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error(
        "the claim {0} does not exist; create it first, so that the Pod can be placed where its data is"
    )]
    Missing(String),
    #[error("{}", not_accepted(.0))]
    NotAccepted(String),
    #[error("the Pod's volumes share no node: {0}. Use claims of one node, or new ones")]
    Apart(String),
    #[error("nodeName is {node}, but {places}; remove nodeName")]
    WrongNode { node: String, places: String },
    #[error(
        "the Pod's node affinity would have more than {MAX_TERMS} terms; simplify it, or its PVs'"
    )]
    TooManyTerms,
}

pub fn not_accepted(claim: &str) -> String {
    format!(
        "the claim {claim} would keep its data on one node's disks, and lose it with them; to accept that, annotate it with {ACCEPTED}: \"true\""
    )
}

/// Returns the node affinity that the Pod should have.
pub fn decide(
    mut affinity: NodeAffinity,
    node_name: Option<&str>,
    needs: &[(String, Need)],
    nodes: &Nodes,
) -> Result<NodeAffinity, Denial> {
    let mut needs: Vec<_> = needs.iter().collect();
    needs.sort_by_key(|(claim, _)| claim);
    let (mut places, mut sources, mut standbys) = (Vec::new(), Vec::new(), Vec::new());
    let (mut owners, mut pins, mut refusers) = (Vec::new(), Vec::new(), Vec::new());
    for (claim, need) in needs {
        match need {
            Need::Nothing | Need::Arrival => {}
            Need::Near(pool) => sources.push(with_label(&pool_key(*pool))),
            Need::Missing => return Err(Denial::Missing(claim.clone())),
            Need::NotAccepted => return Err(Denial::NotAccepted(claim.clone())),
            Need::Durable(terms) => places.push((claim.as_str(), terms.clone())),
            Need::Movable { owner, standby, is_in_use, refused_by } => {
                standbys.extend(standby.map(|pool| (with_label(&pool_key(pool)), STANDBY_WEIGHT)));
                owners.push(with_label(&pool_key(*owner)));
                pins.extend(is_in_use.then(|| vec![with_label(&pool_key(*owner))]));
                refusers.extend(refused_by);
            }
        }
    }
    check_conflicts(&places, node_name, nodes)?;

    let mut required = affinity
        .required_during_scheduling_ignored_during_execution
        .take()
        .map(|selector| selector.node_selector_terms);
    for (_, place) in &places {
        let terms = narrow(required, place);
        if terms.len() > MAX_TERMS {
            return Err(Denial::TooManyTerms);
        }
        required = Some(terms);
    }
    // These constraints are dropped if no node meets them, since a volume that can move is no
    // reason for a Pod to fit nowhere.
    let mut if_possible = |places: &[Vec<Term>]| {
        let narrowed =
            places.iter().fold(required.clone(), |terms, place| Some(narrow(terms, place)));
        let is_candidate = |(name, node): &(String, Arc<Node>)| {
            node.is_open() && narrowed.as_ref().is_none_or(|terms| matches(terms, name, node))
        };
        if nodes.iter().any(is_candidate) {
            required = narrowed;
        }
    };
    if node_name.is_none() && !owners.is_empty() {
        if_possible(&pins);
        // Karpenter makes no node for a Pod that names nodes, or needs a label that it does not
        // know. It does for one that only rules out values of such a label.
        let labels = nodes
            .iter()
            .filter(|(name, _)| refusers.contains(&name))
            .filter_map(|(_, node)| node.labels.get(NODE_KEY));
        let avoid = |label: &String| vec![term(NODE_KEY, "NotIn", Some(label))];
        if_possible(&labels.map(avoid).collect::<Vec<_>>());
        if_possible(&[vec![term(NO_AGENT, "DoesNotExist", None)]]);
    }
    let preferences = owners.into_iter().chain(sources).map(|term| (term, OWNER_WEIGHT));
    for (preference, weight) in preferences.chain(standbys).filter(|_| node_name.is_none()) {
        let preferred =
            affinity.preferred_during_scheduling_ignored_during_execution.get_or_insert_default();
        let term = PreferredSchedulingTerm { preference, weight };
        if !preferred.contains(&term) {
            preferred.push(term);
        }
    }
    affinity.required_during_scheduling_ignored_during_execution =
        required.map(|node_selector_terms| NodeSelector { node_selector_terms });
    Ok(affinity)
}

/// Denies a Pod whose durability volumes share no node, or are not on its `nodeName`. A volume
/// whose node is absent conflicts with no other volume, because its Pod waits for it.
fn check_conflicts(
    places: &[(&str, Vec<Term>)],
    node_name: Option<&str>,
    nodes: &Nodes,
) -> Result<(), Denial> {
    let homes_of = |terms: &[Term]| -> Vec<&str> {
        let homes = nodes.iter().filter(|(name, node)| matches(terms, name, node));
        homes.map(|(name, _)| name.as_str()).collect()
    };
    let homes: Vec<_> = places.iter().map(|(claim, terms)| (*claim, homes_of(terms))).collect();
    let describe = |(claim, homes): &(&str, Vec<&str>)| match homes.len() {
        0 => format!("the claim {claim} is on no node that is there now"),
        count => {
            format!("the claim {claim} is on {}", homes[..count.min(MAX_NODES_NAMED)].join(" or "))
        }
    };
    let known = || homes.iter().filter(|(_, homes)| !homes.is_empty());
    let is_shared = |node: &&str| known().all(|(_, homes)| homes.contains(node));
    if known().next().is_some_and(|(_, first)| !first.iter().any(is_shared)) {
        return Err(Denial::Apart(known().map(describe).collect::<Vec<_>>().join(", ")));
    }
    let Some(node) = node_name else { return Ok(()) };
    let elsewhere: Vec<_> =
        homes.iter().filter(|(_, homes)| !homes.contains(&node)).map(describe).collect();
    if !elsewhere.is_empty() {
        return Err(Denial::WrongNode { node: node.to_owned(), places: elsewhere.join(", ") });
    }
    Ok(())
}
