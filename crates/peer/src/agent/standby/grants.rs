//! This module knows which node may commit to each standby here, and receives those commits.

use std::collections::HashMap;
use std::sync::Arc;

use holdfast_engine::{Engine, Error};
use holdfast_model::{Description, VolumeId};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Result, Status, Streaming};

use super::link::{Duplex, FromSourceNode, MESSAGES_IN_FLIGHT, volumes_in};
use crate::agent::limits::Throttle;
use crate::agent::reports::is_node_specific;
use crate::link;
use crate::proto::{self, to_standby};

struct Grant {
    node: String,
    epoch: u64,
    /// This closes the link of the latest commit.
    running: CancellationToken,
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.running.cancel();
    }
}

#[derive(Default)]
pub(in crate::agent) struct Grants(Mutex<HashMap<VolumeId, Grant>>);

impl Grants {
    pub fn grant(&self, id: VolumeId, node: String, epoch: u64) {
        let mut all = self.0.lock();
        if all
            .get(&id)
            .is_none_or(|old| old.epoch < epoch || (old.epoch == epoch && old.node != node))
        {
            all.insert(id, Grant { node, epoch, running: CancellationToken::new() });
        }
    }

    /// Ends a grant of this epoch or an earlier one, and its running commit.
    pub fn revoke_up_to(&self, id: VolumeId, epoch: u64) {
        self.0.lock().retain(|granted, grant| *granted != id || grant.epoch > epoch);
    }

    pub fn source_of(&self, id: VolumeId, epoch: u64) -> Option<String> {
        self.0.lock().get(&id).filter(|grant| grant.epoch == epoch).map(|grant| grant.node.clone())
    }

    /// Returns the token that closes the new commit's link. An earlier commit is closed, since its
    /// source has given it up.
    fn admit<'a>(
        &self,
        node: &str,
        volumes: impl Iterator<Item = &'a Description> + Clone,
    ) -> Result<CancellationToken> {
        let (mut all, closed) = (self.0.lock(), CancellationToken::new());
        let is_granted = |volume: &Description| {
            all.get(&volume.id())
                .is_some_and(|grant| grant.node == node && grant.epoch == volume.epoch())
        };
        if !volumes.clone().all(is_granted) {
            return Err(Status::permission_denied(
                "the controller has not ordered these commits; check that it runs",
            ));
        }
        for volume in volumes {
            let running = all.get_mut(&volume.id()).map(|grant| &mut grant.running);
            running.into_iter().for_each(|it| std::mem::replace(it, closed.clone()).cancel());
        }
        Ok(closed)
    }

    /// Receives one commit. The answers begin before the first message is read, since the source
    /// sends that only once it has them.
    pub fn receive(
        self: Arc<Self>,
        engine: Arc<Engine>,
        throttle: Throttle,
        mut request: Request<Streaming<proto::ToStandby>>,
    ) -> ReceiverStream<Result<proto::FromStandby>> {
        let (outgoing, answers) = mpsc::channel(MESSAGES_IN_FLIGHT);
        let last_answer = outgoing.clone();
        let receive = async move {
            let first = request.get_mut().message().await?.and_then(|first| first.step);
            let Some(to_standby::Step::Begin(begin)) = first else {
                return Err(Status::invalid_argument("a commit must begin with its volumes"));
            };
            let node = begin.node.clone();
            link::require_node(&request, &node)?;
            let volumes = volumes_in(begin)?;
            let closed = self.admit(&node, volumes.iter().map(|(volume, _)| volume))?;
            let (runtime, incoming) = (Handle::current(), request.into_inner().into());
            let link = FromSourceNode::new(
                Duplex { runtime, closed, outgoing, incoming, throttle },
                &volumes,
            );
            let received = tokio::task::spawn_blocking(move || {
                let received = engine.receive_commit(&volumes, &link);
                holdfast_host::release_freed_memory();
                // The stream stays open until the source has been told the cause of a failure.
                (received, link)
            });
            received.await.map_err(|error| Status::internal(error.to_string()))
        };
        tokio::spawn(async move {
            let (failure, _link) = match receive.await {
                Ok((received, link)) => (received.err().map(status_of), Some(link)),
                Err(status) => (Some(status), None),
            };
            if let Some(status) = failure {
                tracing::info!(error = status.message(), "a commit was not received");
                let _source_has_gone = last_answer.send(Err(status)).await;
            }
        });
        answers.into()
    }
}

/// RESOURCE_EXHAUSTED says that another node might do better.
fn status_of(error: Error) -> Status {
    match is_node_specific(&error) || matches!(error, Error::CopyDiffers) {
        true => Status::resource_exhausted(error.to_string()),
        false => Status::aborted(error.to_string()),
    }
}
