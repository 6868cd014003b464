//! This module finds the claims that move together: those of the claim's Pods, those of their other
//! Pods, and so on.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::ListParams;

use crate::error::{Error, Result};
use crate::facts::{Volume, bound_volume};
use crate::moves::Request;
use crate::owner_record::OwnerRecord;
use crate::reconcilers::context::Context;
use crate::{api, pods};

pub struct ClaimedVolume {
    pub claim: String,
    pub volume: PersistentVolume,
    pub record: OwnerRecord,
}

#[derive(Default)]
pub struct Group {
    /// The claim that has the request comes first.
    pub volumes: Vec<ClaimedVolume>,
    pub pods: Vec<Pod>,
    /// These claims of the Pods have another driver's volumes, which only some nodes can reach.
    pub other_drivers: Vec<(String, Vec<NodeSelectorTerm>)>,
}

impl Group {
    pub async fn of(cx: &Context, lead: &PersistentVolumeClaim) -> Result<Self> {
        let has_claims = |pod: Pod| {
            (!pods::has_ended(&pod) && pods::lasting_claims(&pod).next().is_some()).then_some(pod)
        };
        let mut others =
            api::list(&api::beside(&cx.client, lead), ListParams::default(), has_claims).await?;
        let (mut group, mut pending) = (Self::default(), vec![lead.name_any()]);
        let mut seen = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if !seen.insert(name.clone()) {
                continue;
            }
            let claim = cx.claim_api(lead).get_opt(&name).await?;
            let Some(volume) = claim.as_ref().and_then(bound_volume) else { continue };
            let volume = cx.volume_api().get(volume).await?;
            let Some(ours) = Volume::of(&volume) else {
                let required = volume.spec.and_then(|spec| spec.node_affinity?.required);
                group
                    .other_drivers
                    .extend(required.map(|selector| (name, selector.node_selector_terms)));
                continue;
            };
            let record = ours.record.ok_or_else(|| {
                Error::NotMoved(format!(
                    "the PV of the claim {name} is not as Holdfast writes it; correct it"
                ))
            })?;
            for pod in others.extract_if(.., |pod| pods::lasting_claims(pod).any(|own| own == name))
            {
                pending.extend(pods::lasting_claims(&pod).map(str::to_owned));
                group.pods.push(pod);
            }
            group.volumes.push(ClaimedVolume { claim: name, volume, record });
        }
        Ok(group)
    }
}

/// Returns why the request does not allow the Pod to be evicted.
pub fn objection(pod: &Pod, request: &Request) -> Option<String> {
    let why = if pod.metadata.deletion_timestamp.is_some() || request.drained_at.is_some() {
        return None;
    } else if pods::is_tied_to_its_node(pod) {
        "belongs to a DaemonSet or is static, so its successor would stay on the node; stop it first"
    } else if !pods::can_be_replaced(pod) {
        if request.evicts_bare_pods {
            return None;
        }
        "has no controller that would recreate it; stop it first, or allow its eviction with --evict-bare-pods"
    } else if pods::names_its_node(pod) {
        "sets nodeName, so its successor would stay on the node; use a nodeSelector"
    } else {
        return None;
    };
    Some(format!("the Pod {} {why}", pod.name_any()))
}
