//! This module asks for the move of one claim, cancels it, and reads its status.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;

use super::Overview;
use crate::api;
use crate::error::{Error, Result};
use crate::facts::{Volume, bound_volume};
use crate::moves::{Phase, Request, Status};

/// A move takes long, so one failed read of its status does not count the API server as down.
const AFTER_A_FAILED_READ: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_secs(2)).with_max_times(5);
const AFTER_A_CONFLICT: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(500)).with_max_times(60);

impl Overview {
    /// Returns the claim whose request moves this one now, if there is such a request.
    async fn requester(
        &self,
        claim: &PersistentVolumeClaim,
    ) -> Result<Option<PersistentVolumeClaim>> {
        let active = Status::of(claim).filter(|status| !status.phase.has_ended());
        let lead = match active.filter(|status| status.requested_by != claim.name_any()) {
            Some(status) => {
                self.claim(claim.namespace().as_deref(), &status.requested_by).await.ok()
            }
            None => Some(claim.clone()),
        };
        Ok(lead.filter(|lead| Request::of(lead).is_some()))
    }

    /// Makes the request, unless the claim has it already. It checks again if another writer changes
    /// the claim first.
    pub async fn request_move(
        &self,
        namespace: Option<&str>,
        name: &str,
        request: &Request,
    ) -> Result<()> {
        let attempt = || self.try_request_move(namespace, name, request);
        attempt.retry(AFTER_A_CONFLICT).when(Error::is_conflict).await
    }

    async fn try_request_move(
        &self,
        namespace: Option<&str>,
        name: &str,
        request: &Request,
    ) -> Result<()> {
        let refuse = |why: &str| Err(Error::NotMoved(format!("the claim {name} {why}")));
        let claim = self.claim(namespace, name).await?;
        if let Some(lead) = self.requester(&claim).await? {
            let is_same = lead.name_any() == name && Request::of(&lead).as_ref() == Some(request);
            return if is_same {
                Ok(())
            } else {
                refuse("is being moved already; wait for that, or end it with --cancel")
            };
        }
        let Some(volume) = bound_volume(&claim) else {
            return refuse("has no volume yet; that is made on the node that its first Pod gets");
        };
        match api::find(&self.0, volume).await?.as_ref().and_then(Volume::of) {
            Some(ours) if ours.phase == "Bound" => request.make(&self.0, &claim).await,
            _ => refuse("is not bound to a volume of Holdfast's"),
        }
    }

    /// Withdraws the request that moves the claim.
    pub async fn cancel_move(&self, namespace: Option<&str>, name: &str) -> Result<()> {
        let claim = self.claim(namespace, name).await?;
        let none = || Error::NotMoved(format!("the claim {name} is not being moved"));
        let lead = self.requester(&claim).await?.ok_or_else(none)?;
        let changes = json!({"metadata": {"annotations": Request::default().annotations()}});
        api::patch(&api::beside(&self.0, &lead), &lead, changes).await.map(drop)
    }

    /// Returns the status of the claim's move, or of its last one. A request that the controller
    /// has yet to see has none.
    pub async fn move_status(&self, namespace: Option<&str>, name: &str) -> Result<Option<Status>> {
        let read = (|| self.claim(namespace, name)).retry(AFTER_A_FAILED_READ);
        let claim = read.when(|error| matches!(error, Error::Api(_))).await?;
        Ok(status_of(&claim))
    }
}

pub(super) fn status_of(claim: &PersistentVolumeClaim) -> Option<Status> {
    match (Status::of(claim), Request::of(claim)) {
        (Some(status), Some(_)) if status.phase.has_ended() => None,
        (None, None) => Some(Status { phase: Phase::Cancelled, ..Status::default() }),
        (status, _) => status,
    }
}
