//! This module implements the Identity service.

use holdfast_engine::Caller;

use crate::codes::Result;
use crate::v1::plugin_capability::{Service, Type, VolumeExpansion, service, volume_expansion};
use crate::v1::*;
use crate::{DRIVER_NAME, Plugin};

pub fn plugin_info() -> GetPluginInfoResponse {
    GetPluginInfoResponse {
        name: DRIVER_NAME.to_owned(),
        vendor_version: env!("CARGO_PKG_VERSION").to_owned(),
        ..Default::default()
    }
}

pub fn plugin_capabilities() -> GetPluginCapabilitiesResponse {
    let service = |kind: service::Type| Type::Service(Service { r#type: kind.into() });
    let capabilities = [
        service(service::Type::ControllerService),
        service(service::Type::GroupControllerService),
        service(service::Type::VolumeAccessibilityConstraints),
        Type::VolumeExpansion(VolumeExpansion { r#type: volume_expansion::Type::Online.into() }),
    ];
    let capabilities = capabilities.map(|kind| PluginCapability { r#type: Some(kind) }).into();
    GetPluginCapabilitiesResponse { capabilities }
}

impl Plugin {
    pub(crate) fn get_plugin_info(
        &self,
        _: &GetPluginInfoRequest,
        _: Caller,
    ) -> Result<GetPluginInfoResponse> {
        Ok(plugin_info())
    }

    pub(crate) fn get_plugin_capabilities(
        &self,
        _: &GetPluginCapabilitiesRequest,
        _: Caller,
    ) -> Result<GetPluginCapabilitiesResponse> {
        Ok(plugin_capabilities())
    }

    pub(crate) fn probe(&self, _: &ProbeRequest, caller: Caller) -> Result<ProbeResponse> {
        self.engine.check_propagation(caller)?;
        // A stalled pool does not fail the probe, because the orchestrator would then stop using
        // the plugin for its other pools too.
        let mut failures = self.engine.pool_failures().into_iter();
        if let Some(missing) = failures.find(|failure| !failure.is_stalled_pool()) {
            return Err(missing.into());
        }
        Ok(ProbeResponse { ready: Some(true) })
    }
}
