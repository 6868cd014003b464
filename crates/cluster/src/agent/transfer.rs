//! A volume's bytes, from one agent to another.

use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Arrival, Description, Error, Piece};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::moves::Moves;
use crate::link::{self, Peer};
use crate::peer::transfer_client::TransferClient;
use crate::peer::{self, ReadRequest, Source};
use crate::wire;

/// Each is a mebibyte.
const PIECES_IN_FLIGHT: usize = 4;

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
}

pub(super) async fn receive(
    moves: Moves,
    description: Description,
    arrival: Arrival,
    source: Source,
) -> Result<(), Status> {
    let (id, engine) = (description.id(), moves.plugin.engine.clone());
    let address =
        source.address.parse().map_err(|_| Status::invalid_argument("that is not an address"))?;
    let connect =
        async { link::dial(address, Peer::Node(&source.node), &*moves.identity.current()?).await };
    let channel = connect.await.map_err(|error| Status::unavailable(error.to_string()))?;
    let node = moves.plugin.node_id.clone();
    let request = ReadRequest {
        node,
        volume_id: id.to_string(),
        epoch: description.epoch(),
        offset: arrival.copied_bytes,
    };
    let mut stream = TransferClient::new(channel).read(request).await?.into_inner();
    tracing::info!(volume = %id, from = source.node, offset = arrival.copied_bytes, "copying");

    let (sender, mut pieces) = mpsc::channel(PIECES_IN_FLIGHT);
    let writing = tokio::task::spawn_blocking(move || {
        engine.receive_copy(&description, arrival, || pieces.blocking_recv())
    });
    let reading = async move {
        while let Some(peer::Piece { offset, data, checksum }) = stream.message().await? {
            if !moves.is_wanted(id) || sender.send(Piece { offset, data, checksum }).await.is_err()
            {
                break;
            }
        }
        Ok::<_, Status>(())
    };
    let read = reading.await;
    match writing.await.map_err(|error| Status::internal(error.to_string()))? {
        Ok(()) => Ok(()),
        // This node's disk is full or failing.
        Err(error @ (Error::Host(_) | Error::CopyDiffers)) => {
            Err(Status::resource_exhausted(error.to_string()))
        }
        Err(error) => read
            .and(Err(status_of(Kind::Read, &error)))
            .map_err(|status| Status::aborted(status.message())),
    }
}
