//! An agent uses this client to acquire a volume from the controller before it mounts it.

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

use super::Limits;
use super::transfer_client::TransferClient;
use crate::link::{self, Identity, Peer};
use crate::proto::owners_client::OwnersClient;
use crate::proto::{Admission, Claimant};
use crate::{CallResult, Cause};

/// Retries stop when no call has wanted the volume for this long, which exceeds kubelet's longest
/// backoff.
const RETRY_IDLE_TIMEOUT: Duration = Duration::from_secs(180);
const CALL_TIMEOUT: Duration = Duration::from_secs(90);
const BACKOFF: std::ops::Range<Duration> = Duration::from_millis(50)..Duration::from_secs(2);

/// This task keeps trying to acquire a volume between one CSI call and the next.
struct RetryTask {
    requested_at: Instant,
    /// The channel says what the task waits for, and closes when there is an answer.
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
    /// A call waits this long before it answers ABORTED.
    move_timeout: Duration,
    pub(super) identity: Identity,
    pub transfers: TransferClient,
    runtime: Handle,
    retries: Arc<Mutex<HashMap<VolumeId, RetryTask>>>,
    /// This is notified when a volume that needs fencing may have been mounted.
    pub(super) admitted: Arc<Notify>,
}

impl ControllerLink {
    /// This must be called within the Tokio runtime.
    pub fn new(node: String, identity: Identity, move_timeout: Duration, limits: Limits) -> Self {
        Self {
            transfers: TransferClient::new(node.clone(), identity.clone(), limits),
            node,
            move_timeout,
            identity,
            runtime: Handle::current(),
            retries: Arc::default(),
            admitted: Arc::default(),
        }
    }

    /// Asks the controller whether this node still owns the volume. `name` names its owner record.
    pub(super) async fn renew(&self, id: VolumeId, name: &str) -> CallResult<Renewal> {
        let call = async { self.controller().await?.renew(self.requester(id, name)).await };
        match with_timeout(CALL_TIMEOUT, call).await {
            Ok(answer) if answer.is_owner => Ok(Renewal::Owner),
            Ok(_) => Ok(Renewal::NotOwner),
            Err(error) if error.cause == Cause::NotFound => Ok(Renewal::Deleted),
            Err(error) => Err(error),
        }
    }

    fn requester(&self, id: VolumeId, name: &str) -> Claimant {
        Claimant { node: self.node.clone(), volume_id: id.to_string(), ledger: name.into() }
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
            self.identity.link_failed.notify_one();
            Status::unavailable(format!("the controller cannot be reached: {error}"))
        })
    }

    /// Returns the epoch, or the reason to wait and try again. Only the outer error is final.
    async fn acquire(&self, id: VolumeId, name: &str) -> CallResult<Result<u64, String>> {
        let call = async { self.controller().await?.acquire(self.requester(id, name)).await };
        match with_timeout(CALL_TIMEOUT, call).await {
            Ok(Admission { epoch, waiting_for }) => Ok(epoch.ok_or(waiting_for)),
            Err(error) if error.is_uncertain() => Ok(Err(error.message)),
            Err(error) if error.cause == Cause::Denied => Err(Cause::Refused.error(error)),
            Err(error) => Err(error),
        }
    }

    fn ensure_retry(&self, id: VolumeId, name: &str, why: String) -> watch::Receiver<String> {
        let mut retries = self.retries.lock();
        let retry = retries.entry(id).or_insert_with(|| {
            let (sender, progress) = watch::channel(why);
            self.runtime.spawn(self.clone().retry_acquire(id, name.to_owned(), sender));
            RetryTask { requested_at: Instant::now(), progress }
        });
        retry.requested_at = Instant::now();
        retry.progress.clone()
    }

    async fn retry_acquire(self, id: VolumeId, name: String, progress: watch::Sender<String>) {
        let started_at = Instant::now();
        let is_wanted = |retry: &RetryTask| retry.requested_at.elapsed() < RETRY_IDLE_TIMEOUT;
        while self.retries.lock().get(&id).is_some_and(is_wanted) {
            sleep(started_at.elapsed().div_f32(16.0).clamp(BACKOFF.start, BACKOFF.end)).await;
            let Ok(Err(why)) = self.acquire(id, &name).await else { break };
            progress.send_replace(why);
        }
        self.retries.lock().remove(&id);
    }
}

pub(super) async fn with_timeout<T>(
    limit: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> CallResult<T> {
    let timed_out = |_| Cause::NoAnswer.error("the controller does not answer");
    Ok(timeout(limit, call).await.map_err(timed_out)??.into_inner())
}

impl OwnershipClient for ControllerLink {
    /// The epoch always comes from a request that this call made, since an older one may be out of
    /// date.
    fn admit(&self, id: VolumeId, name: &str) -> Result<u64, Status> {
        let mut latest = watch::channel("the controller does not answer".to_owned()).1;
        let acquiring = async {
            loop {
                match self.acquire(id, name).await? {
                    Ok(epoch) => return Ok(epoch),
                    Err(why) => latest = self.ensure_retry(id, name, why),
                }
                while latest.changed().await.is_ok() {}
            }
        };
        let admitted = self.runtime.block_on(async { timeout(self.move_timeout, acquiring).await });
        self.admitted.notify_one();
        admitted.unwrap_or_else(|_| Err(Status::aborted(latest.borrow().clone())))
    }
}
