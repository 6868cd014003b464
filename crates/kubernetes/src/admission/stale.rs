//! The rules that Holdfast gave an earlier Pod, in one that was saved and is created again. Its
//! claims may have other volumes by now, or be in another cluster.

use holdfast_csi::topology::{NODE_KEY, pool_of_key};
use k8s_openapi::api::core::v1::{
    NodeAffinity, NodeSelectorRequirement as Rule, NodeSelectorTerm as Term,
};

use super::decision::Nodes;

/// On a Pod: the rules that Holdfast added to its node affinity, in JSON.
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

/// The rules to drop. An earlier release left no note, and a person may have written such a rule
/// too. So without a note it is only those for pools that none of `nodes` has, and the one for any
/// agent.
pub fn stale(affinity: &NodeAffinity, note: Option<&String>, nodes: &Nodes) -> Vec<Rule> {
    let is_void = |rule: &&Rule| match &*rule.operator {
        "In" => {
            pool_of_key(&rule.key).is_some()
                && nodes.iter().all(|(_, node)| !node.labels.contains_key(&rule.key))
        }
        "Exists" => {
            rule.key == NODE_KEY && rules(affinity).any(|other| pool_of_key(&other.key).is_some())
        }
        _ => false,
    };
    let noted = note.and_then(|note| serde_json::from_str(note).ok());
    noted.unwrap_or_else(|| rules(affinity).filter(is_void).cloned().collect())
}

pub fn without(mut affinity: NodeAffinity, stale: &[Rule]) -> NodeAffinity {
    // Returns whether the term had nothing else.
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
