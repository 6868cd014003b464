//! Adoption gives volumes their claims back, after the loss of the cluster's state or a quarantine.
//!
//! It runs in `kubectl holdfast`, with the user's rights. Each step is idempotent.

mod agents;
mod backups;
mod objects;
mod owners;
mod plan;
mod quarantine;

use std::collections::HashMap;

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use serde::Serialize;

use self::agents::{Inventory, VolumeCopy, derived_name};
pub use self::plan::ClaimName;
use crate::api;
use crate::error::{Error, Result};
use crate::facts::Volume;
use crate::overview::Overview;

/// Programs rely on this type as JSON, so fields may be added but never changed or removed.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Adoption {
    /// The id is `None` in the row of a node that could not be asked.
    pub id: Option<String>,
    pub node: String,
    pub namespace: Option<String>,
    pub claim: Option<String>,
    pub persistent_volume: Option<String>,
    /// These are the reasons that the volume was not adopted.
    pub problems: Vec<String>,
}

impl Adoption {
    fn of(copy: &VolumeCopy, claim: Option<&ClaimName>, outcome: Result<String>) -> Self {
        Self {
            id: Some(copy.id.to_string()),
            node: copy.agent.node.clone(),
            namespace: claim.map(|claim| claim.namespace.clone()),
            claim: claim.map(|claim| claim.name.clone()),
            problems: outcome.as_ref().err().iter().map(ToString::to_string).collect(),
            persistent_volume: outcome.ok(),
        }
    }
}

impl Overview {
    /// Returns the names of Holdfast's PVs, by volume handle.
    async fn handles(&self) -> Result<HashMap<String, String>> {
        let named =
            |object: PersistentVolume| Some((Volume::of(&object)?.handle, object.name_any()));
        Ok(api::list_all(&self.0, named).await?.into_iter().collect())
    }

    /// Creates a claim and a PV for each volume that has lost its own. `only` limits this to one
    /// volume, and `namespace` to the volumes of that namespace's claims.
    pub async fn adopt(
        &self,
        only: Option<(&str, Option<ClaimName>)>,
        namespace: Option<&str>,
        is_dry_run: bool,
    ) -> Result<Vec<Adoption>> {
        // The PVs are listed before and after the volumes, so that a volume that is created or
        // deleted meanwhile is not taken for one without a PV.
        let (mut handles, inventory) =
            (self.handles().await?, Inventory::take(self, |_| true).await?);
        handles.extend(self.handles().await?);
        let id = only.as_ref().map(|(id, _)| *id);
        let mut rows = self.correct_owners(&inventory, id, namespace, is_dry_run).await?;
        if id.is_some() && !rows.is_empty() {
            return Ok(rows);
        }
        for step in plan::adoptions(&inventory, &handles, only.as_ref(), namespace)? {
            let adopt = async {
                let claim = step.claim.as_ref().map_err(|why| Error::NotAdopted(why.clone()))?;
                let objects = self.prepare(step.copy, claim, &step.copy.volume_name()).await?;
                if !is_dry_run {
                    if step.copy.claim().as_ref() != Some(claim) {
                        step.copy.undelete(self, None, claim).await?;
                    }
                    objects.store(step.copy).await?;
                }
                Ok(objects.volume_name)
            };
            let claim = step.claim.clone().ok().or_else(|| step.copy.claim());
            rows.push(Adoption::of(step.copy, claim.as_ref(), adopt.await));
        }
        rows.extend(inventory.silent.iter().map(|(node, why)| Adoption {
            node: node.clone(),
            problems: vec![format!("its volumes cannot be listed: {why}")],
            ..Adoption::default()
        }));
        Ok(rows)
    }

    /// Restores a quarantined volume. `volume` is an id, or the name of the claim that it had in
    /// `namespace`. It gets a new id, so that no call that was meant for the deleted volume can
    /// reach it.
    pub async fn undelete(
        &self,
        volume: &str,
        namespace: Option<&str>,
        claim: Option<ClaimName>,
    ) -> Result<Adoption> {
        let (inventory, handles) = (Inventory::take(self, |_| true).await?, self.handles().await?);
        let namespace = namespace.unwrap_or(self.0.default_namespace());
        let (copy, claim) = plan::undeletion(&inventory, &handles, volume, namespace, claim)?;
        let is_under_way = copy.quarantined_until.is_none();
        let name =
            if is_under_way { copy.name.clone() } else { derived_name(&copy.id.to_string()) };
        let objects = self.prepare(copy, &claim, &name).await?;
        let restored = copy.undelete(self, Some(&objects.volume_name), &claim).await?;
        let outcome = objects.store(&restored).await.map_err(|error| {
            let id = restored.id;
            Error::NotAdopted(format!(
                "{error}; it has left quarantine, so finish with `adopt {id}`"
            ))
        });
        Ok(Adoption::of(&restored, Some(&claim), outcome.map(|()| objects.volume_name)))
    }

    /// Qualifies a claim's name with the given namespace, or else with the current one.
    pub fn claim_name(&self, namespace: Option<&str>, name: &str) -> ClaimName {
        let namespace = namespace.unwrap_or(self.0.default_namespace());
        ClaimName { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}
