//! Restores and clones across nodes. The controller tells one agent to lend a source, and the
//! other where to borrow it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Elsewhere, Engine, Error, Feed, Piece};
use holdfast_model::{Source, VolumeId};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tonic::{Code, Status};

use super::transfer::{PIECE_LIMIT, PIECES_IN_FLIGHT, connect, within};
use crate::link::Identity;
use crate::peer::{self, BorrowRequest, Loaned};
use crate::{is_uncertain, wire};

/// Other reservations on this node may wait meanwhile.
const BEGIN_LIMIT: Duration = Duration::from_secs(60);
/// The controller says it again before each attempt.
const ORDER_COUNTS_FOR: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Orders {
    /// By source and reader.
    to_lend: HashMap<(VolumeId, String), Instant>,
    to_borrow: HashMap<VolumeId, (peer::Source, Instant)>,
}

#[derive(Clone)]
pub struct Loans {
    node: String,
    identity: Identity,
    runtime: Handle,
    orders: Arc<Mutex<Orders>>,
}

impl Loans {
    pub(super) fn new(node: String, identity: Identity) -> Self {
        Self { node, identity, runtime: Handle::current(), orders: Arc::default() }
    }

    fn orders(&self) -> MutexGuard<'_, Orders> {
        let mut orders = self.orders.lock().unwrap_or_else(PoisonError::into_inner);
        orders.to_lend.retain(|_, at| at.elapsed() < ORDER_COUNTS_FOR);
        orders.to_borrow.retain(|_, (_, at)| at.elapsed() < ORDER_COUNTS_FOR);
        orders
    }

    pub(super) fn lend(&self, id: VolumeId, reader: String) {
        self.orders().to_lend.insert((id, reader), Instant::now());
    }

    pub(super) fn may_borrow(&self, id: VolumeId, reader: &str) -> bool {
        self.orders().to_lend.contains_key(&(id, reader.to_owned()))
    }

    /// With no lender, the source is on this node.
    pub(super) fn expect(&self, id: VolumeId, lender: Option<peer::Source>) {
        let to_borrow = &mut self.orders().to_borrow;
        to_borrow.remove(&id);
        to_borrow.extend(lender.map(|lender| (id, (lender, Instant::now()))));
    }
}

/// The description, and then the pieces.
pub(super) fn send(engine: Arc<Engine>, source: Source) -> mpsc::Receiver<Result<Loaned, Status>> {
    let (sender, messages) = mpsc::channel(PIECES_IN_FLIGHT);
    tokio::task::spawn_blocking(move || {
        let failed = |error| status_of(Kind::Create, &error);
        let send_all = || {
            let mut feed = engine.feed(source).map_err(failed)?;
            let mut message =
                Loaned { description: Some(wire::description(&feed.description)?), piece: None };
            while sender.blocking_send(Ok(message)).is_ok()
                && let Some(Piece { offset, data, checksum }) = (feed.next)().map_err(failed)?
            {
                message = Loaned {
                    description: None,
                    piece: Some(peer::Piece { offset, data, checksum }),
                };
            }
            Ok(())
        };
        if let Err(status) = send_all() {
            let _gone = sender.blocking_send(Err(status));
        }
    });
    messages
}

impl Elsewhere for Loans {
    fn open(&self, source: Source) -> holdfast_engine::Result<Option<Feed>> {
        let Some((lender, _)) = self.orders().to_borrow.get(&source.id()).cloned() else {
            return Ok(None);
        };
        let node = lender.node.clone();
        let refused = move |status: Status| Error::SourceRefused {
            node: node.clone(),
            why: status.message().to_owned(),
            is_passing: is_uncertain(&status)
                || matches!(status.code(), Code::Internal | Code::PermissionDenied),
        };
        let request = BorrowRequest {
            node: self.node.clone(),
            source_id: source.id().to_string(),
            is_snapshot: matches!(source, Source::Snapshot(_)),
        };
        let begin = async {
            let mut stream =
                connect(&lender, &self.identity).await?.borrow(request).await?.into_inner();
            let first = stream.message().await?.and_then(|first| first.description);
            Ok((
                wire::description_in(first.ok_or_else(|| Status::unavailable("it sent nothing"))?)?,
                stream,
            ))
        };
        let (description, mut stream) =
            self.runtime.block_on(within(BEGIN_LIMIT, begin)).map_err(&refused)?;
        let runtime = self.runtime.clone();
        let next = move || {
            let piece = runtime
                .block_on(within(PIECE_LIMIT, stream.message()))
                .map_err(&refused)?
                .and_then(|message| message.piece);
            Ok(piece.map(|peer::Piece { offset, data, checksum }| Piece { offset, data, checksum }))
        };
        Ok(Some(Feed::new(description, Box::new(next))))
    }
}
