//! This module asks Kubernetes whether the node that has a volume's pool is live, silent or lost.

use std::time::Duration;

use holdfast_control::liveness::{self, Liveness};
use holdfast_control::{AgentRegistry, Unroutable};
use holdfast_csi::topology::pool_key;
use k8s_openapi::api::core::v1::{self as core, PersistentVolume};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use uuid::Uuid;

use crate::api;
use crate::error::Result;
use crate::facts::Node;
use crate::owner_record::{self, ABANDONED, OwnerRecord, SILENT_SINCE};
use crate::watch::Cache;

/// Returns whether the node has the pool. The node's label decides if its agent cannot say.
pub fn has_pool(registry: &AgentRegistry, name: &str, node: &Node, pool: Uuid) -> bool {
    liveness::has_pool(registry, name, pool, node.labels.contains_key(&pool_key(pool)))
}

/// Returns the facts of the Node if it has the pool.
pub fn home_of_pool(registry: &AgentRegistry, node: core::Node, pool: Uuid) -> Option<Node> {
    let name = node.name_any();
    Node::of(node).filter(|node| has_pool(registry, &name, node, pool))
}

/// Returns whether most nodes with agents have been silent within `span`. The fault is then more
/// likely in the control plane or the network. Looking back gives the last nodes to return their
/// full time.
fn is_outage(nodes: &[&Node], span: Duration, now: Timestamp) -> bool {
    let start = now.checked_sub(span).unwrap_or(Timestamp::MIN);
    let counts =
        |node: &&&Node| node.has_agent() && !node.is_out_of_service && node.created <= Some(start);
    let was_silent = |node: &&&Node| !node.is_ready || node.ready_since > Some(start);
    let (silent, others): (Vec<&&Node>, Vec<_>) = nodes.iter().filter(counts).partition(was_silent);
    liveness::is_outage(silent.len(), others.len())
}

/// Returns whether an operator has abandoned the volume, or marked its nodes as out of service.
fn is_given_up(homes: &[Node], record: &OwnerRecord) -> bool {
    record.is_abandoned || (!homes.is_empty() && homes.iter().all(|node| node.is_out_of_service))
}

/// Returns since when the owner has been silent, if it is. `homes` are the nodes that have its pool.
fn silent_since(homes: &[Node], record: &OwnerRecord, now: Timestamp) -> Option<Timestamp> {
    // A time that the node's own clock has given is not trusted.
    let unheard = homes.iter().map(|node| node.unheard_since).collect::<Option<Vec<_>>>();
    let since = unheard.and_then(|times| times.into_iter().max()).or(record.silent_since);
    (!homes.iter().any(Node::is_live)).then(|| since.unwrap_or(now))
}

async fn judge(
    homes: &[Node],
    record: &OwnerRecord,
    now: Timestamp,
    is_outage: impl Future<Output = Result<bool>>,
) -> Result<Liveness> {
    let silence = silent_since(homes, record, now)
        .map(|since| now.duration_since(since).try_into().unwrap_or_default());
    liveness::judge(silence, is_given_up(homes, record), record.timeouts.lost_after(), is_outage)
        .await
}

async fn is_outage_now(all_nodes: &Cache<Node>, span: Duration) -> Result<bool> {
    all_nodes.filled().await;
    let all = all_nodes.select(|_| true);
    let all: Vec<_> = all.iter().map(|(_, node)| &**node).collect();
    Ok(is_outage(&all, span, Timestamp::now()))
}

/// Returns the record by which a standby's node is judged. Nothing records since when its pool has
/// been missing, so that counts from the time at which the owner was lost.
fn for_standby(record: &OwnerRecord) -> OwnerRecord {
    let lost_at = |since: Timestamp| since.checked_add(record.timeouts.lost_after()).ok();
    OwnerRecord { silent_since: record.silent_since.and_then(lost_at), ..record.clone() }
}

/// Returns whether the node that has the pool of a standby is lost, by the same rules as an owner.
pub async fn is_standby_lost(
    client: &Client,
    registry: &AgentRegistry,
    all_nodes: &Cache<Node>,
    pool: Uuid,
    record: &OwnerRecord,
) -> Result<bool> {
    if record.is_abandoned || !matches!(registry.holder_of_pool(pool), Err(Unroutable::NoPool(_))) {
        return Ok(record.is_abandoned);
    }
    let (nodes, labelled) =
        (Api::<core::Node>::all(client.clone()), ListParams::default().labels(&pool_key(pool)));
    let homes = api::list(&nodes, labelled, |node| home_of_pool(registry, node, pool)).await?;
    let outage = is_outage_now(all_nodes, record.timeouts.lost_after());
    Ok(judge(&homes, &for_standby(record), Timestamp::now(), outage).await? == Liveness::Lost)
}

/// Returns the owner's liveness. It reads the pool's Nodes from the API server, and the others from
/// `all_nodes`. It records on the PV since when the owner has been silent, because a deleted Node
/// takes its conditions along.
pub async fn observe(
    client: &Client,
    registry: &AgentRegistry,
    all_nodes: &Cache<Node>,
    volume: &PersistentVolume,
    record: &OwnerRecord,
) -> Result<Liveness> {
    let (nodes, pool) = (Api::<core::Node>::all(client.clone()), record.ownership.pool);
    let mut found = api::list(&nodes, ListParams::default().labels(&pool_key(pool)), Some).await?;
    if let Ok(holder) = registry.holder_of_pool(pool).map(|agent| agent.node)
        && found.iter().all(|node| node.name_any() != holder)
    {
        found.extend(api::find_node(client, &holder).await?);
    }
    // A pool that two nodes report has had its labels removed, but is not lost.
    if matches!(registry.holder_of_pool(pool), Err(Unroutable::Twice { .. })) {
        return Ok(Liveness::Live);
    }
    let home = |node| home_of_pool(registry, node, pool);
    let homes: Vec<_> = found.into_iter().filter_map(home).collect();
    let now = Timestamp::now();
    let since = silent_since(&homes, record, now);
    if since != record.silent_since || (since.is_none() && record.is_abandoned) {
        let mut changes = json!({SILENT_SINCE: since});
        if since.is_none() {
            changes[ABANDONED] = json!(null);
        }
        owner_record::annotate(client, volume, changes).await?;
    }
    judge(&homes, record, now, is_outage_now(all_nodes, record.timeouts.lost_after())).await
}

#[cfg(test)]
mod tests {
    use holdfast_csi::topology::NODE_KEY;
    use holdfast_model::{Ownership, VolumeId};

    use super::*;

    #[test]
    fn it_is_an_outage_while_most_nodes_are_silent_or_have_only_just_returned() {
        let at = |second| Timestamp::from_second(second).ok();
        let silent = Node {
            labels: [(NODE_KEY.into(), "n".into())].into(),
            created: at(0),
            ..Node::default()
        };
        let ready = |second| Node { is_ready: true, ready_since: at(second), ..silent.clone() };
        let (steady, back) = (ready(1), ready(900));
        let new = Node { created: at(890), ..ready(900) };
        let retired = Node { is_out_of_service: true, ..silent.clone() };
        for (nodes, expected) in [
            (&[&silent][..], false),
            (&[&silent, &steady], false),
            (&[&silent, &silent], true),
            (&[&silent, &silent, &steady], true),
            (&[&silent, &silent, &steady, &steady], false),
            (&[&silent, &back, &back], true),
            (&[&silent, &new, &new], false),
            (&[&silent, &retired, &Node::default()], false),
        ] {
            assert_eq!(
                is_outage(nodes, Duration::from_secs(300), at(1000).unwrap()),
                expected,
                "{nodes:?}"
            );
        }
    }

    #[test]
    fn an_owner_is_lost_only_after_lost_after_or_on_an_operators_word() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let id =
            VolumeId::parse("3a6eb0790f39ac87-0badcafe-5f0c1b9e7d2a4c58b3e61a7f9d04c2e8").unwrap();
        let fresh = OwnerRecord {
            id,
            ownership: Ownership::first(id),
            is_movable: true,
            moves_on_drain: false,
            timeouts: Default::default(),
            silent_since: None,
            is_abandoned: false,
            is_protected: false,
            promotion: None,
            standby_leaves: None,
        };
        let (noted, abandoned) = (
            OwnerRecord { silent_since: Some(at(0)), ..fresh.clone() },
            OwnerRecord { is_abandoned: true, ..fresh.clone() },
        );
        let just_lost = OwnerRecord { silent_since: Some(at(699)), ..fresh.clone() };
        let ready = Node { is_ready: true, ..Node::default() };
        let unheard = |second| Node { unheard_since: Some(at(second)), ..Node::default() };
        let silent = |left| Liveness::Silent(Duration::from_secs(left));
        for (homes, record, expected) in [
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
            (vec![], &for_standby(&fresh), silent(300)),
            (vec![], &for_standby(&just_lost), silent(299)),
            (vec![], &for_standby(&noted), Liveness::Lost),
            (vec![unheard(699)], &for_standby(&just_lost), Liveness::Lost),
        ] {
            let verdict =
                futures_util::FutureExt::now_or_never(judge(&homes, record, at(1000), async {
                    Ok(false)
                }));
            assert_eq!(verdict.unwrap().unwrap(), expected, "{homes:?} {record:?}");
        }
    }
}
