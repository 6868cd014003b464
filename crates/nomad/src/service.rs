//! This service routes CSI's controller calls, checks them against Nomad's claims, and keeps the
//! owner records up to date.

use std::collections::{BTreeMap, HashMap};

use futures_util::future::join_all;
use holdfast_control::migration::OwnerEntry;
use holdfast_control::standby::remove_standbys;
use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_control::{AgentClient, Router};
use holdfast_csi::owner::LEDGER_KEY;
use holdfast_csi::v1::controller_server::Controller;
use holdfast_csi::v1::*;
use holdfast_model::parameters::{self, ParameterError, Parameters};
use holdfast_model::{Ownership, Source, VolumeId};
use holdfast_peer::{CallResult, Cause, respond};
use tonic::{Code, Request, Response};

use crate::api::Version;
use crate::claims::TRIGGER_VOLUME_ID;
use crate::cluster::Cluster;
use crate::owner_store::{OWNER_RECORDS, OwnerRecord, VolumeEntry};
use crate::retry::retry_while_busy;

/// A create uses this parameter to take over a deregistered volume, with its data.
const EXISTING: &str = "existingVolume";

/// Removes that parameter, which means nothing to a node, and returns its value.
fn take_existing(parameters: &mut HashMap<String, String>) -> Option<String> {
    let mut found = parameters.extract_if(|key, _| key.trim().eq_ignore_ascii_case(EXISTING));
    found.next().map(|(_, id)| id.trim().to_owned())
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

    /// Returns the owner's agent. A search by id could find an old copy on another node.
    pub(crate) fn owner_of(&self, entry: &VolumeEntry) -> CallResult<AgentClient> {
        Ok(self.registry.holder_of_pool(entry.ownership().pool)?)
    }

    /// Writes the owner record of a new volume that needs one, and lets an availability volume be
    /// used on any allowed node.
    async fn record_owner(
        &self,
        holder: &AgentClient,
        id: VolumeId,
        request: &CreateVolumeRequest,
        volume: &mut Volume,
    ) -> CallResult<()> {
        let wanted = holdfast_csi::create_request(request)?;
        let is_availability = wanted.parameters.is_availability();
        if !is_availability {
            // A volume that is taken over may have been promoted in another pool.
            let pool = holder.ownership_of(id).await?.pool;
            volume.accessible_topology = vec![holdfast_csi::topology::of_pool(pool)];
            if wanted.parameters.standby_every().is_none() {
                return Ok(());
            }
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
            promoted_from: None,
        };
        self.nomad.write_once(&format!("{OWNER_RECORDS}/{id}"), &record).await?;
        if is_availability {
            volume.volume_context.insert(LEDGER_KEY.to_owned(), wanted.name);
            volume.accessible_topology =
                request.accessibility_requirements.clone().unwrap_or_default().requisite;
        }
        Ok(())
    }

    /// Changes a volume that has no owner record, and gives it one if it now wants a standby.
    async fn modify_unrecorded(
        &self,
        id: VolumeId,
        changes: &BTreeMap<String, String>,
    ) -> CallResult<()> {
        let holder = self.registry.holder(id)?;
        holder.modify(&id.to_string(), changes).await?;
        if Parameters::parse_changes(changes).is_ok_and(|parsed| parsed.standby_every().is_none()) {
            return Ok(());
        }
        let copy = holder.copy_of(id).await?;
        let mut parameters = BTreeMap::from_iter(copy.parameters);
        parameters.insert("pool".to_owned(), copy.pool);
        // The report has the defaults too, and those of the root are refused for a block volume.
        parameters.retain(|key, _| !["uid", "gid", "mode"].contains(&key.as_str()));
        let record = OwnerRecord {
            name: copy.name,
            owner: holder.ownership_of(id).await?.to_string(),
            size_bytes: copy.size_bytes,
            block: copy.r#type == "block",
            parameters,
            emptied_at: None,
            promoted_from: None,
        };
        // A record that has appeared meanwhile may lack these changes, so it counts as a conflict.
        Ok(self.nomad.write(&format!("{OWNER_RECORDS}/{id}"), &record, Version::default()).await?)
    }

    async fn delete(&self, id: VolumeId) -> CallResult<()> {
        // Nomad checks its claims only after the delete, so they are checked here.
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
        let owner = owner.as_ref().map(|agent| (agent, ownership.pool));
        self.delete_volume(&id.to_string(), owner, entry.is_some()).await?;
        // Without the owner's copy, the sweep quarantines a standby instead.
        if owner.is_some() {
            remove_standbys(&self.registry, id, ownership).await;
        }
        match entry {
            Some(entry) => Ok(entry.remove().await?),
            None => Ok(()),
        }
    }

    pub async fn modify(&self, id: VolumeId, changes: &BTreeMap<String, String>) -> CallResult<()> {
        retry_while_busy(|| self.try_modify(id, changes)).await
    }

    async fn try_modify(&self, id: VolumeId, changes: &BTreeMap<String, String>) -> CallResult<()> {
        let Some(entry) = self.entry(id).await? else {
            return self.modify_unrecorded(id, changes).await;
        };
        let invalid = |error: ParameterError| Cause::Invalid.error(error);
        let parsed = Parameters::parse_changes(changes).map_err(invalid)?;
        let merged = entry.parameters.overlaid_with(&parsed);
        merged.check(!entry.record.block).map_err(invalid)?;
        match self.owner_of(&entry) {
            Ok(owner) => owner.modify(&id.to_string(), changes).await?,
            // The owner learns of changed timeouts when it returns.
            Err(_) if !changes.is_empty() && parsed == parsed.timeouts() => {}
            Err(error) => return Err(error),
        }
        Ok(entry.change(|record| record.parameters = merged.to_text()).await?)
    }
}

/// Implements the `Controller` service. The first block lists the calls that only need routing. The
/// other calls follow in full.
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
            return Ok(retry_while_busy(|| self.router.create_snapshot(Request::new(request.clone()))).await?);
        };
        let owner = self.cluster.owner_of(&entry)?;
        let take = || async { owner.answer(owner.csi().create_snapshot(request.clone())).await };
        respond(retry_while_busy(take).await)
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> tonic::Result<Response<DeleteSnapshotResponse>> {
        match VolumeId::parse(&request.get_ref().snapshot_id) {
            Some(id) if !id.is_backup() && self.cluster.silence(id.first_pool()).await?.is_some() => {
                tracing::warn!(snapshot = %id, "its node is away, so it is deleted when that returns");
                // The tombstone names the pool, so that it cannot discard a volume with the same id
                // there.
                self.cluster.record(&id.to_string(), Tombstone { deleted_in: Some(id.first_pool()) }).await?;
                Ok(Response::new(DeleteSnapshotResponse {}))
            }
            _ => Ok(retry_while_busy(|| self.router.delete_snapshot(Request::new(request.get_ref().clone()))).await?),
        }
    }

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> tonic::Result<Response<CreateVolumeResponse>> {
        respond(self.create(request.into_inner()).await)
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> tonic::Result<Response<DeleteVolumeResponse>> {
        let Some(id) = VolumeId::parse(&request.get_ref().volume_id) else {
            return self.router.delete_volume(request).await;
        };
        respond(retry_while_busy(|| self.cluster.delete(id)).await.map(|()| DeleteVolumeResponse {}))
    }

    async fn validate_volume_capabilities(
        &self,
        mut request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> tonic::Result<Response<ValidateVolumeCapabilitiesResponse>> {
        take_existing(&mut request.get_mut().parameters);
        if request.get_ref().volume_id == TRIGGER_VOLUME_ID {
            // Nomad does not take an answer that confirms nothing as a refusal.
            return Ok(Response::new(ValidateVolumeCapabilitiesResponse::default()));
        }
        let wanted = Parameters::parse(&request.get_ref().parameters);
        let answer = self.router.validate_volume_capabilities(request).await?;
        // Nomad would register the volume, and its user would believe that it is encrypted.
        if wanted.is_ok_and(|wanted| wanted.is_encrypted()) && answer.get_ref().confirmed.is_none() {
            return Err(tonic::Status::failed_precondition(answer.into_inner().message));
        }
        Ok(answer)
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> tonic::Result<Response<ControllerExpandVolumeResponse>> {
        respond(retry_while_busy(|| self.expand(request.get_ref().clone())).await)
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
    async fn expand(
        &self,
        request: ControllerExpandVolumeRequest,
    ) -> CallResult<ControllerExpandVolumeResponse> {
        let Some(entry) = self.cluster.entry_of(&request.volume_id).await? else {
            return Ok(self
                .router
                .controller_expand_volume(Request::new(request))
                .await?
                .into_inner());
        };
        let owner = self.cluster.owner_of(&entry)?;
        let grown = owner.answer(owner.csi().controller_expand_volume(request)).await?;
        entry.change(|record| record.size_bytes = grown.capacity_bytes.unsigned_abs()).await?;
        Ok(grown)
    }

    /// Fails unless a create with this name would find this very volume, since it would otherwise
    /// make a new one.
    async fn require_existing(&self, id: &str, name: &str) -> CallResult<()> {
        let missing = || {
            Cause::NotFound.error(format!(
                "{EXISTING} is not the id of a volume named {name:?}; see `holdfast nomad volumes`"
            ))
        };
        let id = VolumeId::parse(id).ok_or_else(missing)?;
        let holders = match self.cluster.entry(id).await? {
            Some(entry) => vec![self.cluster.owner_of(&entry)?],
            // The volume may have moved before its owner record was lost.
            None => self.cluster.registry.agents(),
        };
        let copies = join_all(holders.iter().map(|holder| holder.copy_of(id))).await;
        let exists = copies.iter().flatten().any(|copy| copy.is_a_copy() && copy.name == name);
        if exists { Ok(()) } else { Err(missing()) }
    }

    async fn create(&self, mut request: CreateVolumeRequest) -> CallResult<CreateVolumeResponse> {
        // An agent that has just started is healthy to Nomad before this replica has connected to
        // it, and its client must not be passed over.
        self.cluster.connect().await?;
        let existing = take_existing(&mut request.parameters);
        if let Some(id) = &existing {
            self.require_existing(id, &request.name).await?;
        }
        for warning in parameters::warnings(&request.parameters) {
            tracing::warn!("{warning}");
        }
        let source_entry = match holdfast_csi::create_request(&request)?.source {
            Some(Source::Volume(id)) => self.cluster.entry(id).await?,
            _ => None,
        };
        let source_agent = source_entry.map(|entry| self.cluster.owner_of(&entry)).transpose()?;
        let (holder, mut volume) =
            retry_while_busy(|| self.router.create(request.clone(), source_agent.clone())).await?;
        let id = VolumeId::parse(&volume.volume_id)
            .ok_or_else(|| Cause::Other(Code::Internal).error("the node named no volume"))?;
        if self.cluster.discard_if_deleted(&holder, &volume.volume_id).await? {
            return Err(Cause::TryAgain.error(
                "a deleted volume of this name was still on a client that has been away; try again",
            ));
        }
        if self
            .cluster
            .entry(id)
            .await?
            .is_some_and(|entry| !holder.has_pool(entry.ownership().pool))
        {
            return Err(Cause::TryAgain.error(format!(
                "{} still has an old copy of the volume; try again once nothing uses it there, and it is in quarantine",
                holder.node
            )));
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
        // The volume may have belonged to another namespace. One that was never mounted holds
        // nobody's data.
        if existing.is_none() && !holder.copy_of(id).await?.provisional {
            return Err(Cause::Other(Code::AlreadyExists).error(format!(
                "{} has a deregistered volume of this name, with its data; choose another name, \
                 delete that volume, or take it over with the parameter {EXISTING} = \"{id}\"",
                holder.node
            )));
        }
        // This stores the pool's location, so that its node is known if it is lost later.
        self.cluster.silence(id.first_pool()).await?;
        self.cluster.record_owner(&holder, id, &request, &mut volume).await?;
        Ok(CreateVolumeResponse { volume: Some(volume) })
    }
}
