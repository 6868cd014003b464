//! CSI's controller calls as Nomad needs them: routed, checked against its claims, and noted in
//! the ledger.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use holdfast_control::migration::OwnerEntry;
use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_control::{AgentClient, Router};
use holdfast_csi::owner::LEDGER_KEY;
use holdfast_csi::v1::controller_server::Controller;
use holdfast_csi::v1::*;
use holdfast_model::parameters::{self, Parameters};
use holdfast_model::{Ownership, Source, VolumeId};
use holdfast_peer::{CallResult, Cause, respond};
use tonic::{Code, Request, Response};

use crate::claims::PROMPT;
use crate::cluster::Cluster;
use crate::owner_store::{OWNER_RECORDS, OwnerRecord, VolumeEntry};

/// Nomad gives a call two minutes, and does not repeat it.
const WAIT_FOR_A_COPY: Duration = Duration::from_secs(80);

/// The parameter by which a create asks for a volume that has been deregistered, with its data.
const EXISTING: &str = "existingVolume";

/// Takes that parameter out, since it means nothing to a node.
fn take_existing(parameters: &mut HashMap<String, String>) -> Option<String> {
    let mut found = parameters.extract_if(|key, _| key.trim().eq_ignore_ascii_case(EXISTING));
    found.next().map(|(_, id)| id.trim().to_owned())
}

/// Repeats a call while the node is at work on it.
async fn patiently<T, F: Future<Output = CallResult<T>>>(call: impl Fn() -> F) -> CallResult<T> {
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        match call().await {
            Err(busy) if busy.cause == Cause::TryAgain && began.elapsed() >= WAIT_FOR_A_COPY => {
                return Err(Cause::TryAgain
                    .error(format!("{}; that goes on, so repeat the command", busy.message)));
            }
            Err(busy) if busy.cause == Cause::TryAgain => {}
            // The first call lasts as long as the copy.
            Err(_)
                if asked.elapsed() >= AgentClient::CALL_LIMIT
                    && asked.duration_since(began) < AgentClient::CALL_LIMIT => {}
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub struct Service {
    pub cluster: Cluster,
    pub router: Router,
}

impl Cluster {
    async fn entry_of(&self, handle: &str) -> CallResult<Option<VolumeEntry>> {
        let Some(id) = VolumeId::parse(handle) else { return Ok(None) };
        Ok(self.entry(id).await?)
    }

    /// Another node may still have an old copy.
    fn owner_of(&self, entry: &VolumeEntry) -> CallResult<AgentClient> {
        Ok(self.registry.holder_of_pool(entry.ownership().pool)?)
    }

    async fn track(
        &self,
        holder: &AgentClient,
        id: VolumeId,
        request: &CreateVolumeRequest,
        volume: &mut Volume,
    ) -> CallResult<()> {
        let wanted = holdfast_csi::create_request(request)?;
        if !wanted.parameters.is_availability() {
            return Ok(());
        }
        let filesystem = wanted.access.resolve(&wanted.parameters).filesystem();
        let mut parameters = wanted.parameters.to_text();
        parameters.extend(filesystem.map(|kind| ("fsType".to_owned(), kind.name().to_owned())));
        let record = OwnerRecord {
            name: wanted.name.clone(),
            owner: holder.ownership_of(id).await?.to_string(),
            size_bytes: volume.capacity_bytes.unsigned_abs(),
            block: filesystem.is_none(),
            parameters,
            emptied_at: None,
        };
        self.nomad.write_once(&format!("{OWNER_RECORDS}/{id}"), &record).await?;
        volume.volume_context.insert(LEDGER_KEY.to_owned(), wanted.name);
        volume.accessible_topology =
            request.accessibility_requirements.clone().unwrap_or_default().requisite;
        Ok(())
    }

    async fn delete(&self, id: VolumeId) -> CallResult<()> {
        // Nomad looks at its claims only afterwards.
        match &self.nomad.volumes_of(id).await?[..] {
            [one, other, ..] => {
                let (one, other) = (one.key(), other.key());
                return Err(Cause::Refused.error(format!(
                    "{one} and {other} are the same volume; deregister one of them first"
                )));
            }
            [only] if only.is_claimed() => {
                return Err(Cause::Refused
                    .error("the volume is in use by an allocation; stop its job, and try again"));
            }
            _ => {}
        }
        let entry = self.entry(id).await?;
        let ownership = entry.as_ref().map_or(Ownership::first(id), OwnerEntry::ownership);
        let is_away = self.silence(ownership.pool).await?.is_some();
        let owner = if is_away {
            tracing::warn!(volume = %id, "its node is away, so deleting its storage is skipped; if that returns, it goes into quarantine");
            None
        } else {
            Some(self.registry.holder_of_pool(ownership.pool)?)
        };
        self.delete_volume(
            &id.to_string(),
            owner.as_ref().zip(Some(ownership.pool)),
            entry.is_some(),
        )
        .await?;
        match entry {
            Some(entry) => Ok(entry.remove().await?),
            None => Ok(()),
        }
    }

    pub async fn modify(&self, id: VolumeId, changes: &BTreeMap<String, String>) -> CallResult<()> {
        let Some(entry) = self.entry(id).await? else {
            return self.registry.holder(id)?.modify(&id.to_string(), changes).await;
        };
        let invalid =
            |error: holdfast_model::parameters::ParameterError| Cause::Invalid.error(error);
        let parsed = Parameters::parse_changes(changes).map_err(invalid)?;
        let merged = entry.parameters.overlaid_with(&parsed);
        merged.check(!entry.record.block).map_err(invalid)?;
        match self.owner_of(&entry) {
            Ok(owner) => owner.modify(&id.to_string(), changes).await?,
            // The owner learns of these when it is back.
            Err(_) if !changes.is_empty() && parsed == parsed.timeouts() => {}
            Err(away) => return Err(away),
        }
        Ok(entry.change(|record| record.parameters = merged.to_text()).await?)
    }
}

/// The `Controller` service, given the calls that only need routing and then the others.
macro_rules! controller {
    ({ $($method:ident($request:ty) -> $response:ty;)* } $($others:tt)*) => {
        #[tonic::async_trait]
        impl Controller for Service {
            $(async fn $method(&self, request: Request<$request>) -> tonic::Result<Response<$response>> {
                self.router.$method(request).await
            })*
            $($others)*
        }
    };
}

controller! {
    {
        controller_get_capabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse;
        controller_get_volume(ControllerGetVolumeRequest) -> ControllerGetVolumeResponse;
        get_capacity(GetCapacityRequest) -> GetCapacityResponse;
        list_volumes(ListVolumesRequest) -> ListVolumesResponse;
        get_snapshot(GetSnapshotRequest) -> GetSnapshotResponse;
        list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
    }

    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> tonic::Result<Response<CreateSnapshotResponse>> {
        let request = request.into_inner();
        let Some(entry) = self.cluster.entry_of(&request.source_volume_id).await? else {
            return Ok(patiently(|| async { Ok(self.router.create_snapshot(Request::new(request.clone())).await?) }).await?);
        };
        let owner = self.cluster.owner_of(&entry)?;
        let take = || async { owner.answer(owner.csi().create_snapshot(request.clone())).await };
        respond(patiently(take).await)
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> tonic::Result<Response<DeleteSnapshotResponse>> {
        match VolumeId::parse(&request.get_ref().snapshot_id) {
            Some(id) if self.cluster.silence(id.first_pool()).await?.is_some() => {
                tracing::warn!(snapshot = %id, "its node is away, so it is deleted when that returns");
                // With its pool named, the debt cannot stand for a volume of that id.
                self.cluster.record(&id.to_string(), Tombstone { deleted_in: Some(id.first_pool()) }).await?;
                Ok(Response::new(DeleteSnapshotResponse {}))
            }
            _ => self.router.delete_snapshot(request).await,
        }
    }

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> tonic::Result<Response<CreateVolumeResponse>> {
        respond(self.create(request.into_inner()).await)
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> tonic::Result<Response<DeleteVolumeResponse>> {
        let Some(id) = VolumeId::parse(&request.get_ref().volume_id) else {
            return self.router.delete_volume(request).await;
        };
        respond(self.cluster.delete(id).await.map(|()| DeleteVolumeResponse {}))
    }

    async fn validate_volume_capabilities(
        &self,
        mut request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> tonic::Result<Response<ValidateVolumeCapabilitiesResponse>> {
        take_existing(&mut request.get_mut().parameters);
        if request.get_ref().volume_id == PROMPT {
            // An answer that confirms nothing is no refusal to Nomad.
            return Ok(Response::new(ValidateVolumeCapabilitiesResponse::default()));
        }
        self.router.validate_volume_capabilities(request).await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> tonic::Result<Response<ControllerExpandVolumeResponse>> {
        let Some(entry) = self.cluster.entry_of(&request.get_ref().volume_id).await? else {
            return self.router.controller_expand_volume(request).await;
        };
        let owner = self.cluster.owner_of(&entry)?;
        let grown = owner.answer(owner.csi().controller_expand_volume(request.into_inner())).await?;
        entry.change(|record| record.size_bytes = grown.capacity_bytes.unsigned_abs()).await?;
        Ok(Response::new(grown))
    }

    async fn controller_modify_volume(
        &self,
        request: Request<ControllerModifyVolumeRequest>,
    ) -> tonic::Result<Response<ControllerModifyVolumeResponse>> {
        let Some(id) = VolumeId::parse(&request.get_ref().volume_id) else {
            return self.router.controller_modify_volume(request).await;
        };
        let changes = request.into_inner().mutable_parameters.into_iter().collect();
        respond(self.cluster.modify(id, &changes).await.map(|()| ControllerModifyVolumeResponse {}))
    }
}

impl Service {
    /// Fails unless a create of this name would find this very volume. It would make a new one.
    async fn require_existing(&self, id: &str, name: &str) -> CallResult<()> {
        let missing = || {
            Cause::NotFound.error(format!(
                "{EXISTING} is not the id of a volume named {name:?}; see `holdfast nomad volumes`"
            ))
        };
        let id = VolumeId::parse(id).ok_or_else(missing)?;
        let holders = match self.cluster.entry(id).await? {
            Some(entry) => vec![self.cluster.owner_of(&entry)?],
            // It may have moved before its variable was lost.
            None => self.cluster.registry.agents(),
        };
        let mut copies =
            join_all(holders.iter().map(|holder| holder.copy_of(id))).await.into_iter().flatten();
        if copies.any(|copy| copy.is_a_copy() && copy.name == name) {
            Ok(())
        } else {
            Err(missing())
        }
    }

    async fn create(&self, mut request: CreateVolumeRequest) -> CallResult<CreateVolumeResponse> {
        let existing = take_existing(&mut request.parameters);
        if let Some(id) = &existing {
            self.require_existing(id, &request.name).await?;
        }
        parameters::warnings(&request.parameters)
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        let source_agent = match holdfast_csi::create_request(&request)?.source {
            Some(Source::Volume(id)) => self
                .cluster
                .entry(id)
                .await?
                .map(|entry| self.cluster.owner_of(&entry))
                .transpose()?,
            _ => None,
        };
        let (holder, mut volume) =
            patiently(|| self.router.create(request.clone(), source_agent.clone())).await?;
        let id = VolumeId::parse(&volume.volume_id)
            .ok_or_else(|| Cause::Other(Code::Internal).error("the node named no volume"))?;
        if self.cluster.discard_if_deleted(&holder, &volume.volume_id).await? {
            return Err(Cause::TryAgain.error(
                "a deleted volume of this name was still on a client that has been away; try again",
            ));
        }
        // Nomad sends the name without its namespace, and never asks again for a volume that it has.
        if let Some(other) = self.cluster.nomad.volumes_of(id).await?.first() {
            return Err(Cause::Other(Code::AlreadyExists)
                .error(format!("the volume {} has this name; choose another", other.key())));
        }
        if existing.as_ref().is_some_and(|wanted| *wanted != volume.volume_id) {
            return Err(Cause::Other(Code::AlreadyExists).error(format!(
                "{} has another volume of this name, {id}; delete that one there first",
                holder.node
            )));
        }
        // It may have been another namespace's. One that was never mounted holds nobody's data.
        if existing.is_none() && !holder.copy_of(id).await?.provisional {
            return Err(Cause::Other(Code::AlreadyExists).error(format!(
                "{} has a deregistered volume of this name, with its data; choose another name, \
                 delete that volume, or take it over with the parameter {EXISTING} = \"{id}\"",
                holder.node
            )));
        }
        // So that its node is known, whenever that goes.
        match self.cluster.silence(id.first_pool()).await {
            Ok(_) | Err(crate::Error::Conflict) => {}
            Err(error) => return Err(error.into()),
        }
        self.cluster.track(&holder, id, &request, &mut volume).await?;
        Ok(CreateVolumeResponse { volume: Some(volume) })
    }
}
