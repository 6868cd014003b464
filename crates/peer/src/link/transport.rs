//! Making and taking connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::transport::server::Connected;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Status};

use super::{Credentials, Identity, LinkError, Peer};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// HTTP/2's defaults would hold a copy far below the network's speed.
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 256 << 10;
const MAX_HANDSHAKES: usize = 256;
/// Together, how long a peer that has lost its power goes unnoticed.
const PING_EVERY: Duration = Duration::from_secs(5);
const PING_LIMIT: Duration = Duration::from_secs(10);

/// One connection, which is not made again when it breaks: whatever the peer has said of
/// itself on this channel is true of the process that answers the next call.
pub async fn dial(
    address: SocketAddr,
    peer: Peer<'_>,
    credentials: &Credentials,
) -> Result<Channel, LinkError> {
    let (connector, name) =
        (TlsConnector::from(Arc::new(credentials.for_client()?)), peer.server_name()?);
    let handshake = async {
        let plain = TcpStream::connect(address).await?;
        plain.set_nodelay(true)?;
        connector.connect(name, plain).await
    };
    let secured = timeout(HANDSHAKE_LIMIT, handshake).await.unwrap_or_else(|late| Err(late.into()));
    let mut once = Some(secured.map_err(|cause| LinkError::Connect { address, cause })?);
    let hand_over = tower::service_fn(move |_| {
        let ended = || io::Error::new(io::ErrorKind::NotConnected, "the connection has ended");
        std::future::ready(once.take().map(TokioIo::new).ok_or_else(ended))
    });
    let endpoint = Endpoint::from_static("http://peer.holdfast")
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_LIMIT)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    Ok(endpoint.connect_with_connector(hand_over).await?)
}

pub fn server() -> Server {
    Server::builder()
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_LIMIT))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Clients {
    /// The clients are no peers, and show no certificate.
    Https,
    /// With a certificate or without.
    Anybody,
    Certified,
}

/// The connections whose handshake succeeds. Callers wait until this process has a certificate.
pub fn accept(
    listener: TcpListener,
    identity: Identity,
    clients: Clients,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    let arrivals = stream::unfold(listener, |listener| async {
        loop {
            match listener.accept().await {
                Ok(arrival) => return Some((arrival, listener)),
                // Such as having no descriptors left, which passes.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    let greet = move |(plain, from): (TcpStream, SocketAddr)| {
        let identity = identity.clone();
        async move {
            let secured = timeout(HANDSHAKE_LIMIT, handshake(plain, &identity, clients)).await;
            let refusal = |error: &io::Error| {
                // An agent that only looks for a replica that is up says nothing.
                if error.kind() != io::ErrorKind::UnexpectedEof {
                    tracing::warn!(%from, %error, "a peer's handshake failed");
                }
                identity.doubt.notify_one();
            };
            secured.ok()?.inspect_err(refusal).ok().map(Ok)
        }
    };
    arrivals.map(greet).buffer_unordered(MAX_HANDSHAKES).filter_map(std::future::ready)
}

async fn handshake(
    plain: TcpStream,
    identity: &Identity,
    clients: Clients,
) -> io::Result<TlsStream<TcpStream>> {
    identity.ready().await;
    let config = identity.current().and_then(|credentials| credentials.for_server(clients));
    plain.set_nodelay(true)?;
    let acceptor = TlsAcceptor::from(Arc::new(config.map_err(io::Error::other)?));
    acceptor.accept(plain).await
}

/// The handshake has verified the caller's certificate, which is the first of its chain.
fn is_from<T>(request: &Request<T>, peer: Peer) -> bool {
    let connection = request.extensions().get::<<TlsStream<TcpStream> as Connected>::ConnectInfo>();
    let chain = connection.and_then(|connection| connection.peer_certs()).unwrap_or_default();
    chain.first().is_some_and(|certificate| peer.is_named_in(certificate))
}

/// A node's certificate gives no right to another node's volumes.
pub(crate) fn require_controller(request: Request<()>) -> Result<Request<()>, Status> {
    match is_from(&request, Peer::Controller) {
        true => Ok(request),
        false => Err(Status::permission_denied("only the controller may call an agent")),
    }
}

pub fn require_node<T>(request: &Request<T>, node: &str) -> Result<(), Status> {
    let refusal = || Status::permission_denied("the caller's certificate is not that node's");
    is_from(request, Peer::Node(node)).then_some(()).ok_or_else(refusal)
}
