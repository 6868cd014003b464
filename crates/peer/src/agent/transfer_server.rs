//! This service sends a volume's frames to the node that the controller has named.

use std::sync::Arc;

use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Engine, FrameStream};
use holdfast_model::Source;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Result, Status};

use super::read_error;
use super::sessions::Sessions;
use crate::proto::{self, BorrowRequest, Loaned, Piece, ReadRequest};
use crate::{link, wire};

/// Each message holds at most 1 MiB.
const MESSAGES_IN_FLIGHT: usize = 4;

pub(super) struct TransferService {
    pub engine: Arc<Engine>,
    pub sessions: Arc<Sessions>,
}

impl TransferService {
    /// Streams the first message, if there is one, and then the frames, until the reader
    /// disconnects.
    fn serve<M: Send + 'static>(
        &self,
        is_ordered: bool,
        kind: Kind,
        wrap: fn(Piece) -> M,
        open: impl FnOnce(&Engine) -> Result<(Option<M>, FrameStream)> + Send + 'static,
    ) -> Result<Response<ReceiverStream<Result<M>>>> {
        if !is_ordered {
            return Err(Status::permission_denied("the controller has ordered no such transfer"));
        }
        let ((sender, messages), engine) = (mpsc::channel(MESSAGES_IN_FLIGHT), self.engine.clone());
        tokio::task::spawn_blocking(move || {
            let (first, stream) = match open(&engine) {
                Ok(opened) => opened,
                Err(status) => return sender.blocking_send(Err(status)),
            };
            let pieces = stream.frames.filter_map(|frame| frame.map(wire::piece).transpose());
            let rest = pieces.map(|piece| piece.map(wrap).map_err(|error| status_of(kind, &error)));
            let mut messages = first.map(Ok).into_iter().chain(rest);
            messages.try_for_each(|message| sender.blocking_send(message))
        });
        Ok(Response::new(messages.into()))
    }
}

#[tonic::async_trait]
impl proto::transfer_server::Transfer for TransferService {
    type ReadStream = ReceiverStream<Result<Piece>>;
    type BorrowStream = ReceiverStream<Result<Loaned>>;

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<Self::ReadStream>> {
        let ReadRequest { ref node, ref volume_id, epoch, offset } = *request.get_ref();
        link::require_node(&request, node)?;
        let id = wire::id_in(volume_id)?;
        let is_ordered = self.sessions.may_read(id, node, epoch);
        self.serve(is_ordered, Kind::Read, std::convert::identity, move |engine| {
            Ok((None, engine.send_copy(id, epoch, offset).map_err(read_error)?))
        })
    }

    async fn borrow(
        &self,
        request: Request<BorrowRequest>,
    ) -> Result<Response<Self::BorrowStream>> {
        let BorrowRequest { ref node, ref source_id, is_snapshot, knows_rounds } =
            *request.get_ref();
        link::require_node(&request, node)?;
        let id = wire::id_in(source_id)?;
        let source = if is_snapshot { Source::Snapshot(id) } else { Source::Volume(id) };
        let is_granted = self.sessions.grants.get(&(id, node.clone())).is_some();
        let wrap = |piece| Loaned { description: None, piece: Some(piece) };
        self.serve(is_granted, Kind::Create, wrap, move |engine| {
            let export = engine
                .export(source, knows_rounds)
                .map_err(|error| status_of(Kind::Create, &error))?;
            let description = Some(wire::description(&export.description)?);
            Ok((Some(Loaned { description, piece: None }), export.stream))
        })
    }
}
