//! Nomad does not repeat a call that fails, so this module repeats those that only have to wait.

use std::time::{Duration, Instant};

use holdfast_control::AgentClient;
use holdfast_peer::{CallError, CallResult, Cause};

/// Nomad gives a call two minutes.
const PATIENCE: Duration = Duration::from_secs(80);

/// Repeats a call while the node is busy with the volume, or another writer wins a check-and-set.
/// Each attempt must read afresh what it acts on.
pub async fn retry_while_busy<T, E: Into<CallError>, F: Future<Output = Result<T, E>>>(
    call: impl Fn() -> F,
) -> CallResult<T> {
    let started_at = Instant::now();
    loop {
        let called_at = Instant::now();
        match call().await.map_err(Into::into) {
            Err(error) if error.cause == Cause::TryAgain && started_at.elapsed() >= PATIENCE => {
                return Err(Cause::TryAgain
                    .error(format!("{}; that goes on, so repeat the command", error.message)));
            }
            Err(error) if error.cause == Cause::TryAgain => {}
            // A first call that copies data lasts as long as the copy, so it may time out.
            Err(_)
                if called_at.elapsed() >= AgentClient::CALL_TIMEOUT
                    && called_at.duration_since(started_at) < AgentClient::CALL_TIMEOUT => {}
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
