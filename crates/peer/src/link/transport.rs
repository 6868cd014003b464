//! This module opens and accepts the link's connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::transport::server::Connected;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Status};

use super::{Credentials, Identity, LinkError, Peer};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// HTTP/2's default window and frame sizes would keep a copy far below the network's speed.
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 256 << 10;
const MAX_HANDSHAKES: usize = 256;
/// A peer that has lost power goes unnoticed for the interval plus the timeout.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// Opens one connection, which is not reopened when it breaks. Whatever the peer has reported on
/// this channel is therefore true of the process that answers the next call.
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
    let secured = timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(io::Error::from).flatten();
    channel_on(secured.map_err(|cause| LinkError::Connect { address, cause })?).await
}

async fn channel_on(
    connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Channel, LinkError> {
    let mut once = Some(connection);
    let connect = tower::service_fn(move |_| {
        let ended = || io::Error::new(io::ErrorKind::NotConnected, "the connection has ended");
        std::future::ready(once.take().map(TokioIo::new).ok_or_else(ended))
    });
    let endpoint = Endpoint::from_static("http://peer.holdfast")
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        // A connection whose only stream has outlived its channel counts as idle.
        .keep_alive_while_idle(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    Ok(endpoint.connect_with_connector(connect).await?)
}

pub fn server() -> Server {
    Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
}

/// Returns a server whose clients may send a volume's data. They must all have certificates, since
/// each connection may buffer much.
pub(crate) fn server_for_copies() -> Server {
    server()
        .initial_stream_window_size(WINDOW_BYTES / 2)
        .initial_connection_window_size(WINDOW_BYTES / 2)
        .max_frame_size(FRAME_BYTES)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Clients {
    /// The clients are not peers, and present no certificate.
    Https,
    /// The clients may present a certificate, but need not.
    Anybody,
    Certified,
}

/// Yields the connections whose handshake succeeds. Clients wait until this process has a
/// certificate.
pub fn accept(
    listener: TcpListener,
    identity: Identity,
    clients: Clients,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    let connections = stream::unfold(listener, |listener| async {
        loop {
            match listener.accept().await {
                Ok(connection) => return Some((connection, listener)),
                // These errors are temporary, such as running out of file descriptors.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    let secure = move |(plain, from): (TcpStream, SocketAddr)| {
        let identity = identity.clone();
        async move {
            let secured = timeout(HANDSHAKE_TIMEOUT, handshake(plain, &identity, clients)).await;
            let on_failure = |error: &io::Error| {
                // An agent that only probes for a live replica closes without sending anything.
                if error.kind() != io::ErrorKind::UnexpectedEof {
                    tracing::warn!(%from, %error, "a peer's handshake failed");
                }
                identity.link_failed.notify_one();
            };
            secured.ok()?.inspect_err(on_failure).ok().map(Ok)
        }
    };
    connections.map(secure).buffer_unordered(MAX_HANDSHAKES).filter_map(std::future::ready)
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

/// Admits only the controller, since a node's certificate gives no right to another node's volumes.
pub(crate) fn require_controller(request: Request<()>) -> Result<Request<()>, Status> {
    match is_from(&request, Peer::Controller) {
        true => Ok(request),
        false => Err(Status::permission_denied("only the controller may call an agent")),
    }
}

pub fn require_node<T>(request: &Request<T>, node: &str) -> Result<(), Status> {
    if !is_from(request, Peer::Node(node)) {
        return Err(Status::permission_denied("the caller's certificate is not that node's"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{copy_bidirectional, duplex};
    use tonic::{Response, Result, Streaming};

    use super::*;
    use crate::proto::transfer_client::TransferClient;
    use crate::proto::transfer_server::{Transfer, TransferServer};
    use crate::proto::{BorrowRequest, FromStandby, Loaned, Piece, ReadRequest, ToStandby};

    type Silence<T> = stream::Pending<Result<T>>;

    struct SilentSource;

    #[tonic::async_trait]
    impl Transfer for SilentSource {
        type BorrowStream = Silence<Loaned>;
        type CommitStream = Silence<FromStandby>;
        type FollowStream = Silence<Loaned>;
        type ReadStream = Silence<Piece>;

        async fn read(&self, _: Request<ReadRequest>) -> Result<Response<Silence<Piece>>> {
            Ok(Response::new(stream::pending()))
        }

        async fn follow(&self, _: Request<ReadRequest>) -> Result<Response<Silence<Loaned>>> {
            Ok(Response::new(stream::pending()))
        }

        async fn commit(
            &self,
            _: Request<Streaming<ToStandby>>,
        ) -> Result<Response<Silence<FromStandby>>> {
            Ok(Response::new(stream::pending()))
        }

        async fn borrow(&self, _: Request<BorrowRequest>) -> Result<Response<Silence<Loaned>>> {
            Ok(Response::new(stream::pending()))
        }
    }

    #[tokio::test]
    async fn a_stream_that_outlives_its_channel_fails_when_its_peer_loses_power() {
        let ((client, mut near), (mut far, source)) = (duplex(1 << 16), duplex(1 << 16));
        let incoming = stream::iter([io::Result::Ok(source)]).chain(stream::pending());
        let router = server().add_service(TransferServer::new(SilentSource));
        tokio::spawn(router.serve_with_incoming(incoming));
        let open = async {
            let mut client = TransferClient::new(channel_on(client).await.unwrap());
            client.follow(ReadRequest::default()).await.unwrap().into_inner()
        };
        // Both ends stay open afterwards, but nothing passes between them.
        let mut messages = tokio::select! {
            messages = open => messages,
            ended = copy_bidirectional(&mut near, &mut far) => panic!("{ended:?}"),
        };
        assert!(timeout(Duration::from_secs(120), messages.message()).await.unwrap().is_err());
    }
}
