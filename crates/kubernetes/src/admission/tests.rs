use std::sync::Arc;

use holdfast_csi::topology::{NODE_KEY, pool_key};
use k8s_openapi::api::core::v1::{NodeAffinity, NodeSelector, NodeSelectorTerm as Term};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use uuid::Uuid;

use super::affinity::{matches, rule, with_label};
use super::decision::{Denial, Need, decide};
use super::stale;
use crate::facts::Node;
use crate::names::NO_AGENT;

fn pool(number: u128) -> String {
    pool_key(Uuid::from_u128(number))
}

/// Node `nN` has the pool N. The first two are in the zone a.
fn nodes() -> Vec<(String, Arc<Node>)> {
    let node = |number| {
        let zone = if number < 2 { "a" } else { "b" };
        let labels = [
            (pool(number), "true".into()),
            (NODE_KEY.into(), format!("n{number}")),
            ("zone".into(), zone.into()),
        ];
        (
            format!("n{number}"),
            Arc::new(Node { labels: labels.into(), is_ready: true, ..Node::default() }),
        )
    };
    (0..4).map(node).collect()
}

fn zone(operator: &str, name: &str) -> Term {
    Term { match_expressions: Some(vec![rule("zone", operator, Some(name))]), match_fields: None }
}

fn durable(number: u128) -> Need {
    Need::Durable(vec![with_label(&pool(number))])
}

fn movable(number: u128, is_in_use: bool) -> Need {
    Need::Movable {
        owner: Uuid::from_u128(number),
        is_in_use,
        refused_by: Vec::new(),
        standby: None,
    }
}

fn requiring(node_selector_terms: Vec<Term>) -> NodeAffinity {
    NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(NodeSelector {
            node_selector_terms,
        }),
        ..Default::default()
    }
}

fn named(needs: &[Need]) -> Vec<(String, Need)> {
    needs.iter().cloned().enumerate().map(|(index, need)| (format!("c{index}"), need)).collect()
}

fn admit(affinity: NodeAffinity, needs: &[Need]) -> Result<NodeAffinity, Denial> {
    decide(affinity, None, &named(needs), &nodes())
}

fn fitting(affinity: &NodeAffinity) -> Vec<String> {
    let required = affinity.required_during_scheduling_ignored_during_execution.as_ref();
    let fits = |(name, node): &(String, Arc<Node>)| {
        required.is_none_or(|it| matches(&it.node_selector_terms, name, node))
    };
    nodes().into_iter().filter(fits).map(|(name, _)| name).collect()
}

fn places(needs: &[Need]) -> Vec<String> {
    fitting(&admit(NodeAffinity::default(), needs).unwrap())
}

#[test]
fn a_claim_with_no_place_yet_takes_nothing_from_the_others() {
    assert_eq!(admit(NodeAffinity::default(), &[Need::Nothing]), Ok(NodeAffinity::default()));
    assert_eq!(places(&[Need::Nothing, durable(1), Need::Nothing]), ["n1"]);
}

#[test]
fn a_missing_or_unaccepted_claim_denies_the_pod() {
    let denial =
        |need| admit(NodeAffinity::default(), &[durable(1), need]).unwrap_err().to_string();
    assert!(denial(Need::Missing).contains("c1 does not exist; create it first"));
    assert!(denial(Need::NotAccepted).contains("accept-local-storage"));
}

#[test]
fn durability_volumes_that_share_no_node_deny_the_pod_but_one_whose_node_is_away_does_not() {
    assert_eq!(places(&[Need::Durable(vec![zone("In", "a")]), durable(1)]), ["n1"]);
    let denial = admit(NodeAffinity::default(), &[durable(1), durable(2)]).unwrap_err().to_string();
    assert!(denial.contains("the claim c0 is on n1, the claim c1 is on n2"), "{denial}");
    assert_eq!(places(&[durable(1), durable(9)]), [""; 0]);
}

#[test]
fn a_node_name_must_be_where_the_durable_data_is() {
    let on = |node, need| decide(NodeAffinity::default(), Some(node), &named(&[need]), &nodes());
    assert!(on("n1", durable(1)).is_ok());
    assert!(
        on("n2", durable(1))
            .unwrap_err()
            .to_string()
            .contains("nodeName is n2, but the claim c0 is on n1")
    );
    assert_eq!(on("n2", movable(1, true)), Ok(NodeAffinity::default()));
}

#[test]
fn the_place_goes_into_every_term_and_what_matched_nothing_still_does() {
    let terms = |affinity: NodeAffinity| {
        json!(
            affinity
                .required_during_scheduling_ignored_during_execution
                .unwrap()
                .node_selector_terms
        )
    };
    let ours = rule(&pool(1), "In", Some("true"));
    let given = requiring(vec![zone("In", "a"), Term::default(), zone("In", "b")]);
    let narrowed = |name| json!({"matchExpressions": [rule("zone", "In", Some(name)), ours]});
    assert_eq!(
        terms(admit(given, &[durable(1)]).unwrap()),
        json!([narrowed("a"), {}, narrowed("b")])
    );
    assert_eq!(terms(admit(requiring(Vec::new()), &[durable(1)]).unwrap()), json!([]));
}

#[test]
fn an_availability_volume_is_preferred_and_required_only_while_it_is_in_use() {
    let theirs = json!({"weight": 1, "preference": zone("In", "b")});
    let given = serde_json::from_value(
        json!({"preferredDuringSchedulingIgnoredDuringExecution": [theirs]}),
    )
    .unwrap();
    let ours = json!({"weight": 100, "preference": with_label(&pool(1))});
    let has_agent = json!({"matchExpressions": [{"key": NO_AGENT, "operator": "DoesNotExist"}]});
    assert_eq!(
        json!(admit(given, &[movable(1, false)]).unwrap()),
        json!({
            "preferredDuringSchedulingIgnoredDuringExecution": [theirs, ours],
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [has_agent]},
        })
    );
    assert_eq!(places(&[movable(1, true)]), ["n1"]);
    assert_eq!(places(&[movable(1, true), movable(2, true)]).len(), 4);
}

#[test]
fn durability_outranks_availability() {
    assert_eq!(places(&[movable(1, true), durable(2)]), ["n2"]);
}

#[test]
fn a_pod_avoids_nodes_that_cannot_take_its_volume_unless_there_is_no_other() {
    let refused_by = |nodes: &[&str]| Need::Movable {
        owner: Uuid::from_u128(9),
        is_in_use: false,
        refused_by: nodes.iter().map(ToString::to_string).collect(),
        standby: None,
    };
    assert_eq!(places(&[refused_by(&["n0", "n2"])]), ["n1", "n3"]);
    assert_eq!(places(&[refused_by(&["n0", "n1", "n2", "n3"])]).len(), 4);
    let node = |labels: &[&str]| Node {
        labels: labels.iter().map(|key| (key.to_string(), "true".into())).collect(),
        is_ready: true,
        ..Node::default()
    };
    let all = [nodes(), vec![("bare".to_owned(), node(&[NO_AGENT]).into())]].concat();
    let affinity =
        decide(NodeAffinity::default(), None, &named(&[refused_by(&["n0"])]), &all).unwrap();
    let terms =
        affinity.required_during_scheduling_ignored_during_execution.unwrap().node_selector_terms;
    assert!(!matches(&terms, "bare", &node(&[NO_AGENT])));
    // An autoscaler knows none of Holdfast's labels, and takes no rule on a node's name.
    assert!(
        matches(&terms, "new", &node(&[])) && terms.iter().all(|term| term.match_fields.is_none())
    );
}

#[test]
fn a_pod_of_an_earlier_release_loses_only_the_rules_for_pools_that_no_node_has() {
    let given = requiring(vec![zone("In", "a")]);
    let recreated = |number| {
        let saved = admit(given.clone(), &[durable(number)]).unwrap();
        (stale::without(saved.clone(), &stale::stale(&saved, None, &nodes())), saved)
    };
    assert_eq!(recreated(9).0, given);
    assert_eq!(recreated(1).0, recreated(1).1);
}

fn any_term() -> impl Strategy<Value = Term> {
    let by_name = |operator| Term {
        match_fields: Some(vec![rule("metadata.name", operator, Some("n1"))]),
        match_expressions: None,
    };
    let others = [
        Term::default(),
        zone("In", "a"),
        zone("In", "b"),
        zone("NotIn", "a"),
        by_name("In"),
        by_name("NotIn"),
    ];
    prop_oneof![
        prop::sample::select(others.to_vec()),
        (0..5u128).prop_map(|number| with_label(&pool(number)))
    ]
}

fn any_need() -> impl Strategy<Value = Need> {
    prop_oneof![
        Just(Need::Nothing),
        prop::collection::vec(any_term(), 1..3).prop_map(Need::Durable),
        (
            0..5u128,
            any::<bool>(),
            prop::sample::subsequence(vec!["n0".to_owned(), "n1".to_owned()], 0..=2)
        )
            .prop_map(|(number, is_in_use, refused_by)| Need::Movable {
                owner: Uuid::from_u128(number),
                is_in_use,
                refused_by,
                standby: None,
            }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_admitted_pod_can_match_a_node_without_its_durable_data(
        terms in prop::option::of(prop::collection::vec(any_term(), 0..3)),
        needs in prop::collection::vec(any_need(), 0..4),
    ) {
        let (given, needs) = (terms.map(requiring).unwrap_or_default(), named(&needs));
        let outcome = decide(given.clone(), None, &needs, &nodes());
        let reversed: Vec<_> = needs.iter().rev().cloned().collect();
        prop_assert_eq!(&decide(given.clone(), None, &reversed, &nodes()), &outcome);
        let Ok(admitted) = outcome else { return Ok(()) };
        prop_assert_eq!(decide(admitted.clone(), None, &needs, &nodes()), Ok(admitted.clone()));

        let is_by_pool = |(_, need): &(String, Need)| !matches!(need, Need::Durable(place) if place != &[with_label(&pool(1))]);
        if needs.iter().all(is_by_pool) && !json!(given).to_string().contains("pool-") {
            let restored = stale::without(admitted.clone(), &stale::added(&given, &admitted));
            prop_assert_eq!(&restored, &given);
        }

        let has_the_data = |node: &String| needs.iter().all(|(_, need)| match need {
            Need::Durable(place) => fitting(&requiring(place.clone())).contains(node),
            _ => true,
        });
        let possible: Vec<_> = fitting(&given).into_iter().filter(has_the_data).collect();
        let fitting = fitting(&admitted);
        prop_assert!(fitting.iter().all(|node| possible.contains(node)));
        prop_assert_eq!(fitting.is_empty(), possible.is_empty());
    }
}
