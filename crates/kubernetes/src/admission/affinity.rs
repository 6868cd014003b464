//! This module matches and narrows node selectors. A node must match one term, and every rule
//! within that term. A term with no rule matches nothing.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement as Rule, NodeSelectorTerm as Term};

use crate::facts::Node;

pub fn rule(key: &str, operator: &str, value: Option<&str>) -> Rule {
    let values = value.map(|value| vec![value.into()]);
    Rule { key: key.into(), operator: operator.into(), values }
}

/// Returns a term that has one rule on a label.
pub fn term(key: &str, operator: &str, value: Option<&str>) -> Term {
    Term { match_expressions: Some(vec![rule(key, operator, value)]), match_fields: None }
}

pub fn with_label(key: &str) -> Term {
    term(key, "In", Some("true"))
}

fn rules(list: &Option<Vec<Rule>>) -> &[Rule] {
    list.as_deref().unwrap_or_default()
}

fn is_empty(term: &Term) -> bool {
    rules(&term.match_expressions).is_empty() && rules(&term.match_fields).is_empty()
}

fn holds(rule: &Rule, value: Option<&str>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let numbers = || value?.parse::<i64>().ok().zip(values.first()?.parse::<i64>().ok());
    match rule.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

pub fn matches(terms: &[Term], name: &str, node: &Node) -> bool {
    terms.iter().filter(|term| !is_empty(term)).any(|term| {
        rules(&term.match_expressions)
            .iter()
            .all(|rule| holds(rule, node.labels.get(&rule.key).map(String::as_str)))
            && rules(&term.match_fields).iter().all(|rule| holds(rule, Some(name)))
    })
}

fn both(one: &Term, other: &Term) -> Term {
    let join = |first: &Option<Vec<Rule>>, second: &Option<Vec<Rule>>| {
        let new: Vec<_> =
            rules(second).iter().filter(|rule| !rules(first).contains(rule)).cloned().collect();
        if new.is_empty() { first.clone() } else { Some([rules(first), &new].concat()) }
    };
    Term {
        match_expressions: join(&one.match_expressions, &other.match_expressions),
        match_fields: join(&one.match_fields, &other.match_fields),
    }
}

/// Returns the terms that match where both `terms` and `place` do. `None` matches everywhere.
pub fn narrow(terms: Option<Vec<Term>>, place: &[Term]) -> Vec<Term> {
    let place: Vec<_> = place.iter().filter(|term| !is_empty(term)).cloned().collect();
    let Some(terms) = terms else { return place };
    let within =
        |term: Term| match is_empty(&term) || place.iter().any(|part| both(&term, part) == term) {
            true => vec![term],
            false => place.iter().map(|part| both(&term, part)).collect(),
        };
    terms.into_iter().flat_map(within).collect()
}
