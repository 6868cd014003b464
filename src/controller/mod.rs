//! `holdfast controller`: the process that serves a cluster.

mod http;
mod webhook;

use std::sync::Arc;

use holdfast_cluster::link::Identity;
use holdfast_cluster::{Directory, Router};
use holdfast_kubernetes::{Controller, Rules, Settings};

use crate::arguments::ControllerFlags;
use crate::{Error, Result, serving};

pub fn run(flags: ControllerFlags) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.map_err(Error::Start)?.block_on(serve(flags))
}

async fn serve(flags: ControllerFlags) -> Result<()> {
    let stop = serving::stop_signal()?;
    let identity = Identity::default();
    let controller = Controller {
        settings: Settings {
            name: holdfast_host::host_name(),
            certificate_lifetime: flags.certificate_lifetime,
            orphan_grace_period: flags.orphan_grace_period,
            admission: Rules {
                deny_missing_claims: flags.deny_missing_claims,
                require_acceptance: flags.require_acceptance,
            },
        },
        directory: Directory::new(identity.clone()),
        identity,
        gauges: Arc::default(),
    };
    let peers = serving::listen(flags.peer_address, "--peer-address").await?;
    if let Some(address) = flags.http_address {
        serving::start_http(address, http::routes(&controller)).await?;
    }
    let reviews = serving::listen_if_given(flags.admission_address, "--admission-address").await?;
    let serve_admission = |admission| {
        if let Some(listener) = reviews {
            webhook::start(listener, controller.identity.clone(), admission);
        }
    };
    let socket = flags.endpoint.as_deref().map(serving::listen_for_csi).transpose()?;
    let routing = socket.map(|socket| Router::new(controller.directory.clone()).serve(socket));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "serving");
    tokio::select! {
        ended = controller.run(peers, serve_admission, stop) => Ok(ended?),
        ended = serving::if_any(routing) => Ok(ended?),
    }
}
