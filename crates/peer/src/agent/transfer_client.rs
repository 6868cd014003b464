//! This client fetches a volume's frames from another node, for a move or for a remote clone.

use std::sync::Arc;
use std::time::Duration;

use holdfast_engine::{Engine, Error, Export, FrameStream, RemoteSources, SealedAs};
use holdfast_model::{Description, IncomingReplica, Source, VolumeId};
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Code, Result, Status, Streaming};

use super::limits::{Limits, Throttle};
use super::sessions::Sessions;
use crate::link::{self, Identity, Peer};
use crate::proto::{self, BorrowRequest, Loaned, Piece, ReadRequest, transfer_client};
use crate::{CallError, Cause, wire};

/// Other reservations on this node may wait while a transfer is opened.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct TransferClient {
    pub(super) node: String,
    identity: Identity,
    runtime: Handle,
    pub(super) sessions: Arc<Sessions>,
    pub(super) limits: Limits,
    pub(super) throttle: Throttle,
}

fn refused(source: &proto::Source, status: Status) -> Error {
    let error = CallError::from(status);
    let is_passing =
        error.is_uncertain() || matches!(error.cause, Cause::Denied | Cause::Other(Code::Internal));
    Error::SourceRefused { node: source.node.clone(), why: error.message, is_passing }
}

impl TransferClient {
    pub(super) fn new(node: String, identity: Identity, limits: Limits) -> Self {
        let (sessions, throttle) = (Sessions::new().into(), Throttle::new(limits));
        Self { node, identity, runtime: Handle::current(), sessions, limits, throttle }
    }

    pub(super) async fn call<T>(
        &self,
        source: &proto::Source,
        call: impl AsyncFnOnce(transfer_client::TransferClient<Channel>) -> Result<T>,
    ) -> Result<T> {
        let Ok(address) = source.address.parse() else {
            return Err(Status::invalid_argument("that is not an address"));
        };
        let dial = async {
            link::dial(address, Peer::Node(&source.node), &*self.identity.current()?).await
        };
        let channel = dial.await.map_err(|error| Status::unavailable(error.to_string()))?;
        let answer =
            timeout(OPEN_TIMEOUT, call(transfer_client::TransferClient::new(channel))).await;
        answer.map_err(|_| Status::unavailable("it does not answer; check its disk"))?
    }

    /// Turns the messages for `range` into frames, which block while they wait for the network.
    fn frames<M: Send + 'static>(
        &self,
        source: proto::Source,
        mut messages: Streaming<M>,
        unwrap: impl Fn(M) -> Option<Piece> + Send + 'static,
        mut range: std::ops::Range<u64>,
    ) -> FrameStream {
        let (runtime, cancellation) = (self.runtime.clone(), CancellationToken::new());
        let (token, throttle) = (cancellation.clone(), self.throttle.clone());
        let received = std::iter::from_fn(move || {
            Some(match runtime.block_on(token.run_until_cancelled(messages.message()))? {
                Ok(message) => {
                    let piece = unwrap(message?)?;
                    throttle.pass(&piece);
                    wire::frames_in(piece, &mut range).map(Ok).collect()
                }
                Err(status) => vec![Err(refused(&source, status))],
            })
        });
        FrameStream { frames: Box::new(received.flatten()), cancellation }
    }

    fn request_for(&self, volume: &Description, offset: u64) -> ReadRequest {
        let (volume_id, epoch) = (volume.id().to_string(), volume.epoch());
        ReadRequest { node: self.node.clone(), volume_id, epoch, offset }
    }

    /// Copies the rest of a sealed volume to this node.
    pub(super) async fn receive(
        self,
        engine: Arc<Engine>,
        description: Description,
        incoming: IncomingReplica,
        source: proto::Source,
    ) -> Result<()> {
        let (id, offset) = (description.id(), incoming.copied_bytes);
        let request = self.request_for(&description, offset);
        let pieces = self.call(&source, async |mut client| client.read(request).await).await?;
        tracing::info!(volume = %id, from = source.node, offset, "copying");
        let stream = self.frames(source, pieces.into_inner(), Some, offset..incoming.total_bytes);
        self.write(id, stream, move |stream| engine.receive_copy(&description, incoming, stream))
            .await
    }

    /// Copies a volume that may be in use to a new replica, and then its changes until it is sealed.
    pub(super) async fn follow(
        self,
        engine: Arc<Engine>,
        description: Description,
        incoming: IncomingReplica,
        source: proto::Source,
    ) -> Result<()> {
        let (id, request) = (description.id(), self.request_for(&description, 0));
        let messages = self.call(&source, async |mut client| client.follow(request).await).await?;
        tracing::info!(volume = %id, from = source.node, "copying ahead");
        let sealed_as = SealedAs::default();
        let sealed = Arc::clone(&sealed_as);
        let unwrap = move |Loaned { description, piece }| {
            if let Some(description) = description {
                let _is_set_already = sealed.set(wire::description_in(description).ok()?);
            }
            piece
        };
        let range = 0..description.record.size_bytes;
        let stream = self.frames(source, messages.into_inner(), unwrap, range);
        let write = move |stream| engine.receive_ahead(&description, incoming, (stream, sealed_as));
        self.write(id, stream, write).await
    }

    /// Runs `write` for as long as the controller keeps ordering steps of the volume's move.
    async fn write(
        &self,
        id: VolumeId,
        stream: FrameStream,
        write: impl FnOnce(FrameStream) -> holdfast_engine::Result<()> + Send + 'static,
    ) -> Result<()> {
        let cancellation = stream.cancellation.clone();
        let mut writing = tokio::task::spawn_blocking(move || {
            let written = write(stream);
            holdfast_host::release_freed_memory();
            written
        });
        let written = tokio::select! {
            written = &mut writing => written,
            () = self.sessions.until_idle(id) => {
                cancellation.cancel();
                writing.await
            }
        };
        written.map_err(|error| Status::internal(error.to_string()))?.map_err(|error| match error {
            // This node's disk is full or failing.
            Error::Host(_)
            | Error::NoSpace { .. }
            | Error::PoolUnavailable { .. }
            | Error::CopyDiffers => Status::resource_exhausted(error.to_string()),
            _ => Status::aborted(error.to_string()),
        })
    }
}

impl RemoteSources for TransferClient {
    fn open(&self, source: Source) -> holdfast_engine::Result<Option<Export>> {
        let Some(holder) = self.sessions.remote_sources.get(&source.id()) else { return Ok(None) };
        let (node, source_id) = (self.node.clone(), source.id().to_string());
        let is_snapshot = matches!(source, Source::Snapshot(_));
        let request = BorrowRequest { node, source_id, is_snapshot, knows_rounds: true };
        let opened = self.runtime.block_on(self.call(&holder, async |mut client| {
            let mut messages = client.borrow(request).await?.into_inner();
            let first = messages.message().await?.and_then(|first| first.description);
            let first = first.ok_or_else(|| Status::unavailable("it sent nothing"))?;
            Ok((wire::description_in(first)?, messages))
        }));
        let (description, messages) = opened.map_err(|status| refused(&holder, status))?;
        let range = 0..description.record.size_bytes;
        let stream = self.frames(holder, messages, |message| message.piece, range);
        Ok(Some(Export { description, taken_at: Default::default(), stream }))
    }
}
