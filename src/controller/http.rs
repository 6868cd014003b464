//! This module serves `/metrics`, `/healthz` and the reports that `kubectl holdfast` reads.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use holdfast_control::{AgentRegistry, report};
use holdfast_kubernetes::{Gauges, MoveStatus};
use holdfast_peer::link::Identity;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;

use crate::serving;

struct Shared {
    identity: Identity,
    agents: AgentRegistry,
    gauges: Option<Arc<Gauges>>,
    /// Reports run one at a time, because anybody may ask for one and each costs every agent some
    /// work.
    reporting: Mutex<()>,
    examining: Mutex<()>,
}

/// Returns the routes. Only a Kubernetes controller has `gauges`, and only it serves the reports.
pub fn routes(identity: &Identity, agents: &AgentRegistry, gauges: Option<&Arc<Gauges>>) -> Router {
    let shared = Shared {
        identity: identity.clone(),
        agents: agents.clone(),
        gauges: gauges.cloned(),
        reporting: Mutex::default(),
        examining: Mutex::default(),
    };
    let mut routes = Router::new().route("/metrics", get(scrape)).route("/healthz", get(health));
    if gauges.is_some() {
        routes = routes
            .route(report::REPORT_PATH, get(report))
            .route(report::FINDINGS_PATH, get(findings));
    }
    routes.with_state(Arc::new(shared))
}

async fn health(State(shared): State<Arc<Shared>>) -> Response {
    serving::health(shared.identity.current().map(drop).map_err(|error| error.to_string()))
}

async fn report(State(shared): State<Arc<Shared>>) -> Response {
    let _guard = shared.reporting.lock().await;
    json(&report::gather(&shared.agents).await)
}

async fn findings(State(shared): State<Arc<Shared>>) -> Response {
    let _guard = shared.examining.lock().await;
    json(&report::findings(&shared.agents).await)
}

pub fn json(value: &impl serde::Serialize) -> Response {
    match serde_json::to_string(value) {
        Ok(body) => ([(header::CONTENT_TYPE, "application/json")], body).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

async fn scrape(State(shared): State<Arc<Shared>>) -> Response {
    let (Shared { agents, gauges, .. }, mut registry) =
        (&*shared, Registry::with_prefix("holdfast_controller"));
    let mut gauge = |name: &str, help: &str, value: usize| {
        registry.register(name, help, ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)));
    };
    gauge("agents", "Agents that the orchestrator runs", agents.nodes().len());
    gauge("connected_agents", "Agents that this replica can reach", agents.agents().len());
    if let Some(gauges) = gauges {
        let is_leader = gauges.is_leader.load(Relaxed);
        gauge("leader", "Whether this replica runs the loops", is_leader.into());
        let count = gauges.volumes_without_pv.load(Relaxed);
        gauge("volumes_without_pv", "Volumes that are kept though their PV is gone", count);
        register_moves(&mut registry, gauges);
    }
    serving::metrics(&[&registry])
}

fn register_moves(registry: &mut Registry, gauges: &Gauges) {
    let moves = gauges.moves.lock().clone();
    let mut register = |name: &str, help: &str, value_of: fn(&MoveStatus) -> Option<u64>| {
        let family = Family::<[(&str, String); 4], Gauge>::default();
        for (id, status) in &moves {
            let Some(value) = value_of(status) else { continue };
            let labels = [
                ("volume_id", id.to_string()),
                ("from", status.from.clone().unwrap_or_default()),
                ("to", status.to.clone().unwrap_or_default()),
                ("phase", format!("{:?}", status.phase)),
            ];
            family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX));
        }
        registry.register(name, help, family);
    };
    register("move_size_bytes", "The size of the volumes of a move", |it| Some(it.total_bytes));
    register("move_left_bytes", "What a move has yet to copy", |it| Some(it.left_bytes));
    register("move_bytes_per_second", "How fast a move copies", |it| it.bytes_per_second);
    register("move_left_seconds", "How long a move's copy should still take", |it| it.seconds_left);
}
