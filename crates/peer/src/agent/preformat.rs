//! This queue confirms and formats new volumes before the scheduler has noticed them.
//!
//! Nothing depends on it: the first mount does both, and the controller confirms again.

use std::sync::Arc;
use std::time::Duration;

use holdfast_engine::Engine;
use holdfast_model::VolumeId;
use tokio::sync::{RwLock, mpsc};

const MAX_QUEUED: usize = 1024;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLLS: usize = 25;

pub(super) struct PreformatQueue(mpsc::Sender<VolumeId>);

impl PreformatQueue {
    pub fn start(engine: Arc<Engine>, reserving: Arc<RwLock<()>>) -> Self {
        let (sender, mut waiting) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(async move {
            while let Some(id) = waiting.recv().await {
                wait_for_reservations(&reserving).await;
                let engine = Arc::clone(&engine);
                let work = move || engine.confirm(id).and_then(|()| engine.preformat(id));
                if let Ok(Err(error)) = tokio::task::spawn_blocking(work).await {
                    tracing::info!(volume = %id, %error, "not formatted ahead of its first mount");
                }
            }
        });
        Self(sender)
    }

    pub fn confirm(&self, id: VolumeId) {
        let _full = self.0.try_send(id);
    }
}

/// Waits briefly for reservations to end, since claims that have no volume yet need the disk more.
async fn wait_for_reservations(reserving: &RwLock<()>) {
    for _ in 0..MAX_POLLS {
        if reserving.try_write().is_ok() {
            return;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
