//! `/metrics` and `/healthz`.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use holdfast_engine::Engine;
use holdfast_kubernetes::Registration;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use super::metrics;
use crate::{Error, Result};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

struct Shared {
    engine: Arc<Engine>,
    registration: Option<Registration>,
    calls: Registry,

    /// Anybody may ask, so requests must not be able to take the threads that CSI calls need.
    turns: Arc<Semaphore>,
}

pub async fn start(
    address: SocketAddr,
    engine: Arc<Engine>,
    registration: Option<Registration>,
    calls: Registry,
) -> Result<()> {
    let failed = |source| Error::Http { address, source };
    let listener = tokio::net::TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!(address = %listener.local_addr().map_err(failed)?, "serving metrics and health");
    let router = Router::new()
        .route("/metrics", get(|State(shared)| answer(shared, scrape)))
        .route("/healthz", get(|State(shared)| answer(shared, health)))
        .with_state(Arc::new(Shared {
            engine,
            registration,
            calls,
            turns: Arc::new(Semaphore::new(4)),
        }));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}

async fn answer(shared: Arc<Shared>, work: fn(&Shared) -> Response) -> Response {
    let turn = Arc::clone(&shared.turns).acquire_owned().await;
    let answered = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work(&shared)
    });
    answered.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

fn health(shared: &Shared) -> Response {
    let registered = shared.registration.as_ref().map_or(Ok(()), Registration::check);
    let healthy = shared.engine.check_health().map_err(|error| error.to_string());
    match healthy.and(registered.map_err(|error| error.to_string())) {
        Ok(()) => "ok\n".into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")).into_response(),
    }
}

fn scrape(shared: &Shared) -> Response {
    let mut body = String::new();
    let encoded = encode_registry(&mut body, &shared.calls)
        .and_then(|()| encode_registry(&mut body, &metrics::measure(&shared.engine)))
        .and_then(|()| encode_eof(&mut body));
    match encoded {
        Ok(()) => ([(header::CONTENT_TYPE, OPEN_METRICS)], body).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
