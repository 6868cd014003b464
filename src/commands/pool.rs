//! This module implements `holdfast pool`.

use holdfast_engine::{Engine, PoolStatus};
use holdfast_model::text;

use crate::arguments::PoolCommand;
use crate::output::{self, Output};
use crate::{Result, values};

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
            // An unhealthy pool is not wiped, and its row says why.
            let is_wiping = |pool: &PoolStatus| {
                pool.state.as_ref().is_ok_and(|(_, capacity)| capacity.wiping_bytes > 0)
                    && engine.is_maintained(&pool.spec.name)
            };
            while let Some(pool) = engine.pool_statuses().into_iter().find(is_wiping) {
                engine.wipe_pool(&pool.spec.name, super::LOCK_TIMEOUT)?;
            }
            output.pools(&engine.pool_statuses())
        }
        PoolCommand::Repair { name } => {
            let name = text::pool_name(&name)?;
            engine.assemble_pools();
            engine.repair_pool(&name)?;
            output::remark(
                "the old metadata is kept in the group as holdfast-thin_meta0 or the next free \
                 number; check the volumes, and then remove it with `lvremove`",
            );
            show(engine, &name, output)
        }
        PoolCommand::Forget { name } if name.contains(':') => {
            engine.forget_unconfigured_pool(&values::location(&name, None)?)?;
            run(engine, PoolCommand::List, output)
        }
        PoolCommand::Forget { name } => {
            let name = text::pool_name(&name)?;
            engine.forget_pool(&name)?;
            engine.prepare_pool(&name)?;
            show(engine, &name, output)
        }
    }
}

fn show(engine: &Engine, name: &str, output: Output) -> Result<()> {
    let mut pools = engine.pool_statuses();
    pools.retain(|pool| pool.spec.name == name);
    output.pools(&pools)
}
