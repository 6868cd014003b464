//! This module reads where a plan's volumes are now, and which Pods use them.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use holdfast_control::migration::PlannedMove;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::Api;
use kube::api::ListParams;

use crate::documents::{Document, Stored};
use crate::error::Result;
use crate::facts::{Volume, bound_volume};
use crate::failover::VolumeEntry;
use crate::moves::{Member, Plan};
use crate::owner_record::OwnerRecord;
use crate::reconcilers::context::Context;
use crate::reconcilers::replace::Successor;
use crate::{api, pods};

pub type Move<'a> = PlannedMove<'a, VolumeEntry>;

#[derive(Default)]
pub struct Members<'a> {
    pub claims: Vec<PersistentVolumeClaim>,
    /// These volumes are still in their old pools.
    pub pending: Vec<(&'a Member, Move<'a>)>,
    /// These volumes are in their new pools. Each has its record, once its PV names that pool and
    /// its claim is bound again.
    pub arrived: Vec<(&'a Member, Option<OwnerRecord>)>,
    /// This says why a volume is in neither list, or is no longer wanted.
    pub obstacle: Option<String>,
}

enum Found {
    Volume(Box<PersistentVolume>),
    BeingReplaced,
    Nothing,
}

async fn find(cx: &Context, name: &str) -> Result<Found> {
    let mut object = cx.volume_api().get_opt(name).await?;
    if object.is_none() {
        if Stored::<Successor>::read(&cx.client, &Successor::name_for(name)).await?.is_some() {
            return Ok(Found::BeingReplaced);
        }
        // The successor may have been created since the first look.
        object = cx.volume_api().get_opt(name).await?;
    }
    Ok(object.map_or(Found::Nothing, |object| Found::Volume(object.into())))
}

impl<'a> Members<'a> {
    pub async fn read(cx: &'a Context, plan: &'a Plan) -> Result<Self> {
        let read = async |(member, key): (&'a Member, String)| {
            Ok::<_, crate::Error>((
                member,
                cx.read_claim(&key).await?,
                find(cx, &member.persistent_volume).await?,
            ))
        };
        let mut all = Self::default();
        for (member, claim, found) in
            try_join_all(plan.members.iter().zip(plan.claim_keys()).map(read)).await?
        {
            let claim =
                claim.filter(|claim| bound_volume(claim) == Some(&member.persistent_volume));
            let name = &member.claim;
            if claim.as_ref().is_none_or(|claim| claim.metadata.deletion_timestamp.is_some()) {
                all.obstacle = Some(format!("the claim {name} has been deleted"));
            }
            let is_lost = claim
                .iter()
                .flat_map(|claim| &claim.status)
                .any(|now| now.phase.as_deref() == Some("Lost"));
            all.claims.extend(claim);
            let object = match found {
                Found::Volume(object) => *object,
                Found::BeingReplaced => {
                    all.arrived.push((member, None));
                    continue;
                }
                Found::Nothing => PersistentVolume::default(),
            };
            let volume = Volume::of(&object);
            let is_settled =
                volume.as_ref().is_some_and(|it| !it.is_misplaced && it.phase != "Pending")
                    && !is_lost;
            match volume.and_then(|volume| volume.record).filter(|record| record.id == member.id) {
                Some(record) if record.ownership.pool == member.to_pool => {
                    all.arrived.push((member, is_settled.then_some(record)));
                }
                Some(record) if record.ownership.pool == member.from_pool => {
                    let (volume, target) = (
                        (member.id, cx.owners.entry(object, record)),
                        (&*plan.node, &*member.to_pool_name),
                    );
                    all.pending.push((member, PlannedMove::new(&cx.registry, volume, target)));
                }
                Some(_) => {
                    all.obstacle =
                        Some(format!("the volume of {name} has gone to another pool meanwhile"))
                }
                None => all.obstacle = Some(format!("the PV of {name} is gone, or cannot be read")),
            }
        }
        Ok(all)
    }
}

async fn users(cx: &Context, plan: &Plan, selection: ListParams) -> Result<Vec<Pod>> {
    let is_member = |name: &str| plan.members.iter().any(|member| member.claim == name);
    let user = |pod: Pod| {
        (!pods::has_ended(&pod) && pods::lasting_claims(&pod).any(is_member)).then_some(pod)
    };
    api::list(&Api::namespaced(cx.client.clone(), &plan.namespace), selection, user).await
}

/// Returns the Pods that have one of the plan's claims and have not ended, wherever they are.
pub async fn all_users(cx: &Context, plan: &Plan) -> Result<Vec<Pod>> {
    users(cx, plan, ListParams::default()).await
}

/// Returns those of them that are on a node that a volume is to leave.
pub async fn users_at_source(cx: &Context, plan: &Plan) -> Result<Vec<Pod>> {
    let nodes: BTreeSet<_> = plan.members.iter().map(|member| &member.from_node).collect();
    let lists = nodes.into_iter().map(|node| users(cx, plan, pods::on_node(node)));
    Ok(try_join_all(lists).await?.concat())
}
