//! What a node still holds while it is drained, and giving up on a claim whose node is lost.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{self as core, PersistentVolume, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;

use super::Overview;
use crate::api;
use crate::error::{Error, Result};
use crate::facts::{Node, Volume, claims_of, is_running, named};
use crate::failover::tenure::{self, ABANDONED};
use holdfast_csi::topology::pool_of_key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Prospect {
    /// A Pod on another node has asked for it, or is about to.
    Moving,
    /// A Pod on this node still has it.
    InUse,
    /// An availability volume that no Pod on another node wants.
    Unwanted,
    /// A durability volume.
    Stays,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Remaining {
    /// `NAMESPACE/NAME`.
    pub claim: String,
    pub prospect: Prospect,
    pub size_bytes: u64,
    pub copied_bytes: u64,
}

/// A claim whose owner is not live.
pub struct Stranded {
    volume: PersistentVolume,
    pub is_movable: bool,
}

impl Overview {
    /// The volumes of claims that this node owns.
    pub async fn remaining_on(&self, name: &str) -> Result<Vec<Remaining>> {
        let node = Api::<core::Node>::all(self.0.clone()).get(name).await?;
        let pools: Vec<_> = Node::of(node)
            .iter()
            .flat_map(|node| node.labels.keys())
            .filter_map(|key| pool_of_key(key))
            .collect();
        let report = self.report().await?;
        let copies = || report.iter().flat_map(|node| &node.volumes);
        let is_here = |object: PersistentVolume| {
            let Volume { tenure, claim, phase, handle, .. } = Volume::of(&object)?;
            let tenure = tenure
                .filter(|tenure| phase == "Bound" && pools.contains(&tenure.ownership.pool))?;
            let size_bytes = crate::quantity::storage(object.spec?.capacity.as_ref()).unwrap_or(0);
            let copied_bytes = copies()
                .filter(|copy| copy.id == handle)
                .map(|copy| copy.copied_bytes)
                .max()
                .unwrap_or(0);
            let prospect = if tenure.is_movable { Prospect::Unwanted } else { Prospect::Stays };
            Some(Remaining { claim: claim?, prospect, size_bytes, copied_bytes })
        };
        let mut remaining =
            api::list(&Api::all(self.0.clone()), ListParams::default(), is_here).await?;
        let mut users: HashMap<String, Vec<_>> = HashMap::new();
        for volume in remaining.iter_mut().filter(|volume| volume.prospect == Prospect::Unwanted) {
            let Some((namespace, claim)) = volume.claim.split_once('/') else { continue };
            if !users.contains_key(namespace) {
                let summary = |pod: Pod| {
                    Some((
                        claims_of(&pod).collect::<Vec<_>>(),
                        is_running(&pod),
                        pod.metadata.deletion_timestamp.is_some(),
                        pod.spec?.node_name?,
                    ))
                };
                users.insert(
                    namespace.to_owned(),
                    api::list(
                        &Api::namespaced(self.0.clone(), namespace),
                        ListParams::default(),
                        summary,
                    )
                    .await?,
                );
            }
            let its = || {
                users
                    .get(namespace)
                    .into_iter()
                    .flatten()
                    .filter(|(claims, ..)| claims.iter().any(|own| own == claim))
            };
            if its().any(|(_, is_running, _, node)| *is_running && node == name) {
                volume.prospect = Prospect::InUse;
            } else if its().any(|(_, is_running, is_ending, _)| *is_running || *is_ending) {
                volume.prospect = Prospect::Moving;
            }
        }
        Ok(remaining)
    }

    pub async fn stranded(&self, namespace: Option<&str>, name: &str) -> Result<Stranded> {
        let claim = self.claim(namespace, name).await?;
        let refuse = |why| Error::NotStranded { name: claim.name_any(), why };
        let name = claim
            .spec
            .as_ref()
            .and_then(|spec| named(&spec.volume_name))
            .ok_or_else(|| refuse("it has no volume"))?;
        let volume = Api::<PersistentVolume>::all(self.0.clone()).get(name).await?;
        let tenure = Volume::of(&volume)
            .and_then(|ours| ours.tenure)
            .ok_or_else(|| refuse("its volume is not Holdfast's"))?;
        if tenure.silent_since.is_none() {
            return Err(refuse(
                "its node is not silent; to be rid of the volume, delete the claim",
            ));
        }
        Ok(Stranded { volume, is_movable: tenure.is_movable })
    }

    /// Fails if the PV has changed since it was found stranded, as when its node is back.
    pub async fn abandon(&self, Stranded { volume, .. }: &Stranded) -> Result<()> {
        tenure::annotate(&self.0, volume, json!({ABANDONED: Timestamp::now()})).await
    }
}
