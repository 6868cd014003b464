//! This module has the listeners and HTTP responses that the agent and the controller share.

use std::future::pending;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use holdfast_csi::connections;
use holdfast_host::{files, socket};
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};

use crate::{Error, Result};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Returns a future that completes at the first SIGTERM or SIGINT after this call.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Start)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Start)?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Binds a TCP listener. `flag` names the flag that gave the address, for the error message.
pub async fn listen(address: SocketAddr, flag: &'static str) -> Result<TcpListener> {
    let bound = match TcpListener::bind(address).await {
        // `[::]` accepts both IP families, and falls back to IPv4 on a kernel without IPv6.
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && socket::lacks_family(&error) => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    };
    bound.map_err(|source| Error::Listen { address, source, flag })
}

pub async fn listen_if_given(
    address: Option<SocketAddr>,
    flag: &'static str,
) -> Result<Option<TcpListener>> {
    match address {
        Some(address) => listen(address, flag).await.map(Some),
        None => Ok(None),
    }
}

pub fn listen_for_csi(endpoint: &Path) -> Result<UnixListener> {
    endpoint.parent().map(files::make_directory).transpose()?;
    UnixListener::from_std(socket::listen_privately(endpoint)?).map_err(Error::Start)
}

pub async fn start_http(address: SocketAddr, routes: axum::Router) -> Result<()> {
    let listener = listen(address, "--http-address").await?;
    tracing::info!(address = %listener.local_addr().unwrap_or(address), "serving metrics and health");
    tokio::spawn(connections::serve(connections::accepted(listener), routes, |_| (), pending()));
    Ok(())
}

pub fn health(verdict: std::result::Result<(), String>) -> Response {
    match verdict {
        Ok(()) => "ok\n".into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")).into_response(),
    }
}

pub fn metrics(registries: &[&Registry]) -> Response {
    let mut body = String::new();
    let encoded = registries.iter().try_for_each(|registry| encode_registry(&mut body, registry));
    match encoded.and_then(|()| encode_eof(&mut body)) {
        Ok(()) => ([(header::CONTENT_TYPE, OPEN_METRICS)], body).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Runs `work` if there is any, and otherwise never ends.
pub async fn if_any<T>(work: Option<impl Future<Output = T>>) -> T {
    match work {
        Some(work) => work.await,
        None => pending().await,
    }
}

/// Runs a command's future on the current thread, since a command needs no others.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(Error::Start)?.block_on(work)
}
