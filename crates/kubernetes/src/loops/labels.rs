//! The pool labels of a Node, by which the scheduler finds a volume. Kubelet only ever adds them.

use std::collections::BTreeMap;

use holdfast_cluster::Unroutable;
use holdfast_csi::topology::{NODE_KEY, pool_key, pool_of_key};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::Patch;
use serde_json::json;

use super::Loops;
use super::queue::Next;
use crate::api;
use crate::error::Result;

impl Loops<'_> {
    pub(super) async fn correct_labels(&self, name: &str) -> Result<Next> {
        let Some(node) = self.caches.nodes.get(name) else { return Ok(Next::Done) };
        let member = self.directory.member(name).ok();
        // A pool that cannot be read has no known UUID, and may be the one that a label names.
        let knows_all = member
            .as_ref()
            .is_some_and(|member| member.pools().count() == member.state.pools.len());
        let mut changes = BTreeMap::new();
        for pool in node.labels.keys().filter_map(|key| pool_of_key(key)) {
            let is_here =
                member.as_ref().is_some_and(|member| member.pools().any(|held| held == pool));
            let is_elsewhere =
                !matches!(self.directory.holder_of_pool(pool), Err(Unroutable::NoPool(_)));
            if !is_here && (knows_all || is_elsewhere) {
                changes.insert(pool_key(pool), None);
            }
        }
        // Until kubelet has registered the agent, no Pod should be sent there.
        let registered = member.iter().filter(|_| node.labels.contains_key(NODE_KEY));
        for pool in registered.flat_map(|member| member.pools()) {
            if !node.labels.contains_key(&pool_key(pool)) {
                self.directory.holder_of_pool(pool)?;
                changes.insert(pool_key(pool), Some("true"));
            }
        }
        if !changes.is_empty() {
            tracing::info!(node = name, ?changes, "correcting pool labels");
            let patch = Patch::Merge(json!({"metadata": {"labels": changes}}));
            Api::<Node>::all(self.client.clone())
                .patch_metadata(name, &api::as_controller(), &patch)
                .await?;
        }
        Ok(Next::Done)
    }
}
