//! This module implements the Controller service, except for its snapshot calls.

use holdfast_engine::{
    Caller, Deletion, Error, Prefer, Problem, VolumeStatus, check_mount_options,
};
use holdfast_model::parameters::{self, ParameterError, Parameters};
use holdfast_model::{Access, CreateRequest, Record, WantedAccess};
use tonic::{Code, Status};

use crate::Plugin;
use crate::codes::{Failure, Kind, Result};
use crate::requests::{self, Combined};
use crate::responses::{self, signed};
use crate::v1::controller_service_capability::{Rpc, Type, rpc};
use crate::v1::*;

/// This limit keeps a page well under the 4 MiB that gRPC clients accept.
const MAX_ENTRIES: usize = 5000;

pub fn controller_capabilities() -> ControllerGetCapabilitiesResponse {
    use rpc::Type::*;
    let capability = |kind: rpc::Type| ControllerServiceCapability {
        r#type: Some(Type::Rpc(Rpc { r#type: kind.into() })),
    };
    let kinds = [
        CreateDeleteVolume,
        ListVolumes,
        GetCapacity,
        ExpandVolume,
        VolumeCondition,
        GetVolume,
        SingleNodeMultiWriter,
        ModifyVolume,
        CreateDeleteSnapshot,
        ListSnapshots,
        GetSnapshot,
        CloneVolume,
    ];
    ControllerGetCapabilitiesResponse { capabilities: kinds.map(capability).into() }
}

pub fn page_size(max_entries: i32) -> std::result::Result<usize, Status> {
    match usize::try_from(max_entries) {
        Ok(0) => Ok(MAX_ENTRIES),
        Ok(limit) => Ok(limit.min(MAX_ENTRIES)),
        Err(_) => Err(Status::invalid_argument("max_entries is negative; give 0 or more")),
    }
}

/// Parses the request, and makes every check that does not depend on the node.
pub fn create_request(request: &CreateVolumeRequest) -> std::result::Result<CreateRequest, Status> {
    parse_create(request).map_err(|failure| failure.into_status(Kind::Create))
}

fn parse_create(request: &CreateVolumeRequest) -> Result<CreateRequest> {
    let name = requests::required("name", &request.name)?;
    let wanted = requests::combined(&request.volume_capabilities)?.map_err(Failure::invalid)?;
    let parameters = Parameters::parse(&request.parameters)?
        .overlaid_with(&Parameters::parse_changes(&request.mutable_parameters)?);
    wanted.check_options(wanted.access.resolve(&parameters), &parameters)?;
    let size = requests::size(request.capacity_range)?;
    let source = request.volume_content_source.as_ref().map(requests::source).transpose()?;
    if let Some(conflict) = wanted.source_conflict(source) {
        return Err(Failure::invalid(conflict));
    }
    Ok(CreateRequest { name: name.into(), size, access: wanted.access, parameters, source })
}

fn log_warnings<'a>(given: impl IntoIterator<Item = (&'a String, &'a String)>) {
    parameters::warnings(given).iter().for_each(|warning| tracing::warn!("{warning}"));
}

impl Plugin {
    pub(crate) fn create_volume(
        &self,
        request: &CreateVolumeRequest,
        _: Caller,
    ) -> Result<CreateVolumeResponse> {
        let wanted = parse_create(request)?;
        log_warnings(request.parameters.iter().chain(&request.mutable_parameters));
        let requirement = request.accessibility_requirements.as_ref();
        let requisite = requirement.map_or(&[][..], |requirement| &requirement.requisite);
        if !requisite.is_empty() && !self.topology().is_within(requisite) {
            let exists = self
                .engine
                .resolve_name(&wanted.name, Prefer::Ready)
                .and_then(|id| self.engine.record(id));
            let code = if exists.is_ok() { Code::AlreadyExists } else { Code::ResourceExhausted };
            let node = &self.node_id;
            let message = format!("the node {node:?} is in no requisite topology; ask one that is");
            return Err(Failure::new(code, message));
        }
        let created =
            self.engine.create_from(&wanted, self.remote_sources.as_deref(), &|_, _| {})?;
        Ok(CreateVolumeResponse { volume: Some(responses::created_volume(created.record())) })
    }

    pub(crate) fn delete_volume(
        &self,
        request: &DeleteVolumeRequest,
        _: Caller,
    ) -> Result<DeleteVolumeResponse> {
        if let Some(id) = requests::optional_id(&request.volume_id)? {
            self.engine.delete(id, &Deletion::AsConfigured)?;
        }
        Ok(DeleteVolumeResponse {})
    }

    pub(crate) fn validate_volume_capabilities(
        &self,
        request: &ValidateVolumeCapabilitiesRequest,
        _: Caller,
    ) -> Result<ValidateVolumeCapabilitiesResponse> {
        let wanted = requests::combined(&request.volume_capabilities)?;
        let record = self.engine.record(requests::id(&request.volume_id)?)?;
        let conflict = match wanted {
            Ok(wanted) => self.conflict(&record, &wanted, request)?,
            Err(reason) => Some(reason),
        };
        let confirmed = validate_volume_capabilities_response::Confirmed {
            volume_context: request.volume_context.clone(),
            volume_capabilities: request.volume_capabilities.clone(),
            parameters: request.parameters.clone(),
            mutable_parameters: request.mutable_parameters.clone(),
        };
        Ok(ValidateVolumeCapabilitiesResponse {
            confirmed: conflict.is_none().then_some(confirmed),
            message: conflict.unwrap_or_default(),
        })
    }

    fn conflict(
        &self,
        record: &Record,
        wanted: &Combined,
        request: &ValidateVolumeCapabilitiesRequest,
    ) -> Result<Option<String>> {
        if let Some(conflict) = wanted.source_conflict(record.source) {
            return Ok(Some(conflict.to_owned()));
        }
        let suitable = || -> holdfast_engine::Result<Parameters> {
            record.access.require(wanted.access)?;
            wanted.check_options(record.access, &record.created_with)?;
            let changes = Parameters::parse_changes(&request.mutable_parameters)?;
            Ok(Parameters::parse(&request.parameters)?.overlaid_with(&changes))
        };
        let parameters = match suitable() {
            Ok(parameters) => parameters,
            Err(error) => return Ok(Some(error.to_string())),
        };
        let differs = |(key, value): &(String, String)| {
            request.volume_context.get(key).is_some_and(|given| given != value)
        };
        let key = match self.engine.contradiction(record, &parameters)? {
            Some(key) => Some(key.to_string()),
            None => responses::context(record).into_iter().find(differs).map(|(key, _)| key),
        };
        Ok(key.map(|key| format!("the volume has another value for {key}")))
    }

    pub(crate) fn list_volumes(
        &self,
        request: &ListVolumesRequest,
        _: Caller,
    ) -> Result<ListVolumesResponse> {
        let limit = page_size(request.max_entries).map_err(Failure::Request)?;
        let after = requests::page_start(&request.starting_token)?;
        let mut listing = self.engine.list(after, limit, VolumeStatus::is_live)?;
        // A list that omitted a failed pool would imply that its volumes are gone.
        if let Some(failure) = listing.failures.pop() {
            return Err(failure.into());
        }
        let entry = |status: &VolumeStatus| list_volumes_response::Entry {
            volume: Some(responses::volume(status.id, status.pool_uuid, status.record.as_ref())),
            status: Some(list_volumes_response::VolumeStatus {
                published_node_ids: Vec::new(),
                volume_condition: Some(responses::condition(
                    &status.problems,
                    status.protection.as_ref(),
                )),
            }),
        };
        Ok(ListVolumesResponse {
            next_token: responses::next_token(&listing),
            entries: listing.volumes.iter().map(entry).collect(),
        })
    }

    pub(crate) fn controller_get_volume(
        &self,
        request: &ControllerGetVolumeRequest,
        _: Caller,
    ) -> Result<ControllerGetVolumeResponse> {
        let id = requests::id(&request.volume_id)?;
        let (volume, condition) = match self.engine.status(id) {
            Ok(status) if status.is_live() => {
                let condition = responses::condition(&status.problems, status.protection.as_ref());
                (responses::volume(id, status.pool_uuid, status.record.as_ref()), condition)
            }
            Ok(_) => return Err(Error::NotFound(id.to_string()).into()),
            Err(error) if error.is_stalled_pool() => (
                responses::volume(id, id.first_pool(), None),
                responses::condition(&[Problem::Unusable(error.to_string())], None),
            ),
            Err(error) => return Err(error.into()),
        };
        Ok(ControllerGetVolumeResponse {
            volume: Some(volume),
            status: Some(controller_get_volume_response::VolumeStatus {
                published_node_ids: Vec::new(),
                volume_condition: Some(condition),
            }),
        })
    }

    /// Reports zero capacity for a volume that this node cannot create at all, so that the
    /// scheduler picks another node.
    pub(crate) fn get_capacity(
        &self,
        request: &GetCapacityRequest,
        _: Caller,
    ) -> Result<GetCapacityResponse> {
        let none = GetCapacityResponse { maximum_volume_size: Some(0), ..Default::default() };
        let parameters = Parameters::parse(&request.parameters)?;
        // Kubernetes' provisioner sends a capability whose access mode is unknown.
        let mut capabilities = request.volume_capabilities.clone();
        for mode in capabilities.iter_mut().map(|one| one.access_mode.get_or_insert_default()) {
            if mode.mode() == volume_capability::access_mode::Mode::Unknown {
                mode.set_mode(volume_capability::access_mode::Mode::SingleNodeWriter);
            }
        }
        let access = match &capabilities[..] {
            [] => WantedAccess::Filesystem(None),
            all => match requests::combined(all)? {
                Ok(wanted) => wanted.access,
                Err(_) => return Ok(none),
            },
        };
        let topology = request.accessible_topology.as_slice();
        if !topology.is_empty() && !self.topology().is_within(topology) {
            return Ok(none);
        }
        match self.engine.capacity_for(access, &parameters) {
            Ok(capacity) => Ok(GetCapacityResponse {
                available_capacity: signed(capacity.available_bytes),
                maximum_volume_size: Some(signed(capacity.largest_bytes)),
                minimum_volume_size: Some(signed(capacity.smallest_bytes)),
            }),
            Err(
                Error::UnknownPool(_)
                | Error::UnknownRepository(_)
                | Error::PoolUnavailable { .. }
                | Error::Unsuitable(_)
                | Error::CannotEncrypt(_)
                | Error::NoIoCgroup
                | Error::UnfitIoCgroup { .. },
            ) => Ok(none),
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) fn controller_get_capabilities(
        &self,
        _: &ControllerGetCapabilitiesRequest,
        _: Caller,
    ) -> Result<ControllerGetCapabilitiesResponse> {
        Ok(controller_capabilities())
    }

    pub(crate) fn controller_expand_volume(
        &self,
        request: &ControllerExpandVolumeRequest,
        _: Caller,
    ) -> Result<ControllerExpandVolumeResponse> {
        let size = requests::size(request.capacity_range)?;
        if size == Default::default() {
            return Err(Failure::invalid("capacity_range is missing; give the new size"));
        }
        let access = requests::optional_access(request.volume_capability.as_ref())?;
        let record = self.engine.expand(requests::id(&request.volume_id)?, size, access)?;
        Ok(ControllerExpandVolumeResponse {
            capacity_bytes: signed(record.usable_bytes()),
            node_expansion_required: record.access != Access::Block,
        })
    }

    pub(crate) fn controller_modify_volume(
        &self,
        request: &ControllerModifyVolumeRequest,
        _: Caller,
    ) -> Result<ControllerModifyVolumeResponse> {
        if request.mutable_parameters.is_empty() {
            return Err(ParameterError::Empty.into());
        }
        let changes = Parameters::parse_changes(&request.mutable_parameters)?;
        log_warnings(&request.mutable_parameters);
        self.engine.modify(requests::id(&request.volume_id)?, &changes)?;
        Ok(ControllerModifyVolumeResponse {})
    }
}

impl Combined {
    fn check_options(
        &self,
        access: Access,
        parameters: &Parameters,
    ) -> holdfast_engine::Result<()> {
        let check =
            |options: &Vec<String>| check_mount_options(options, access, parameters.provisioning());
        self.options.iter().try_for_each(check)
    }
}
