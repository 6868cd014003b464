//! This module finds the nodes on which a group's Pods could run.

use k8s_openapi::api::core::v1::Pod;

use super::group::{ClaimedVolume, Group};
use crate::admission::matches;
use crate::api;
use crate::error::Result;
use crate::moves::Plan;
use crate::moves::fit::{Cluster, Host, PlacedPod};
use crate::reconcilers::context::Context;

/// Reads the cluster as it will be when the plans have ended. Only a group that has Pods needs the
/// other Pods.
pub async fn survey(cx: &Context, with_pods: bool, plans: &[Plan]) -> Result<Cluster> {
    let hosts = api::list_all(&cx.client, Host::of).await?;
    let placed = |pod: Pod| {
        let mut placed = PlacedPod::of(&pod)?;
        let takes_it =
            |plan: &&Plan| plan.namespace == placed.namespace && plan.pods.contains(&placed.name);
        if let Some(plan) = plans.iter().find(takes_it) {
            placed.node.clone_from(&plan.node);
        }
        (!placed.node.is_empty()).then_some(placed)
    };
    Ok(Cluster {
        hosts: hosts.into_iter().map(|host| (host.name.clone(), host)).collect(),
        pods: if with_pods { api::list_all(&cx.client, placed).await? } else { Vec::new() },
    })
}

/// Returns why the group cannot go to the host. `is_named` says that a user has chosen it.
pub fn unfit(
    cx: &Context,
    group: &Group,
    cluster: &Cluster,
    host: &Host,
    is_named: bool,
) -> Option<String> {
    let (Host { name, facts, .. }, is_idle) = (host, group.pods.is_empty());
    let forbids = |one: &&ClaimedVolume| {
        let class = one.volume.spec.as_ref().and_then(|spec| spec.storage_class_name.as_ref());
        class
            .and_then(|class| cx.caches.classes.get(class))
            .is_some_and(|class| !class.allows(facts))
    };
    if !facts.is_live() {
        Some("it is not ready".to_owned())
    } else if facts.is_being_drained && !(is_idle && is_named) {
        Some("it is cordoned".to_owned())
    } else if facts.is_tainted && is_idle && !is_named {
        Some(
            "it has a taint, and no Pod shows whether the claim's users tolerate that; name it"
                .to_owned(),
        )
    } else if let Some(one) = group.volumes.iter().find(forbids) {
        Some(format!("the allowedTopologies of the class of {} rule it out", one.claim))
    } else if let Some((claim, _)) =
        group.other_drivers.iter().find(|(_, terms)| !matches(terms, name, facts))
    {
        Some(format!("it cannot reach the volume of {claim}, which is not Holdfast's"))
    } else {
        cluster.misfit(&group.pods, host)
    }
}
