//! This module finds out what a claim requires of its Pod's node. It reads claims and PVs from the
//! API server, because a Pod often follows its claim within milliseconds.

use holdfast_csi::DRIVER_NAME;
use holdfast_csi::owner::FIRST_POOL_KEY;
use holdfast_csi::topology::pool_key;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Api, ResourceExt};
use uuid::Uuid;

use super::affinity::with_label;
use super::decision::Need;
use super::{Admission, MissingClaims};
use crate::error::Result;
use crate::facts::{Volume, bound_volume, named};
use crate::moves::Status;
use crate::names::ACCEPTED;
use crate::pods::{self, is_running};
use crate::{api, owner_record};

pub(super) fn is_owned_by_pod(claim: &PersistentVolumeClaim) -> bool {
    claim.owner_references().iter().any(|owner| owner.kind == "Pod")
}

impl Admission {
    pub(super) async fn need_of(
        &self,
        namespace: &str,
        name: &str,
        is_ephemeral: bool,
    ) -> Result<Need> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace);
        let Some(claim) = claims.get_opt(name).await? else {
            return Ok(if is_ephemeral { Need::Nothing } else { Need::Missing });
        };
        // This claim is about to go, as an earlier Pod's ephemeral claim is, and its successor may
        // be on any node.
        if claim.metadata.deletion_timestamp.is_some() || (is_ephemeral && is_owned_by_pod(&claim))
        {
            return Ok(Need::Nothing);
        }
        let Some(volume) = bound_volume(&claim) else {
            return Ok(if !is_ephemeral && self.lacks_acceptance(&claim).await? {
                Need::NotAccepted
            } else {
                self.near_source(namespace, claim.spec.as_ref()).await
            });
        };
        if Status::of(&claim).is_some_and(|status| status.phase.holds_pods()) {
            return Ok(Need::Arrival);
        }
        let Some(object) = api::find(&self.client, volume).await? else { return Ok(Need::Nothing) };
        let Some(ours) = Volume::of(&object) else { return Ok(Need::Nothing) };
        if let Some(record) = ours.record.as_ref().filter(|record| record.is_movable) {
            let (owner, standby) = (record.ownership.pool, record.ownership.standby);
            let is_in_use = self.is_in_use(&claim, owner).await?;
            let refused_by = owner_record::refusals(&object).into_keys().collect();
            return Ok(Need::Movable { owner, standby, is_in_use, refused_by });
        }
        let recorded =
            owner_record::attribute(&object, FIRST_POOL_KEY).and_then(|pool| pool.parse().ok());
        let topology = || Some(object.spec.clone()?.node_affinity?.required?.node_selector_terms);
        let of_pool = |pool| vec![with_label(&pool_key(pool))];
        let moved = ours.record.as_ref().map(|record| record.ownership).filter(|now| now.since > 1);
        let place = moved
            .map(|now| now.pool)
            .or(recorded)
            .map(of_pool)
            .or_else(topology)
            .or(ours.record.map(|record| of_pool(record.ownership.pool)));
        Ok(place.map_or(Need::Nothing, Need::Durable))
    }

    /// Returns whether a Pod with these needs is denied for a claim that does not exist. Velero and
    /// others create a Pod before its claim, and Holdfast should not deny other drivers' Pods.
    pub(super) async fn denies_missing(
        &self,
        namespace: &str,
        needs: &[(String, Need)],
    ) -> Result<bool> {
        if self.rules.missing_claims != MissingClaims::DenyBesideOurs {
            return Ok(self.rules.missing_claims == MissingClaims::Deny);
        }
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace);
        for (name, need) in needs {
            let is_ours = match need {
                Need::Missing => false,
                Need::Durable(_) | Need::Movable { .. } | Need::Arrival | Need::NotAccepted => true,
                Need::Nothing | Need::Near(_) => match claims.get_opt(name).await? {
                    Some(claim) => self.has_our_class(&claim).await?,
                    None => false,
                },
            };
            if is_ours {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns a preference for the node of the claim's source. A source that cannot be read is
    /// ignored, since no Pod should wait for a preference.
    pub(super) async fn near_source(
        &self,
        namespace: &str,
        spec: Option<&PersistentVolumeClaimSpec>,
    ) -> Need {
        let Some(spec) = spec else { return Need::Nothing };
        let found = crate::sources::find(&self.client, namespace, spec).await;
        found.ok().flatten().and_then(|found| found.pool()).map_or(Need::Nothing, Need::Near)
    }

    /// Returns whether a running Pod uses the claim on the owner's node. A node that is being
    /// drained does not count.
    async fn is_in_use(&self, claim: &PersistentVolumeClaim, owner: Uuid) -> Result<bool> {
        let label = pool_key(owner);
        let mut nodes =
            self.nodes.select(|node| node.labels.contains_key(&label) && node.is_open());
        let Some((node, _)) = nodes.pop() else { return Ok(false) };
        Ok(pods::users(&self.client, claim, Some(&node)).await?.iter().any(is_running))
    }

    pub(super) async fn lacks_acceptance(&self, claim: &PersistentVolumeClaim) -> Result<bool> {
        let answer = claim.annotations().get(ACCEPTED);
        let has_accepted = answer.is_some_and(|word| word.trim().eq_ignore_ascii_case("true"));
        Ok(self.rules.require_acceptance && !has_accepted && self.has_our_class(claim).await?)
    }

    async fn has_our_class(&self, claim: &PersistentVolumeClaim) -> Result<bool> {
        let class = claim.spec.as_ref().and_then(|spec| named(&spec.storage_class_name));
        let Some(class) = class else { return Ok(false) };
        let class = api::find::<StorageClass>(&self.client, class).await?;
        Ok(class.is_some_and(|class| class.provisioner == DRIVER_NAME))
    }
}
