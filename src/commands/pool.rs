//! `holdfast pool`.

use holdfast_engine::{Engine, text};

use crate::Result;
use crate::arguments::PoolCommand;
use crate::output::Output;

pub fn run(engine: &Engine, command: PoolCommand, output: Output) -> Result<()> {
    match command {
        PoolCommand::List => {
            let prepared: Vec<_> = engine.pool_names().map(|n| engine.prepare_pool(n)).collect();
            let mut pools = engine.pool_statuses();
            for (pool, prepared) in pools.iter_mut().zip(prepared) {
                if let Err(error) = prepared {
                    pool.state = Err(error);
                }
            }
            output.pools(&pools)?;
            Ok(pools.into_iter().try_for_each(|pool| pool.state.map(drop))?)
        }
        PoolCommand::Forget { name } => {
            let name = text::pool_name(&name)?;
            engine.forget_pool(&name)?;
            engine.prepare_pool(&name)?;
            let mut pools = engine.pool_statuses();
            pools.retain(|pool| pool.spec.name == name);
            output.pools(&pools)
        }
    }
}
