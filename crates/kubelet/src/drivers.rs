//! This module calls the CSI drivers that have registered with kubelet, as kubelet does.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use holdfast_csi::v1::node_client::NodeClient;
use holdfast_csi::v1::node_service_capability::{Type, rpc};
use holdfast_csi::v1::*;
use holdfast_host::files::{self, Kind};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use crate::error::{Error, Result};
use crate::pluginregistration::InfoRequest;
use crate::pluginregistration::registration_client::RegistrationClient;

const INFO_TIMEOUT: Duration = Duration::from_secs(2);
/// Kubelet uses the same timeout.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Driver {
    /// This is `None` if the driver runs in a PID namespace that this process cannot see.
    pub pid: Option<u32>,
    client: NodeClient<Channel>,
}

/// Returns the registered drivers by name. A driver that does not answer is left out.
pub async fn registered(root: &Path) -> BTreeMap<String, Driver> {
    let (registry, mut drivers) = (root.join("plugins_registry"), BTreeMap::new());
    for name in files::list(&registry).ok().flatten().unwrap_or_default() {
        let socket = registry.join(name);
        if matches!(files::kind(&socket), Ok(Some(Kind::Other))) {
            drivers.extend(timeout(INFO_TIMEOUT, discover(&socket)).await.ok().flatten());
        }
    }
    drivers
}

async fn discover(socket: &Path) -> Option<(String, Driver)> {
    let (channel, _) = connect(socket).await?;
    let info = RegistrationClient::new(channel).get_info(InfoRequest {}).await.ok()?.into_inner();
    if info.r#type != "CSIPlugin" {
        return None;
    }
    let endpoint = if info.endpoint.is_empty() { socket } else { info.endpoint.as_ref() };
    let (channel, pid) = connect(endpoint).await?;
    Some((info.name, Driver { pid, client: NodeClient::new(channel) }))
}

async fn connect(socket: &Path) -> Option<(Channel, Option<u32>)> {
    let stream = UnixStream::connect(socket).await.ok()?;
    let credentials = stream.peer_cred().ok();
    let pid = credentials.and_then(|peer| u32::try_from(peer.pid()?).ok()).filter(|pid| *pid > 0);
    let mut once = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| {
        std::future::ready(once.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
    });
    let endpoint = Endpoint::from_static("http://localhost").timeout(CALL_TIMEOUT);
    Some((endpoint.connect_with_connector(connector).await.ok()?, pid))
}

fn refused(call: &'static str) -> impl Fn(tonic::Status) -> Error {
    move |status| Error::Refused { call, status: status.into() }
}

impl Driver {
    pub async fn unpublish(&self, handle: &str, target: &Path) -> Result<()> {
        let request = NodeUnpublishVolumeRequest {
            volume_id: handle.into(),
            target_path: target.to_string_lossy().into(),
        };
        let response = self.client.clone().node_unpublish_volume(request).await;
        response.map(drop).map_err(refused("NodeUnpublishVolume"))
    }

    /// Unstages the volume, unless the driver lacks the STAGE_UNSTAGE_VOLUME capability.
    pub async fn unstage(&self, handle: &str, staging: &Path) -> Result<()> {
        let mut client = self.client.clone();
        let response = client.node_get_capabilities(NodeGetCapabilitiesRequest {}).await;
        let mut capabilities =
            response.map_err(refused("NodeGetCapabilities"))?.into_inner().capabilities.into_iter();
        if !capabilities.any(|one| matches!(one.r#type, Some(Type::Rpc(rpc)) if rpc.r#type() == rpc::Type::StageUnstageVolume)) {
            return Ok(());
        }
        let request = NodeUnstageVolumeRequest {
            volume_id: handle.into(),
            staging_target_path: staging.to_string_lossy().into(),
        };
        client.node_unstage_volume(request).await.map(drop).map_err(refused("NodeUnstageVolume"))
    }
}
