//! This reconciler keeps autoscalers from removing a node that holds data.

use std::collections::BTreeMap;

use serde_json::json;

use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::facts::Node;
use crate::names::{KEEP_NODE, OWN_ANNOTATIONS};
use crate::reconcilers::context::Context;

/// Returns the annotations to set or remove. One that somebody else has set or changed is left
/// alone.
fn changes(node: &Node, is_wanted: bool) -> BTreeMap<&'static str, Option<String>> {
    let recorded = node.annotations.get(OWN_ANNOTATIONS);
    let (mut changes, mut own) = (BTreeMap::new(), Vec::new());
    for key in KEEP_NODE {
        let value = node.annotations.get(key);
        let is_own = value.is_some_and(|value| value == "true")
            && recorded.is_some_and(|keys| keys.split(',').any(|recorded| recorded == key));
        if is_wanted && (is_own || value.is_none()) {
            own.push(key);
        }
        if (is_wanted && value.is_none()) || (!is_wanted && is_own) {
            changes.insert(key, is_wanted.then(|| "true".to_owned()));
        }
    }
    let own = (!own.is_empty()).then(|| own.join(","));
    if own.as_ref() != recorded {
        changes.insert(OWN_ANNOTATIONS, own);
    }
    changes
}

/// A node whose agent is away, or cannot read a pool, stays as it is.
pub async fn protect(cx: &Context, name: &str) -> Result<Next> {
    let holds_data = cx.registry.agent(name).ok().and_then(|agent| agent.state.holds_data);
    let wanted = if cx.settings.protects_nodes { holds_data } else { Some(false) };
    let Some((is_wanted, cached)) = wanted.zip(cx.caches.nodes.get(name)) else {
        return Ok(Next::Done);
    };
    if changes(&cached, is_wanted).is_empty() {
        return Ok(Next::Done);
    }
    if let Some(object) = api::find_node(&cx.client, name).await?
        && let Some(node) = Node::of(object.clone())
    {
        let changes = json!({"metadata": {"annotations": changes(&node, is_wanted)}});
        api::patch_if_unchanged(&api::all(&cx.client), &object, changes).await?;
    }
    Ok(Next::Done)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_owners_annotation_is_neither_changed_nor_removed() {
        for theirs in ["true", "false"] {
            let given: BTreeMap<_, _> = [(KEEP_NODE[0].to_owned(), theirs.to_owned())].into();
            let mut node = Node { annotations: given.clone(), ..Node::default() };
            for is_wanted in [true, false] {
                for (key, value) in changes(&node, is_wanted) {
                    node.annotations.remove(key);
                    node.annotations.extend(value.map(|value| (key.to_owned(), value)));
                }
                assert_eq!(node.annotations.contains_key(KEEP_NODE[1]), is_wanted);
                assert!(changes(&node, is_wanted).is_empty());
            }
            assert_eq!(node.annotations, given);
        }
    }
}
