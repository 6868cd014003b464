//! A backup may take hours, and a caller waits for seconds. Each backup therefore runs on a thread of
//! its own, and each retry of its call waits for a while and then reports the progress.

use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_engine::Engine;
use holdfast_model::text::size;
use holdfast_model::{Backup, BackupRequest};
use parking_lot::{Condvar, Mutex};
use tonic::Code;

use crate::codes::{Failure, Result};

/// This is less than the time that the controller gives a call to an agent.
const PATIENCE: Duration = Duration::from_secs(20);
/// Callers back off for up to five minutes between retries.
const FAILURE_KEPT_FOR: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Uploads(Mutex<Vec<Arc<Upload>>>);

struct Upload {
    request: BackupRequest,
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    done_bytes: u64,
    total_bytes: u64,
    ended_at: Option<Instant>,
    /// The first caller to see the outcome takes it.
    outcome: Option<holdfast_engine::Result<Backup>>,
}

impl Upload {
    fn start(engine: &Arc<Engine>, request: &BackupRequest) -> Arc<Self> {
        let upload = Arc::new(Self {
            request: request.clone(),
            state: Mutex::default(),
            ended: Condvar::new(),
        });
        let (engine, own) = (Arc::clone(engine), Arc::clone(&upload));
        std::thread::spawn(move || {
            let progress = |done_bytes, total_bytes| {
                *own.state.lock() = State { done_bytes, total_bytes, ..State::default() }
            };
            let outcome = engine.back_up(&own.request, &progress).map(|(backup, _)| backup);
            *own.state.lock() = State {
                ended_at: Some(Instant::now()),
                outcome: Some(outcome),
                ..State::default()
            };
            own.ended.notify_all();
        });
        upload
    }

    fn is_over(&self) -> bool {
        let state = self.state.lock();
        // A backup may have been deleted since, so a later call asks the repository again.
        let has_failed = matches!(state.outcome, Some(Err(_)));
        state.ended_at.is_some_and(|at| !has_failed || at.elapsed() > FAILURE_KEPT_FOR)
    }
}

impl Uploads {
    fn join(&self, engine: &Arc<Engine>, request: &BackupRequest) -> Arc<Upload> {
        let mut all = self.0.lock();
        all.retain(|upload| !upload.is_over());
        all.iter().find(|upload| upload.request == *request).cloned().unwrap_or_else(|| {
            let upload = Upload::start(engine, request);
            all.push(Arc::clone(&upload));
            upload
        })
    }

    /// Returns the backup once it is whole, and ABORTED until then.
    pub(crate) fn finish(&self, engine: &Arc<Engine>, request: &BackupRequest) -> Result<Backup> {
        let upload = self.join(engine, request);
        let mut state = upload.state.lock();
        upload.ended.wait_while_for(&mut state, |state| state.ended_at.is_none(), PATIENCE);
        let Some(outcome) = state.outcome.take() else {
            let (done, total) = (size::rough(state.done_bytes), size::rough(state.total_bytes));
            let progress = if state.total_bytes > 0 {
                format!(", and has {done} of {total}")
            } else {
                String::new()
            };
            return Err(Failure::new(
                Code::Aborted,
                format!("the backup is being uploaded{progress}"),
            ));
        };
        Ok(outcome?)
    }
}
