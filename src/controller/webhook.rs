//! Admission, over HTTPS.

use std::io;
use std::pin::Pin;

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::{Stream, StreamExt};
use holdfast_cluster::link::{self, Identity};
use holdfast_kubernetes::Admission;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;

/// Twice the largest object that the API server takes.
const MOST_REVIEW_BYTES: usize = 6 << 20;

pub fn start(listener: TcpListener, identity: Identity, admission: Admission) {
    let review = move |body: Bytes| answer(admission.clone(), body);
    let routes = axum::Router::new()
        .route("/admit", post(review))
        .layer(DefaultBodyLimit::max(MOST_REVIEW_BYTES));
    tokio::spawn(
        axum::serve(Connections(link::accept_https(listener, identity).boxed()), routes)
            .into_future(),
    );
}

async fn answer(admission: Admission, body: Bytes) -> Response {
    match serde_json::from_slice(&body) {
        Ok(review) => (
            [(header::CONTENT_TYPE, "application/json")],
            admission.review(review).await.to_string(),
        )
            .into_response(),
        Err(error) => (StatusCode::BAD_REQUEST, format!("that is no AdmissionReview: {error}\n"))
            .into_response(),
    }
}

struct Connections<T>(Pin<Box<dyn Stream<Item = T> + Send>>);

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> axum::serve::Listener for Connections<T> {
    type Io = T;
    type Addr = ();

    async fn accept(&mut self) -> (T, ()) {
        match self.0.next().await {
            Some(connection) => (connection, ()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
