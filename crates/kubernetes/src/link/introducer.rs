//! An agent finds the controller by reading a ConfigMap and a Service. Its account may do nothing
//! else.

use std::error::Error as AnyError;
use std::net::SocketAddr;

use holdfast_peer::link::{Introducer, Introduction};
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::Api;

use crate::names::{CONTROLLER, PEER_PORT, TOKEN_FILE, TRUST_CONFIG_MAP, TRUST_KEY};
use crate::{Error, api};

pub struct ClusterIntroducer;

#[tonic::async_trait]
impl Introducer for ClusterIntroducer {
    async fn introduce(&self) -> Result<Introduction, Box<dyn AnyError + Send + Sync>> {
        let client = api::for_calls(&api::configuration().await?)?;
        let trust = Api::<ConfigMap>::default_namespaced(client.clone());
        let trust = trust.get(TRUST_CONFIG_MAP).await.map_err(Error::from)?;
        let authority_pem = trust.data.and_then(|mut data| data.remove(TRUST_KEY));
        // The cluster's DNS is not used, because its own Pods may be waiting for a volume.
        let service = Api::<Service>::default_namespaced(client).get(CONTROLLER).await;
        let missing = |what: String| move || Error::NotInstalled(what);
        let controller = peer_address(service.map_err(Error::from)?)
            .ok_or_else(missing(format!("the address of the Service {CONTROLLER}")))?;
        let token = Introduction::read_token(TOKEN_FILE.as_ref())?
            .ok_or_else(missing(format!("the token {TOKEN_FILE}")))?;
        let authority_pem = authority_pem.ok_or(Error::NoAuthority)?;
        Ok(Introduction { controller, authority_pem, token })
    }
}

fn peer_address(service: Service) -> Option<SocketAddr> {
    let spec = service.spec?;
    let port = spec.ports?.into_iter().find(|port| port.name.as_deref() == Some(PEER_PORT))?;
    Some(SocketAddr::new(spec.cluster_ip?.parse().ok()?, port.port.try_into().ok()?))
}
