//! This service sends a volume's frames to the node that the controller has named, and takes those
//! of a standby from it.

use std::sync::Arc;

use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Engine, FrameStream};
use holdfast_model::{Source, VolumeId};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Result, Status, Streaming};

use super::limits::Throttle;
use super::read_error;
use super::sessions::Sessions;
use crate::proto::{self, BorrowRequest, Loaned, Piece, ReadRequest};
use crate::{link, wire};

/// Each message holds at most 1 MiB.
const MESSAGES_IN_FLIGHT: usize = 4;

pub(super) struct TransferService {
    pub engine: Arc<Engine>,
    pub sessions: Arc<Sessions>,
    pub sending: Throttle,
    pub receiving: Throttle,
}

/// This has the first message if there is one, the frames, and what makes a message of a piece.
type Opened<M> = (Option<M>, FrameStream, Box<dyn Fn(Piece) -> Result<M>>);

impl TransferService {
    /// Streams what `open` returns, until the reader disconnects.
    fn serve<M: Send + 'static>(
        &self,
        is_ordered: bool,
        kind: Kind,
        open: impl FnOnce(&Engine) -> Result<Opened<M>> + Send + 'static,
    ) -> Result<Response<ReceiverStream<Result<M>>>> {
        if !is_ordered {
            return Err(Status::permission_denied("the controller has ordered no such transfer"));
        }
        let (sender, messages) = mpsc::channel(MESSAGES_IN_FLIGHT);
        let (engine, throttle) = (self.engine.clone(), self.sending.clone());
        tokio::task::spawn_blocking(move || {
            let (first, stream, wrap) = match open(&engine) {
                Ok(opened) => opened,
                Err(status) => return sender.blocking_send(Err(status)),
            };
            let pieces = stream.frames.filter_map(|frame| frame.map(wire::piece).transpose());
            let rest = pieces.map(|piece| {
                let piece = piece.map_err(|error| status_of(kind, &error))?;
                throttle.pass(&piece);
                wrap(piece)
            });
            let sent =
                first.map(Ok).into_iter().chain(rest).try_for_each(|one| sender.blocking_send(one));
            holdfast_host::release_freed_memory();
            sent
        });
        Ok(Response::new(messages.into()))
    }

    /// Returns the volume, and whether the caller may read it.
    fn authorize(&self, request: &Request<ReadRequest>) -> Result<(VolumeId, bool)> {
        let ReadRequest { node, volume_id, epoch, .. } = request.get_ref();
        link::require_node(request, node)?;
        let id = wire::id_in(volume_id)?;
        Ok((id, self.sessions.may_read(id, node, *epoch)))
    }
}

#[tonic::async_trait]
impl proto::transfer_server::Transfer for TransferService {
    type ReadStream = ReceiverStream<Result<Piece>>;
    type FollowStream = ReceiverStream<Result<Loaned>>;
    type BorrowStream = ReceiverStream<Result<Loaned>>;
    type CommitStream = ReceiverStream<Result<proto::FromStandby>>;

    async fn commit(
        &self,
        request: Request<Streaming<proto::ToStandby>>,
    ) -> Result<Response<Self::CommitStream>> {
        let grants = Arc::clone(&self.sessions.standbys);
        Ok(Response::new(grants.receive(self.engine.clone(), self.receiving.clone(), request)))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<Self::ReadStream>> {
        let (id, is_ordered) = self.authorize(&request)?;
        let ReadRequest { epoch, offset, .. } = request.into_inner();
        self.serve(is_ordered, Kind::Read, move |engine| {
            Ok((None, engine.send_copy(id, epoch, offset).map_err(read_error)?, Box::new(Ok)))
        })
    }

    async fn follow(&self, request: Request<ReadRequest>) -> Result<Response<Self::FollowStream>> {
        let ((id, is_ordered), epoch) = (self.authorize(&request)?, request.get_ref().epoch);
        self.serve(is_ordered, Kind::Read, move |engine| {
            let (stream, sealed_as) = engine.send_ahead(id, epoch).map_err(read_error)?;
            let wrap = move |piece| {
                let description = sealed_as.get().map(wire::description).transpose()?;
                Ok(Loaned { description, piece: Some(piece) })
            };
            Ok((None, stream, Box::new(wrap)))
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
        let wrap = |piece| Ok(Loaned { description: None, piece: Some(piece) });
        self.serve(is_granted, Kind::Create, move |engine| {
            let export = engine
                .export(source, knows_rounds)
                .map_err(|error| status_of(Kind::Create, &error))?;
            let description = Some(wire::description(&export.description)?);
            Ok((Some(Loaned { description, piece: None }), export.stream, Box::new(wrap)))
        })
    }
}
