//! This module implements `holdfast node`, the agent that serves one node.

mod http;
mod maintenance;
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use holdfast_backup::worker::{self, Workers};
use holdfast_backup::{Direct, schedule};
use holdfast_csi::{CallMetrics, Plugin};
use holdfast_host::files;
use holdfast_kubelet::{Registration, Sweeper};
use holdfast_kubernetes::ClusterIntroducer;
use holdfast_nomad::TaskIntroducer;
use holdfast_peer::agent::ControllerLink;
use holdfast_peer::link::{self, Identity, Introducer};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::arguments::Orchestrator;
use crate::config::Config;
use crate::doctor::Examination;
use crate::{Error, Result, serving};

/// A call waits this long for another call on its volume before it returns ABORTED.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// Running calls have this long to end at shutdown. The next start finishes any that take longer.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_CALLS: usize = 256;

/// Returns how long a stage waits for a volume that is being moved here. Kubelet retries a failed
/// stage, but Nomad would fail the allocation, and sets no deadline.
fn move_timeout(orchestrator: Orchestrator) -> Duration {
    Duration::from_secs(if orchestrator == Orchestrator::Nomad { 3600 } else { 20 })
}

pub fn run(config: Config) -> Result<()> {
    holdfast_host::limit_heaps();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(MAX_CONCURRENT_CALLS)
        .enable_all()
        .build()
        .map_err(Error::Start)?;
    let outcome = runtime.block_on(serve(config));
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    outcome
}

/// Does one job on a backup repository, for the agent that has started this process.
pub fn work(config: &Config) -> Result<()> {
    let engine = config.agent_engine(crate::commands::LOCK_TIMEOUT);
    worker::serve(&engine, &Direct::new(config.backup_settings())).map_err(Error::Output)
}

async fn serve(config: Config) -> Result<()> {
    let stop_signal = serving::stop_signal()?;
    let workers = Arc::new(Workers::new(config.backup_settings().names()));
    let engine = Arc::new(config.agent_engine(LOCK_TIMEOUT).with_repositories(workers.clone()));
    holdfast_host::raise_descriptor_limit();
    maintenance::start(&engine).await;
    schedule::start(Arc::clone(&engine), workers);

    let mut registry = Registry::with_prefix("holdfast");
    let node_id = config.node_id.clone().unwrap_or_else(holdfast_host::host_name);
    let metrics = CallMetrics::register(&mut registry);
    let endpoint = config.endpoint();
    let kubelet = config.kubelet_directory.as_ref();
    let registration = kubelet.map(|root| Registration::new(root, &endpoint));
    let identity = Identity::default();
    let controller_link = ControllerLink::new(
        node_id.clone(),
        identity.clone(),
        move_timeout(config.orchestrator),
        config.move_limits,
    );
    let sweeper = kubelet.filter(|_| config.peer_address.is_some()).map(|root| {
        let policy = config.mount_recovery.clone();
        Sweeper::new(root.clone(), policy, controller_link.clone(), &mut registry)
    });
    let examination = Examination {
        engine: Some(Arc::clone(&engine)),
        kubelet: kubelet.map(|root| (root.clone(), Arc::new(controller_link.clone()) as _)),
        policy: config.mount_recovery.clone(),
    };
    if let Some(address) = config.http_address {
        let routes = http::routes(Arc::clone(&engine), registration.clone(), registry);
        serving::start_http(address, routes).await?;
    }
    let peers = serving::listen_if_given(config.peer_address, "--peer-address").await?;
    let listener = serving::listen_for_csi(&endpoint)?;
    tracing::info!(
        node_id,
        endpoint = endpoint.to_str(),
        version = env!("CARGO_PKG_VERSION"),
        "serving"
    );

    let (stop, stopped) = oneshot::channel::<()>();
    let plugin = Arc::new(Plugin {
        controller_link: peers.is_some().then(|| Arc::new(controller_link.clone()) as _),
        remote_sources: peers.is_some().then(|| Arc::new(controller_link.transfers.clone()) as _),
        before_mount: match (config.orchestrator, kubelet) {
            // Nomad's Docker driver has the host's daemon bind the path, not the caller.
            (Orchestrator::Nomad, _) => Some(holdfast_engine::require_host_sees),
            (Orchestrator::Kubernetes, Some(_)) => Some(|path| {
                holdfast_kubelet::sync_record(path);
                Ok(())
            }),
            (Orchestrator::Kubernetes, None) => None,
        },
        engine: Arc::clone(&engine),
        node_id,
        metrics,
        changes: Default::default(),
        late_failures: Default::default(),
        uploads: Default::default(),
    });
    let serve_peers = peers.map(|peers| {
        let plugin = Arc::clone(&plugin);
        serve_controller(config.orchestrator, plugin, peers, identity, controller_link, examination)
    });
    let server = holdfast_csi::serve(plugin, listener, async {
        let _ = stopped.await;
    });
    tokio::pin!(server);
    let stay_registered = registration.as_ref().map(|registration| registration.maintain(engine));
    tokio::select! {
        never = serving::if_any(stay_registered) => match never {},
        never = serving::if_any(sweeper.map(Sweeper::run)) => match never {},
        outcome = serving::if_any(serve_peers) => return outcome,
        outcome = &mut server => return Ok(outcome?),
        () = stop_signal => {}
    }
    tracing::info!("stopping; volumes stay mounted");
    // The socket is removed now, while it is certainly ours and not yet a successor's.
    files::remove_file(&endpoint)?;
    drop(stop);
    // Connections get a moment to deliver their answers. The calls themselves outlive them.
    Ok(tokio::time::timeout(Duration::from_secs(2), server).await.unwrap_or(Ok(()))?)
}

/// Enrolls with the controller and serves the peer link. A durability volume needs neither, so the
/// agent is healthy without a certificate.
async fn serve_controller(
    orchestrator: Orchestrator,
    plugin: Arc<Plugin>,
    listener: TcpListener,
    identity: Identity,
    controller_link: ControllerLink,
    examination: Examination,
) -> Result<()> {
    let introducer: Box<dyn Introducer> = match orchestrator {
        Orchestrator::Kubernetes => Box::new(ClusterIntroducer),
        Orchestrator::Nomad => Box::new(TaskIntroducer::new()?),
    };
    let on_nomad = orchestrator == Orchestrator::Nomad;
    let leftovers = on_nomad.then(|| {
        holdfast_nomad::clear_leftovers(Arc::clone(&plugin.engine), controller_link.clone())
    });
    tokio::select! {
        never = serving::if_any(leftovers) => match never {},
        never = link::stay_enrolled(&identity, &*introducer) => match never {},
        ended = holdfast_peer::agent::serve(plugin, listener, controller_link, Some(Arc::new(examination))) => Ok(ended?),
    }
}
