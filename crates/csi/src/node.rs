//! This module implements the Node service.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use holdfast_engine::{Caller, MountRequest};
use holdfast_model::{Passphrases, VolumeId};
use tonic::Code;

use crate::Plugin;
use crate::codes::{Failure, Result};
use crate::requests::{self, Capability, required_path};
use crate::responses::{self, signed};
use crate::v1::node_service_capability::{Rpc, Type, rpc};
use crate::v1::*;

fn capability(given: Option<&VolumeCapability>) -> Result<Capability<'_>> {
    requests::capability(given)?.map_err(|reason| Failure::new(Code::FailedPrecondition, reason))
}

impl Plugin {
    /// Runs the `before_mount` hook on the path, and returns the path if the hook accepts it.
    fn prepare_path(&self, path: &Path) -> Result<PathBuf> {
        self.before_mount.map(|prepare| prepare(path)).transpose()?;
        Ok(path.to_owned())
    }

    /// A volume that is not encrypted ignores its secrets, whatever they hold.
    fn passphrases_for(
        &self,
        id: VolumeId,
        secrets: &HashMap<String, String>,
    ) -> Result<Option<Passphrases>> {
        match requests::passphrases(secrets) {
            Ok(None) => Ok(None),
            _ if !self.engine.record(id)?.parameters.is_encrypted() => {
                tracing::warn!(volume = %id, "it has a passphrase among its secrets, but is not encrypted");
                Ok(None)
            }
            parsed => parsed,
        }
    }

    pub(crate) fn node_stage_volume(
        &self,
        request: &NodeStageVolumeRequest,
        caller: Caller,
    ) -> Result<NodeStageVolumeResponse> {
        let path =
            self.prepare_path(required_path("staging_target_path", &request.staging_target_path)?)?;
        let Capability { access, options, .. } = capability(request.volume_capability.as_ref())?;
        let (id, confirmed_epoch) =
            self.require_owner(&request.volume_id, &request.volume_context)?;
        let options = options.into();
        let passphrases = self.passphrases_for(id, &request.secrets)?;
        let mount =
            MountRequest { path, options, read_only: false, caller, confirmed_epoch, passphrases };
        self.engine.stage(id, access, &mount)?;
        Ok(NodeStageVolumeResponse {})
    }

    pub(crate) fn node_unstage_volume(
        &self,
        request: &NodeUnstageVolumeRequest,
        caller: Caller,
    ) -> Result<NodeUnstageVolumeResponse> {
        let path = required_path("staging_target_path", &request.staging_target_path)?;
        if let Some(id) = requests::optional_id(&request.volume_id)? {
            self.engine.unstage(id, path, caller)?;
        }
        Ok(NodeUnstageVolumeResponse {})
    }

    pub(crate) fn node_publish_volume(
        &self,
        request: &NodePublishVolumeRequest,
        caller: Caller,
    ) -> Result<NodePublishVolumeResponse> {
        requests::required("volume_id", &request.volume_id)?;
        let path = self.prepare_path(required_path("target_path", &request.target_path)?)?;
        let wanted = capability(request.volume_capability.as_ref())?;
        if request.staging_target_path.is_empty() {
            let message = "staging_target_path is missing; stage the volume, and give that path";
            return Err(Failure::new(Code::FailedPrecondition, message));
        }
        let read_only = request.readonly || wanted.read_only;
        // The owner is checked again, because kubelet may skip the stage if the staging mount has
        // outlasted a change of owner.
        let (id, confirmed_epoch) =
            self.require_owner(&request.volume_id, &request.volume_context)?;
        let (staging, options) = (Path::new(&request.staging_target_path), wanted.options.into());
        let passphrases = self.passphrases_for(id, &request.secrets)?;
        let mount = MountRequest { path, options, read_only, caller, confirmed_epoch, passphrases };
        self.engine.publish(id, wanted.access, staging, wanted.sharing, &mount)?;
        Ok(NodePublishVolumeResponse {})
    }

    pub(crate) fn node_unpublish_volume(
        &self,
        request: &NodeUnpublishVolumeRequest,
        caller: Caller,
    ) -> Result<NodeUnpublishVolumeResponse> {
        let path = required_path("target_path", &request.target_path)?;
        self.engine.unpublish(requests::optional_id(&request.volume_id)?, path, caller)?;
        Ok(NodeUnpublishVolumeResponse {})
    }

    pub(crate) fn node_get_volume_stats(
        &self,
        request: &NodeGetVolumeStatsRequest,
        _: Caller,
    ) -> Result<NodeGetVolumeStatsResponse> {
        use volume_usage::Unit;
        let path = required_path("volume_path", &request.volume_path)?;
        let stats = self.engine.stats(requests::id(&request.volume_id)?, path)?;
        let measure = |unit: Unit, total, used, available| VolumeUsage {
            unit: unit.into(),
            total: signed(total),
            used: signed(used),
            available: signed(available),
        };
        let usage = match stats.usage {
            Some(usage) => {
                let used_inodes = usage.total_inodes.saturating_sub(usage.available_inodes);
                vec![
                    measure(
                        Unit::Bytes,
                        usage.total_bytes,
                        usage.used_bytes,
                        usage.available_bytes,
                    ),
                    measure(Unit::Inodes, usage.total_inodes, used_inodes, usage.available_inodes),
                ]
            }
            None => vec![measure(Unit::Bytes, stats.size_bytes, 0, 0)],
        };
        let volume_condition =
            Some(responses::condition(&stats.problems, stats.protection.as_ref()));
        Ok(NodeGetVolumeStatsResponse { usage, volume_condition })
    }

    pub(crate) fn node_expand_volume(
        &self,
        request: &NodeExpandVolumeRequest,
        _: Caller,
    ) -> Result<NodeExpandVolumeResponse> {
        let path = required_path("volume_path", &request.volume_path)?;
        let size = requests::size(request.capacity_range)?;
        let access = requests::optional_access(request.volume_capability.as_ref())?;
        let id = requests::id(&request.volume_id)?;
        let record = self.engine.grow_filesystem(id, path, access, size)?;
        Ok(NodeExpandVolumeResponse { capacity_bytes: signed(record.usable_bytes()) })
    }

    pub(crate) fn node_get_capabilities(
        &self,
        _: &NodeGetCapabilitiesRequest,
        _: Caller,
    ) -> Result<NodeGetCapabilitiesResponse> {
        use rpc::Type::*;
        let capability = |kind: rpc::Type| NodeServiceCapability {
            r#type: Some(Type::Rpc(Rpc { r#type: kind.into() })),
        };
        let kinds = [
            StageUnstageVolume,
            GetVolumeStats,
            ExpandVolume,
            VolumeCondition,
            SingleNodeMultiWriter,
        ];
        Ok(NodeGetCapabilitiesResponse { capabilities: kinds.map(capability).into() })
    }

    pub(crate) fn node_get_info(
        &self,
        _: &NodeGetInfoRequest,
        _: Caller,
    ) -> Result<NodeGetInfoResponse> {
        Ok(NodeGetInfoResponse {
            node_id: self.node_id.clone(),
            max_volumes_per_node: 0,
            accessible_topology: Some(self.topology()),
        })
    }
}
