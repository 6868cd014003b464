//! Kubernetes' verdict on the node that has a volume's pool.

use holdfast_cluster::Directory;
use holdfast_cluster::handover::Liveness;
use holdfast_csi::topology::pool_key;
use k8s_openapi::api::core::v1::{self as core, PersistentVolume};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use uuid::Uuid;

use super::tenure::{self, ABANDONED, SILENT_SINCE, Tenure};
use crate::api;
use crate::error::Result;
use crate::facts::Node;

/// Whether this node has the pool: by its agent's word, or by its label while the agent is away.
pub fn has_pool(directory: &Directory, name: &str, node: &Node, pool: Uuid) -> bool {
    match directory.member(name) {
        Ok(member) => member.pools().any(|held| held == pool),
        Err(_) => node.labels.contains_key(&pool_key(pool)),
    }
}

/// With the time since which the owner has been silent. `homes` are the nodes that have its pool.
fn verdict(homes: &[Node], tenure: &Tenure, now: Timestamp) -> (Liveness, Option<Timestamp>) {
    if homes.iter().any(Node::is_live) {
        return (Liveness::Live, None);
    }
    // A time that the node's own clock has given is not trusted.
    let unheard = homes.iter().map(|node| node.unheard_since).collect::<Option<Vec<_>>>();
    let since =
        unheard.and_then(|times| times.into_iter().max()).or(tenure.silent_since).unwrap_or(now);
    let silence = now.duration_since(since).try_into().unwrap_or_default();
    let is_given_up = tenure.is_abandoned
        || (!homes.is_empty() && homes.iter().all(|node| node.is_out_of_service));
    let left = tenure.timeouts.lost_after().checked_sub(silence).filter(|_| !is_given_up);
    (left.map_or(Liveness::Lost, Liveness::Silent), Some(since))
}

/// Reads the Nodes afresh. It notes on the PV since when the owner has been silent, because a
/// Node that is deleted takes its conditions along.
pub async fn observe(
    client: &Client,
    directory: &Directory,
    volume: &PersistentVolume,
    tenure: &Tenure,
) -> Result<Liveness> {
    let (nodes, pool) = (Api::<core::Node>::all(client.clone()), tenure.ownership.pool);
    let mut found = api::list(&nodes, ListParams::default().labels(&pool_key(pool)), Some).await?;
    if let Ok(holder) = directory.holder_of_pool(pool).map(|member| member.node)
        && found.iter().all(|node| node.name_any() != holder)
    {
        found.extend(
            api::list(
                &nodes,
                ListParams::default().fields(&format!("metadata.name={holder}")),
                Some,
            )
            .await?,
        );
    }
    // Such a pool has lost its labels, and is not lost.
    if matches!(directory.holder_of_pool(pool), Err(holdfast_cluster::Unroutable::Twice { .. })) {
        return Ok(Liveness::Live);
    }
    let home = |node: core::Node| {
        let name = node.name_any();
        Node::of(node).filter(|node| has_pool(directory, &name, node, pool))
    };
    let homes: Vec<_> = found.into_iter().filter_map(home).collect();
    let (liveness, since) = verdict(&homes, tenure, Timestamp::now());
    if since != tenure.silent_since || (since.is_none() && tenure.is_abandoned) {
        let mut notes = json!({SILENT_SINCE: since});
        if since.is_none() {
            notes[ABANDONED] = json!(null);
        }
        tenure::annotate(client, volume, notes).await?;
    }
    Ok(liveness)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use holdfast_engine::{Ownership, VolumeId};

    use super::*;

    #[test]
    fn an_owner_is_lost_only_after_lost_after_or_on_an_operators_word() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let id =
            VolumeId::parse("3a6eb0790f39ac87-0badcafe-5f0c1b9e7d2a4c58b3e61a7f9d04c2e8").unwrap();
        let fresh = Tenure {
            id,
            ownership: Ownership::first(id),
            is_movable: true,
            timeouts: Default::default(),
            silent_since: None,
            is_abandoned: false,
        };
        let (noted, abandoned) = (
            Tenure { silent_since: Some(at(0)), ..fresh.clone() },
            Tenure { is_abandoned: true, ..fresh.clone() },
        );
        let ready = Node { is_ready: true, ..Node::default() };
        let unheard = |second| Node { unheard_since: Some(at(second)), ..Node::default() };
        let silent = |left| Liveness::Silent(Duration::from_secs(left));
        for (homes, tenure, expected) in [
            (vec![ready.clone()], &noted, Liveness::Live),
            (vec![ready.clone()], &abandoned, Liveness::Live),
            (vec![Node { is_out_of_service: true, ..ready }], &fresh, Liveness::Lost),
            (vec![unheard(900)], &fresh, silent(200)),
            (vec![unheard(900)], &noted, silent(200)),
            (vec![unheard(699)], &fresh, Liveness::Lost),
            (vec![Node::default()], &fresh, silent(300)),
            (vec![], &fresh, silent(300)),
            (vec![], &noted, Liveness::Lost),
            (vec![], &abandoned, Liveness::Lost),
        ] {
            assert_eq!(verdict(&homes, tenure, at(1000)).0, expected, "{homes:?} {tenure:?}");
        }
    }
}
