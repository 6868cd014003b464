//! This module serves the agent's `/metrics` and `/healthz`.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use holdfast_engine::Engine;
use holdfast_kubelet::Registration;
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use super::metrics;
use crate::serving;

struct Shared {
    engine: Arc<Engine>,
    registration: Option<Registration>,
    calls: Registry,
    /// Requests are not authenticated, so they must not be able to take the threads that CSI calls
    /// need.
    permits: Arc<Semaphore>,
}

pub fn routes(engine: Arc<Engine>, registration: Option<Registration>, calls: Registry) -> Router {
    let permits = Arc::new(Semaphore::new(4));
    Router::new()
        .route("/metrics", get(|State(shared)| respond(shared, scrape)))
        .route("/healthz", get(|State(shared)| respond(shared, health)))
        .with_state(Arc::new(Shared { engine, registration, calls, permits }))
}

async fn respond(shared: Arc<Shared>, work: fn(&Shared) -> Response) -> Response {
    let permit = Arc::clone(&shared.permits).acquire_owned().await;
    let task = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        work(&shared)
    });
    task.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

fn health(shared: &Shared) -> Response {
    let registered = shared.registration.as_ref().map_or(Ok(()), Registration::check);
    let healthy = shared.engine.check_health().map_err(|error| error.to_string());
    serving::health(healthy.and(registered.map_err(|error| error.to_string())))
}

fn scrape(shared: &Shared) -> Response {
    serving::metrics(&[&shared.calls, &metrics::measure(&shared.engine)])
}
