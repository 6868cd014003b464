//! This module tracks the transfers that the controller has ordered on this node. A restart forgets
//! them, and the controller's next step orders them again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_host::ExpiringMap;
use holdfast_model::VolumeId;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tonic::Status;

use super::standby::Grants;
use crate::proto;

/// The controller repeats a grant before each attempt at a remote clone.
pub(super) const GRANT_LIFETIME: Duration = Duration::from_secs(120);
/// A move stops when no step has been ordered for this long. A sealed source's copy can resume.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A move that goes on orders its next step well within this time.
const STEP_TIMEOUT: Duration = Duration::from_secs(15);

/// This is the state of a volume that is moving to or from this node.
#[derive(Default)]
pub(super) struct Move {
    /// These nodes may read the volume, each at the epoch of its seal.
    pub readers: HashMap<String, u64>,
    pub copying: Option<JoinHandle<Result<(), Status>>>,
    /// That task follows a source at this epoch, and owns the open-ended replica.
    pub ahead_of: Option<u64>,
}

impl Move {
    pub fn is_copying(&self) -> bool {
        self.copying.as_ref().is_some_and(|task| !task.is_finished())
    }
}

pub(super) struct Sessions {
    /// Each key is a local source of a remote clone, with a node that may read it.
    pub grants: ExpiringMap<(VolumeId, String), ()>,
    /// This maps each remote source of a clone to the node that has it.
    pub remote_sources: ExpiringMap<VolumeId, proto::Source>,
    pub standbys: Arc<Grants>,
    /// Each move has the time at which a step was last ordered for it.
    moves: Mutex<HashMap<VolumeId, (Move, Instant)>>,
    started_at: Instant,
}

impl Sessions {
    pub fn new() -> Self {
        let (grants, remote_sources, standbys, moves) = Default::default();
        Self { grants, remote_sources, standbys, moves, started_at: Instant::now() }
    }

    /// Records that a step of the volume's move was ordered, and applies `change` to the move.
    pub fn order<T>(&self, id: VolumeId, change: impl FnOnce(&mut Move) -> T) -> T {
        let mut moves = self.moves.lock();
        moves.retain(|_, (session, at)| at.elapsed() < IDLE_TIMEOUT || session.is_copying());
        let (session, ordered_at) =
            moves.entry(id).or_insert_with(|| (Move::default(), Instant::now()));
        *ordered_at = Instant::now();
        change(session)
    }

    /// Returns the time since a step of a move was last ordered for the volume, as far as is known.
    pub fn idle_for(&self, id: VolumeId) -> Duration {
        self.moves.lock().get(&id.permanent()).map_or(self.started_at, |(_, at)| *at).elapsed()
    }

    /// Waits until nobody has asked about the volume's move for the idle timeout.
    pub async fn until_idle(&self, id: VolumeId) {
        while let Some(left) = IDLE_TIMEOUT.checked_sub(self.idle_for(id)) {
            tokio::time::sleep(left).await;
        }
    }

    /// Returns whether a move has lately asked for this node's copy, at this epoch or the last.
    pub fn is_being_read(&self, id: VolumeId, epoch: u64) -> bool {
        self.moves.lock().get(&id).is_some_and(|(session, at)| {
            at.elapsed() < STEP_TIMEOUT
                && session.readers.values().any(|read| read.saturating_add(1) >= epoch)
        })
    }

    pub fn may_read(&self, id: VolumeId, node: &str, epoch: u64) -> bool {
        self.moves
            .lock()
            .get(&id)
            .is_some_and(|(session, _)| session.readers.get(node) == Some(&epoch))
    }
}
