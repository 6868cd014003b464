//! Asking the controller for a volume, before it is mounted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_csi::owner::OwnershipClient;
use holdfast_model::VolumeId;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::transfer_client::TransferClient;
use crate::link::{self, Identity, Peer};
use crate::proto::owners_client::OwnersClient;
use crate::proto::{Admission, Claimant};
use crate::{CallResult, Cause};

/// Longer than kubelet's longest pause between two calls.
const ASK_ON_FOR: Duration = Duration::from_secs(180);
const CALL_LIMIT: Duration = Duration::from_secs(90);
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(50)..Duration::from_secs(2);

/// The asking that goes on for a volume between one call and the next.
struct RetryTask {
    wanted_at: Instant,
    /// What it waits for. It closes when there is an answer.
    progress: watch::Receiver<String>,
}

pub(super) enum Renewal {
    Owner,
    NotOwner,
    /// The volume has a tombstone. One whose owner record is merely missing gives an error instead.
    Deleted,
}

#[derive(Clone)]
pub struct ControllerLink {
    pub(super) node: String,
    /// How long a call waits before it answers ABORTED.
    move_timeout: Duration,
    pub(super) identity: Identity,
    pub transfers: TransferClient,
    runtime: Handle,
    retries: Arc<Mutex<HashMap<VolumeId, RetryTask>>>,
    /// A volume may have been mounted that needs fencing.
    pub(super) admitted: Arc<Notify>,
}

impl ControllerLink {
    /// Call it within the runtime.
    pub fn new(node: String, identity: Identity, move_timeout: Duration) -> Self {
        Self {
            transfers: TransferClient::new(node.clone(), identity.clone()),
            node,
            move_timeout,
            identity,
            runtime: Handle::current(),
            retries: Arc::default(),
            admitted: Arc::default(),
        }
    }

    /// Asks the controller whether this node still owns the volume.
    pub(super) async fn renew(&self, id: VolumeId, ledger: &str) -> CallResult<Renewal> {
        let call = async { self.controller().await?.renew(self.claimant(id, ledger)).await };
        match bounded(CALL_LIMIT, call).await {
            Ok(answer) if answer.is_owner => Ok(Renewal::Owner),
            Ok(_) => Ok(Renewal::NotOwner),
            Err(error) if error.cause == Cause::NotFound => Ok(Renewal::Deleted),
            Err(error) => Err(error),
        }
    }

    fn claimant(&self, id: VolumeId, ledger: &str) -> Claimant {
        Claimant { node: self.node.clone(), volume_id: id.to_string(), ledger: ledger.to_owned() }
    }

    async fn controller(&self) -> Result<OwnersClient<Channel>, Status> {
        self.connect().await.map(OwnersClient::new)
    }

    pub async fn enrolled(&self) {
        self.identity.ready().await;
    }

    pub(super) async fn connect(&self) -> Result<Channel, Status> {
        let connect = async {
            link::dial(self.identity.controller()?, Peer::Controller, &*self.identity.current()?)
                .await
        };
        connect.await.map_err(|error| {
            self.identity.doubt.notify_one();
            Status::unavailable(format!("the controller cannot be reached: {error}"))
        })
    }

    /// The epoch, or else what there is to wait for. Only an error is final.
    async fn ask(&self, id: VolumeId, ledger: &str) -> CallResult<Result<u64, String>> {
        let call = async { self.controller().await?.acquire(self.claimant(id, ledger)).await };
        match bounded(CALL_LIMIT, call).await {
            Ok(Admission { epoch, waiting_for }) => Ok(epoch.ok_or(waiting_for)),
            Err(error) if error.is_uncertain() => Ok(Err(error.message)),
            Err(error) if error.cause == Cause::Denied => Err(Cause::Refused.error(error)),
            Err(error) => Err(error),
        }
    }

    fn keep_asking(&self, id: VolumeId, ledger: &str, why: String) -> watch::Receiver<String> {
        let mut retries = self.retries.lock();
        let retry = retries.entry(id).or_insert_with(|| {
            let (sender, progress) = watch::channel(why);
            self.runtime.spawn(self.clone().ask_on(id, ledger.to_owned(), sender));
            RetryTask { wanted_at: Instant::now(), progress }
        });
        retry.wanted_at = Instant::now();
        retry.progress.clone()
    }

    async fn ask_on(self, id: VolumeId, ledger: String, progress: watch::Sender<String>) {
        let began = Instant::now();
        while self
            .retries
            .lock()
            .get(&id)
            .is_some_and(|retry| retry.wanted_at.elapsed() < ASK_ON_FOR)
        {
            sleep(began.elapsed().div_f32(16.0).clamp(PAUSES.start, PAUSES.end)).await;
            let Ok(Err(why)) = self.ask(id, &ledger).await else { break };
            progress.send_replace(why);
        }
        self.retries.lock().remove(&id);
    }
}

pub(super) async fn bounded<T>(
    limit: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> CallResult<T> {
    let silent = |_| Cause::NoAnswer.error("the controller does not answer");
    Ok(timeout(limit, call).await.map_err(silent)??.into_inner())
}

impl OwnershipClient for ControllerLink {
    /// The epoch is always from an answer to this very call: an older one may be out of date.
    fn admit(&self, id: VolumeId, ledger: &str) -> Result<u64, Status> {
        let mut latest = watch::channel("the controller does not answer".to_owned()).1;
        let asking = async {
            loop {
                match self.ask(id, ledger).await? {
                    Ok(epoch) => return Ok(epoch),
                    Err(why) => latest = self.keep_asking(id, ledger, why),
                }
                while latest.changed().await.is_ok() {}
            }
        };
        let admitted = self.runtime.block_on(async { timeout(self.move_timeout, asking).await });
        self.admitted.notify_one();
        admitted.unwrap_or_else(|_| Err(Status::aborted(latest.borrow().clone())))
    }
}
