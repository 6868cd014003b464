//! This module runs one replica of the controller on Nomad. Every write is a check-and-set and
//! every step is idempotent, so all replicas run the loops and there is no leader.

use std::time::Duration;

use holdfast_control::migration::serve_agents;
use holdfast_control::{AgentRegistry, Router};
use holdfast_peer::link::{Identity, keep_authority};
use holdfast_peer::proto::workloads_server::WorkloadsServer;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tonic::service::Routes;

use crate::api::Nomad;
use crate::claims::Watcher;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::link::IdentityChecker;
use crate::service::Service;
use crate::standbys::Standbys;
use crate::sweep::Sweeper;

pub struct Controller {
    pub identity: Identity,
    pub registry: AgentRegistry,
    pub certificate_lifetime: Duration,
    /// A move that no workload waits for is aborted after this long.
    pub stalled_after: Duration,
    pub purges_disconnected: bool,
}

impl Controller {
    pub async fn run(self, agents: TcpListener, csi: UnixListener) -> Result<()> {
        let nomad = Nomad::for_task()?;
        let cluster = Cluster::new(nomad.clone(), self.registry.clone());
        let (authority, latest) = watch::channel(None);
        let checker = IdentityChecker(nomad.clone());
        let serving = serve_agents(
            agents,
            self.identity.clone(),
            latest,
            checker,
            cluster.clone(),
            self.registry.clone(),
            Routes::new(WorkloadsServer::new(cluster.clone())),
        );
        let router = Router::new(self.registry.clone()).making_provisional();
        let service = Service { cluster: cluster.clone(), router: router.clone() };
        let routing = async {
            // Nomad sends calls as soon as the socket answers, so the agents are discovered first.
            // The watcher logs a failure to do so.
            let _reported = cluster.connect().await;
            router.serve(service, csi).await
        };
        tokio::select! {
            ended = serving => Ok(ended?),
            ended = routing => Ok(ended?),
            never = keep_authority(&nomad, self.certificate_lifetime, &[], &self.identity, authority) => match never {},
            never = Watcher::new(cluster.clone(), self.purges_disconnected).run() => match never {},
            never = Standbys::new(cluster.clone()).run() => match never {},
            never = Sweeper::new(cluster.clone(), self.stalled_after).run() => match never {},
        }
    }
}
