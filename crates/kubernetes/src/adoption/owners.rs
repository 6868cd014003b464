//! This module corrects the owner on a PV that is older than its volume, as after a restore of
//! etcd.

use holdfast_model::state_name::{READY, SEALED};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;

use super::agents::{Inventory, VolumeCopy};
use super::{Adoption, ClaimName};
use crate::error::{Error, Result};
use crate::facts::Volume;
use crate::overview::Overview;
use crate::{api, owner_record};

impl Overview {
    /// The PVs are read after the inventory, so a move in progress cannot explain a PV whose epoch
    /// is behind a copy's.
    pub(super) async fn correct_owners(
        &self,
        inventory: &Inventory,
        only: Option<&str>,
        namespace: Option<&str>,
        is_dry_run: bool,
    ) -> Result<Vec<Adoption>> {
        let behind = |object: PersistentVolume| {
            let Volume { handle, record, claim, .. } = Volume::of(&object)?;
            let record = record.filter(|_| only.is_none_or(|id| id == handle))?;
            let claim = claim.as_ref().and_then(|key| key.split_once('/'));
            let claim = claim.map(|(namespace, name)| ClaimName {
                namespace: namespace.into(),
                name: name.into(),
            });
            let is_ahead = |copy: &&VolumeCopy| {
                copy.id == record.id
                    && copy.epoch > record.ownership.epoch
                    && [READY, SEALED].contains(&&*copy.state)
            };
            let ahead: Vec<_> = inventory.copies.iter().filter(is_ahead).collect();
            let newest = *ahead.iter().max_by_key(|copy| copy.epoch)?;
            let has_duplicate = ahead.iter().filter(|copy| copy.epoch == newest.epoch).count() > 1;
            let is_in = |wanted| claim.as_ref().is_some_and(|claim| claim.namespace == wanted);
            let is_wanted = only.is_some() || namespace.is_none_or(is_in);
            is_wanted.then_some((object, claim, newest, has_duplicate))
        };
        let mut rows = Vec::new();
        for (object, claim, copy, has_duplicate) in api::list_all(&self.0, behind).await? {
            let owner = copy.ownership();
            let outcome = match inventory.silent.first() {
                _ if has_duplicate => {
                    Err(Error::NotAdopted(super::plan::DUPLICATE_COPIES.to_owned()))
                }
                Some((node, _)) => Err(Error::NotAdopted(super::plan::may_be_newer(node))),
                None if is_dry_run => Ok(()),
                None => {
                    owner_record::swap(
                        &self.0,
                        &object,
                        owner,
                        Some((&copy.agent.node, &copy.pool)),
                    )
                    .await
                }
            };
            rows.push(Adoption::of(copy, claim.as_ref(), outcome.map(|()| object.name_any())));
        }
        Ok(rows)
    }
}
