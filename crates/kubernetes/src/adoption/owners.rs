//! Correcting the owner on a PV that is older than its volume, as it is after a restore of etcd.

use holdfast_model::Ownership;
use holdfast_model::state_name::{READY, SEALED};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;

use super::agents::{Copy, Survey};
use super::{Adoption, ClaimName};
use crate::error::{Error, Result};
use crate::facts::Volume;
use crate::overview::Overview;
use crate::{api, owner_record};

impl Overview {
    /// The PVs are read after the survey, so one that is behind a copy is not just in mid-move.
    pub(super) async fn correct_owners(
        &self,
        survey: &Survey,
        only: Option<&str>,
        namespace: Option<&str>,
        is_dry_run: bool,
    ) -> Result<Vec<Adoption>> {
        let behind = |object: PersistentVolume| {
            let Volume { handle, record, claim, .. } = Volume::of(&object)?;
            let record =
                record.filter(|record| record.is_movable && only.is_none_or(|id| id == handle))?;
            let claim = claim.as_ref().and_then(|key| key.split_once('/'));
            let claim = claim.map(|(namespace, name)| ClaimName {
                namespace: namespace.into(),
                name: name.into(),
            });
            let is_ahead = |copy: &&Copy| {
                copy.id == record.id
                    && copy.epoch > record.ownership.epoch
                    && [READY, SEALED].contains(&&*copy.state)
            };
            let ahead: Vec<_> = survey.copies.iter().filter(is_ahead).collect();
            let newest = *ahead.iter().max_by_key(|copy| copy.epoch)?;
            let has_twin = ahead.iter().filter(|copy| copy.epoch == newest.epoch).count() > 1;
            let is_wanted = only.is_some()
                || namespace.is_none_or(|wanted| {
                    claim.as_ref().is_some_and(|claim| claim.namespace == wanted)
                });
            is_wanted.then_some((object, claim, newest, has_twin))
        };
        let mut rows = Vec::new();
        for (object, claim, copy, has_twin) in api::list_all(&self.0, behind).await? {
            let owner = Ownership { pool: copy.pool_uuid, since: copy.epoch, epoch: copy.epoch };
            let outcome = match survey.silent.first() {
                _ if has_twin => Err(Error::NotAdopted(super::plan::TWINS.to_owned())),
                Some((node, _)) => Err(Error::NotAdopted(super::plan::may_be_newer(node))),
                None if is_dry_run => Ok(()),
                None => owner_record::swap(&self.0, &object, owner, Some(&copy.agent.node)).await,
            };
            rows.push(Adoption::of(copy, claim.as_ref(), outcome.map(|()| object.name_any())));
        }
        Ok(rows)
    }
}
