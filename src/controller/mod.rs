//! This module implements `holdfast controller`, the process that serves a cluster.

mod http;
mod webhook;

use std::sync::Arc;

use holdfast_control::{AgentRegistry, Router};
use holdfast_kubernetes::{Controller, Rules, Settings};
use holdfast_peer::link::Identity;

use crate::arguments::{ControllerFlags, Orchestrator};
use crate::{Error, Result, serving};

pub fn run(flags: ControllerFlags) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(Error::Start)?;
    match flags.orchestrator {
        Orchestrator::Kubernetes => runtime.block_on(serve_kubernetes(flags)),
        Orchestrator::Nomad => runtime.block_on(serve_nomad(flags)),
    }
}

async fn serve_nomad(flags: ControllerFlags) -> Result<()> {
    let (stop, identity) = (serving::stop_signal()?, Identity::default());
    let controller = holdfast_nomad::Controller {
        registry: AgentRegistry::new(identity.clone()),
        identity,
        certificate_lifetime: flags.certificate_lifetime,
        stalled_after: flags.orphan_grace_period,
        purges_disconnected: flags.purge_disconnected,
    };
    let socket = serving::listen_for_csi(&flags.endpoint.ok_or(Error::NoEndpoint)?)?;
    let peers = serving::listen(flags.peer_address, "--peer-address").await?;
    if let Some(address) = flags.http_address {
        let routes = http::routes(&controller.identity, &controller.registry, None);
        serving::start_http(address, routes).await?;
    }
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "serving");
    tokio::select! {
        ended = controller.run(peers, socket) => Ok(ended?),
        () = stop => Ok(()),
    }
}

async fn serve_kubernetes(flags: ControllerFlags) -> Result<()> {
    let stop = serving::stop_signal()?;
    let identity = Identity::default();
    let controller = Controller {
        settings: Settings {
            name: holdfast_host::host_name(),
            certificate_lifetime: flags.certificate_lifetime,
            orphan_grace_period: flags.orphan_grace_period,
            admission: Rules {
                missing_claims: flags.deny_missing_claims,
                require_acceptance: flags.require_acceptance,
                max_drain_delay: flags.max_drain_delay,
            },
            protects_nodes: flags.protect_nodes,
            new_node_bytes: flags.new_node_capacity,
            labels_namespace: flags.label_namespace,
        },
        registry: AgentRegistry::new(identity.clone()),
        identity,
        gauges: Arc::default(),
    };
    let peers = serving::listen(flags.peer_address, "--peer-address").await?;
    if let Some(address) = flags.http_address {
        let routes =
            http::routes(&controller.identity, &controller.registry, Some(&controller.gauges));
        serving::start_http(address, routes).await?;
    }
    let reviews = serving::listen_if_given(flags.admission_address, "--admission-address").await?;
    let serve_admission = |admission| {
        if let Some(listener) = reviews {
            webhook::start(listener, controller.identity.clone(), admission);
        }
    };
    let socket = flags.endpoint.as_deref().map(serving::listen_for_csi).transpose()?;
    let router = Router::new(controller.registry.clone());
    let routing = socket.map(|socket| router.clone().serve(router, socket));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "serving");
    tokio::select! {
        ended = controller.run(peers, serve_admission, stop) => Ok(ended?),
        ended = serving::if_any(routing) => Ok(ended?),
    }
}
