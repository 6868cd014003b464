//! This module runs one replica of the controller on Kubernetes.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use holdfast_control::AgentRegistry;
use holdfast_control::migration::serve_agents;
use holdfast_peer::link::{Identity, keep_authority};
use holdfast_peer::proto::workloads_server::WorkloadsServer;
use kube::{Api, Client};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::service::Routes;

use crate::demand::NodeService;
use crate::error::Result;
use crate::events::Events;
use crate::facts::Node;
use crate::failover::PvOwnerStore;
use crate::leader::Candidate;
use crate::names::CONTROLLER;
use crate::settings::{Gauges, Settings};
use crate::watch::Cache;
use crate::{Admission, api, link, reconcilers};

const RESIGN_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Controller {
    pub settings: Settings,
    pub identity: Identity,
    pub registry: AgentRegistry,
    pub gauges: Arc<Gauges>,
}

impl Controller {
    /// Serves agents on `listener`, and runs the reconcilers whenever this replica is the leader.
    /// `serve_admission` is called once, at the start.
    pub async fn run(
        &self,
        listener: TcpListener,
        serve_admission: impl FnOnce(Admission),
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let config = api::configuration().await?;
        // Each part has its own client, so that neither a flood of enrollments nor a burst of
        // claims costs the leader its Lease.
        let store = link::SecretAuthorityStore(api::for_calls(&config)?);
        let for_admission = [format!("{CONTROLLER}.{}.svc", config.default_namespace)];
        let mut candidate = Candidate::new(api::for_calls(&config)?, self.settings.name.clone());
        let (calls, watches) = (api::for_calls(&config)?, Client::try_from(config.clone())?);
        let evictions = api::for_evictions(&config)?;
        let (authority, latest) = watch::channel(None);
        let reviewer = link::TokenReviewer(api::for_calls(&config)?);
        let nodes = Arc::new(Cache::default());
        let (events, writing_events) = Events::new(api::for_calls(&config)?);
        let owners = PvOwnerStore {
            client: api::for_calls(&config)?,
            registry: self.registry.clone(),
            events: events.clone(),
            nodes: Arc::clone(&nodes),
            reported: Arc::default(),
        };
        serve_admission(Admission {
            client: api::for_calls(&config)?,
            nodes: Arc::clone(&nodes),
            rules: self.settings.admission,
        });
        let service = NodeService { client: api::for_calls(&config)?, events: events.clone() };
        let routes = Routes::new(WorkloadsServer::new(service));
        let (identity, registry) = (self.identity.clone(), self.registry.clone());
        let serving =
            serve_agents(listener, identity, latest, reviewer, owners.clone(), registry, routes);
        let lifetime = self.settings.certificate_lifetime;
        let agents = link::AgentPods::default();
        tokio::select! {
            ended = serving => ended?,
            never = writing_events => match never {},
            never = nodes.follow(Api::all(watches.clone()), Default::default(), Node::of, |_, _| {}) => match never {},
            never = keep_authority(&store, lifetime, &for_admission, &self.identity, authority) => match never {},
            never = agents.follow(watches.clone(), &self.registry) => match never {},
            never = async {
                agents.filled().await;
                self.lead_when_elected(&mut candidate, [&calls, &watches, &evictions], &owners).await
            } => match never {},
            () = stop => {}
        }
        tokio::time::timeout(RESIGN_TIMEOUT, candidate.resign()).await.unwrap_or(Ok(()))
    }

    async fn lead_when_elected(
        &self,
        candidate: &mut Candidate,
        [calls, watches, evictions]: [&Client; 3],
        owners: &PvOwnerStore,
    ) -> Infallible {
        loop {
            candidate.win().await;
            tracing::info!("leading");
            self.gauges.is_leader.store(true, Ordering::Relaxed);
            let context = reconcilers::Context {
                settings: self.settings.clone(),
                gauges: Arc::clone(&self.gauges),
                registry: self.registry.clone(),
                client: calls.clone(),
                evictions: evictions.clone(),
                events: owners.events.clone(),
                owners: PvOwnerStore { client: calls.clone(), ..owners.clone() },
                caches: Default::default(),
                queues: Default::default(),
                protector: Default::default(),
                absences: Default::default(),
                locked_claims: Default::default(),
            };
            tokio::select! {
                never = Box::pin(reconcilers::run(context, watches)) => match never {},
                () = candidate.hold() => tracing::warn!("no longer leading"),
            }
            self.gauges.is_leader.store(false, Ordering::Relaxed);
            self.gauges.volumes_without_pv.store(0, Ordering::Relaxed);
            self.gauges.moves.lock().clear();
        }
    }
}
