//! A Pod that was saved and is created again still has the rules that Holdfast added to the
//! original. This module removes them, since its claims may have other volumes by now, or be in
//! another cluster.

use holdfast_csi::topology::{NODE_KEY, pool_key, pool_of_key};
use k8s_openapi::api::core::v1::{
    NodeAffinity, NodeSelector, NodeSelectorRequirement as Rule, NodeSelectorTerm as Term, Pod,
};
use kube::ResourceExt;
use serde_json::{Value, json};
use uuid::Uuid;

use super::affinity::{narrow, with_label};
use super::decision::Nodes;

/// This Pod annotation lists, in JSON, the rules that Holdfast added to the node affinity.
pub const ADDED: &str = "holdfast.csi/added-affinity";

/// Velero labels what it restores with this, and may yet put the Pod's volumes in any pool.
pub const RESTORED: &str = "velero.io/restore-name";

pub fn required_rules(affinity: &NodeAffinity) -> impl Iterator<Item = &Rule> {
    let required = affinity.required_during_scheduling_ignored_during_execution.iter();
    let terms = required.flat_map(|selector| &selector.node_selector_terms);
    terms.flat_map(|term| term.match_expressions.iter().flatten())
}

fn rules(affinity: &NodeAffinity) -> impl Iterator<Item = &Rule> {
    let terms = affinity.preferred_during_scheduling_ignored_during_execution.iter().flatten();
    let preferred = terms.flat_map(|term| term.preference.match_expressions.iter().flatten());
    required_rules(affinity).chain(preferred)
}

pub fn added(before: &NodeAffinity, after: &NodeAffinity) -> Vec<Rule> {
    let mut added = Vec::new();
    for rule in rules(after) {
        if !added.contains(rule) && rules(before).all(|given| given != rule) {
            added.push(rule.clone());
        }
    }
    added
}

/// Returns the rules to drop, which `annotation` lists. An earlier release wrote no annotation, and
/// a user may have written similar rules. Without one, this therefore returns only the rules for
/// pools that none of `nodes` has, and the rule that requires an agent.
pub fn stale(affinity: &NodeAffinity, annotation: Option<&String>, nodes: &Nodes) -> Vec<Rule> {
    let is_obsolete = |rule: &&Rule| match &*rule.operator {
        "In" => {
            pool_of_key(&rule.key).is_some()
                && nodes.iter().all(|(_, node)| !node.labels.contains_key(&rule.key))
        }
        "Exists" => {
            rule.key == NODE_KEY && rules(affinity).any(|other| pool_of_key(&other.key).is_some())
        }
        _ => false,
    };
    let recorded = annotation.and_then(|annotation| serde_json::from_str(annotation).ok());
    recorded.unwrap_or_else(|| rules(affinity).filter(is_obsolete).cloned().collect())
}

fn node_affinity(pod: &Pod) -> NodeAffinity {
    pod.spec
        .as_ref()
        .and_then(|spec| spec.affinity.as_ref()?.node_affinity.clone())
        .unwrap_or_default()
}

/// Returns the node affinity that the Pod had before it was admitted.
pub fn own_affinity(pod: &Pod) -> NodeAffinity {
    let given = node_affinity(pod);
    let added = stale(&given, pod.annotations().get(ADDED), &[]);
    without(given, &added)
}

/// Returns the patch that makes a gated Pod run on the node that has these pools.
pub fn pinned_to(pod: &Pod, pools: &[Uuid]) -> serde_json::Result<Value> {
    let mut affinity = node_affinity(pod);
    for pool in pools {
        let required = &mut affinity.required_during_scheduling_ignored_during_execution;
        let terms = required.take().map(|selector| selector.node_selector_terms);
        let node_selector_terms = narrow(terms, &[with_label(&pool_key(*pool))]);
        *required = Some(NodeSelector { node_selector_terms });
    }
    let added = serde_json::to_string(&added(&own_affinity(pod), &affinity))?;
    Ok(
        json!({"metadata": {"annotations": {ADDED: added}}, "spec": {"affinity": {"nodeAffinity": affinity}}}),
    )
}

pub fn without(mut affinity: NodeAffinity, stale: &[Rule]) -> NodeAffinity {
    // This closure returns whether the term had only stale rules.
    let strip = |term: &mut Term| {
        let emptied = term.match_expressions.take_if(|rules| {
            rules.extract_if(.., |rule| stale.contains(rule)).count() > 0 && rules.is_empty()
        });
        emptied.is_some() && term.match_fields.as_ref().is_none_or(Vec::is_empty)
    };
    // A term that had only such rules was no restriction of the Pod's own, so any node will do.
    affinity
        .required_during_scheduling_ignored_during_execution
        .take_if(|selector| selector.node_selector_terms.iter_mut().any(strip));
    affinity.preferred_during_scheduling_ignored_during_execution.take_if(|terms| {
        terms.extract_if(.., |term| strip(&mut term.preference)).count() > 0 && terms.is_empty()
    });
    affinity
}
