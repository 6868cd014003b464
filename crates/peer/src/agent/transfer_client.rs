//! This client fetches a volume's frames from another node, for a move or for a remote clone.

use std::sync::Arc;
use std::time::Duration;

use holdfast_engine::{Engine, Error, Export, FrameStream, RemoteSources};
use holdfast_model::{Description, IncomingReplica, Source};
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Code, Result, Status, Streaming};

use super::sessions::Sessions;
use crate::link::{self, Identity, Peer};
use crate::proto::{self, BorrowRequest, Piece, ReadRequest, transfer_client};
use crate::{CallError, Cause, wire};

/// Other reservations on this node may wait while a transfer is opened.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct TransferClient {
    node: String,
    identity: Identity,
    runtime: Handle,
    pub(super) sessions: Arc<Sessions>,
}

fn refused(source: &proto::Source, status: Status) -> Error {
    let error = CallError::from(status);
    let is_passing =
        error.is_uncertain() || matches!(error.cause, Cause::Denied | Cause::Other(Code::Internal));
    Error::SourceRefused { node: source.node.clone(), why: error.message, is_passing }
}

impl TransferClient {
    pub(super) fn new(node: String, identity: Identity) -> Self {
        Self { node, identity, runtime: Handle::current(), sessions: Sessions::new().into() }
    }

    async fn call<T>(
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
        answer.map_err(|_| Status::unavailable("the source does not answer; check its disk"))?
    }

    /// Turns the messages for `range` into frames, which block while they wait for the network.
    fn frames<M: Send + 'static>(
        &self,
        source: proto::Source,
        mut messages: Streaming<M>,
        unwrap: fn(M) -> Option<Piece>,
        mut range: std::ops::Range<u64>,
    ) -> FrameStream {
        let (runtime, cancellation) = (self.runtime.clone(), CancellationToken::new());
        let token = cancellation.clone();
        let received = std::iter::from_fn(move || {
            Some(match runtime.block_on(token.run_until_cancelled(messages.message()))? {
                Ok(message) => wire::frames_in(unwrap(message?)?, &mut range).map(Ok).collect(),
                Err(status) => vec![Err(refused(&source, status))],
            })
        });
        FrameStream { frames: Box::new(received.flatten()), cancellation }
    }

    /// Copies the rest of a sealed volume to this node, for as long as stage calls keep asking for
    /// it.
    pub(super) async fn receive(
        self,
        engine: Arc<Engine>,
        description: Description,
        incoming: IncomingReplica,
        source: proto::Source,
    ) -> Result<()> {
        let (id, epoch, offset) = (description.id(), description.epoch(), incoming.copied_bytes);
        let request =
            ReadRequest { node: self.node.clone(), volume_id: id.to_string(), epoch, offset };
        let pieces = self.call(&source, async |mut client| client.read(request).await).await?;
        tracing::info!(volume = %id, from = source.node, offset, "copying");
        let stream = self.frames(source, pieces.into_inner(), Some, offset..incoming.total_bytes);
        let cancellation = stream.cancellation.clone();
        let mut writing = tokio::task::spawn_blocking(move || {
            engine.receive_copy(&description, incoming, stream)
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
            Error::Host(_) | Error::PoolUnavailable { .. } | Error::CopyDiffers => {
                Status::resource_exhausted(error.to_string())
            }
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
