//! `holdfast pool`.

use holdfast_engine::{Engine, PoolStatus, text};

use crate::Result;
use crate::arguments::PoolCommand;
use crate::output::Output;

pub fn run(engine: &Engine, command: PoolCommand, output: Output) -> Result<()> {
    match command {
        PoolCommand::List => {
            let prepared: Vec<_> = engine
                .pool_names()
                .map(|name| engine.review_pool(name).and_then(|()| engine.prepare_pool(name)))
                .collect();
            let mut pools = engine.pool_statuses();
            for (pool, prepared) in pools.iter_mut().zip(prepared) {
                if let Err(error) = prepared {
                    pool.state = Err(error);
                }
            }
            output.pools(&pools)?;
            Ok(pools.into_iter().try_for_each(|pool| pool.state.map(drop))?)
        }
        PoolCommand::Plan => output.plan(&engine.plan_disks()?),
        PoolCommand::Wipe => {
            engine.assemble_pools();
            let is_wiping = |pool: &PoolStatus| {
                pool.state.as_ref().is_ok_and(|(_, capacity)| capacity.wiping_bytes > 0)
            };
            while engine.pool_statuses().iter().any(is_wiping) {
                engine.wipe_pools(super::PATIENCE)?;
            }
            output.pools(&engine.pool_statuses())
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
