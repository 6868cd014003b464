//! What the agent does unasked. Each pool has its own tasks, so that none waits for another.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use holdfast_engine::{Engine, Result};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

/// The agent serves after this long, though a pool is not ready. Checking a large thin pool can take
/// minutes.
const START_LIMIT: Duration = Duration::from_secs(60);
const FENCE_EVERY: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A full thin pool holds its writers for a minute before it fails them.
const MAINTAIN_EVERY: Duration = Duration::from_secs(1);
/// For a command that is killed in mid-snapshot, together with its helper.
const THAW_EVERY: Duration = Duration::from_secs(5);
/// Short, so that the agent can stop in between.
const WIPE_FOR: Duration = Duration::from_secs(5);
const AFTER_A_FAILURE: Duration = Duration::from_secs(10);

/// Returns once every pool has been prepared and swept, or at the limit.
pub async fn start(engine: &Arc<Engine>) {
    let mut first_sweeps = Vec::new();
    for name in engine.pool_names() {
        let (swept, first_sweep) = oneshot::channel();
        tokio::spawn(maintain(Pool { engine: Arc::clone(engine), name: name.into() }, swept));
        first_sweeps.push(first_sweep);
    }
    let mut swept = pin!(timeout(START_LIMIT, join_all(first_sweeps)));
    let outcome = loop {
        match timeout(FENCE_EVERY, &mut swept).await {
            Ok(outcome) => break outcome,
            // The guards that set fences begin only after this.
            Err(_) => {
                let engine = Arc::clone(engine);
                let _late =
                    timeout(START_LIMIT, spawn_blocking(move || engine.fence_overdue())).await;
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
    // The agent serves on without a pool, so that its workloads can still be taken down.
    pool.run("prepare", Engine::prepare_pool).await;
    pool.run("sweep", sweep).await;
    drop(swept);
    let repeat = |job, pause, work| tokio::spawn(pool.clone().repeat(job, pause, work));
    repeat("sweep", SWEEP_EVERY, sweep as Work);
    repeat("thaw", THAW_EVERY, Engine::thaw_abandoned);
    if pool
        .engine
        .pool_specs()
        .iter()
        .any(|spec| spec.name == *pool.name && spec.needs_maintenance())
    {
        repeat("extend", MAINTAIN_EVERY, Engine::maintain_pool);
        repeat("wipe", MAINTAIN_EVERY, |engine, name| engine.wipe_pool(name, WIPE_FOR).map(drop));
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
    /// Returns whether it worked.
    async fn run(&self, job: &'static str, work: Work) -> bool {
        let Self { engine, name } = self.clone();
        let work = move || work(&engine, &name).map_err(|error| error.to_string());
        let outcome = spawn_blocking(work).await;
        let complain =
            |error: &String| tracing::error!(job, pool = &*self.name, error, "upkeep failed");
        outcome.unwrap_or_else(|panic| Err(panic.to_string())).inspect_err(complain).is_ok()
    }

    async fn repeat(self, job: &'static str, pause: Duration, work: Work) {
        loop {
            sleep(pause).await;
            if !self.run(job, work).await {
                sleep(AFTER_A_FAILURE).await;
            }
        }
    }
}
