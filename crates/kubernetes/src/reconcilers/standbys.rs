//! This reconciler looks after the standbys of one node's volumes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_control::standby::{Candidate, Orchestrator, Protected, StandbyEvent};
use holdfast_model::{Ownership, VolumeId};
use holdfast_peer::{CallResult, Cause};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::OnceCell;

use super::context::Context;
use super::moves::group::Group;
use super::moves::hosts::{survey, unfit};
use super::queue::Next;
use crate::error::{Error, Result};
use crate::facts::{Node, Volume};
use crate::moves::fit::{Cluster, Host};
use crate::owner_record::{self, OwnerRecord};
use crate::watch::key_of;
use crate::{api, pods};

const PASS_INTERVAL: Duration = Duration::from_secs(10);
/// The delay lets the other PVs of a Pod change too.
const WAKE_AFTER: Duration = Duration::from_millis(200);
const ZONE: &str = "topology.kubernetes.io/zone";

fn is_protected(volume: &Volume) -> bool {
    volume.record.as_ref().is_some_and(|record| record.is_protected)
}

/// Wakes the pass of the volume's node, if it has a standby or wants one.
pub fn wake_for(cx: &Context, volume: &Volume) {
    let record = volume.record.as_ref().filter(|record| record.is_protected);
    if let Some(Ok(owner)) = record.map(|record| cx.registry.holder_of_pool(record.ownership.pool))
    {
        cx.queues.standbys.add_after(&owner.node, WAKE_AFTER);
    }
}

/// Wakes all passes, since a node that has changed may now take a standby, or have lost its orders.
pub fn wake_all(cx: &Context) -> Next {
    cx.protector.reconsider();
    cx.caches.volumes.select(is_protected).iter().for_each(|(_, volume)| wake_for(cx, volume));
    Next::Done
}

pub async fn protect(cx: &Context, node: &str) -> Result<Next> {
    let Ok(owner) = cx.registry.agent(node) else { return Ok(Next::Done) };
    let is_here =
        |record: &OwnerRecord| record.is_protected && owner.has_pool(record.ownership.pool);
    let cached = cx.caches.volumes.select(|volume| volume.record.as_ref().is_some_and(is_here));
    if !owner.state.knows_standbys {
        return Ok(Next::Done);
    }
    let user = |pod: Pod| (!pods::has_ended(&pod)).then(|| (key_of(&pod), pods::claim_keys(&pod)));
    let users = api::list(&api::all(&cx.client), pods::on_node(node), user).await?;
    let (mut volumes, mut objects) = (Vec::new(), HashMap::new());
    for (name, volume) in cached {
        let Some(record) = &volume.record else { continue };
        let uses_it =
            |claims: &[String]| volume.claim.as_ref().is_some_and(|own| claims.contains(own));
        let workloads = users.iter().filter(|(_, claims)| uses_it(claims));
        volumes.push(Protected {
            id: record.id,
            ownership: record.ownership,
            timeouts: record.timeouts.clone(),
            size_bytes: volume.size_bytes.unwrap_or(0),
            workloads: workloads.map(|(pod, _)| pod.clone()).collect(),
            must_leave: record.standby_leaves,
            is_being_promoted: record.is_being_promoted(),
        });
        objects.insert(record.id, (name, volume));
    }
    let pass = Pass { cx, node, objects, cluster: OnceCell::new() };
    cx.protector.protect((&cx.registry, &pass), &owner, &volumes).await?;
    Ok(if volumes.is_empty() { Next::Done } else { Next::After(PASS_INTERVAL) })
}

struct Pass<'a> {
    cx: &'a Context,
    node: &'a str,
    /// Each volume has the name and the facts of its PV.
    objects: HashMap<VolumeId, (String, Arc<Volume>)>,
    cluster: OnceCell<Cluster>,
}

impl Pass<'_> {
    fn claim_key(&self, id: VolumeId) -> &str {
        self.objects.get(&id).and_then(|(_, volume)| volume.claim.as_deref()).unwrap_or_default()
    }
}

impl Orchestrator for Pass<'_> {
    async fn swap(&self, id: VolumeId, from: Ownership, next: Ownership) -> CallResult<()> {
        let name = self.objects.get(&id).map_or("", |(name, _)| name);
        let object = self.cx.volume_api().get(name).await.map_err(Error::from)?;
        let is_as_read = |record: OwnerRecord| {
            (record.id, record.ownership) == (id, from) && !record.is_being_promoted()
        };
        if !OwnerRecord::of(&object).is_some_and(is_as_read) {
            return Err(Cause::TryAgain.error("the volume's owner has changed meanwhile"));
        }
        match owner_record::swap(&self.cx.client, &object, next, None).await {
            Err(error) if error.is_conflict() => Err(Cause::TryAgain.error(error)),
            swapped => Ok(swapped?),
        }
    }

    async fn candidates(
        &self,
        volumes: &[&Protected],
    ) -> CallResult<HashMap<String, Result<Candidate, String>>> {
        let key = volumes.first().map_or("", |volume| self.claim_key(volume.id));
        let group = match self.cx.read_claim(key).await? {
            Some(claim) => Group::of(self.cx, &claim).await?,
            None => Group::default(),
        };
        let cluster = self.cluster.get_or_try_init(|| survey(self.cx, true, &[])).await?;
        let cluster = cluster.clone().without(&group.pods);
        let zone_of = |node: &Node| node.labels.get(ZONE).cloned();
        let own_zone = cluster.hosts.get(self.node).and_then(|host| zone_of(&host.facts));
        let judge = |host: &Host| match unfit(self.cx, &group, &cluster, host, false) {
            None => Ok(Candidate { is_in_other_zone: zone_of(&host.facts) != own_zone }),
            Some(why) => Err(why),
        };
        Ok(cluster.hosts.iter().map(|(name, host)| (name.clone(), judge(host))).collect())
    }

    async fn emit(&self, id: VolumeId, event: StandbyEvent) {
        let (Ok(Some(claim)), events) =
            (self.cx.read_claim(self.claim_key(id)).await, &self.cx.events)
        else {
            return;
        };
        match event {
            StandbyEvent::Placed { node } => {
                events.normal(
                    &claim,
                    "VolumeStandbyPlaced",
                    format!("its standby is being made on {node}"),
                );
            }
            StandbyEvent::Unprotected { why } => events.warning(&claim, "VolumeUnprotected", why),
            StandbyEvent::TurnedOff => {
                events.normal(
                    &claim,
                    "VolumeStandbyRemoved",
                    "standbyEvery is off, so its standby is deleted",
                );
            }
        }
    }
}
