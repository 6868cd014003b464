//! A volume's bytes, from one agent to another.

use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Error, Piece};
use holdfast_model::{Arrival, Description, Source as Origin};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::moves::Moves;
use crate::link::{self, Identity, Peer};
use crate::peer::transfer_client::TransferClient;
use crate::peer::{self, BorrowRequest, Loaned, ReadRequest, Source};
use crate::wire;

/// Each is a mebibyte.
pub(super) const PIECES_IN_FLIGHT: usize = 4;
/// A source sends a piece at least for each 64 MiB that it reads.
pub(super) const PIECE_LIMIT: Duration = Duration::from_secs(600);

/// A source whose disk hangs still answers pings, so every wait for it needs a limit.
pub(super) async fn within<T>(
    limit: Duration,
    answer: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let silent = |_| Status::unavailable("the source has stopped sending; check its disk");
    tokio::time::timeout(limit, answer).await.map_err(silent)?
}

/// Hands the pieces to the writer, until that or the copy's requester has gone.
async fn forward(
    mut pieces: impl Stream<Item = Result<peer::Piece, Status>> + Unpin,
    writer: mpsc::Sender<Piece>,
    is_wanted: impl Fn() -> bool,
) -> Result<(), Status> {
    while let Some(peer::Piece { offset, data, checksum }) =
        within(PIECE_LIMIT, pieces.try_next()).await?
    {
        if !is_wanted() || writer.send(Piece { offset, data, checksum }).await.is_err() {
            break;
        }
    }
    Ok(())
}

#[tonic::async_trait]
impl peer::transfer_server::Transfer for Moves {
    type ReadStream = ReceiverStream<Result<peer::Piece, Status>>;

    async fn read(
        &self,
        request: Request<ReadRequest>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        let ReadRequest { ref node, ref volume_id, epoch, offset } = *request.get_ref();
        link::require_node(&request, node)?;
        let id = wire::id_in(volume_id)?;
        if !self.may_read(id, node, epoch) {
            return Err(Status::permission_denied("the controller has ordered no such transfer"));
        }
        let ((sender, pieces), engine) =
            (mpsc::channel(PIECES_IN_FLIGHT), self.plugin.engine.clone());
        tokio::task::spawn_blocking(move || {
            let send = |Piece { offset, data, checksum }| {
                sender.blocking_send(Ok(peer::Piece { offset, data, checksum })).is_ok()
            };
            if let Err(error) = engine.send_copy(id, epoch, offset, send) {
                let _gone = sender.blocking_send(Err(status_of(Kind::Read, &error)));
            }
        });
        Ok(Response::new(ReceiverStream::new(pieces)))
    }

    type BorrowStream = ReceiverStream<Result<Loaned, Status>>;

    async fn borrow(
        &self,
        request: Request<BorrowRequest>,
    ) -> Result<Response<Self::BorrowStream>, Status> {
        let BorrowRequest { node, source_id, is_snapshot } = request.get_ref();
        link::require_node(&request, node)?;
        let id = wire::id_in(source_id)?;
        if !self.loans.may_borrow(id, node) {
            return Err(Status::permission_denied("the controller has ordered no such transfer"));
        }
        let source = if *is_snapshot { Origin::Snapshot(id) } else { Origin::Volume(id) };
        Ok(Response::new(super::loans::send(self.plugin.engine.clone(), source).into()))
    }
}

pub(super) async fn connect(
    source: &Source,
    identity: &Identity,
) -> Result<TransferClient<tonic::transport::Channel>, Status> {
    let address =
        source.address.parse().map_err(|_| Status::invalid_argument("that is not an address"))?;
    let dial = async { link::dial(address, Peer::Node(&source.node), &*identity.current()?).await };
    dial.await.map(TransferClient::new).map_err(|error| Status::unavailable(error.to_string()))
}

pub(super) async fn receive(
    moves: Moves,
    description: Description,
    arrival: Arrival,
    source: Source,
) -> Result<(), Status> {
    let (id, engine) = (description.id(), moves.plugin.engine.clone());
    let node = moves.plugin.node_id.clone();
    let request = ReadRequest {
        node,
        volume_id: id.to_string(),
        epoch: description.epoch(),
        offset: arrival.copied_bytes,
    };
    let mut client = connect(&source, &moves.identity).await?;
    let stream = within(PIECE_LIMIT, client.read(request)).await?.into_inner();
    tracing::info!(volume = %id, from = source.node, offset = arrival.copied_bytes, "copying");

    let (sender, mut pieces) = mpsc::channel(PIECES_IN_FLIGHT);
    let writing = tokio::task::spawn_blocking(move || {
        engine.receive_copy(&description, arrival, || pieces.blocking_recv())
    });
    let read = forward(stream, sender, || moves.is_wanted(id)).await;
    match writing.await.map_err(|error| Status::internal(error.to_string()))? {
        Ok(()) => Ok(()),
        // This node's disk is full or failing.
        Err(error @ (Error::Host(_) | Error::PoolUnavailable { .. } | Error::CopyDiffers)) => {
            Err(Status::resource_exhausted(error.to_string()))
        }
        Err(error) => read
            .and(Err(status_of(Kind::Read, &error)))
            .map_err(|status| Status::aborted(status.message())),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_source_that_falls_silent_ends_the_copy_and_frees_its_writer() {
        let (writer, mut written) = mpsc::channel(PIECES_IN_FLIGHT);
        let hanging = stream::iter([Ok(peer::Piece::default())]).chain(stream::pending());
        let refusal = forward(hanging, writer, || true).await.unwrap_err();
        assert!(refusal.message().contains("stopped sending"));
        assert!(written.recv().await.is_some() && written.recv().await.is_none());
    }
}
