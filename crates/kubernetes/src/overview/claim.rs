//! This module describes one claim, and what it waits for.

use holdfast_control::report::{NodeReport, VolumeRow, join};
use holdfast_csi::DRIVER_NAME;
use holdfast_model::parameters::Parameters;
use holdfast_model::text::size::rough;
use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::Serialize;

use super::{Overview, row_of};
use crate::error::{Error, Result};
use crate::facts::{Attributes, named};
use crate::moves::Status;
use crate::names::{SELECTED_NODE, is_name};
use crate::{api, pods, quantity};

const MAX_PODS_EXPLAINED: usize = 3;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub namespace: String,
    pub claim: String,
    pub phase: String,
    pub storage_class: Option<String>,
    pub attributes_class: Option<String>,
    pub requested_bytes: Option<u64>,
    pub volume: Option<VolumeRow>,
    /// This is the move in progress, or the last one.
    pub r#move: Option<Status>,
    /// These explain why the claim is pending, or does not yet match its spec.
    pub reasons: Vec<String>,
}

impl Overview {
    pub(super) async fn claim(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<PersistentVolumeClaim> {
        let namespace = namespace.unwrap_or(self.0.default_namespace());
        let missing = || Error::NoSuchClaim { namespace: namespace.into(), name: name.into() };
        if !is_name(namespace) || !is_name(name) {
            return Err(missing());
        }
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.0.clone(), namespace);
        claims.get_opt(name).await?.ok_or_else(missing)
    }

    pub async fn describe(&self, namespace: Option<&str>, name: &str) -> Result<Description> {
        let claim = self.claim(namespace, name).await?;
        let spec = claim.spec.clone().unwrap_or_default();
        let status = claim.status.clone().unwrap_or_default();
        let (report, mut reasons) = match self.report().await {
            Ok(report) => (report, Vec::new()),
            Err(error) => (Vec::new(), vec![error.to_string()]),
        };
        let mut volume = None;
        if let Some(name) = named(&spec.volume_name) {
            match api::find(&self.0, name).await?.as_ref().map(row_of) {
                Some(Some(row)) => {
                    volume = join(vec![row], &report).into_iter().next();
                    reasons
                        .extend(volume.iter().flat_map(|volume| why_out_of_reach(volume, &report)));
                    reasons.extend(self.why_not_mounted(&claim).await?);
                }
                Some(None) => reasons.push(format!("its PV {name} is not Holdfast's")),
                None if Status::of(&claim).is_some_and(|status| status.phase.holds_pods()) => {
                    reasons.push(format!("its PV {name} is being replaced, to name its new node"));
                }
                None => {
                    reasons.push(format!("its PV {name} does not exist; write one for its volume"))
                }
            }
        } else {
            reasons.extend(self.why_pending(&claim, &report).await?);
        }
        let conditions = status.conditions.into_iter().flatten();
        reasons
            .extend(conditions.filter_map(|one| Some(format!("{}: {}", one.type_, one.message?))));
        if status.modify_volume_status.is_some_and(|change| change.status == "Pending") {
            reasons.extend(named(&spec.volume_attributes_class_name).map(Attributes::missing));
        }
        Ok(Description {
            namespace: claim.namespace().unwrap_or_default(),
            claim: claim.name_any(),
            phase: status.phase.unwrap_or_default(),
            storage_class: spec.storage_class_name,
            attributes_class: status.current_volume_attributes_class_name,
            requested_bytes: quantity::requested(&claim).ok(),
            volume,
            r#move: Status::of(&claim),
            reasons,
        })
    }

    /// Returns what keeps each pending Pod of a bound claim from starting.
    async fn why_not_mounted(&self, claim: &PersistentVolumeClaim) -> Result<Vec<String>> {
        let users = pods::users(&self.0, claim, None).await?;
        let mut reasons = Vec::new();
        for pod in users.iter().filter(|pod| pods::is_pending(pod)).take(MAX_PODS_EXPLAINED) {
            if pods::node_of(pod).is_none() {
                reasons.push(why_unplaced(pod));
                continue;
            }
            let is_failure = |event: &Event| {
                matches!(event.reason.as_deref(), Some("FailedMount" | "FailedMapVolume"))
            };
            if let Some(why) = self.latest_event(pod, is_failure).await? {
                reasons.push(format!("the Pod {} cannot mount: {why}", pod.name_any()));
            }
        }
        Ok(reasons)
    }

    async fn latest_event(
        &self,
        subject: &impl kube::Resource,
        is_wanted: impl Fn(&Event) -> bool,
    ) -> Result<Option<String>> {
        let about_it = format!("involvedObject.uid={}", subject.uid().unwrap_or_default());
        let api = api::beside(&self.0, subject);
        let selection = ListParams::default().fields(&about_it);
        let events = api::list(&api, selection, |event| is_wanted(&event).then_some(event)).await?;
        let latest = events.into_iter().max_by_key(|event| event.last_timestamp.clone());
        Ok(latest.and_then(|event| event.message))
    }

    async fn why_pending(
        &self,
        claim: &PersistentVolumeClaim,
        report: &[NodeReport],
    ) -> Result<Vec<String>> {
        let class_name = claim.spec.as_ref().and_then(|spec| named(&spec.storage_class_name));
        let Some(name) = class_name else {
            let why =
                "it names no StorageClass, so it waits for a PV that matches; set storageClassName";
            return Ok(vec![why.into()]);
        };
        let Some(class) = api::find::<StorageClass>(&self.0, name).await? else {
            let why = format!(
                "the StorageClass {name} does not exist; create it, or make the claim anew"
            );
            return Ok(vec![why]);
        };
        if class.provisioner != DRIVER_NAME {
            let why = format!("its StorageClass is for {}, not for Holdfast", class.provisioner);
            return Ok(vec![why]);
        }
        let is_ours = |event: &Event| {
            event.source.as_ref().and_then(|source| source.component.as_deref())
                == Some(DRIVER_NAME)
        };
        let mut reasons = Vec::from_iter(self.latest_event(claim, is_ours).await?);
        reasons.extend(why_no_capacity(claim, &class, report));
        if let Some(node) = claim.annotations().get(SELECTED_NODE) {
            reasons.push(format!("its volume is to be made on {node}"));
        } else if class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer") {
            let unused =
                "no Pod uses it yet; the volume is made on the node that its first Pod gets";
            let users = pods::users(&self.0, claim, None).await?;
            reasons.push(users.first().map_or(unused.to_owned(), why_unplaced));
        }
        Ok(reasons)
    }
}

/// Returns the problems that may keep the agent of the volume's last node from showing the volume.
fn why_out_of_reach(volume: &VolumeRow, report: &[NodeReport]) -> Vec<String> {
    let last = report.iter().find(|node| Some(&node.name) == volume.last_node.as_ref());
    let Some(node) = last else { return Vec::new() };
    // The report lists an unconfigured pool last. It comes first here, because it explains the
    // others.
    let failed =
        node.pools.iter().rev().filter(|pool| pool.uuid.is_empty()).map(|pool| &pool.problem);
    node.problem.iter().chain(failed).map(|why| format!("on {}, {why}", node.name)).collect()
}

fn why_no_capacity(
    claim: &PersistentVolumeClaim,
    class: &StorageClass,
    report: &[NodeReport],
) -> Option<String> {
    let wanted = quantity::requested(claim).ok()?;
    let name = Parameters::parse(class.parameters.iter().flatten()).ok()?.pool_name();
    let pools =
        report.iter().flat_map(|node| node.pools.iter().map(move |pool| (&node.name, pool)));
    let (node, pool) =
        pools.filter(|(_, pool)| pool.name == name).max_by_key(|(_, pool)| pool.available_bytes)?;
    (pool.available_bytes < wanted).then(|| {
        format!(
            "it asks for {}, and the most room in a pool named {name} is {}, on {node}; `kubectl holdfast space` shows what takes the rest",
            rough(wanted),
            rough(pool.available_bytes)
        )
    })
}

fn why_unplaced(pod: &Pod) -> String {
    let name = pod.name_any();
    if pods::node_of(pod).is_some() {
        return format!(
            "the Pod {name} sets nodeName, so the scheduler never chooses a node for the claim; use a nodeSelector"
        );
    }
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let scheduled = conditions.find(|condition| condition.type_ == "PodScheduled");
    match scheduled.and_then(|condition| condition.message.as_ref()) {
        Some(message) => format!("the scheduler has no node for the Pod {name}: {message}"),
        None => format!("the scheduler has yet to place the Pod {name}"),
    }
}
