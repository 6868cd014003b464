//! This service takes the controller's orders about standbys.

use std::time::Duration;

use holdfast_csi::Plugin;
use holdfast_engine::{Assignment, Protected};
use holdfast_model::text::time::from_unix_millis;
use holdfast_model::{Ownership, VolumeId};
use tonic::{Request, Response, Result};

use super::committer::Order;
use crate::agent::moves::Moves;
use crate::agent::{blocking, read_error};
use crate::proto::moves_server::Moves as _;
use crate::proto::{self, Empty, KeepRequest, ProtectRequest, ProtectedGroup, SettleRequest};
use crate::wire;

pub(in crate::agent) struct Standbys(pub Moves);

#[tonic::async_trait]
impl proto::standbys_server::Standbys for Standbys {
    async fn keep(&self, request: Request<KeepRequest>) -> Result<Response<Empty>> {
        let KeepRequest { description, ownership, source } = request.into_inner();
        let description = wire::description_in(description.unwrap_or_default())?;
        let (id, ownership) = (description.id(), wire::ownership_in(&ownership)?);
        self.0.reserve(move |engine| engine.keep_standby(&description, ownership)).await?;
        self.0.transfers.sessions.standbys.grant(id, source, ownership.epoch);
        Ok(Response::new(Empty {}))
    }

    async fn hold(&self, request: Request<SettleRequest>) -> Result<Response<proto::Holding>> {
        self.revoke(request.get_ref())?;
        self.0.settle(request).await
    }

    async fn remove(&self, request: Request<SettleRequest>) -> Result<Response<Empty>> {
        let (id, ownership) = self.revoke(request.get_ref())?;
        let removed = self.0.change(move |plugin| plugin.engine.remove_standby(id, ownership));
        removed.await?.map_err(read_error).map(|()| Response::new(Empty {}))
    }

    async fn protect(&self, request: Request<ProtectRequest>) -> Result<Response<Empty>> {
        let (mut orders, mut assignments) = (Vec::new(), Vec::new());
        for ProtectedGroup { volumes, standby, problem } in request.into_inner().groups {
            let ids = volumes.iter().map(|one| wire::id_in(&one.volume_id));
            let ids = ids.collect::<Result<Vec<_>>>()?;
            for (id, volume) in ids.iter().zip(&volumes) {
                let assignment = Assignment {
                    node: standby.as_ref().map(|standby| standby.node.clone()),
                    group: ids.iter().min().copied(),
                    instant: volume.instant.map(from_unix_millis),
                    problem: Some(problem.clone()).filter(|problem| !problem.is_empty()),
                };
                assignments.push((*id, assignment));
            }
            let every =
                volumes.iter().map(|one| Duration::from_secs(one.every_seconds.max(1))).min();
            orders.extend(standby.zip(every).map(|(standby, every)| Order {
                volumes:
                    ids.into_iter().zip(volumes.iter().map(|one| one.epoch)).collect::<Protected>(),
                doubts_standby: volumes.iter().any(|one| one.instant.is_none()),
                standby,
                every,
            }));
        }
        let note = move |Plugin { engine, .. }: &Plugin| {
            assignments.iter().for_each(|(id, assignment)| engine.note_assignment(*id, assignment));
            Ok(())
        };
        blocking(&self.0.plugin, note).await?;
        self.0.committers.replace(orders);
        Ok(Response::new(Empty {}))
    }
}

impl Standbys {
    fn revoke(&self, request: &SettleRequest) -> Result<(VolumeId, Ownership)> {
        let (id, ownership) =
            (wire::id_in(&request.volume_id)?, wire::ownership_in(&request.ownership)?);
        self.0.transfers.sessions.standbys.revoke_up_to(id, ownership.epoch);
        Ok((id, ownership))
    }
}
