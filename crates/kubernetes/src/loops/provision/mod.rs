//! Giving claims their volumes.
//!
//! The node reserves the volumes of one Pod together, as provisional ones. Each is confirmed once
//! its PV is stored. Whatever is cut off in between is done again, or found as an orphan.

mod choice;
mod group;
mod lending;

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use holdfast_control::Member;
use holdfast_csi::v1::Volume;
use holdfast_host::ExpiringMap;
use holdfast_model::VolumeId;
use holdfast_peer::Cause;
use kube::ResourceExt;
use kube::api::PostParams;

use super::queue::Next;
use super::{INFEASIBLE_FOR, Loops};
use crate::error::{Error, Result};
use crate::facts;
use crate::order::{Order, Unfit, volume_name};
use crate::owner_record::LAST_NODE;
use crate::sources::Wanted;

const FAILED: &str = "ProvisioningFailed";
const AGENT_RETRY: Duration = Duration::from_secs(1);
const REPORT_PROGRESS_EVERY: Duration = Duration::from_secs(15);
/// Time for a new PV to reach the cache.
const CACHE_LAG: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct State {
    groups: group::State,
    choices: choice::State,
    just_stored: ExpiringMap<String, ()>,
    /// The claims whose progress has just been told.
    reported: ExpiringMap<String, ()>,
}

impl Loops<'_> {
    /// What this claim asks of Holdfast, if it asks anything and has no PV yet.
    fn order(&self, key: &str) -> Option<std::result::Result<Order, Unfit>> {
        let cached = self.caches.claims.get(key)?;
        let claim = cached.unbound()?;
        let legacy = claim.annotations().get("volume.beta.kubernetes.io/storage-class");
        let class = self
            .caches
            .classes
            .get(legacy.or(claim.spec.as_ref()?.storage_class_name.as_ref())?)?;
        let name = volume_name(claim);
        let has_pv = self.caches.volumes.get(&name).is_some()
            || self.provisioning.just_stored.get(&name).is_some();
        (!has_pv).then(|| Order::new(claim, class, |name| self.caches.attributes.get(name)))
    }

    /// The cache now has the truth about this PV.
    pub(super) fn note_pv(&self, name: &str) {
        self.provisioning.just_stored.remove(&name.to_owned());
    }

    pub(super) async fn provision(&self, key: &str) -> Result<Next> {
        let Some(Ok(order)) = self.order(key) else { return Ok(Next::Done) };
        let Some(node) = order.selected_node() else {
            return if order.class.waits_for_a_pod {
                Ok(Next::Done)
            } else {
                self.choose_node(&order).await
            };
        };
        let group = match self.gather(key, &order).await? {
            Ok(group) => group,
            Err(wait) => return Ok(Next::After(wait)),
        };
        let refusal = match self.agent(node) {
            _ if self.caches.nodes.get(node).is_none() => "there is no such node".to_owned(),
            Err((why, Some(_))) => {
                self.events.warning(&order.claim, FAILED, why);
                return Ok(Next::After(AGENT_RETRY));
            }
            Err((why, None)) => why.to_string(),
            Ok(member) => match self.reserve(&member, &group).await {
                Ok(()) => return Ok(Next::Done),
                Err(Error::Agent(status)) if status.cause == Cause::NodeUnsuitable => {
                    status.to_string()
                }
                Err(Error::Agent(status)) if status.cause == Cause::TryAgain => {
                    if self.provisioning.reported.get(key).is_none() {
                        self.provisioning.reported.insert(
                            key.to_owned(),
                            (),
                            REPORT_PROGRESS_EVERY,
                        );
                        self.events.normal(
                            &order.claim,
                            "Provisioning",
                            format!("on {node}: {}", status.message),
                        );
                    }
                    return Ok(Next::After(AGENT_RETRY));
                }
                Err(error) => {
                    self.events.warning(&order.claim, FAILED, &error);
                    let is_hopeless =
                        matches!(&error, Error::Agent(status) if status.cause == Cause::Invalid);
                    return if is_hopeless { Ok(Next::After(INFEASIBLE_FOR)) } else { Err(error) };
                }
            },
        };
        // A populator chooses the node of its claim once, and no scheduler would choose again.
        if order.class.waits_for_a_pod && self.pods_waiting_for(key).is_empty() {
            let message = format!(
                "{node} cannot take the claim, and no Pod waits that could be placed elsewhere, so \
                 this is tried again; make room, or delete the claim: {refusal}"
            );
            self.events.warning(&order.claim, FAILED, message);
            return Ok(Next::After(choice::LOOK_AGAIN_AFTER));
        }
        self.give_back(node, &group, &refusal).await?;
        Ok(Next::Done)
    }

    async fn reserve(&self, member: &Member, group: &group::Group<'_>) -> Result<()> {
        if let Some(why) = self.objection(member, group).await {
            return Err(Cause::NodeUnsuitable.error(why).into());
        }
        // A clone of another of the Pod's claims waits until that has its volume.
        let waits = |order: &&Order| {
            let source = order.claim.spec.as_ref().and_then(|spec| Wanted::by(spec).ok()?);
            group.selected.iter().any(|other| source == Some(Wanted::Claim(other.claim.name_any())))
        };
        let (later, orders): (Vec<_>, Vec<_>) = group.selected.iter().partition(waits);
        let requests =
            try_join_all(orders.iter().map(|order| self.request_for(order, member))).await?;
        let volumes = member.reserve(requests).await?;
        // A PV for another node's volume would let this claim mount it, and delete it.
        let is_its_own = |volume: &Volume| {
            VolumeId::parse(&volume.volume_id).is_some_and(|id| {
                self.directory.holder(id).is_ok_and(|holder| holder.node == member.node)
            })
        };
        if volumes.len() != orders.len() || !volumes.iter().all(is_its_own) {
            return Err(Cause::NoAnswer
                .error(format!("{} named a volume outside its pools", member.node))
                .into());
        }
        let stored =
            orders.iter().zip(&volumes).map(|(order, volume)| self.store(member, order, volume));
        join_all(stored).await.into_iter().collect::<Result<()>>()?;
        if later.is_empty() {
            Ok(())
        } else {
            Err(Cause::TryAgain.error("a clone waits for its source").into())
        }
    }

    /// Also if the claim has gone meanwhile: Kubernetes then releases the PV, which reclaims it.
    async fn store(&self, member: &Member, order: &Order, volume: &Volume) -> Result<()> {
        let (api, name) = (self.volume_api(), volume_name(&order.claim));
        let mut object = order.persistent_volume(&name, volume)?;
        object.annotations_mut().insert(LAST_NODE.to_owned(), member.node.clone());
        let stored = match api.create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => api.get(&name).await?,
            created => created?,
        };
        self.provisioning.just_stored.insert(name.clone(), (), CACHE_LAG);
        // If an earlier leader's PV names a volume on another node, this one is an orphan.
        if facts::Volume::of(&stored).is_some_and(|stored| stored.handle == volume.volume_id) {
            self.events.normal(
                &order.claim,
                "ProvisioningSucceeded",
                format!("made {name} on {}", member.node),
            );
            for warning in order.warnings() {
                self.events.warning(&order.claim, "DoubtfulParameter", warning);
            }
            member.confirm(&volume.volume_id).await?;
        }
        Ok(())
    }

    /// Says on a claim why it gets no volume, where the scheduler says little or nothing.
    pub(super) async fn explain_wait(&self, key: &str) -> Result<Next> {
        let (Some(cached), Some(order)) = (self.caches.claims.get(key), self.order(key)) else {
            return Ok(Next::Done);
        };
        let Some(claim) = cached.unbound() else { return Ok(Next::Done) };
        match order {
            Err(Unfit::Populated(message)) => {
                self.events.normal(claim, "Provisioning", message);
                Ok(Next::Done)
            }
            Err(Unfit::Invalid(why)) => {
                self.events.warning(claim, FAILED, why);
                Ok(Next::After(INFEASIBLE_FOR))
            }
            Ok(order) if order.class.waits_for_a_pod && order.selected_node().is_none() => {
                Ok(self.explain_lack_of_room(key, &order).await)
            }
            Ok(_) => Ok(Next::Done),
        }
    }
}
