//! This module serves the admission webhook over HTTPS.

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::StreamExt;
use holdfast_csi::connections;
use holdfast_kubernetes::Admission;
use holdfast_peer::link::{self, Identity};
use tokio::net::TcpListener;

/// This is twice the size of the largest object that the API server accepts.
const MAX_REVIEW_BYTES: usize = 6 << 20;

pub fn start(listener: TcpListener, identity: Identity, admission: Admission) {
    let review = move |body: Bytes| respond(admission.clone(), body);
    let routes = axum::Router::new()
        .route("/admit", post(review))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES));
    let incoming = link::accept(listener, identity, link::Clients::Https)
        .filter_map(|accepted| std::future::ready(accepted.ok()));
    tokio::spawn(connections::serve(incoming, routes, |_| (), std::future::pending()));
}

async fn respond(admission: Admission, body: Bytes) -> Response {
    match serde_json::from_slice(&body) {
        Ok(review) => super::http::json(&admission.review(review).await),
        Err(error) => (StatusCode::BAD_REQUEST, format!("that is no AdmissionReview: {error}\n"))
            .into_response(),
    }
}
