//! This module makes a claim's source readable by the chosen node, and protects the source until it
//! is copied.

use std::time::Duration;

use holdfast_control::AgentClient;
use holdfast_csi::v1::CreateVolumeRequest;
use holdfast_model::BackupVolume;
use holdfast_peer::CallError;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::api;
use crate::error::{Error, Result};
use crate::facts::named;
use crate::names::{KEEPS_CLAIM, KEEPS_SNAPSHOT};
use crate::provision_request::ProvisionRequest;
use crate::reconcilers::context::Context;
use crate::reconcilers::queue::Next;
use crate::snapshot_api::VolumeSnapshot;
use crate::sources::{self, Resolved, SourceRef};

const RECHECK_AFTER: Duration = Duration::from_secs(3);

pub async fn source_of(cx: &Context, request: &ProvisionRequest) -> Result<Option<Resolved>> {
    let Some(spec) = &request.claim.spec else { return Ok(None) };
    sources::find(&cx.client, &request.claim.namespace().unwrap_or_default(), spec).await
}

/// Returns the CSI request, with a source that `agent` can now read.
pub async fn request_for(
    cx: &Context,
    request: &ProvisionRequest,
    agent: &AgentClient,
) -> Result<CreateVolumeRequest> {
    let Some(found) = source_of(cx, request).await? else { return Ok(request.csi.clone()) };
    let source_agent = match &found {
        Resolved::Claim(claim, record) => {
            api::set_finalizer(&cx.claim_api(claim), &**claim, KEEPS_CLAIM, true).await?;
            Some(cx.holder(Some(record)).await?)
        }
        Resolved::Snapshot(snapshot, ..) => {
            let api = api::beside(&cx.client, &**snapshot);
            api::set_finalizer(&api, &**snapshot, KEEPS_SNAPSHOT, true).await?;
            let holder = found.pool().map(|pool| cx.registry.holder_of_pool(pool));
            holder.transpose().map_err(CallError::from)?
        }
        Resolved::Backup(_) => None,
    };
    match source_agent {
        Some(source_agent) => agent.expect(found.source().id(), &source_agent).await?,
        None => check_backup(agent, request, &found).await?,
    }
    let volume_content_source = Some(holdfast_csi::content_source(found.source()));
    Ok(CreateVolumeRequest { volume_content_source, ..request.csi.clone() })
}

/// Fails unless the agent can read the backup, and the claim may have it. The error does not reveal
/// whether another namespace has the backup.
async fn check_backup(
    agent: &AgentClient,
    request: &ProvisionRequest,
    found: &Resolved,
) -> Result<()> {
    // A restore that has begun was checked then, and its backup may have been deleted since.
    if agent.has_volume_named(&request.csi.name).await? {
        return Ok(());
    }
    let (id, namespace) = (found.source().id(), request.claim.namespace().unwrap_or_default());
    let backup = agent.find_backup(id).await?;
    // A VolumeSnapshot's namespace was checked when its content became ready.
    let is_allowed = |volume: &BackupVolume| {
        matches!(found, Resolved::Snapshot(..)) || volume.namespace() == Some(&namespace)
    };
    if !backup.as_ref().and_then(|backup| backup.member(id)).is_some_and(is_allowed) {
        return Err(Error::BadSource(format!(
            "the namespace {namespace} has no backup {id}; see `kubectl holdfast backups`"
        )));
    }
    Ok(())
}

/// Takes the finalizer off a source once no claim waits for it.
pub async fn release_source(
    cx: &Context,
    key: &str,
    wanted: fn(String) -> SourceRef,
) -> Result<Next> {
    let Some((namespace, name)) = key.split_once('/') else { return Ok(Next::Done) };
    let wanted = wanted(name.to_owned());
    let waits = |claim: &PersistentVolumeClaim| {
        let spec = claim.spec.as_ref().filter(|spec| named(&spec.volume_name).is_none());
        claim.namespace().as_deref() == Some(namespace)
            && spec.is_some_and(|spec| SourceRef::of(spec) == Ok(Some(wanted.clone())))
    };
    let claims = Api::namespaced(cx.client.clone(), namespace);
    let waiting = |claim| waits(&claim).then_some(());
    if !cx.caches.claims.select(|claim| claim.unbound().is_some_and(waits)).is_empty()
        || !api::list(&claims, ListParams::default(), waiting).await?.is_empty()
    {
        return Ok(Next::After(RECHECK_AFTER));
    }
    if let SourceRef::Snapshot(_) = wanted {
        let snapshots = Api::<VolumeSnapshot>::namespaced(cx.client.clone(), namespace);
        let Some(snapshot) = snapshots.get_opt(name).await? else { return Ok(Next::Done) };
        let Some(content) = named(&snapshot.status.bound_volume_snapshot_content_name) else {
            return Ok(Next::Done);
        };
        // Other drivers use the same finalizer, but none has a use for it once the content is gone.
        if cx.caches.contents.get(content).is_some()
            || (snapshot.metadata.deletion_timestamp.is_some()
                && cx.content_api().get_opt(content).await?.is_none())
        {
            api::set_finalizer(&snapshots, &snapshot, KEEPS_SNAPSHOT, false).await?;
        }
    } else if let Some(bound) = cx.read_bound(key).await? {
        api::set_finalizer(&claims, &bound.claim, KEEPS_CLAIM, false).await?;
    }
    Ok(Next::Done)
}
