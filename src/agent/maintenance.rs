//! This module runs the agent's background maintenance. Each pool has its own tasks, so that no
//! pool waits for another.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use holdfast_engine::{Engine, Result};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

/// The agent starts serving after this long even if a pool is not ready. Checking a large thin pool
/// can take minutes.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const FENCE_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// This is short because a full thin pool blocks its writers for only a minute before it fails
/// them.
const MAINTAIN_INTERVAL: Duration = Duration::from_secs(1);
/// The periodic thaw covers a command that is killed during a snapshot, together with its helper.
const THAW_INTERVAL: Duration = Duration::from_secs(5);
/// One round of wiping is short, so that the agent can stop between rounds.
const WIPE_ROUND: Duration = Duration::from_secs(5);
const FAILURE_BACKOFF: Duration = Duration::from_secs(10);

/// Starts the tasks, and returns once every pool has been prepared and swept, or at the timeout.
pub async fn start(engine: &Arc<Engine>) {
    let mut first_sweeps = Vec::new();
    for name in engine.pool_names() {
        let (swept, first_sweep) = oneshot::channel();
        tokio::spawn(maintain(Pool { engine: Arc::clone(engine), name: name.into() }, swept));
        first_sweeps.push(first_sweep);
    }
    let mut swept = pin!(timeout(START_TIMEOUT, join_all(first_sweeps)));
    let outcome = loop {
        match timeout(FENCE_INTERVAL, &mut swept).await {
            Ok(outcome) => break outcome,
            // The tasks that normally fence volumes start only after this function returns.
            Err(_) => {
                let engine = Arc::clone(engine);
                let _late =
                    timeout(START_TIMEOUT, spawn_blocking(move || engine.fence_overdue())).await;
            }
        }
    };
    if outcome.is_err() {
        tracing::warn!("serving while a pool is still being prepared");
    }
}

#[derive(Clone)]
struct Pool {
    engine: Arc<Engine>,
    name: Arc<str>,
}

type Work = fn(&Engine, &str) -> Result<()>;

async fn maintain(pool: Pool, swept: oneshot::Sender<()>) {
    // The agent keeps serving if a pool fails, so that its workloads can still be torn down.
    pool.run("prepare", Engine::prepare_pool).await;
    pool.run("sweep", sweep).await;
    drop(swept);
    let repeat = |job, interval, work| tokio::spawn(pool.clone().repeat(job, interval, work));
    repeat("sweep", SWEEP_INTERVAL, sweep as Work);
    repeat("thaw", THAW_INTERVAL, Engine::thaw_abandoned);
    let specs = pool.engine.pool_specs();
    if specs.iter().any(|spec| spec.name == *pool.name && spec.needs_maintenance()) {
        repeat("extend", MAINTAIN_INTERVAL, Engine::maintain_pool);
        repeat("wipe", MAINTAIN_INTERVAL, |engine, name| {
            engine.wipe_pool(name, WIPE_ROUND).map(drop)
        });
    }
}

fn sweep(engine: &Engine, pool: &str) -> Result<()> {
    for (volume, error) in engine.recover(pool) {
        let volume = volume.map(|id| id.to_string());
        tracing::warn!(pool, volume, %error, "recovery left something for later");
    }
    Ok(())
}

impl Pool {
    /// Runs the job once, logs any failure, and returns whether it succeeded.
    async fn run(&self, job: &'static str, work: Work) -> bool {
        let Self { engine, name } = self.clone();
        let work = move || work(&engine, &name).map_err(|error| error.to_string());
        let outcome = spawn_blocking(work).await;
        let log = |error: &String| tracing::error!(job, pool = &*self.name, error, "a job failed");
        outcome.unwrap_or_else(|panic| Err(panic.to_string())).inspect_err(log).is_ok()
    }

    async fn repeat(self, job: &'static str, interval: Duration, work: Work) {
        loop {
            sleep(interval).await;
            if !self.run(job, work).await {
                sleep(FAILURE_BACKOFF).await;
            }
        }
    }
}
