//! What the agent does unasked.

use std::sync::Arc;
use std::time::Duration;

use holdfast_engine::{Engine, Result};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A full thin pool holds its writers for a minute before it fails them.
const TEND_EVERY: Duration = Duration::from_secs(1);
/// For a command that is killed in mid-snapshot.
const THAW_EVERY: Duration = Duration::from_secs(5);
/// Short, so that the agent can stop in between.
const WIPE_FOR: Duration = Duration::from_secs(5);
const AFTER_A_FAILURE: Duration = Duration::from_secs(10);

pub fn start(engine: &Arc<Engine>) {
    let repeat = |job, pause, work| tokio::spawn(repeat(Arc::clone(engine), job, pause, work));
    repeat(
        "sweep",
        SWEEP_EVERY,
        (|engine| {
            recover(engine);
            Ok(())
        }) as Work,
    );
    repeat("thaw", THAW_EVERY, Engine::thaw_abandoned);
    if engine.has_volume_groups() {
        repeat("extend", TEND_EVERY, Engine::tend_pools);
        repeat("wipe", TEND_EVERY, |engine| engine.wipe_pools(WIPE_FOR).map(drop));
    }
}

pub fn recover(engine: &Engine) {
    for (volume, error) in engine.recover() {
        let volume = volume.map(|id| id.to_string());
        tracing::warn!(volume, %error, "recovery left something for later");
    }
}

type Work = fn(&Engine) -> Result<()>;

async fn repeat(engine: Arc<Engine>, job: &'static str, pause: Duration, work: Work) {
    loop {
        tokio::time::sleep(pause).await;
        let engine = Arc::clone(&engine);
        let outcome =
            tokio::task::spawn_blocking(move || work(&engine).map_err(|error| error.to_string()))
                .await;
        if let Err(error) = outcome.unwrap_or_else(|panic| Err(panic.to_string())) {
            tracing::error!(job, error, "upkeep failed");
            tokio::time::sleep(AFTER_A_FAILURE).await;
        }
    }
}
